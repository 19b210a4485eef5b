"""This build must replay the histories of its own format, and retry the runs of each. record_histories.py made them."""

import gzip
import json
from pathlib import Path

import pytest
from temporalio.client import WorkflowHistory
from temporalio.worker import Replayer

from chainstay.protocol.messages import Launch
from chainstay.settings import Settings
from chainstay.storage.launches import save_launch
from chainstay.worker import ChainstayPlugin
from chainstay.workflows.limiter import Limiter
from tests.support.flows import called

RELEASES = sorted(Path(__file__).with_name("histories").iterdir())


async def test_saved_histories_replay(tmp_path):
    paths = sorted(path for release in RELEASES for path in release.glob("*.json.gz"))

    async def histories():
        for path in paths:
            saved = json.loads(gzip.decompress(path.read_bytes()))
            yield WorkflowHistory.from_json(saved["id"], saved["history"])

    replayer = Replayer(workflows=[Limiter], plugins=[ChainstayPlugin(Settings(home=tmp_path))])
    results = await replayer.replay_workflows(histories(), raise_on_replay_failure=False)
    assert results.replay_failures == {}
    assert len(paths) > 15


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
async def test_a_saved_failed_run_is_retried_without_its_finished_writes(release, project, ledger):
    project.connections({"acme": ledger.connection(writes="allow")})
    runtime, blobs = project.runs.runtime, json.loads((release / "failed_run.blobs").read_text())
    for key, text in blobs.items():
        await runtime.blobs.put(key, text.encode())
    launch = Launch.model_validate_json(next(text for key, text in blobs.items() if key.endswith("launch-0")))
    launch.run.generation += 1
    await project.runs.client.execute_workflow(
        launch.run.flow,
        args=[None, await save_launch(runtime.blobs, launch)],
        id=launch.run.id,
        task_queue=project.settings.task_queue,
    )
    assert (await project.wait(launch.run.id)).output == {"done": 3}
    assert (called(ledger, "create"), called(ledger, "put")) == ([], [1, 2])
