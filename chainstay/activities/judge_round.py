"""Says whether a round of `repeat` is the last, and stores what it collects."""

import asyncio
from typing import Any, cast

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep, Repeat
from chainstay.json_values import follow, is_list, kind_of
from chainstay.protocol import names
from chainstay.protocol.record import Failure
from chainstay.protocol.state import Query, Round
from chainstay.templates.render import condition


@activity.defn(name=names.JUDGE_ROUND)
@translates_errors
async def judge_round(query: Query) -> Round:
    runtime = current_runtime.get()
    step = cast(CallStep, (await runtime.definitions.of(query.run)).steps[query.step])
    repeat = cast(Repeat, step.repeat)
    values = runtime.values(query.run)
    output = await values.unpack(query.output)
    result = step.value(output)
    scope = await runtime.scope(query.run, query.scope) | {"result": result, "output": output}
    try:
        items = None if repeat.collect is None else _items(result, repeat.collect)
        done = await asyncio.to_thread(condition, repeat.until, scope)
    except ChainstayError as error:
        secrets = (await runtime.definitions.of(query.run)).secrets
        return Round(done=True, error=Failure(code=error.code, message=secrets.redact(error.message)))
    # The last round's answer is kept whole, so only the earlier ones would lose their files and images.
    rest = [] if done or repeat.collect is None else step.rest(output)
    parts = {name: await values.table(part) for name, part in (("rows", items), ("content", rest)) if part}
    collected = await values.pack(parts) if parts else None
    return Round(done=done, result=await values.pack(result), collected=collected)


def _items(result: Any, path: str) -> Any:
    items = follow(result, path, "collect")
    if items is not None and not is_list(items):
        raise ChainstayError("template", f"`collect: {path}` gave {kind_of(items)}, not a list.")
    return items
