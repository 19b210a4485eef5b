"""PyPI's MCP servers, installed on first use into an environment of their own, with the `mcp` that they ask for."""

import fcntl
import subprocess
import venv
from functools import cache
from pathlib import Path

PINNED = ["mcp-server-git==2026.10.19", "mcp-server-time==2026.10.19", "mcp==2.4.1"]
ROOT = Path(__file__).parents[1] / ".servers_cache"


@cache
def program(name):
    stamp = ROOT / ".installed"
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != str([ROOT, *PINNED]):
            venv.create(ROOT, clear=True, with_pip=True, symlinks=True)
            subprocess.run([ROOT / "bin" / "python", "-m", "pip", "install", "--quiet", *PINNED], check=True)
            stamp.write_text(str([ROOT, *PINNED]))
    return str(ROOT / "bin" / name)
