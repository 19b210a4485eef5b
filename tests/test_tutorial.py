"""docs/tutorial.md, followed from top to bottom in a shell. In an output that it shows, `...` stands for any text."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from chainstay.clients.tables import read_rows
from chainstay.errors import ChainstayError
from chainstay.formats.loading import read_flow
from chainstay.nodes import NODES
from chainstay.templates.render import condition

PAGE = (Path(__file__).parents[1] / "docs/tutorial.md").read_text()
BLOCKS = re.findall(r"(?:Save this as `(\S+)`:\n\n)?```(\w+)\n(.*?)```", PAGE, re.DOTALL)
WAITS = {"chainstay run orders.yaml --rows orders.csv --id monday"}


def as_pattern(shown):
    lines = (
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + r"\n"
        for line in shown.splitlines()
    )
    return "".join(lines)


@pytest.mark.timeout(600)  # It installs the server.
def test_the_tutorial_does_what_it_shows(idle_project):
    folder = idle_project.directory / "orders"
    folder.mkdir()
    # The tests' own environment stands in for the one block that is not run, which installs Chainstay.
    assert [kind for name, kind, _ in BLOCKS if not name and kind != "console"] == ["sh"]
    env = os.environ | idle_project.env | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    for name, _, text in BLOCKS:
        if name:
            (folder / name).write_text(text)
        for command, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", text, re.MULTILINE):
            done = subprocess.run(command, shell=True, cwd=folder, env=env, text=True, **streams)
            assert done.returncode == (3 if command in WAITS else 0), f"$ {command}\n{done.stdout}"
            assert re.fullmatch(as_pattern(shown), done.stdout), f"$ {command}\n{done.stdout}"

    with closing(sqlite3.connect(folder / "shop.db")) as database:
        assert database.execute("SELECT * FROM orders ORDER BY id").fetchall() == [
            (1001, "Ada Byron", 1250),
            (1002, "Sean O'Brien", 80.5),
            (1003, "Zoë Müller", 45),
            (1004, "Li Wei", 310),
        ]
    saved = [(row["_success"], bool(row["_error"])) for row in read_rows(folder / "saved.xlsx")]
    assert saved == [(True, False), (True, False), (False, True), (True, False)]
    assert [row["total"] for row in read_rows(folder / "totals.xlsx")] == [1295, 390.5]


def test_its_confirm_takes_no_error_for_an_answer(tmp_path):
    path = tmp_path / "orders.yaml"
    path.write_text(next(text for name, _, text in BLOCKS if name == path.name))
    found = read_flow(path, NODES).checked().steps[0].confirm.found
    assert [condition(found, {"text": text}) for text in ("[]", "[{'id': 1001}]")] == [False, True]
    with pytest.raises(ChainstayError):
        condition(found, {"text": "Database error: database is locked"})
