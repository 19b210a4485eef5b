"""npm's MCP servers, installed into tests/npm on first use, along with the Node that runs them."""

import asyncio
import fcntl
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from chainstay.dev_server.binary import install_package
from tests.support.servers import HttpProcess

ROOT = Path(__file__).parents[1] / "npm"
MODULES = ROOT / "node_modules"
NODE = ROOT.parent / ".node_cache"


@cache
def install():
    manifest, stamp = ROOT / "package.json", MODULES / ".installed"
    with (ROOT / "loopback.cjs").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not all(map(shutil.which, ("node", "npm", "npx"))):
            os.environ["PATH"] = f"{_fetch_node()}{os.pathsep}{os.environ['PATH']}"
        if not stamp.exists() or stamp.read_text() != manifest.read_text():
            subprocess.run(["npm", "install", "--no-package-lock", "--no-audit", "--no-fund"], cwd=ROOT, check=True)
            stamp.write_text(manifest.read_text())


def _fetch_node():
    """The folder of conda-forge's node, npm and npx, for a machine that lacks them."""
    stamp = NODE / ".installed"
    if not stamp.exists():
        shutil.rmtree(NODE, ignore_errors=True)
        with ThreadPoolExecutor() as pool:  # The caller may be inside an event loop already.
            pool.submit(asyncio.run, install_package("nodejs 22.*", NODE)).result()
        stamp.touch()
    return NODE / "prefix" / "bin"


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
