"""PyPI's MCP servers, installed on first use into environments of their own, with the `mcp` that they ask for."""

import fcntl
import subprocess
import venv
from functools import cache
from pathlib import Path

PINNED = {
    "servers": ["mcp-server-git==2026.10.19", "mcp-server-time==2026.10.19", "mcp==2.4.1"],
    "sqlite": ["mcp-server-sqlite==2025.4.25", "mcp==1.9.4", "pydantic==2.11.7"],  # It is written for the first SDK.
    "fastmcp": ["fastmcp-tasks==4.2.10", "mcp==2.4.1"],
}


@cache
def program(name, environment="servers"):
    root, pinned = Path(__file__).parents[1] / f".{environment}_cache", PINNED[environment]
    stamp = root / ".installed"
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != str([root, *pinned]):
            venv.create(root, clear=True, with_pip=True, symlinks=True)
            subprocess.run([root / "bin" / "python", "-m", "pip", "install", "--quiet", *pinned], check=True)
            stamp.write_text(str([root, *pinned]))
    return str(root / "bin" / name)
