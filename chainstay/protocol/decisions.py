"""What a person may answer to something that a run waits for."""

from collections.abc import Iterable
from typing import Any, Literal

from pydantic import ConfigDict, ValidationError

from chainstay.errors import ChainstayError
from chainstay.json_schema.schema import Schema
from chainstay.protocol.record import Message, Wait, WaitKind

Action = Literal["approve", "deny", "answer", "retry", "skip", "fail", "login"]
ACTIONS: dict[WaitKind, tuple[Action, ...]] = {
    "approval": ("approve", "deny"),
    "outcome_unknown": ("retry", "skip", "fail"),
    "question": ("answer", "deny"),
    "login": ("login",),
}


class Decision(Message):
    """A person's answer to one wait."""

    # A misspelt `id` must not turn into "whatever waits now".
    model_config = ConfigDict(extra="forbid")

    action: Action
    id: str | None = None
    """The wait that it settles; by default the oldest that the action fits."""
    reason: str = ""
    by: str = "a Temporal client"
    value: Any = None
    only: list[tuple[int, int]] | None = None
    """The first and last number of each stretch of rows that it decides; by default all of the wait's."""

    def covers(self, row: int) -> bool:
        return self.only is None or any(first <= row <= last for first, last in self.only)


def match(written: Any, waits: Iterable[Wait]) -> tuple[Wait, Decision]:
    """The wait that a decision settles, and the decision with that wait's id."""
    try:
        decision = Decision.model_validate(written)
    except ValidationError:
        actions = ", ".join(dict.fromkeys(action for each in ACTIONS.values() for action in each))
        message = (
            f"A decision is an object with `action` ({actions}) and maybe `id`, `reason`, `by`, `value` and `only`."
        )
        raise ChainstayError("invalid_input", message) from None
    waits = list(waits)
    wait = next((w for w in waits if decision.action in ACTIONS[w.kind] and decision.id in (None, w.id)), None)
    if wait is None:
        now = "; ".join(f"{w.id} takes {' or '.join(ACTIONS[w.kind])}" for w in waits) or "the run waits for nothing"
        raise ChainstayError("invalid_input", f"There is nothing to {decision.action}, so nothing changed: {now}.")
    if decision.only is not None and not wait.rows and wait.count == 1:
        raise ChainstayError("invalid_input", f"{wait.id} is not about a table's rows, so nothing changed.")
    if decision.only is not None and wait.rows and not overlap(decision.only, wait.rows):
        message = f"{wait.id} waits on rows {describe_rows(wait.rows)}, and none of those is named, so nothing changed."
        raise ChainstayError("invalid_input", message)
    return wait, decision.model_copy(update={"id": wait.id})


def with_checked_answer(wait: Wait, decision: Decision) -> Decision:
    """Never call this in workflow code: a stricter validator would break the replay of an answer it once took."""
    if decision.action != "answer" or not wait.answer_schema:
        return decision
    try:
        return decision.model_copy(update={"value": Schema(wait.answer_schema).convert(decision.value)})
    except ChainstayError as error:
        raise ChainstayError("invalid_input", f"The answer does not fit the question. {error.message}") from None


def overlap(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> list[tuple[int, int]]:
    both = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return [(start, end) for start, end in both if start <= end]


def describe_rows(rows: list[tuple[int, int]]) -> str:
    """As `--only` takes them."""
    shown = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in rows[:30])
    return shown + ",…" * (len(rows) > 30)
