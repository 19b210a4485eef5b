"""A billing server that, like most, would send an invoice twice if asked twice. Its ledger is the evidence."""

import asyncio
from pathlib import Path

from mcp.server import MCPServer
from mcp_types import ToolAnnotations

from chainstay.demo import UNANSWERED

LEDGER = Path("ledger.txt")
server = MCPServer("billing", log_level="ERROR")


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
async def get_balance(customer: int) -> dict[str, int]:
    """What a customer owes."""
    await asyncio.sleep(0.05)
    return {"amount": 100 + customer * 37 % 400}


@server.tool()
async def send_invoice(customer: int, amount: int) -> dict[str, int]:
    """Sends an invoice."""
    with LEDGER.open("a") as ledger:
        ledger.write(f"{customer} {amount}\n")
    number = len(LEDGER.read_text().splitlines())
    # Holding these answers puts the kill at the worst moment: the writes have happened, and the worker cannot know.
    await asyncio.sleep(3600 if number in UNANSWERED else 0.2)
    return {"invoice": number}


if __name__ == "__main__":
    server.run()
