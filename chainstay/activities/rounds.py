"""`repeat`: the workflow runs the rounds, and asks here what each one means."""

import asyncio
from typing import Any, cast

from chainstay.engine.call import Call, CallContext
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep, Repeat
from chainstay.json_values import Row, follow, is_list, kind_of
from chainstay.protocol.messages import Job, Query, Round, Value
from chainstay.protocol.record import Failure
from chainstay.storage.values import Table
from chainstay.templates.render import condition


async def prepare(step: CallStep, context: CallContext) -> Call:
    repeat = cast(Repeat, step.repeat)
    row = {"row": context.scope["row"]} if context.work.table else {}

    async def send() -> Job:
        data = {"every": repeat.every, "max": repeat.max, "collects": repeat.collect is not None}
        return Job(kind="repeat", data=data, scope=await row_scope(context))

    inputs = {name: value.model_dump() for name, value in context.work.batch.scope.items() if not row}
    return Call(send, row | inputs, write=False, audited=False, delegated=True, resumable=True)


async def row_scope(context: CallContext) -> dict[str, Value]:
    """The row, for the units inside a job."""
    if not context.work.table:
        return {}
    row = context.scope["row"]
    columns = {"columns": Value(data=row.columns)} if isinstance(row, Row) else {}
    return {"row": await context.work.values.pack(row), **columns}


async def judge_round(runtime: Runtime, query: Query) -> Round:
    step = cast(CallStep, (await runtime.recorded(query.run)).steps[query.step])
    repeat = cast(Repeat, step.repeat)
    values = runtime.values(query.run)
    output = await values.unpack(query.output)
    result = step.value(output)
    scope = await runtime.scope(query.run, query.scope) | {"result": result, "output": output}
    try:
        items = None if repeat.collect is None else _items(result, repeat.collect)
        done = await asyncio.to_thread(condition, repeat.until, scope)
    except ChainstayError as error:
        return Round(done=True, error=Failure(code=error.code, message=runtime.secrets.redact(error.message)))
    collected = await values.pack(await values.table(items)) if items else None
    return Round(done=done, result=await values.pack(result), collected=collected)


async def gather_rounds(runtime: Runtime, query: Query) -> Value:
    """The last round's output, with the `rows` of them all."""
    values = runtime.values(query.run)
    tables: list[Table] = [await values.unpack(each) for each in query.collected]
    table = await asyncio.to_thread(lambda: values.join((each.pages, each.columns) for each in tables))
    output = await values.unpack(query.output)
    return await values.pack({**(output if isinstance(output, dict) else {"result": output}), "rows": table})


def _items(result: Any, path: str) -> Any:
    items = follow(result, path, "collect")
    if items is not None and not is_list(items):
        raise ChainstayError("template", f"`collect: {path}` gave {kind_of(items)}, not a list.")
    return items
