"""What every benchmark runs on: one Temporal server, the MCP servers, and a project folder."""

import os
import platform
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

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
    size: float
    among: set[str]

    def sized(self, full):
        return max(1, round(full * self.size))

    def chosen(self, names):
        """Those that `--among` names, or all if it names none of them."""
        return [name for name in names if name.lower() in self.among] or list(names)


def echo_server(delay=0):
    return HttpProcess([sys.executable, "-P", str(Path(__file__).with_name("echo_server.py")), str(delay)], "/mcp")


@contextmanager
def stage(size=1, among=""):
    for name in [name for name in os.environ if name.startswith(("ANTHROPIC_", "TEMPORAL_", "AWS_"))]:
        del os.environ[name]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        temporal = stack.enter_context(Temporal(directory))
        command, *args = npm.everything_command()
        servers = {
            "stateless": {"url": stack.enter_context(echo_server()).url},
            "everything_http": {"url": stack.enter_context(npm.everything()).url},
            "everything_stdio": {"command": command, "args": args},
        }
        project = Project(directory, temporal.address)
        stack.callback(project.close)
        project.connections({name: {**server, "writes": "allow"} for name, server in servers.items()})
        yield Stage(project, servers, size, set(among.lower().split(",")))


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


def chain(server, tools, first):
    """Steps `s0`, `s1` and so on, each of which sends the answer of the one before."""
    messages = [first, *(f"{{{{ steps.s{number} | tool_text }}}}" for number in range(len(tools) - 1))]
    return [step(f"s{at}", server, *call) for at, call in enumerate(zip(tools, messages, strict=True))]


def chain_flow(server, length):
    return {"steps": chain(server, ["echo"] * length, "m0")}


def against(ratio, target):
    return f"{ratio:.2f}" + (f" ({'meets' if ratio >= target else 'MISSES'} {target})" if target else "")


def megabytes(pid):
    """Of a process and its children."""
    process, total = psutil.Process(pid), 0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += each.memory_info().rss
    return total / 2**20


def processor_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


def machine():
    return f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, Python {platform.python_version()}"


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(*cells):
    print_row(*cells)
    print_row(*["---"] * len(cells))


def print_table(header, *rows):
    print_header(*header)
    for row in rows:
        print_row(*row)
    print()
