"""Which steps a retry keeps as they ended. The others are run again, and the write ledger guards their calls."""

from collections.abc import Awaitable, Callable, Iterator
from itertools import groupby

from chainstay.engine.definitions import RecordedFlow
from chainstay.engine.earlier_calls import EarlierCalls
from chainstay.engine.runtime import Runtime
from chainstay.engine.write_ledger import Written, written
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.step import Step
from chainstay.nodes.agent import Agent
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.nodes.mcp_call import McpCall
from chainstay.nodes.sub_flow import SubFlow
from chainstay.protocol.batch import Outcome
from chainstay.protocol.messages import Options, Run, state_key
from chainstay.protocol.record import COST, Failure
from chainstay.protocol.state import Planned, Progress, State, StepState, catcher_unit
from chainstay.storage.blobs import Blobs
from chainstay.storage.journal import PAGE, check_mark, read_page
from chainstay.storage.launches import find_launch

StepName = tuple[str, str]
"""A flow, and one of its steps."""
HasWrite = Callable[[str], Awaitable[bool]]
"""Whether an earlier attempt has written in a unit."""


async def last_state(blobs: Blobs, run: Run) -> State | None:
    """That of the newest earlier attempt which stored one. An attempt that was terminated has not."""
    for generation in reversed(range(run.generation)):
        if found := await blobs.load_if_there(state_key(run.journal, generation), State.model_validate_json):
            return found
    return None


async def carry_on(runtime: Runtime, state: State) -> None:
    """Puts in a retry's first state what it keeps."""
    run = state.run
    if not run.generation:
        return
    now = await runtime.definitions.of(run)
    if run.shared:  # Another run began this sub-flow, perhaps from another version of its file.
        await refuse_renamed_writes(runtime, run, now)
    if old := await last_state(runtime.blobs, run):
        for step in old.steps.values():
            if step.mark:
                await check_mark(runtime.blobs, step.mark)
        state.wrote = old.wrote
        state.usage = {} if run.options.depth else old.usage
        if run.caps and not run.options.depth:
            await runtime.spending(run.caps[0].folder).update(lambda spending: spending.include(old.usage.get(COST, 0)))
        if (old.input, old.rows, old.outer) == (state.input, state.rows, state.outer):
            kept = kept_steps(old.steps, await runtime.definitions.of(old.run), now, run.options)
            state.steps = {step.id: old.steps[step.id] for step in state.plan if step.id in kept}

    async def has_write(unit: str) -> bool:
        earlier = EarlierCalls(runtime.blobs, run, unit)
        await earlier.open()
        return await earlier.has_write()

    await let_recoveries_stand(state, old.steps if old else {}, has_write)
    if old and not run.options.depth:  # Like the run, a step that is run again has still cost what it had.
        for planned in state.plan:
            if planned.id in old.steps:
                state.steps.setdefault(planned.id, StepState(usage=old.steps[planned.id].usage))


def kept_steps(old: dict[str, StepState], then: RecordedFlow, now: RecordedFlow, options: Options) -> set[str]:
    """Those that ended well, have not been edited, and follow from none but kept steps."""
    parents, old_parents, redone = graph.parents(now.flow), graph.parents(then.flow), now.redone(options)
    edited = set() if then is now else {name for name in now.steps if _is_edited(name, then, now)}
    edited |= {name for name in now.steps if now.rereads(name, options)}
    catchers = [now.steps[name] for name in edited | redone] + [
        then.steps[name] for name in then.steps.keys() - now.steps.keys()
    ]
    caught_anew = {name for catcher in catchers for name in catcher.catches}
    kept: set[str] = set()
    for step in graph.in_order(now.flow):
        known = old.get(step.id, StepState())
        recovered = known.recovered and step.id not in caught_anew
        well = known.ended and not known.partial and (known.status != "failed" or recovered)
        same = step.id not in edited | redone and parents[step.id] == old_parents[step.id]
        if well and same and kept.issuperset(parents[step.id]):
            kept.add(step.id)
    return kept


def _is_edited(step: str, then: RecordedFlow, now: RecordedFlow) -> bool:
    return step not in then.steps or then.fingerprint(step) != now.fingerprint(step)


async def let_recoveries_stand(state: State, old: dict[str, StepState], has_write: HasWrite) -> None:
    """A catcher that wrote in a step's place has made that step's write. So the step fails as it did, with no call."""
    if any(step.recover for step in state.plan):
        for planned in state.plan:
            if not planned.catches and planned.id not in state.steps:
                await _let_recovery_stand(state, old, has_write, planned, planned.id)


