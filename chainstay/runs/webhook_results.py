"""What a webhook's sender is shown of its run with `?wait=true`. The rest of the record is for operators."""

import asyncio
from contextlib import suppress
from typing import Any

from chainstay.flow.model import Flow
from chainstay.json_values import dumps, without_tables
from chainstay.nodes.fail import Fail
from chainstay.protocol.record import Record
from chainstay.runs.control import Runs
from chainstay.runs.webhooks import Receipt
from chainstay.secrets.wait_links import without_links

PATIENCE = 30.0
"""How long a sender waits for the run to end. Proxies commonly give up after a minute."""
_SHOWN: dict[str, Any] = {
    **dict.fromkeys(("id", "flow", "status", "started_at", "ended_at"), True),
    "error": {"code", "step"},
    "steps": {"__all__": {"status": True, "rows": {"succeeded", "failed", "skipped"}}},
}


async def await_result(runs: Runs, flow: Flow, receipt: Receipt) -> tuple[bytes, bool] | None:
    """The sender's part of the record as JSON, and whether the run has ended. None if it is not this sender's."""
    assert flow.webhook and receipt.run
    handle = runs.get(receipt.run)
    if receipt.repeated:
        # GitHub signs no time, so whoever has seen a request can send it again. And a key is often easy to guess.
        may_ask_again = flow.webhook.verify != "github" and await handle.exists()
        run = (await handle.view()).run if may_ask_again else None
        if run is None or run.options.webhook != receipt.input_digest:
            return None
    with suppress(TimeoutError):
        await asyncio.wait_for(handle.wait(), PATIENCE)
    view = await handle.view()
    recorded = (await runs.runtime.definitions.of(view.run)).flow if view.run else flow
    # By default the output is the last step's, such as a whole CRM record, and no author means that for the public.
    is_meant = flow.webhook.verify != "none" or recorded.output is not None
    shown = _shown(view.record, recorded) | {"output": await handle.output(view) if is_meant else None}
    return await asyncio.to_thread(lambda: dumps(without_links(without_tables(shown)))), view.ended


def _shown(record: Record, flow: Flow) -> dict[str, Any]:
    """An error's message may quote a server or another customer's data, unless the author wrote it."""
    shown = record.model_dump(include=_SHOWN)
    fail_steps = {step.id for step in flow.steps if isinstance(step, Fail)}
    if (error := record.error) and error.code == "failed" and error.step in fail_steps:
        shown["error"]["message"] = error.message.removeprefix(f"{flow.place(error.step)}: ")
    return shown
