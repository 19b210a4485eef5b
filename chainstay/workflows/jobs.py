"""The calls that need the workflow: timers, sub-flows and rounds."""

from dataclasses import replace

from chainstay.protocol import messages
from chainstay.protocol.messages import Job, Outcome, Query, Round, Value
from chainstay.protocol.record import Failure
from chainstay.workflows.agent_loop import run_agent
from chainstay.workflows.children import run_child
from chainstay.workflows.step_driver import JobRunner, StepDriver, Unit


async def run_wait(units: StepDriver, unit: Unit, job: Job) -> Outcome:
    await units.run.sleep(unit.key, job.data["seconds"])
    return Outcome(value=Value(data={"seconds": job.data["seconds"]}))


async def run_flow(units: StepDriver, unit: Unit, job: Job) -> Outcome:
    run = units.run
    outcome = await run_child(run, job.data["flow"], job.data["id"], job.data["launch"], unit.title or unit.step.title)
    run.state.home = run.state.home or outcome.home
    run.spend(unit.step.id, outcome.usage)
    return outcome


async def run_rounds(units: StepDriver, unit: Unit, job: Job) -> Outcome:
    run, place = units.run, job.data
    while True:
        number = place.setdefault("round", 0)
        key = f"{unit.key}/{number}"
        if number:
            await run.sleep(key, place["every"])
        scope = unit.scope | {"previous": Value(**place.get("previous", {}))}
        outcome = await units.settle(replace(unit, key=key, scope=scope, in_round=True))
        total = outcome.model_copy(
            update={
                "attempts": place.get("attempts", 0) + outcome.attempts,
                "wrote": place.get("wrote") or outcome.wrote,
            }
        )
        if outcome.error or outcome.skipped:
            return total
        query = Query(run=run.state.run, step=unit.step.id, field="repeat", scope=scope, output=outcome.value)
        judged = await run.local(messages.JUDGE_ROUND, query, Round, unit.step.title)
        more = [judged.collected.model_dump()] if judged.collected else []
        if judged.done and place["collects"] and not judged.error:
            query.collected = [Value(**each) for each in (*place.get("collected", []), *more)]
            total.value = await run.local(messages.GATHER_ROUNDS, query, Value, unit.step.title)
        if not judged.done and number + 1 == place["max"]:
            message = f"`until` was still false after {place['max']:,} rounds. Raise `repeat.max` if it needs more."
            judged.error = Failure(code="timeout", message=message)
        if judged.done or judged.error:
            return total.model_copy(update={"error": judged.error})
        place.setdefault("collected", []).extend(more)
        place.update(round=number + 1, previous=judged.result.model_dump(), attempts=total.attempts, wrote=total.wrote)
        run.forget(key)


RUNNERS: dict[str, JobRunner] = {"wait": run_wait, "flow": run_flow, "repeat": run_rounds, "agent": run_agent}