async def _let_recovery_stand(
    state: State, old: dict[str, StepState], has_write: HasWrite, step: Planned, unit: str
) -> bool:
    for catcher in state.plan:
        if catcher.recover and step.id in catcher.catches:
            inner = catcher_unit(unit, catcher.id)
            if await _let_recovery_stand(state, old, has_write, catcher, inner) or await has_write(inner):
                known = old.get(step.id, StepState())
                message = f"It failed in an earlier attempt, and {catcher.id} wrote in its place."
                error = Failure(code=(catcher.codes or ["failed"])[0], message=message, step=step.id)
                if known.error and catcher.handles(step.id, known.error.code):
                    error = known.error
                state.units[unit] = Progress(
                    outcome=Outcome(error=error.model_copy(update={"step": step.id}), halt=True, rows=known.rows)
                )
                return True
    return False


async def refuse_renamed_writes(runtime: Runtime, run: Run, now: RecordedFlow) -> None:
    """Steps are matched by id. So a step that wrote and has another id now would write again."""
    launches = [await find_launch(runtime.blobs, run.journal, each) for each in range(run.generation)]
    calls_now = dict(_possible_writes(now))
    suspects: dict[StepName, StepName] = {}
    for definition, flow in {(each.run.definition, each.run.flow) for each in launches if each}:
        calls_then = dict(_possible_writes((await runtime.definitions.flows(definition))[flow]))
        gone = {name: calls for name, calls in calls_then.items() if calls_now.get(name) != calls}
        come = {name: calls for name, calls in calls_now.items() if calls_then.get(name) != calls}
        for old, old_calls in gone.items():
            for new, new_calls in come.items():
                # A catcher's calls are recorded under the step that it caught.
                moved = old != new or not _caught(old_calls) <= _caught(new_calls)
                if moved and _may_be_the_same(old_calls, new_calls):
                    suspects[old] = new
    for old in sorted(await _steps_that_wrote(runtime.blobs, run.journal) & suspects.keys() if suspects else ()):
        new = suspects[old]
        where = "" if old[0] == new[0] == now.flow.name else f" of {new[0]}"
        raise ChainstayError(
            "invalid_flow",
            f"The step {old[1]} has written, and is now missing or elsewhere, while {new[1]}{where} could send the "
            f"same writes again. Nothing was changed. Give the step its id {old[1]} and its place back; `name` sets "
            "how it is shown. If the new step is meant to write anew, start a new run.",
        )


def _possible_writes(recorded: RecordedFlow) -> Iterator[tuple[StepName, set[str]]]:
    """Each step that may write, at any depth, with what it calls."""
    inner = {each.flow.name: each for step in recorded.flow.steps for each in recorded.inside(step)}
    for each in ({recorded.flow.name: recorded} | inner).values():
        for step in each.flow.steps:
            steps = [step, *(other for flow in each.inside(step) for other in flow.flow.steps)]
            if calls := {call for other in steps for call in _calls(other)}:
                yield (each.flow.name, step.id), calls | {f"catches {name}" for name in step.catches or [""]}


def _calls(step: Step) -> Iterator[str]:
    """`*` stands for a call that only a run can tell."""
    if isinstance(step, McpCall):
        yield "*" if "{" in step.tool else step.tool
    elif isinstance(step, ClaudeStep):
        yield from ["*"] if not isinstance(step, Agent) or step.connections or step.tools else []
    elif step.may_write() and not isinstance(step, SubFlow):
        yield f"{step.type} {step.target()}"


def _caught(calls: set[str]) -> set[str]:
    return {call for call in calls if call.startswith("catches ")}


def _may_be_the_same(old: set[str], new: set[str]) -> bool:
    return "*" in old | new or bool((old & new) - _caught(old))


async def _steps_that_wrote(blobs: Blobs, journal: str) -> set[StepName]:
    found: set[StepName] = set()
    for folder, _ in groupby(
        (key for key in await blobs.keys(journal) if PAGE in key), lambda key: key.rpartition("/")[0]
    ):
        page = await read_page(blobs, folder)
        for entry in page.every_entry():
            if written(entry) is not Written.NO:
                flow, step = entry.get("of") or (page.about["flow"], page.about["step"])
                found.add((flow, step))
    return found
