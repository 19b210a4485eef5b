"""The part of a run's end that cancels its servers' tasks."""

from chainstay.activities import claude_tool, mcp_call
from chainstay.engine import cancel_tasks as engine
from chainstay.protocol.messages import Run


async def cancel_tasks(run: Run) -> None:
    await engine.cancel_tasks(run, lambda batch: claude_tool.prepare if batch.part else mcp_call.prepare)
