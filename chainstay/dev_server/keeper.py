"""The detached process that owns the embedded server, and keeps it up for as long as any command uses it.

Everything rests on file locks in the server's folder, which the kernel frees however their holder ends:

- each command holds USERS shared;
- the keeper and its server hold OWNER, so that a database never has two servers;
- the keeper holds READY, which gives the ports, only while the server answers on them.

This file runs as a script without site-packages, to start quickly: import only the standard library here.
"""

import fcntl
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

HOST = "127.0.0.1"
USERS, OWNER, READY, LOG = "users.lock", "owner.lock", "ready.json", "server.log"
RETENTION_DAYS = 30
LINGER_SECONDS = 3.0
BOOT_SECONDS = 60.0
BOOT_ATTEMPTS = 4

TUNING: dict[str, object] = {
    "frontend.enableServerVersionCheck": False,
    # By default each activity waits 100 ms for its queue to be read, and no timer or retry fires within a second.
    "history.transferProcessorMaxPollRPS": 2000,
    "history.timerProcessorMaxPollRPS": 2000,
    "history.timerProcessorMaxTimeShift": "10ms",
    "system.enableActivityEagerExecution": True,
    "system.enableEagerWorkflowStart": True,
    "matching.numTaskqueueReadPartitions": 1,
    "matching.numTaskqueueWritePartitions": 1,
    # A stalled worker's open polls each swallow a task until they expire, by default after a minute.
    "matching.longPollExpirationInterval": "8s",
    # Retrying a run uses its id again at once.
    "history.workflowIdReuseMinimalInterval": "0s",
    # These limits protect a cluster's tenants from each other, and here there is one.
    **dict.fromkeys(
        (
            "frontend.rps",
            "frontend.namespaceRPS",
            "frontend.namespaceRPS.visibility",
            "frontend.namespaceCount",
            "frontend.persistenceMaxQPS",
            "history.rps",
            "history.persistenceMaxQPS",
            "matching.rps",
            "matching.persistenceMaxQPS",
        ),
        100_000,
    ),
}


def server_arguments(database: Path, port: int, *, ui_port: int | None = None) -> list[str]:
    """The arguments to `temporal` for a tuned server on loopback. It has a web UI only when given a port for one."""
    arguments = ["server", "start-dev", "--ip", HOST, "--port", str(port)]
    arguments += ["--db-filename", str(database), "--sqlite-pragma", "journal_mode=WAL"]
    arguments += ["--ui-port", str(ui_port)] if ui_port else ["--headless"]
    for key, value in TUNING.items():
        arguments += ["--dynamic-config-value", f"{key}={json.dumps(value)}"]
    return arguments


def open_private(path: Path) -> IO[str]:
    """Opens a file for appending, creating it for its owner alone."""
    return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "a")


