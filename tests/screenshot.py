"""Takes docs/console.png, of a real run against a made-up shop: `python -m tests.screenshot`."""

import asyncio
import sys
import tempfile
from pathlib import Path

from chainstay.protocol.decisions import Decision, RowDecision
from tests.support.browser import chromium
from tests.support.console import TOKEN, serving
from tests.support.project import Project
from tests.support.servers import HttpProcess
from tests.support.temporal import Temporal

HERE = Path(__file__).parent
FLOW = """
steps:
  - id: lookup
    type: mcp_call
    connection: shop
    tool: get_order
    for_each: "{{ rows }}"
    arguments: {order: "{{ row.order }}"}
    continue_on_error: true
  - id: review
    type: approval
    for_each: "{{ steps.lookup.rows }}"
    where: row.amount > 100
    message: Refund {{ row.amount }} for order {{ row.order }}?
  - id: refund
    type: mcp_call
    connection: shop
    tool: refund
    for_each: "{{ steps.review.rows }}"
    arguments: {order: "{{ row.order }}", amount: "{{ row.amount }}"}
  - {id: report, type: log, message: "{{ steps.refund.succeeded }} refunds were paid."}
output: "{{ steps.refund.rows }}"
"""
REASONS = ("Damaged", "Wrong size", "Arrived late")
ROWS = [{"order": 4070 + n, "reason": REASONS[n % 3], "amount": f"{12 + n * 53.7 % 240:.2f}"} for n in range(240)]


async def take(project):
    async with serving(project) as console, project.worker(), chromium() as visit:
        run = await project.run(FLOW, name="refunds", rows=ROWS)
        rejected = {3: RowDecision(action="deny", reason="Already refunded")}
        await project.runs.get(run.id).decide(Decision(action="approve", by="finance", rows=rejected))
        await project.wait(run.id, for_people=True)
        screen = {"viewport": {"width": 1200, "height": 840}, "device_scale_factor": 1.5}
        page = await visit(f"{console.url}/runs/{run.id}?token={TOKEN}&name=ops", **screen)
        await page.screenshot(path=HERE.parent / "docs/console.png")


if __name__ == "__main__":
    shop = HttpProcess([sys.executable, "-P", str(HERE / "support/shop_server.py")], "/mcp")
    with tempfile.TemporaryDirectory() as folder, Temporal(Path(folder)) as temporal, shop:
        project = Project(Path(folder), temporal.address)
        project.connections({"shop": {"url": shop.url, "writes": "allow"}})
        asyncio.run(take(project))
