"""The templates that are evaluated between calls: a step's `when` and `route`, the end of `repeat`, and a flow's
output.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any, cast

from chainstay.engine.definitions import RecordedFlow
from chainstay.engine.redacted import RedactedTexts
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep, Repeat
from chainstay.json_values import as_text, follow, is_list, kind_of
from chainstay.protocol import names
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Failure
from chainstay.protocol.state import Evaluated, Query, Round
from chainstay.storage.values import Table, serialise
from chainstay.templates.render import condition, render

Scope = dict[str, Any]
Compute = Callable[[Callable[[Any, Any], Any], Any, Scope], Awaitable[Any]]
"""Applies a template function to what is written and a scope, in a thread if that may take long."""


async def evaluate(runtime: Runtime, query: Query, scope: Scope, compute: Compute) -> Evaluated:
    recorded = await runtime.definitions.of(query.run)
    step = recorded.steps[query.step]
    try:
        if query.field == "when":
            return Evaluated(plain=await compute(condition, step.when, scope))
        output = await runtime.values(query.run).unpack(query.output)
        result = output if step.is_table else step.value(output)
        compute = asyncio.to_thread if query.output.is_large else compute
        labels = await compute(render, step.route, scope | {"result": result, "output": output})
        return Evaluated(plain=[as_text(label)[:200] for label in (labels if is_list(labels) else [labels])[:1000]])
    except ChainstayError as error:
        message = recorded.secrets.redact(f"{recorded.flow.place(step.id)}, `{query.field}`: {error.message}")
        return Evaluated(error=Failure(code=error.code, message=message, step=step.id))


async def judge_round(runtime: Runtime, query: Query, scope: Scope, _: Compute) -> Round:
    recorded = await runtime.definitions.of(query.run)
    step = cast(CallStep, recorded.steps[query.step])
    repeat = cast(Repeat, step.repeat)
    values = runtime.values(query.run)
    output = await values.unpack(query.output)
    result = step.value(output)
    scope = scope | {"result": result, "output": output}
    try:
        items = None if repeat.collect is None else _items(result, repeat.collect)
        done = await asyncio.to_thread(condition, repeat.until, scope)
    except ChainstayError as error:
        return Round(done=True, error=Failure(code=error.code, message=recorded.secrets.redact(error.message)))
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


async def gather_rounds(runtime: Runtime, query: Query) -> Value:
    """The last round's output, with the `rows` of them all, and in `content` what the others sent besides."""
    values = runtime.values(query.run)
    rounds: list[dict[str, Table]] = [await values.unpack(each) for each in query.collected]
    tables = [each["rows"] for each in rounds if "rows" in each]
    table = await asyncio.to_thread(lambda: values.join((each.pages, each.columns) for each in tables))
    output = await values.unpack(query.output)
    output = output if isinstance(output, dict) else {"result": output}
    if earlier := await asyncio.to_thread(lambda: [block for each in rounds for block in each.get("content", ())]):
        output = {**output, "content": [*earlier, *output["content"]]}
    return await values.pack({**output, "rows": table})


async def flow_output(recorded: RecordedFlow, redacted: RedactedTexts, scope: Scope, compute: Compute) -> Any:
    flow, secrets = recorded.flow, recorded.secrets
    try:
        output = await compute(render, flow.output, scope)
    except ChainstayError as error:
        raise ChainstayError(error.code, secrets.redact(f"The `output` of {flow.name}: {error.message}")) from None
    if secrets.named_in(flow.output):  # Results have been cleaned already, and inputs and rows never are.
        output = redacted.without_credentials(output, serialise(output)[0])
    await redacted.save()
    return output


BY_NAME: dict[str, Callable[[Runtime, Query, Scope, Compute], Awaitable[Any]]] = {
    names.EVALUATE: evaluate,
    names.JUDGE_ROUND: judge_round,
    names.GATHER_ROUNDS: lambda runtime, query, *_: gather_rounds(runtime, query),
}
"""By the name of the activity that the workflow runs for each."""
