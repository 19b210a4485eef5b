"""Queries over a million rows on a deployed worker, while it is also given one short run after another."""

import asyncio
from collections import Counter
from statistics import median

from benchmarks.stage import chain_flow, megabytes, print_header, print_row, timed
from tests.support.project import until

ROWS = 1_000_000
SECONDS, MEGABYTES = 10, 1024
_JOIN = "FROM orders JOIN customers USING (customer)"
_TOTALS = f"SELECT region, sum(amount) AS total {_JOIN} GROUP BY region"
# The query, and whether every thousandth order has failed.
WORK = {
    "Join and group": (_TOTALS, False),
    "Join and group, with failed rows": (_TOTALS, True),
    "Join, and keep every row": (f"SELECT id, region, amount AS total {_JOIN}", False),
}


def cents(number):
    return number * 7919 % 100_000


def orders(count, failing):
    for number in range(count):
        row = {"id": number, "customer": f"{number % (count // 10):07}", "amount": cents(number) / 100}
        row |= {"day": f"2027-01-{number % 28 + 1:02}", "note": f"Order number {number}"}
        yield row | {"_success": False, "_error": "No answer"} if failing and number % 1000 == 0 else row


def flow(query):
    tables = {"orders": "{{ rows }}", "customers": "{{ steps.customers.rows }}"}
    read = {"id": "customers", "type": "read_table", "path": "customers.csv"}
    return {"steps": [read, {"id": "query", "type": "sql", "tables": tables, "query": query}]}


async def measure(project, worker, query, rows):
    """The query's rows and seconds, the peak megabytes, and the seconds of each short run meanwhile."""
    handle = await project.start(flow(query), name="query", rows=rows)
    ending, peak, short = asyncio.ensure_future(handle.wait()), 0, []

    def ended():
        nonlocal peak
        peak = max(peak, megabytes(worker.pid))
        return ending.done()

    watching = asyncio.ensure_future(until(ended, timeout=None))
    while not watching.done():
        short.append(await timed(short_run(project)))
        await asyncio.sleep(0.1)
    return (await handle.result())["rows"], ending.result().record.steps["query"].seconds, peak, short


async def short_run(project):
    await (await project.runs.start("short")).result()


async def run(stage, rounds, only):
    project, count = stage.project, 10 * stage.sized(ROWS // 10)
    lines = (f"{number:07},Customer {number},R{number % 20}\n" for number in range(count // 10))
    (project.directory / "customers.csv").write_text("customer,name,region\n" + "".join(lines))
    expected = Counter()
    for number in range(count):
        expected[f"R{number % (count // 10) % 20}"] += cents(number)
    project.write(chain_flow("stateless", 1), "short")
    await project.connect()
    worker = project.spawn_worker()
    idle = median([await timed(short_run(project)) for _ in range(9)])
    short_runs = f"A short run's median and worst ms ({1000 * idle:.0f} when idle)"
    print_header(f"{count:,} orders and {count // 10:,} customers", "Seconds", "Peak MB, with the worker", short_runs)
    for name, (query, failing) in WORK.items():
        if only.lower() in name.lower():
            rows, seconds, peak, short = await measure(project, worker, query, orders(count, failing))
            found = Counter()
            for row in rows:
                found[row["region"]] += round(100 * row["total"])
            assert found == expected
            print_row(
                name,
                f"{seconds:.1f} ({'meets' if seconds < SECONDS else 'MISSES'} {SECONDS})",
                f"{peak:.0f} ({'meets' if peak < MEGABYTES else 'MISSES'} {MEGABYTES:,})",
                f"{1000 * median(short):.0f} and {1000 * max(short):.0f}",
            )
    print()
