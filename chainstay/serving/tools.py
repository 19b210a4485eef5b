"""The tools: one for each flow, and two for a run that is still going. None settles a wait or takes an option."""

import asyncio
import re
from contextlib import suppress
from typing import Any

from chainstay.errors import ChainstayError, suggest
from chainstay.flow import graph
from chainstay.flow.model import Flow
from chainstay.json_values import digest
from chainstay.runs.control import Runs
from chainstay.runs.handle import RunHandle
from chainstay.runs.hosts import own_queue
from chainstay.serving.effects import is_read_only

Json = dict[str, Any]

PATIENCE = 30.0
"""How long a call waits for its run before it gives the id."""
STATUS, CANCEL = "chainstay_status", "chainstay_cancel"
_BY_ID = {
    "type": "object",
    "properties": {"id": {"type": "string", "description": "The id that a flow's tool returned."}},
    "required": ["id"],
    "additionalProperties": False,
}
_OWN: list[Json] = [
    {
        "name": STATUS,
        "description": "Reports on a run that a flow's tool began, with its output once it has completed.",
        "inputSchema": _BY_ID,
        "annotations": {"readOnlyHint": True},
    },
    {
        "name": CANCEL,
        "description": "Stops a run that a flow's tool began. What it has already done stays done.",
        "inputSchema": _BY_ID,
        "annotations": {"readOnlyHint": False, "idempotentHint": True},
    },
]
_NEXT = {
    "running": f"The run is still going. Give its id to {STATUS} later; calling the flow again starts a second run.",
    "waiting": f"The run waits for a person, and no tool can settle that. Tell the user its id, then ask {STATUS}.",
}


class FlowTools:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._runtime = runs.runtime
        self.task_queue = own_queue(runs.runtime.settings, "serve")

    async def flows(self) -> dict[str, Flow]:
        """By tool name."""
        return {_tool_name(name): flow for name, flow in (await asyncio.to_thread(self._runtime.catalog.flows)).items()}

    async def listing(self) -> list[Json]:
        return [*await asyncio.gather(*(self._describe(*each) for each in (await self.flows()).items())), *_OWN]

    async def call(self, name: str, arguments: Json) -> Json:
        flows = await self.flows()
        if name in (STATUS, CANCEL):
            run = await self._served(arguments.get("id"))
            if name == CANCEL and (await run.view()).record.status in _NEXT:
                await run.cancel()
                with suppress(TimeoutError):
                    await asyncio.wait_for(run.wait(for_people=True), PATIENCE)
            return await self._report(run)
        if name not in flows:
            raise ChainstayError("unknown_tool", f"There is no tool {name!r}. {suggest(name, flows, 'flows')}")
        flow = await asyncio.to_thread(self._runtime.catalog.named, flows[name].name)
        run = await self._runs.start(flow, arguments, task_queue=self.task_queue)
        with suppress(TimeoutError):
            await asyncio.wait_for(run.wait(), PATIENCE)
        return await self._report(run)

    async def _describe(self, name: str, flow: Flow) -> Json:
        return {
            "name": name,
            "description": flow.description or f"Runs the flow {flow.name}.",
            "inputSchema": _input_schema(flow),
            "annotations": {"readOnlyHint": await is_read_only(self._runtime, flow)},
        }

    async def _served(self, run_id: Any) -> RunHandle:
        """Any other run, or workflow, is answered for as if it did not exist."""
        if isinstance(run_id, str) and re.fullmatch(r"[\w.-]{1,100}", run_id):
            run = self._runs.get(run_id)
            if await run.exists() and (await run.view()).task_queue == self.task_queue:
                return run
        raise ChainstayError("invalid_input", "No run of this server has that `id`. Give one that a flow returned.")

    async def _report(self, run: RunHandle) -> Json:
        record = (await run.view()).record
        report: Json = {"id": record.id, "status": record.status}
        if record.status == "completed":
            # The workflow's result, in which whatever is too large for a model to read is a handle.
            report["output"] = await self._runs.client.get_workflow_handle(run.id).result()
        elif record.error:
            report["error"] = record.error.model_dump(include={"code", "message", "step"})
        else:
            report["steps"] = {name: step.status for name, step in record.steps.items()}
            report["waiting"] = [wait.model_dump(include={"kind", "step", "message"}) for wait in record.waiting]
            report["next"] = _NEXT[record.status]
        return report


def _tool_name(flow: str) -> str:
    """A name that every client takes. One that had to change ends in a digest, so that it stays its flow's alone."""
    if re.fullmatch(r"[A-Za-z0-9_-]{1,64}", flow) and flow not in (STATUS, CANCEL):
        return flow
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '_', flow)[:55]}_{digest(flow.encode())[:8]}"


def _input_schema(flow: Flow) -> Json:
    schema = flow.input_schema()
    templates = [flow.output, *(value for step in flow.steps for value in graph.templates_of(flow, step))]
    if "rows" in (flow.inputs or {}) or "rows" not in graph.reads(flow, templates):
        return schema
    rows = {"type": "array", "items": {"type": "object"}, "description": "The table to work on, an object per row."}
    required = [*schema.get("required", []), "rows"]
    return schema | {"properties": schema.get("properties", {}) | {"rows": rows}, "required": required}
