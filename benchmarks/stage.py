"""What every benchmark runs on: one Temporal server, the MCP servers, and a project folder."""

import os
import platform
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support import npm
from tests.support.project import Project
from tests.support.servers import HttpProcess
from tests.support.temporal import Temporal

IN_FLIGHT = 16


@dataclass
class Stage:
    project: Project
    servers: dict[str, dict]
    """Connections by name."""


@contextmanager
def stage():
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "TEMPORAL_"))]:
        del os.environ[name]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        temporal = stack.enter_context(Temporal(directory))
        echo = [sys.executable, "-P", str(Path(__file__).with_name("echo_server.py"))]
        command, *args = npm.everything_command()
        servers = {
            "stateless": {"url": stack.enter_context(HttpProcess(echo, "/mcp")).url},
            "everything_http": {"url": stack.enter_context(npm.everything()).url},
            "everything_stdio": {"command": command, "args": args},
        }
        project = Project(directory, temporal.address)
        stack.callback(project.close)
        project.connections({name: {**server, "writes": "allow"} for name, server in servers.items()})
        yield Stage(project, servers)


def step(name, server, tool, message, **fields):
    return {
        "id": name,
        "type": "mcp_call",
        "connection": server,
        "tool": tool,
        "arguments": {"message": message},
    } | fields


def rows_flow(server, tool):
    return {"steps": [step("each", server, tool, "{{ row.message }}", for_each="{{ rows }}", concurrency=IN_FLIGHT)]}


def chain_flow(server, length):
    return {"steps": [step(f"s{number}", server, "echo", f"m{number}") for number in range(length)]}


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


def machine():
    return f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"


def print_table(*rows):
    print(
        "\n".join(f"| {' | '.join(map(str, row))} |" for row in (rows[0], ["---"] * len(rows[0]), *rows[1:])),
        end="\n\n",
    )
