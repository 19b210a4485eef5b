"""The code of an earlier release, from this repository's history, so that tests can have it write real data."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

FORMAT_1 = "dcb3efc"


def released(commit, directory):
    """The variables under which `python -m chainstay` is that commit's."""
    archive = subprocess.run(
        ["git", "archive", commit, "chainstay"], cwd=Path(__file__).parents[2], capture_output=True
    )
    assert archive.returncode == 0, f"The upgrade tests need the repository's history: {archive.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory, filter="data")
    env = {"PYTHONPATH": str(directory)}
    where = [sys.executable, "-P", "-c", "import chainstay; print(chainstay.__file__)"]
    assert subprocess.check_output(where, env=env, text=True).startswith(str(directory))
    return env
