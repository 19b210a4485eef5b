"""A command's hold on the embedded Temporal server, which all the commands that use one home share."""

import fcntl
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple, Self

from chainstay.dev_server import keeper
from chainstay.dev_server.binary import temporal_binary
from chainstay.dev_server.keeper import last_server, open_private, server_arguments, try_lock
from chainstay.errors import ChainstayError

__all__ = ["EmbeddedServer", "ServerAddress", "server_arguments"]

DEFAULT_PORT = 7233


class ServerAddress(NamedTuple):
    address: str
    ui_url: str
    pid: int


class EmbeddedServer:
    """Keeps the server up from `start` until `release` or the end of this process.

    It listens on `port` if that is free, with its web UI 1000 above. Port 0 means any.
    """

    def __init__(self, home: Path, say: Callable[[str], None], *, port: int = DEFAULT_PORT) -> None:
        self._folder = home.absolute() / "temporal"
        self._say = say
        self._port = port
        self._hold: IO[str] | None = None
        self._keeper: subprocess.Popen[bytes] | None = None
        self._released = threading.Event()

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def start(self) -> None:
        """Joins the running server or begins to start one, without waiting for it."""
        if self._hold:
            return
        try:
            self._hold = self._join()
            self._ensure_keeper()
        except OSError as error:
            self.release()
            raise ChainstayError(
                "invalid_input",
                f"Cannot keep Temporal's files in {self._folder}: {error.strerror}. "
                "Set CHAINSTAY_HOME to a folder of your own.",
            ) from error
        except BaseException:
            self.release()
            raise
        self._released = threading.Event()
        threading.Thread(target=self._watch, args=[self._released], name="temporal-watch", daemon=True).start()

    def wait(self) -> ServerAddress:
        """Blocks until the server takes connections and its default namespace is usable."""
        self.start()
        deadline = time.monotonic() + 2 * keeper.BOOT_SECONDS
        while True:
            server, up = last_server(self._folder)
            if up:
                break
            if self._gave_up() or time.monotonic() > deadline:
                raise self._failure()
            time.sleep(0.005)
        return ServerAddress(
            f"{keeper.HOST}:{server['port']}", f"http://{keeper.HOST}:{server['ui_port']}", server["pid"]
        )

    def announce(self) -> None:
        """Says where the server is, once it is up."""
        found = self.wait()
        self._say(f"Temporal is at {found.address}, with its web UI at {found.ui_url}")
        if self._port and found.address != f"{keeper.HOST}:{self._port}":
            self._say(
                f"Port {self._port} was taken. If that is a Temporal server that you would rather use, "
                f"set TEMPORAL_ADDRESS={keeper.HOST}:{self._port}"
            )

    def release(self) -> None:
        """Lets go. The server stops a few seconds after its last user does."""
        self._released.set()
        if self._hold:
            self._hold.close()
        self._hold = self._keeper = None

    def _join(self) -> IO[str]:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
        hold = open_private(self._folder / keeper.USERS)
        if try_lock(hold) and not last_server(self._folder)[1]:
            # Nobody is calling the last server's ports, so the next one is free to choose.
            (self._folder / keeper.READY).unlink(missing_ok=True)
        fcntl.flock(hold, fcntl.LOCK_SH)
        return hold

    def _ensure_keeper(self) -> None:
        if last_server(self._folder)[1]:
            return
        binary = temporal_binary(self._say)
        with open_private(self._folder / keeper.OWNER) as owner:
            if not try_lock(owner):
                return
            arguments = [str(each) for each in (binary, self._folder, self._port, owner.fileno())]
            with open_private(self._folder / keeper.LOG) as log:
                log.truncate(0)
                self._keeper = process = subprocess.Popen(
                    [sys.executable, "-I", "-S", keeper.__file__, *arguments],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    pass_fds=[owner.fileno()],
                    cwd=self._folder,
                    env={name: value for name, value in os.environ.items() if not name.startswith("TEMPORAL_")},
                    umask=0o077,
                    start_new_session=True,
                )
        threading.Thread(target=process.wait, name="temporal-reaper", daemon=True).start()

    def _watch(self, released: threading.Event) -> None:
        """Replaces a keeper that was killed, or that was on its way out when we joined."""
        while not released.wait(0.2) and not self._gave_up():
            with suppress(OSError, ChainstayError):
                self._ensure_keeper()

    def _gave_up(self) -> bool:
        """Whether our keeper found that the server will not start. One that was killed has a negative status."""
        process = self._keeper
        return process is not None and (process.returncode or 0) > 0

    def _failure(self) -> ChainstayError:
        log = self._folder / keeper.LOG
        lines = log.read_text(errors="replace").strip().splitlines() or ["it printed nothing"]
        cause = next((line for line in reversed(lines) if line.startswith("Error")), lines[-1])
        return ChainstayError(
            "connection",
            f"The embedded Temporal server did not start: {cause[:400].rstrip('.')}. Its log is {log}. "
            "To use another server, set TEMPORAL_ADDRESS.",
        )
