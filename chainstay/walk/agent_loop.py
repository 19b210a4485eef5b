"""An agent's loop: a turn, then its tool calls side by side, until Claude answers."""

from dataclasses import replace

from chainstay.protocol.batch import Job, Outcome
from chainstay.protocol.conversation import PLACE, Heard, Next, Place
from chainstay.protocol.messages import Value
from chainstay.protocol.names import CLAUDE_TOOL, CLAUDE_TURN
from chainstay.walk.units import Driver, Unit

_NOT_FOR_CLAUDE = ("outcome_unknown", "cancelled")
"""Told of these, Claude would send the write again."""


async def run_agent(driver: Driver, unit: Unit, job: Job) -> Outcome:
    run = driver.run
    for note in job.data.pop("notes", ()):
        run.note(unit.step.id, note)
    while True:
        place = Place(**job.data["place"])
        key = f"{unit.key}/{place.folder.rpartition('/')[2]}/{place.turn}"
        results = {name: Value(**value) for name, value in job.data.get("results", {}).items()}
        turn = await _settle(driver, _part(unit, key, "turn", f"Claude, turn {place.turn + 1}", place, results))
        place.attempts = max(place.attempts, turn.attempts)
        ending = Outcome(wrote=place.wrote, attempts=place.attempts)
        if turn.error:
            return ending.model_copy(update={"error": turn.error})
        following = Next(**turn.value.data["result"])
        if following.answer or following.output:
            return ending.model_copy(update={"value": Value(blob=following.answer, data=following.output)})

        outcomes = await _call_tools(driver, unit, key, place, following)
        ending.wrote = place.wrote or any(each.wrote for each in outcomes.values())
        for each in outcomes.values():
            if each.error and each.error.code in _NOT_FOR_CLAUDE:
                return ending.model_copy(update={"error": each.error})
        heard = [
            Heard(index=index, error=each.error and each.error.message, skipped=each.skipped, wrote=each.wrote)
            for index, each in outcomes.items()
        ]
        job.data = {
            "place": place.model_copy(
                update={"turn": place.turn + 1, "heard": heard, "wrote": ending.wrote}
            ).model_dump(),
            "results": {f"{PLACE}.{index}": each.value.model_dump() for index, each in outcomes.items()},
        }
        run.forget(key)


async def _call_tools(driver: Driver, unit: Unit, key: str, place: Place, following: Next) -> dict[int, Outcome]:
    parts = sorted((index, part) for part, indexes in following.calls.items() for index in indexes)
    calls = [
        _part(
            unit,
            f"{key}/{index}",
            part,
            following.targets.get(part, part),
            Place(folder=place.folder, turn=place.turn, call=index),
            {},
        )
        for index, part in parts
    ]
    outcomes = await driver.run.together(*(_settle(driver, call) for call in calls))
    return {index: outcome for (index, _), outcome in zip(parts, outcomes, strict=True)}


def _part(unit: Unit, key: str, part: str, target: str, place: Place, results: dict[str, Value]) -> Unit:
    return replace(
        unit,
        key=key,
        scope=unit.scope | results | {PLACE: Value(data=place.model_dump(exclude_defaults=True))},
        part=part,
        activity=CLAUDE_TURN if part == "turn" else CLAUDE_TOOL,
        summary=f"{unit.step.id}: {target}",
    )


async def _settle(driver: Driver, unit: Unit) -> Outcome:
    outcome = await driver.settle(unit)
    for note in outcome.notes:
        driver.run.note(unit.step.id, note)
    return outcome
