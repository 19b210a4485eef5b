import json
import os
import uuid
from datetime import timedelta

import pytest
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest, RegisterNamespaceRequest
from temporalio.client import Client

from chainstay.engine.launches import prepare_launch
from chainstay.errors import ChainstayError
from chainstay.operations import prune as pruning
from chainstay.runs.control import Runs
from chainstay.runs.webhook_results import await_result
from chainstay.runs.webhooks import Delivery, Headers, deliver, find_webhook
from chainstay.storage.blobs import run_folder
from chainstay.storage.launches import save_launch
from chainstay.storage.namespace_marker import mark_journal
from chainstay.worker import ChainstayPlugin, build_worker
from tests.support.flows import called, each, flow, ids, value
from tests.support.project import until
from tests.support.temporal import Temporal

SIMPLE = flow(None, value("say", word="hello"))
LARGE = {"text": "x" * 600_000}


@pytest.fixture(scope="module")
def temporal(tmp_path_factory):
    """A server of this file's own, on which deleting a workflow does not take half a minute."""
    quick = {f"history.{queue}ProcessorUpdateAckInterval": "100ms" for queue in ("transfer", "visibility")}
    with Temporal(tmp_path_factory.mktemp("temporal"), quick) as server:
        yield server


@pytest.fixture
def later(monkeypatch):
    """Ends the time for which new blobs are spared."""
    return lambda: monkeypatch.setattr(pruning, "GRACE_SECONDS", -5)


async def prune(project, **options):
    return await pruning.prune(project.runs.client, project.runs.runtime.blobs, **options)


async def keys(project, prefix="runs"):
    return await project.runs.runtime.blobs.keys(prefix)


async def forget(project, *workflow_ids, run_id=""):
    """What retention does in time."""
    client = project.runs.client
    for workflow_id in workflow_ids:
        execution = WorkflowExecution(workflow_id=workflow_id, run_id=run_id)
        request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
        await client.workflow_service.delete_workflow_execution(request)

    async def gone():
        listed = [each async for each in client.list_workflows() if each.id in workflow_ids]
        if run_id:
            return run_id not in [each.run_id for each in listed]
        return not listed and not any([await project.runs.get(each).exists() for each in workflow_ids])

    await until(gone)


async def test_a_webhook_that_comes_again_after_retention_starts_nothing(project, ledger):
    project.write(flow(ledger, each("make", "create"), webhook={"verify": "none", "key": "{{ body.order }}"}))
    found = await find_webhook(project.runs.runtime, "flow")
    request = Delivery(json.dumps({"order": 7, "rows": ids(1)}).encode(), Headers(), {})
    first = await deliver(project.runs, found, request)
    await project.wait(first.run)
    await forget(project, first.run)
    again = await deliver(project.runs, found, request)
    assert (again.run, again.repeated, await project.runs.get(first.run).exists()) == (first.run, True, False)
    assert await await_result(project.runs, found, again) is None
    assert called(ledger, "create") == [0]


async def test_state_outlasts_the_run_that_stored_it(project, later):
    large = "x" * 600_000  # More than a run keeps in its history.
    kept = {"text": "{{ input.text }}", "table": "{{ rows }}"}
    first = await project.run(SIMPLE | {"remember": kept}, {"text": large}, rows=ids(3))
    await forget(project, first.id)
    later()
    assert ((await prune(project)).runs, await keys(project)) == ([first.id], [])
    assert (await project.run(SIMPLE | {"output": "{{ state }}"})).output == {"text": large, "table": ids(3)}


async def test_a_forgotten_run_goes_whole_and_the_rest_stays(idle_project, ledger, store):
    project = idle_project
    async with project.worker(blobs=store):
        write = flow(ledger, each("write", "create", once="{{ row.id }}"))
        kept = await project.run(write, rows=ids(3))
        before = await keys(project)
        old = await project.run(None, LARGE, rows=None, name=project.write(SIMPLE, "large").stem)
        again = await project.run(write, rows=ids(5))
        assert (await prune(project)).blobs == 0
        await forget(project, old.id, again.id)
        everything = await keys(project)
        assert f"{run_folder(old.id)}/payloads/owner" in everything

        planned = await prune(project, dry_run=True)
        assert await keys(project) == everything
        assert await prune(project) == planned
        assert (sorted(planned.runs), planned.blobs) == (sorted([old.id, again.id]), len(everything) - len(before))
        assert await keys(project) == before
        assert (await project.wait(kept.id)).output == kept.output
        await project.run(write, rows=ids(5))
        assert called(ledger, "create") == list(range(5))


async def test_a_sub_flow_and_its_parent_keep_each_other(project, later):
    project.write(SIMPLE, "inner")
    outer = flow(None, {"id": "sub", "type": "flow", "flow": "inner"})
    parents = [(await project.run(outer)).id for _ in range(2)]

    async def children():
        found = {each.parent_id: each.id async for each in project.runs.client.list_workflows()}
        return all(parent in found for parent in parents) and [found[parent] for parent in parents]

    subs = await until(children)
    payloads = f"{run_folder(subs[0])}/payloads"
    await project.runs.runtime.blobs.put(f"{payloads}/owner", subs[0].encode())
    later()
    await forget(project, subs[0], parents[1])
    assert (await prune(project)).blobs == 0
    await forget(project, subs[1], parents[0])
    await prune(project)
    assert await keys(project) == []


