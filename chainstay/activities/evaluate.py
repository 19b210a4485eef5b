"""Evaluates a step's `when` or `route`. The workflow evaluates no template itself."""

import asyncio

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep
from chainstay.json_values import as_text, is_list
from chainstay.protocol import names
from chainstay.protocol.record import Failure
from chainstay.protocol.state import Evaluated, Query
from chainstay.templates.render import condition, render


@activity.defn(name=names.EVALUATE)
@translates_errors
async def evaluate(query: Query) -> Evaluated:
    runtime = current_runtime.get()
    recorded = await runtime.definitions.of(query.run)
    step = recorded.steps[query.step]
    scope = await runtime.scope(query.run, query.scope)
    try:
        if query.field == "when":
            return Evaluated(plain=await asyncio.to_thread(condition, step.when, scope))
        output = await runtime.values(query.run).unpack(query.output)
        result = output if isinstance(step, CallStep) and step.for_each is not None else step.value(output)
        labels = await asyncio.to_thread(render, step.route, scope | {"result": result, "output": output})
        return Evaluated(plain=[as_text(label)[:200] for label in (labels if is_list(labels) else [labels])[:1000]])
    except ChainstayError as error:
        message = recorded.secrets.redact(f"{recorded.flow.place(step.id)}, `{query.field}`: {error.message}")
        return Evaluated(error=Failure(code=error.code, message=message, step=step.id))
