"""How long the console's pages take with many runs, a long table and a large value."""

import asyncio
import os
import statistics

from benchmarks.scale import ROWS, result
from benchmarks.stage import print_table, timed
from chainstay.web.responses import address
from tests.support.console import TOKEN, Visitor
from tests.support.flows import value
from tests.support.servers import free_port
from tests.support.workers import Deployed

RUNS = int(os.environ.get("BENCH_RUNS", "10000"))
TARGET = 300
_AT_ONCE = 20


async def fill(project):
    """Makes the runs, and gives the address of each page to time."""
    ask = {"id": "ask", "type": "approval", "for_each": "{{ rows }}", "message": "Pay {{ row.name }}?"}
    each = value("each", share="{{ 1 / (row.n % 100000) }}") | {"for_each": "{{ rows }}", "continue_on_error": True}
    flows = {
        "small": {"steps": [value("x", x="{{ 1 / input.n }}")]},
        "review": {"steps": [ask | {"edit": {"n": {"type": "integer"}}}]},
        "table": {"steps": [each], "output": "{{ steps.each.rows }}"},
        "large": result(20_000_000)[0] | {"output": "{{ steps.fetch }}"},
        "steps": {"steps": [value(f"s{number}", x=number) for number in range(200)]},
    }
    for name, flow in flows.items():
        project.write(flow, name)

    async def finished(name, input=None, rows=None):
        table = rows and ({"n": number, "name": f"Customer {number}", "city": "Leeds"} for number in range(1, rows + 1))
        return (await (await project.runs.start(name, input, rows=table)).wait()).record

    async def lane(first):
        for number in range(first, RUNS, _AT_ONCE):
            await (await project.runs.start("small", {"n": number + 1})).result()

    await finished("small", {"n": 0})  # The only one that fails is the oldest.
    review, table = await finished("review", rows=ROWS // 10), await finished("table", rows=ROWS)
    large, steps = await finished("large"), await finished("steps")
    await asyncio.gather(*map(lane, range(_AT_ONCE)))

    def rows(**query):
        return address("/runs/", table.id, **query)

    last = {"from": ROWS - 49}
    return {
        f"The list of {RUNS:,} runs": "/",
        "The one that failed": "/?status=failed",
        "Those of a rare flow": "/?flow=table",
        "The inbox": "/inbox",
        "A flow": "/flows/table",
        "A run of 200 steps": address("/runs/", steps.id),
        f"The first page of an output of {ROWS:,} rows": rows(),
        "Its last page": rows(**last),
        "The last page of the step": rows(step="each", **last),
        "One row of it": rows(step="each", row=ROWS // 2),
        "Its failed rows": rows(step="each", outcome="failed"),
        "A search for its last row": rows(step="each", find=f"Customer {ROWS}"),
        f"The last page of {ROWS // 10:,} rows that wait": address(
            "/inbox/", review.id, wait=review.waiting[0].id, **{"from": ROWS // 10 - 49}
        ),
        "A value of 20 MB": address("/runs/", large.id, step="fetch"),
    }


async def measure(url, pages, rounds):
    """A search answers with what it has found so far, and the page then goes on by itself."""
    lines = [("Page", "First time (ms)", "Then (ms)", "Until a search has ended (s)", f"Target ({TARGET} ms)")]

    async def fetch(path):
        (await visitor.http.get(path)).raise_for_status()

    async def search(path):
        while path:
            links = (await visitor.get(path)).links
            path = next((to for words, to in links.items() if words.startswith("Keep looking")), None)

    async with Visitor(url, TOKEN) as visitor:
        for name, path in pages.items():
            first, *later = [1000 * await timed(fetch(path)) for _ in range(rounds + 1)]
            whole = f"{await timed(search(path)):.1f}" if "find=" in path or "outcome=" in path else ""
            met = max(first, then := statistics.median(later)) <= TARGET
            lines.append((name, f"{first:.0f}", f"{then:.0f}", whole, "met" if met else "MISSED"))
    print_table(*lines)


async def serve(project):
    port = free_port()
    worker = await Deployed(project, "--web", port, env={"CHAINSTAY_WEB_TOKEN": TOKEN}).ready()
    await worker.said("The console is at")
    return worker, f"http://127.0.0.1:{port}"


async def run(stage, rounds, only):
    await stage.project.connect()
    worker, _ = await serve(stage.project)
    pages = await fill(stage.project)
    await worker.drain()  # The next has nothing in its caches.
    worker, url = await serve(stage.project)
    await measure(url, {name: path for name, path in pages.items() if only.lower() in name.lower()}, rounds)
    await worker.drain()
