"""npm's MCP servers, installed into tests/npm on first use, along with the Node that runs them."""

import fcntl
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from tests.support.servers import HttpProcess

ROOT = Path(__file__).parents[1] / "npm"
MODULES = ROOT / "node_modules"


@cache
def install():
    manifest, stamp = ROOT / "package.json", MODULES / ".installed"
    with (ROOT / "loopback.cjs").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_text() != manifest.read_text():
            subprocess.run(["npm", "install", "--no-package-lock", "--no-audit", "--no-fund"], cwd=ROOT, check=True)
            stamp.write_text(manifest.read_text())


def command(package, *args):
    """The command line of a program from @modelcontextprotocol, as a list."""
    install()
    script = MODULES / "@modelcontextprotocol" / package / "dist" / "index.js"
    return [str(each) for each in (MODULES / ".bin" / "node", "-r", ROOT / "loopback.cjs", script, *args)]


def everything_command():
    return command("server-everything", "stdio")


def filesystem_command(directory):
    return command("server-filesystem", directory)


def memory_command():
    """Set MEMORY_FILE_PATH in the connection's `env`."""
    return command("server-memory")


@contextmanager
def everything(transport="streamable_http"):
    """server-everything over `streamable_http` or `sse`: gives `.url`, `.kill()` and `.restart()`."""
    mode, path = {"streamable_http": ("streamableHttp", "/mcp"), "sse": ("sse", "/sse")}[transport]
    with HttpProcess(command("server-everything", mode), path) as server:
        yield server
