"""A billing server that, like most, would send an invoice twice if asked twice. Its ledger is the evidence."""

import asyncio
from pathlib import Path

from mcp.server import MCPServer
from mcp_types import ToolAnnotations

from chainstay.demo import LOST, UNANSWERED

LEDGER = Path("ledger.txt")
REQUESTS = Path("requests.txt")
server = MCPServer("billing", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def get_balance(customer: int) -> dict[str, int]:
    """What a customer owes."""
    await asyncio.sleep(0.05)
    return {"amount": 100 + customer * 37 % 400}


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def find_invoice(customer: int) -> dict[str, int | None]:
    """The number of a customer's invoice, if one has been sent."""
    customers = [int(line.split()[0]) for line in LEDGER.read_text().splitlines()]
    return {"invoice": customers.index(customer) + 1 if customer in customers else None}


@server.tool()
async def send_invoice(customer: int, amount: int) -> dict[str, int]:
    """Sends an invoice."""
    with REQUESTS.open("a") as requests:
        requests.write(f"{customer}\n")
    request = len(REQUESTS.read_text().splitlines())
    if request not in LOST:
        with LEDGER.open("a") as ledger:
            ledger.write(f"{customer} {amount}\n")
    number = len(LEDGER.read_text().splitlines())
    # Holding these answers puts the kill at the worst moment: the worker cannot know which of the writes have happened.
    await asyncio.sleep(3600 if request in UNANSWERED else 0.2)
    return {"invoice": number}


if __name__ == "__main__":
    server.run()
