"""Runs commands as a user does: in this process where that will do, and at a real terminal where it matters."""

import json
import os
import pty
import re
import select
import time
from dataclasses import dataclass

import pytest

from chainstay.cli.main import main
from tests.support.project import Project


@dataclass
class Said:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Shell(Project):
    """`shell("run", path)` saves the two seconds that a new process spends on imports."""

    def __init__(self, directory, address, capfd):
        super().__init__(directory, address)
        self._capfd = capfd
        self.id = f"run-{os.urandom(4).hex()}"

    def __call__(self, *arguments, status=0):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        said = Said(ended.value.code or 0, *self._capfd.readouterr())
        assert said.status == status, said.err
        return said

    def table(self, *ids):
        path = self.directory / "rows.csv"
        path.write_text("".join(f"{each}\n" for each in ["id", *ids]))
        return path


@pytest.fixture
def shell(tmp_path, temporal, monkeypatch, capfd):
    found = Shell(tmp_path, temporal.address, capfd)
    monkeypatch.chdir(tmp_path)
    for name, value in found.env.items():
        monkeypatch.setenv(name, value)
    yield found
    found.close()


class Terminal:
    """A command whose input and standard error are a pseudo-terminal."""

    def __init__(self, project, *arguments):
        self._ours, theirs = pty.openpty()
        self.process = project.spawn(*arguments, env={"TERM": "xterm", "COLUMNS": "120"}, stdin=theirs, stderr=theirs)
        os.close(theirs)
        self.raw = b""
        self._read_to = 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._ours)

    def expect(self, pattern, timeout=60):
        deadline = time.monotonic() + timeout
        while True:
            screen = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", self.raw.decode(errors="replace"))
            if found := re.compile(pattern).search(screen, self._read_to):
                self._read_to = found.end()
                return
            assert time.monotonic() < deadline, screen
            if select.select([self._ours], [], [], 0.1)[0]:
                self.raw += os.read(self._ours, 65536)

    def reply(self, pattern, line):
        self.expect(pattern)
        os.write(self._ours, f"{line}\n".encode())
