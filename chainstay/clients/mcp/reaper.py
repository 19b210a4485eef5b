"""A script that ends a stdio server and all that it started, once the worker has closed it or died.

Its argument is the server's process id. Its standard output is the last open end of the server's standard input, so
the server is still there to show which processes are its own, even those that left its process group.
"""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil


def reap(server: int) -> None:
    groups = {server}
    with suppress(psutil.Error):
        for child in psutil.Process(server).children(recursive=True):
            with suppress(OSError):
                groups.add(os.getpgid(child.pid))
    os.close(1)
    for patience, number in ((1.0, signal.SIGTERM), (2.0, signal.SIGKILL)):
        deadline = time.monotonic() + patience
        while (groups := _signal(groups, 0)) and time.monotonic() < deadline:
            time.sleep(0.02)
        groups = _signal(groups, number)


def _signal(groups: set[int], number: int) -> set[int]:
    """Returns the groups that still exist."""
    reached = set()
    for group in groups:
        with suppress(OSError):
            os.killpg(group, number)
            reached.add(group)
    return reached


if __name__ == "__main__":
    reap(int(sys.argv[1]))
