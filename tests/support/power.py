"""Imitates a power cut: each file that no process has synced is left empty, as ext4 leaves a new file.

`python power.py LOG ARGUMENTS` is `chainstay ARGUMENTS`, noting in LOG what it syncs.
"""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path

WRITE_BACK_SECONDS = 30


def _identity(found):
    return f"{found.st_ino}-{found.st_mtime_ns}"


def noting(log):
    """Gives a function to take the place of `os.fsync`."""
    descriptor, fsync = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), os.fsync

    def noted(file):
        fsync(file)
        os.write(descriptor, f"{_identity(os.fstat(file))}\n".encode())

    return noted


def cut(folder, log):
    """Gives how many files it has emptied. End the processes first."""
    synced, since, emptied = set(Path(log).read_text().split()), time.time() - WRITE_BACK_SECONDS, 0
    for parent, _, names in os.walk(folder):
        with suppress(FileNotFoundError):
            for path in (Path(parent, name) for name in names if Path(parent).stat().st_mtime > since):
                found = path.stat()
                if "#" not in path.name and found.st_size and found.st_mtime > since and _identity(found) not in synced:
                    os.truncate(path, 0)
                    emptied += 1
    return emptied


if __name__ == "__main__":
    from chainstay.cli.main import main

    os.fsync = noting(sys.argv[1])
    main(sys.argv[2:])
