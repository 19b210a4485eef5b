"""A flow's state: a cursor neither skips nor loses items."""

import asyncio
import json
import random

import pytest

from chainstay.errors import ChainstayError
from chainstay.storage import flow_state
from tests.support.flows import called, create, each, flow, ids, sub_flow, value

NEW = value("new", items="{{ input.all | selectattr('id', 'gt', state.cursor | default(0)) | list }}")
CURSOR = {"cursor": "{{ steps.new['items'] | map(attribute='id') | max | default(none) }}"}
APPROVAL = {"id": "ok", "type": "approval", "message": "?", "when": "input.slow | default(false)"}


def nightly(ledger, *more, **fields):
    return flow(ledger, NEW, each("copy", "create", over="steps.new['items']", **fields), *more, remember=CURSOR)


def upto(last, **more):
    return {"all": [{"id": number} for number in range(1, last + 1)], **more}


async def state_of(project, name="flow"):
    return (await flow_state.read(project.runs.runtime.blobs, name)).values


async def test_each_run_handles_only_what_is_new_and_an_empty_night_keeps_the_cursor(project, ledger):
    project.write(nightly(ledger))
    counts = [(await project.run(None, upto(last))).output["succeeded"] for last in (0, 2, 2, 5)]
    assert (counts, called(ledger, "create")) == ([0, 2, 0, 3], [1, 2, 3, 4, 5])
    assert await state_of(project) == {"cursor": 5}


@pytest.mark.parametrize("goes_on", [True, False])
async def test_a_failed_row_holds_the_cursor_until_a_retry_mends_it(project, ledger, goes_on):
    ledger.fault(error="busy", tool="create", where={"id": 2}, times=1)
    record = await project.run(nightly(ledger, continue_on_error=goes_on), upto(3))
    assert await state_of(project) == {}
    assert ["stored nothing, since copy" in note for note in record.notes] == [True] * goes_on
    record = await project.retry(record.id)
    assert (record.notes, await state_of(project)) == ([], {"cursor": 3})


async def test_a_single_call_that_failed_holds_it_unless_a_catcher_recovers(project, ledger):
    fails = {"id": "bad", "type": "fail", "message": "no"}
    await project.run(nightly(ledger, fails | {"continue_on_error": True}), upto(1))
    await project.run(nightly(ledger, fails, value("tell") | {"catches": ["bad"]}), upto(1))
    assert await state_of(project) == {}
    await project.run(nightly(ledger, fails, value("instead") | {"catches": ["bad"], "recover": True}), upto(1))
    assert await state_of(project) == {"cursor": 1}


async def test_a_row_that_a_person_rejected_does_not_hold_it(project):
    review = {"id": "ok", "type": "approval", "message": "?", "for_each": "{{ rows }}"}
    record = await project.run(flow(None, review, remember={"seen": "{{ rows | length }}"}), rows=ids(2))
    await project.decide(record.id, "deny")
    assert await state_of(project) == {"seen": 2}


async def test_a_dry_run_a_cancelled_run_and_a_broken_output_store_nothing(project, ledger):
    assert (await project.run(nightly(ledger), upto(2), dry_run=True)).status == "completed"
    assert (await project.run(nightly(ledger) | {"output": "{{ input.nothing }}"}, upto(2))).status == "failed"
    record = await project.run(nightly(ledger, APPROVAL), upto(2, slow=True))
    await project.runs.get(record.id).cancel()
    await project.wait(record.id, for_people=True)
    assert await state_of(project) == {}


async def test_an_older_run_that_ends_late_does_not_move_it_back(project, ledger):
    older = await project.run(nightly(ledger, APPROVAL, once="{{ row.id }}"), upto(2, slow=True))
    await project.run(None, upto(5))
    assert (await project.decide(older.id, "approve")).status == "completed"
    assert (await state_of(project), called(ledger, "create")) == ({"cursor": 5}, [1, 2, 3, 4, 5])


async def test_a_retry_sees_the_state_that_its_run_began_with(project, ledger):
    ledger.fault(error="busy", tool="create", times=1)
    steps = create("write", 1), value("saw", n="{{ state.n }}")
    failed = await project.run(flow(ledger, *steps, remember={"n": "{{ input.n }}"}), {"n": 1})
    await project.run(None, {"n": 2})
    assert ((await project.retry(failed.id)).output, await state_of(project)) == ({"n": None}, {"n": 2})


async def test_a_sub_flows_cursor_moves_only_when_the_outermost_run_completes(project, ledger):
    project.write(flow(None, NEW, remember=CURSOR), "list")
    ledger.fault(error="busy", tool="create", times=1)
    steps = sub_flow("sub", "list", input="{{ input }}"), each("copy", "create", over="steps.sub.result['items']")
    record = await project.run(flow(ledger, *steps), upto(2))
    assert (record.status, await state_of(project, "list")) == ("failed", {})
    await project.retry(record.id)
    assert await state_of(project, "list") == {"cursor": 2}


@pytest.mark.parametrize(
    ("written", "code"),
    [("{{ input.nothing }}", "template"), ("{{ 'x' * 2000000 }}", "too_large"), ("${A_TOKEN}", "blocked")],
)
async def test_what_cannot_be_remembered_fails_the_run(project, monkeypatch, written, code):
    monkeypatch.setenv("A_TOKEN", "a-credential-0123456789")
    record = await project.run(flow(None, value("a"), remember={"good": 1, "bad": written}))
    assert (record.error.code, await state_of(project)) == (code, {})


async def test_a_misspelt_name_is_refused(project):
    project.write(flow(None, value("a", n="{{ state.cursr | default(0) }}"), remember={"cursor": 1}))
    with pytest.raises(ChainstayError, match=r"has no 'cursr'.*cursor"):
        project.runs.runtime.catalog.named("flow")


async def test_the_command_shows_sets_and_clears_it(project, ledger):
    async def state(*arguments):
        done = await asyncio.to_thread(project.cli, "state", *arguments)
        return json.loads(done.stdout) if done.returncode == 0 else done.stderr

    older = await project.run(nightly(ledger, APPROVAL), upto(1, slow=True))
    assert await state("flow", "--set", "cursor=3") == {"cursor": 3}
    await project.decide(older.id, "approve")
    await project.run(None, upto(4))
    assert (await state("flow"), called(ledger, "create")) == ({"cursor": 4}, [1, 4])
    assert "no 'cursr'" in await state("flow", "--set", "cursr=1")
    assert "no flow 'flw'" in await state("flw")
    assert await state("flow", "--clear") == {}


async def test_writers_in_any_order_leave_the_newest_of_each_name_and_few_blobs(project):
    blobs, chance = project.runs.runtime.blobs, random.Random(1)
    changes = [
        flow_state.Change(
            flow="f", order=order, values=dict.fromkeys(chance.sample("abc", chance.randint(1, 2)), order)
        )
        for order in range(1, 60)
    ]
    newest = {name: order for change in changes for name, order in change.values.items()}
    chance.shuffle(changes)
    await asyncio.gather(*(flow_state.write(blobs, change) for change in changes))
    assert await state_of(project, "f") == newest and len(await blobs.keys("state")) <= 3