def try_lock(file: IO[str], kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def last_server(folder: Path) -> tuple[dict[str, int], bool]:
    """The `port`, `ui_port` and `pid` of the latest server, and whether it is still up."""
    try:
        with (folder / READY).open() as file:
            return json.load(file), not try_lock(file, fcntl.LOCK_SH)
    except (FileNotFoundError, ValueError):  # a power cut can leave the file empty
        return {}, False


def _free_ports(*wishes: int) -> list[int]:
    """Distinct ports: each one wished for if it is free, and otherwise any."""
    with ExitStack() as held:
        ports = []
        for wish in wishes:
            probe = held.enter_context(socket.socket())
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                # macOS would let us bind loopback in front of a server that listens on every interface.
                with socket.socket() as wide:
                    wide.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    wide.bind(("", wish))
                probe.bind((HOST, wish))
            except (OSError, OverflowError):
                probe.bind((HOST, 0))
            ports.append(probe.getsockname()[1])
        return ports


def _accepts(http_port: int, method: str, path: str, body: dict[str, Any] | None = None) -> bool:
    """Whether the server's HTTP API carries out a request about the default namespace."""
    from http.client import HTTPConnection, HTTPException

    with suppress(OSError, HTTPException), closing(HTTPConnection(HOST, http_port, timeout=5)) as connection:
        connection.request(method, f"/api/v1/namespaces/default{path}", json.dumps(body) if body else None)
        return connection.getresponse().status == 200
    return False


class Keeper:
    def __init__(self, binary: str, folder: Path, port: int, owner_lock: int) -> None:
        self.binary, self.folder, self.owner_lock = binary, folder, owner_lock
        self.database = folder / "temporal.db"
        # Commands that outlived the last keeper are still calling its ports.
        last, _ = last_server(folder)
        self.port = last.get("port", port)
        self.ui_port = last.get("ui_port", port and port + 1000)
        self.users = open_private(folder / USERS)
        self.last_used = time.monotonic()

    def run(self) -> None:
        self._create_database()
        while True:
            server = self._boot()
            with self._announce(server):
                while server.poll() is None:
                    self._exit_if_unused(server)
                    time.sleep(0.05)

    def _create_database(self) -> None:
        # Temporal takes any file that exists for a whole database, even one whose creation was cut short.
        unfinished = self.folder / "creating"
        if self.database.exists() and not unfinished.exists():
            return
        unfinished.touch()
        for part in self.folder.glob(f"{self.database.name}*"):
            part.unlink()
        retention = {"config": {"workflowExecutionRetentionTtl": f"{RETENTION_DAYS * 86400}s"}}
        port, http_port = _free_ports(0, 0)
        server = self._launch(port, None, http_port)
        if not self._await(server, partial(_accepts, http_port, "POST", "/update", retention)):
            sys.exit(1)
        # This server has cached the default of one day, and would apply it to the first runs. So it serves none.
        _stop(server)
        unfinished.unlink()

    def _boot(self) -> subprocess.Popen[bytes]:
        # Another program can take a port between our look and the server's bind.
        for _ in range(BOOT_ATTEMPTS):
            port, ui_port, http_port = _free_ports(self.port, self.ui_port, 0)
            server = self._launch(port, ui_port, http_port)
            if self._await(server, partial(_accepts, http_port, "GET", "")):
                self.port, self.ui_port = port, ui_port
                return server
        sys.exit(1)

    def _launch(self, port: int, ui_port: int | None, http_port: int) -> subprocess.Popen[bytes]:
        arguments = server_arguments(self.database, port, ui_port=ui_port)
        return subprocess.Popen([self.binary, *arguments, "--http-port", str(http_port)], pass_fds=[self.owner_lock])

    def _await(self, server: subprocess.Popen[bytes], ready: Callable[[], bool]) -> bool:
        """Whether the server became ready before it ended."""
        deadline = time.monotonic() + BOOT_SECONDS
        while server.poll() is None:
            if ready():
                return True
            if time.monotonic() > deadline:
                sys.exit(f"It gave no answer in {BOOT_SECONDS:.0f} s")
            self._exit_if_unused(server)
            time.sleep(0.005)
        return False

    def _announce(self, server: subprocess.Popen[bytes]) -> IO[str]:
        draft = self.folder / f"{READY}.new"
        file = draft.open("w")
        json.dump({"port": self.port, "ui_port": self.ui_port, "pid": server.pid}, file)
        file.flush()
        fcntl.flock(file, fcntl.LOCK_EX)
        draft.rename(self.folder / READY)
        return file

    def _exit_if_unused(self, server: subprocess.Popen[bytes]) -> None:
        if not try_lock(self.users):
            self.last_used = time.monotonic()
        elif time.monotonic() - self.last_used < LINGER_SECONDS:
            fcntl.flock(self.users, fcntl.LOCK_UN)
        else:
            # USERS stays locked until we are gone, so that no command joins a server that is going down.
            _stop(server)
            sys.exit(0)


def _stop(server: subprocess.Popen[bytes]) -> None:
    # Whatever it acknowledged is on disk, and asking politely takes a second longer.
    server.kill()
    server.wait()


if __name__ == "__main__":
    # However the keeper ends, this pipe closes and the shell kills their process group, the server included.
    # It is a bare descriptor because Python would close a file object early, and lose us our exit status.
    watched, _ = os.pipe()
    guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=watched)
    Keeper(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])).run()
