"""flows/files.yaml and flows/everything.yaml, unchanged, from `chainstay run` and from the stock Temporal CLI."""

import asyncio
import json
import shutil
import socket
import uuid
from pathlib import Path

import pytest

from tests.support import npm


@pytest.fixture
def example(idle_project, temporal, monkeypatch):
    npm.install()
    (idle_project.directory / "node_modules").symlink_to(npm.MODULES)  # npx looks here before it downloads.
    monkeypatch.chdir(idle_project.directory)

    async def run(how, name, **given):
        path = shutil.copy(Path(__file__).parents[2] / "flows" / f"{name}.yaml", idle_project.flows)
        if how == "run":
            done = idle_project.cli("run", path, "--input", json.dumps(given))
            assert done.returncode == 0, done.stderr
            return json.loads(done.stdout)
        start = ("--task-queue", idle_project.settings.task_queue, "--type", name, "--input", json.dumps(given))
        async with idle_project.worker():
            done = await asyncio.to_thread(
                temporal.cli, "workflow", "execute", *start, "--workflow-id", uuid.uuid4().hex, "--output", "json"
            )
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads(done.stdout)["result"]

    return run


@pytest.mark.parametrize("how", ["run", "temporal"])
async def test_files(example, idle_project, how):
    folder = idle_project.directory
    for name, text in {"a.md": "one {{ two }}", "b é.md": "1 2\n3 4 5", "empty.md": "", "c.txt": "no"}.items():
        (folder / name).write_text(text)
    assert (await example(how, "files"))[0] == {"name": "b é.md", "words": 5}
    assert (folder / "word-counts.txt").read_text() == "5\tb é.md\n4\ta.md\n0\tempty.md\n"


@pytest.mark.parametrize("how", ["run", "temporal"])
async def test_everything(example, monkeypatch, how):
    with npm.everything() as http, npm.everything("sse") as sse:
        monkeypatch.setenv("EVERYTHING_HTTP_URL", http.url)
        monkeypatch.setenv("EVERYTHING_SSE_URL", sse.url)
        said = "The sum of 20 and 3 is 23."
        assert await example(how, "everything", a=20) == {
            "stdio": said,
            "http": f"Echo: {said}",
            "sse": f"Echo: {said}",
        }


async def test_everything_says_which_servers_are_not_running(example, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for name in ("HTTP", "SSE"):
            monkeypatch.setenv(f"EVERYTHING_{name}_URL", f"http://127.0.0.1:{closed.getsockname()[1]}/")
        output = await example("temporal", "everything")
    assert [text[:11] for text in (output["stdio"], output["http"], output["sse"])] == [
        "The sum of ",
        *["Not running"] * 2,
    ]