async def test_a_sub_flows_payloads_go_with_a_parent_whose_id_it_has_no_room_for(project, later):
    project.write(SIMPLE, "inner")
    project.write(flow(None, {"id": "sub", "type": "flow", "flow": "inner"}))
    parents = [(await project.runs.start("flow", id=f"{letter}{'é' * 125}")).id for letter in "ab"]

    async def children():
        found = {each.parent_id: each.id async for each in project.runs.client.list_workflows() if each.close_time}
        return all(parent in found for parent in parents) and [found[parent] for parent in parents]

    subs = await until(children)
    for parent, sub in zip(parents, subs, strict=True):
        await project.wait(parent)
        await project.runs.runtime.blobs.put(f"{run_folder(sub)}/payloads/owner", sub.encode())
    later()
    await forget(project, parents[0], *subs)
    await prune(project)
    assert {key.rsplit("/", key.count("/") - 1)[0] for key in await keys(project)} == {
        run_folder(parents[1]),
        run_folder(subs[1]),
    }


async def test_a_launch_is_spared_until_it_is_clear_that_it_never_starts(idle_project, later):
    project, runtime = idle_project, idle_project.runs.runtime
    queued = await project.start(SIMPLE, rows=ids(3))
    launch = await prepare_launch(runtime, lambda: runtime.catalog.named("flow"), "about-to-start", "token", None)
    await save_launch(runtime.blobs, launch)
    await mark_journal(project.runs.client, runtime.blobs, launch.run.journal, launch.run.id)
    assert (await prune(project)).runs == []
    later()
    assert (await prune(project)).runs == ["about-to-start"]
    async with project.worker():
        assert (await project.wait(queued.id)).status == "completed"


async def test_an_id_used_again_keeps_each_run_that_is_retained(project, later):
    project.write(SIMPLE)
    run_id, executions = uuid.uuid4().hex, []
    for _ in range(3):
        handle = await project.runs.client.start_workflow("flow", id=run_id, task_queue=project.settings.task_queue)
        await handle.result()
        executions.append(handle.result_run_id)
    await forget(project, run_id, run_id=executions[0])
    later()
    await prune(project)
    assert {key.split("/")[2] for key in await keys(project)} == set(executions[1:])


async def test_the_runs_of_another_namespace_or_server_are_left(project, later, tmp_path):
    namespace = uuid.uuid4().hex
    request = RegisterNamespaceRequest(namespace=namespace, workflow_execution_retention_period=timedelta(days=1))
    await project.runs.client.workflow_service.register_namespace(request)
    project.write(SIMPLE)
    with Temporal(tmp_path) as elsewhere:
        for address, name in ((project.address, namespace), (elsewhere.address, "default")):
            runs = Runs(await Client.connect(address, namespace=name, plugins=[ChainstayPlugin(project.settings)]))
            async with build_worker(runs.client, project.settings.task_queue):
                await (await runs.start("flow", LARGE, id="shared")).result()
    theirs = await keys(project)
    await (await project.runs.start("flow", LARGE, id="shared")).result()
    await forget(project, "shared")
    later()
    pruned = await prune(project)
    assert (pruned.runs, pruned.others) == (["shared"], 2)
    assert set(theirs) <= set(await keys(project))


async def test_the_command_leaves_no_empty_folders(project):
    await forget(project, (await project.run(SIMPLE)).id)
    folder = project.settings.home / "blobs" / "runs"
    for path in ("old/token", "new"):
        (folder / path).mkdir(parents=True)
    for path in ("old/token", "old"):
        os.utime(folder / path, (0, 0))
    assert len(json.loads(project.cli("prune", "--dry-run", "--json").stdout)["runs"]) == 1
    assert "Removed from" in project.cli("prune").stderr
    assert [path.name for path in folder.iterdir()] == ["new"]


async def test_an_id_that_temporal_has_deleted_starts_no_second_run_until_it_is_pruned(project, ledger, later):
    project.write(flow(ledger, each("add", "create")))
    name = project.settings.task_queue
    await (await project.runs.start("flow", {"rows": ids(1)}, id=name)).result()
    await forget(project, name)
    with pytest.raises(ChainstayError, match="prune"):
        await project.runs.start("flow", {"rows": ids(1)}, id=name)
    assert called(ledger, "create") == [0]
    later()
    await prune(project)
    await (await project.runs.start("flow", {"rows": ids(1)}, id=name)).result()
    assert called(ledger, "create") == [0, 0]


async def test_the_journal_of_a_sub_flow_under_a_key_stays_until_the_key_has_succeeded(project, ledger, later):
    ledger.fault(refuse="busy", where={"id": 1}, times=1)
    project.write(flow(ledger, each("add", "create", concurrency=1)), "inner")
    project.write(flow(None, {"id": "sub", "type": "flow", "flow": "inner", "rows": "{{ rows }}", "once": "k"}))
    later()
    for status in ("failed", "completed"):
        record = await project.run(None, rows=ids(3))
        children = [each.id async for each in project.runs.client.list_workflows() if each.parent_id == record.id]
        await forget(project, record.id, *children)
        await prune(project)
        assert (record.status, bool(await keys(project, "once-jobs"))) == (status, status == "failed")
    assert ((await project.run(None, rows=ids(3))).status, called(ledger, "create")) == ("completed", [0, 1, 2])
