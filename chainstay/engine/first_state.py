"""The state in which a run begins: its plan, and the numbers that steer its workflow."""

import asyncio

from chainstay.engine.callbacks import callback_url
from chainstay.engine.definitions import RecordedFlow
from chainstay.engine.remember import state_at_start
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.model import Flow
from chainstay.protocol.messages import FORMAT, Launch, launch_key
from chainstay.protocol.state import Planned, State, Tuning

TUNING = Tuning(long_history=4000, longest_history=12_000, steps_at_once=200, memo_bytes=12_000)


async def first_state(runtime: Runtime, launch: Launch) -> State:
    run = launch.run
    recorded = await runtime.definitions.of(run)
    flow = recorded.flow
    run.inboxes = list(dict.fromkeys([run.journal, *run.inboxes]))
    run.take_cap(flow.max_cost)
    run.callback_url = await callback_url(runtime, run) if recorded.has_callback else None
    budgets = [each for each in (flow.max_total_tokens, launch.tokens_left) if each is not None]
    return State(
        format=FORMAT,
        run=run,
        plan=await plan_of(runtime, recorded),
        outer=launch.outer,
        tuning=TUNING,
        input=launch.input,
        rows=launch.rows,
        flow_state=await state_at_start(runtime, run, flow) if recorded.has_state else None,
        remembers=any(each.flow.remember for each in recorded.flows.values()),
        output_reads=recorded.output_reads,
        max_tokens=min(budgets, default=None),
        timeout=launch.timeout,
        quick=sorted(recorded.quick),
        began_on=runtime.sessions.address,
        witness=launch_key(run.journal, run.generation),
        session_worker=launch.session_worker,
    )


async def plan_of(runtime: Runtime, recorded: RecordedFlow) -> list[Planned]:
    recorded.plan = recorded.plan or await asyncio.to_thread(_plan, runtime, recorded.flow)
    return recorded.plan


def _plan(runtime: Runtime, flow: Flow) -> list[Planned]:
    try:
        declared = runtime.catalog.declared(flow).connections
    except ChainstayError:  # The step that needs the broken file will say so.
        declared = flow.connections
    plan = graph.plan(flow, declared)
    for step in plan:
        step.summary = runtime.secrets.redact(step.summary)
    return plan
