"""A user's own workflows and activities, which run in Temporal's sandbox."""

from dataclasses import dataclass
from datetime import timedelta

from temporalio import activity, workflow

import chainstay


@dataclass
class Money:
    cents: int


@activity.defn
async def double(amount: Money) -> Money:
    return Money(amount.cents * 2)


@workflow.defn
class Doubling:
    @workflow.run
    async def run(self, amount: Money) -> Money:
        return await workflow.execute_activity(double, amount, start_to_close_timeout=timedelta(seconds=30))


@workflow.defn
class Calling:
    @workflow.run
    async def run(self, tool: str, arguments: dict):
        result = (await chainstay.mcp_call("acme", tool, arguments))["result"]
        return len(result) if isinstance(result, str) else result


@workflow.defn
class Asking:
    @workflow.run
    async def run(self, prompt: str, schema: dict):
        return (await chainstay.agent(prompt, connections=["acme"], output_schema=schema))["data"]
