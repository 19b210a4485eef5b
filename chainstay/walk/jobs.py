"""The calls that are made of waits and of other calls: timers and rounds."""

from dataclasses import replace

from chainstay.protocol import names
from chainstay.protocol.batch import Job, Outcome
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Failure
from chainstay.protocol.state import Query, Round
from chainstay.walk.agent_loop import run_agent
from chainstay.walk.units import Driver, JobRunner, Unit


async def run_wait(driver: Driver, unit: Unit, job: Job) -> Outcome:
    await driver.run.sleep(unit.key, job.data["left"])
    return Outcome(value=Value(data={"seconds": job.data["seconds"]}))


async def run_rounds(driver: Driver, unit: Unit, job: Job) -> Outcome:
    run, place = driver.run, job.data
    while True:
        number = place.setdefault("round", 0)
        key = f"{unit.key}/{number}"
        if number:
            await run.sleep(key, place["every"] - place["age"])
        scope = unit.scope | {"previous": Value(**place.get("previous", {}))}
        summary = f"{unit.step.summary}, round {number + 1}"
        outcome = await driver.settle(replace(unit, key=key, scope=scope, in_round=True, summary=summary))
        total = outcome.model_copy(
            update={
                "attempts": place.get("attempts", 0) + outcome.attempts,
                "wrote": place.get("wrote") or outcome.wrote,
            }
        )
        if outcome.error or outcome.skipped:
            return total
        query = Query(
            run=unit.run or run.state.run, step=unit.step.id, field="repeat", scope=scope, output=outcome.value
        )
        judged = await run.local(names.JUDGE_ROUND, query, Round, f"{unit.step.id}: until")
        more = [judged.collected.model_dump()] if judged.collected else []
        if judged.done and place["collects"] and not judged.error:
            query.collected = [Value(**each) for each in (*place.get("collected", []), *more)]
            total.value = await run.local(names.GATHER_ROUNDS, query, Value, f"{unit.step.id}: collect")
        if not judged.done and number + 1 == place["max"]:
            message = f"`until` was still false after {place['max']:,} rounds. Raise `repeat.max` if it needs more."
            judged.error = Failure(code="timeout", message=message)
        if judged.done or judged.error:
            return total.model_copy(update={"error": judged.error})
        place.setdefault("collected", []).extend(more)
        place.update(round=number + 1, previous=judged.result.model_dump(), attempts=total.attempts, wrote=total.wrote)
        place["age"] = outcome.age or 0  # A round that was found in the journal has been waited after already.
        run.forget(key)


RUNNERS: dict[str, JobRunner] = {"wait": run_wait, "repeat": run_rounds, "agent": run_agent}
