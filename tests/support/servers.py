"""Starting, breaking and inspecting the servers that tests talk to."""

import itertools
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from chainstay.clients.mcp.endpoint import Endpoint

_turns = itertools.count(os.getpid() * 37)


def free_port():
    """Below the ports that outgoing connections take, and apart from those of the other test processes."""
    first = 20_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]) % 10 * 1000
    while True:
        with suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", first + next(_turns) % 1000))
            return probe.getsockname()[1]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class HttpProcess:
    """A program that listens on the loopback port in its PORT variable. It keeps the port over a restart."""

    def __init__(self, command, path):
        self.command = command
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}{path}"
        self.process = None

    def start(self):
        with tempfile.TemporaryFile() as log:
            env = os.environ | {"PORT": str(self.port)}
            self.process = subprocess.Popen(self.command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            deadline = time.monotonic() + 60
            while self.process.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                    return self
                time.sleep(0.02)
            self.kill()
            log.seek(0)
            raise RuntimeError(f"{self.command} did not start:\n{log.read().decode()}")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def stop(self):
        self.kill()

    def restart(self):
        self.kill()
        self.start()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Ledger(HttpProcess):
    """A real MCP server that records every call before it answers. ledger_server.py lists its tools.

        with Ledger(tmp_path, "streamable_http") as server:    # or "sse", "stdio"
            server.connection()                                 # for a flow file; .endpoint() for the pool
            server.fault(status=429, retry_after=2, tool="create", where={"id": 3}, times=1)
            server.wait_for(1, "create")
            assert [call["arguments"] for call in server.calls("create")] == [{"id": 3}]

    It speaks the stateless protocol too unless `handshake` is set; `token` makes it require that bearer token, and
    `json_replies` answers without event streams. Over HTTP it has `.url`; over stdio the client runs `.command`, and
    `kill` ends every process started so far. The ledger and the faults outlast `restart`.

    A fault applies to calls of `tool` whose arguments include `where` (by default, all), `times` times (always):

        status=503, retry_after=, body=   answer with that HTTP status; the tool does not run unless `ran=True`
        hold=True                         record the call, and hold its reply until `clear_faults()`
        exit=True                         record the call, and exit
        error="text"                      record the call, and answer with isError
        refuse="text", flagged=False      answer with that text, with isError unless told not to; the tool does not run
        rpc_error=-32602, message="text"  answer with a JSON-RPC error
        garble=True                       record the call, and answer with broken JSON (stdio and streamable HTTP)
        linger=True                       answer, and leave the event stream open
        rename={"id": "key"}              list `tool` with its arguments renamed
        add_tool="name"                   list one more read-only tool, which returns its arguments
    """

    def __init__(self, directory, transport="streamable_http", *, handshake=False, token=None, json_replies=False):
        Path(directory).mkdir(parents=True, exist_ok=True)
        self.directory = Path(tempfile.mkdtemp(prefix="ledger-", dir=directory))
        self.transport = transport
        self.token = token
        command = [
            sys.executable,
            "-P",
            str(Path(__file__).with_name("ledger_server.py")),
            str(self.directory),
            transport,
        ]
        command += ["--handshake"] * handshake + ["--json"] * json_replies + ([f"--token={token}"] if token else [])
        super().__init__(command, "/sse" if transport == "sse" else "/mcp")
        self._faults = []
        self._next_fault = 0

    def start(self):
        return self if self.transport == "stdio" else super().start()

    def kill(self):
        super().kill()
        for pid in self.pids() if self.transport == "stdio" else ():
            with suppress(psutil.Error):
                process = psutil.Process(pid)
                if str(self.directory) in process.cmdline():
                    process.kill()

    def connection(self, **fields):
        """The entry for a flow's `connections`."""
        if self.transport == "stdio":
            return {"command": self.command[0], "args": self.command[1:], **fields}
        return {"url": self.url, "transport": self.transport, **({"token": self.token} if self.token else {}), **fields}

    def endpoint(self, name="ledger", **fields):
        if self.transport == "stdio":
            return Endpoint(name, "stdio", command=self.command[0], args=tuple(self.command[1:]), **fields)
        headers = (("Authorization", f"Bearer {self.token}"),) if self.token else ()
        return Endpoint(name, self.transport, **{"url": self.url, "headers": headers, **fields})

    def calls(self, tool=None):
        """The calls that ran: `tool`, `arguments`, `meta`, `session`, `pid`, `time`, `in_flight`, and `port`."""
        return [each for each in self.events("call") if tool in (None, each["tool"])]

    def events(self, kind):
        """Ledger lines of one kind: `start`, `list`, `call`, `refused` (by a status fault) or `cancelled`."""
        path = self.directory / "ledger.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [each for each in map(json.loads, lines) if each["event"] == kind]

    def pids(self):
        return [each["pid"] for each in self.events("start")]

    def wait_for(self, count, tool=None, timeout=60):
        """Blocks until that many calls are recorded."""
        deadline = time.monotonic() + timeout
        while len(calls := self.calls(tool)) < count:
            assert time.monotonic() < deadline, f"only {len(calls)} of {count} calls arrived"
            time.sleep(0.02)
        return calls

    def fault(self, **fault):
        self._next_fault += 1
        self._write_faults([*self._faults, {"key": self._next_fault, **fault}])

    def clear_faults(self):
        self._write_faults([])

    def _write_faults(self, faults):
        self._faults = faults
        draft = self.directory / "faults.new"
        draft.write_text(json.dumps(faults))
        draft.replace(self.directory / "faults.json")
