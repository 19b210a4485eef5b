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
    # A misspelt `id` must not turn into "whatever waits now".
    model_config = ConfigDict(extra="forbid")

    action: Action
    id: str | None = None
    """The wait that it settles; by default the oldest that the action fits."""
    reason: str = ""
    by: str = "a Temporal client"
    value: Any = None


def match(written: Any, waits: Iterable[Wait]) -> tuple[Wait, Decision]:
    """The wait that a decision settles, and the decision with its answer converted."""
    try:
        decision = Decision.model_validate(written)
    except ValidationError:
        actions = ", ".join(dict.fromkeys(action for each in ACTIONS.values() for action in each))
        message = f"A decision is an object with `action` ({actions}) and optionally `id`, `reason`, `by` and `value`."
        raise ChainstayError("invalid_input", message) from None
    waits = list(waits)
    wait = next((w for w in waits if decision.action in ACTIONS[w.kind] and decision.id in (None, w.id)), None)
    if wait is None:
        now = "; ".join(f"{w.id} takes {' or '.join(ACTIONS[w.kind])}" for w in waits) or "the run waits for nothing"
        raise ChainstayError("invalid_input", f"There is nothing to {decision.action}, so nothing changed: {now}.")
    value = decision.value
    if decision.action == "answer" and wait.answer_schema:
        try:
            value = Schema(wait.answer_schema).convert(value)
        except ChainstayError as error:
            raise ChainstayError("invalid_input", f"The answer does not fit the question. {error.message}") from None
    return wait, decision.model_copy(update={"id": wait.id, "value": value})
