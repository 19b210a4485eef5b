"""The examples in docs/python.md, run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.claude_server import FakeClaude

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


@pytest.fixture
def run(idle_project, ledger):
    project = idle_project
    for text, name in re.findall(r"```\w+\n(# (\S+)\n.*?)```", PAGE, re.S):
        (project.directory / name).write_text(text)
    (project.flows / "greet.json").write_text(re.search(r"```json\n(.*?)```", PAGE, re.S)[1])
    project.connections({"acme": ledger.connection()})

    def python(*arguments, env=None):
        env = os.environ | project.env | (env or {})
        done = subprocess.run(
            [sys.executable, *arguments], cwd=project.directory, env=env, capture_output=True, text=True, timeout=90
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return python


def test_starting_a_flow(run):
    assert run("start.py") == "waiting copy\n{'id': 8, 'note': 'item 7'}\n"


def test_calls_from_a_sandboxed_workflow(run):
    with FakeClaude(["A fine item."]) as claude:
        assert run("orders.py", env=claude.environment()) == "A fine item.\n"
    assert "item 7" in str(claude.requests[0]["messages"])


def test_a_custom_node(run):
    assert run("custom.py") == "ADA!!\n"


def test_the_test(run, ledger):
    assert "1 passed" in run("-m", "pytest", "-q", "test_copy.py")
    assert ledger.calls() == []


def test_importing_the_package_imports_nothing_heavy(run):
    assert run("-c", "import chainstay, sys; print({'temporalio', 'pydantic'} & set(sys.modules))") == "set()\n"
