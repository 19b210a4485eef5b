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
DEADLINE = "the deadline"
"""Who denies what nobody has decided in time."""


class RowDecision(Message):
    """What a person has decided about one row."""

    model_config = ConfigDict(extra="forbid")

    action: Action
    reason: str = ""
    cells: dict[str, Any] = {}
    """The corrections that come with an approval."""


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
    rows: dict[int, RowDecision] = {}
    """Rows that are decided each in its own way, by number. With an empty `only`, all the others go on waiting."""

    def about(self, row: int) -> RowDecision | None:
        """None if the row is left waiting."""
        if row in self.rows:
            return self.rows[row]
        covered = self.only is None or any(first <= row <= last for first, last in self.only)
        return RowDecision(action=self.action, reason=self.reason) if covered else None


def match(written: Any, waits: Iterable[Wait]) -> tuple[Wait, Decision]:
    """The wait that a decision settles, and the decision with that wait's id."""
    try:
        decision = Decision.model_validate(written)
    except ValidationError:
        actions = ", ".join(dict.fromkeys(action for each in ACTIONS.values() for action in each))
        others = "`id`, `reason`, `by`, `value`, `only` and `rows`"
        message = f"A decision is an object with `action` ({actions}) and maybe {others}."
        raise ChainstayError("invalid_input", message) from None
    waits = list(waits)
    wait = next((w for w in waits if decision.action in ACTIONS[w.kind] and decision.id in (None, w.id)), None)
    if wait is None:
        now = "; ".join(f"{w.id} takes {' or '.join(ACTIONS[w.kind])}" for w in waits) or "the run waits for nothing"
        raise ChainstayError("invalid_input", f"There is nothing to {decision.action}, so nothing changed: {now}.")
    if problem := _row_problem(wait, decision):
        raise ChainstayError("invalid_input", f"{wait.id} {problem}, so nothing changed.")
    return wait, decision.model_copy(update={"id": wait.id})


def _row_problem(wait: Wait, decision: Decision) -> str | None:
    if decision.only is None and not decision.rows:
        return None
    if not wait.rows and wait.count == 1:
        return "is not about a table's rows"
    if decision.only == [] and not decision.rows:
        return "is given no row to decide"
    if wait.rows and decision.only and not overlap(decision.only, wait.rows):
        return f"waits on rows {describe_rows(wait.rows)}, and none of those is named"
    for number, row in decision.rows.items():
        if wait.rows and not any(first <= number <= last for first, last in wait.rows):
            return f"waits on rows {describe_rows(wait.rows)}, and not on row {number}"
        if row.action not in ACTIONS[wait.kind] or row.action == "answer":
            return f"cannot {row.action} row {number} by itself"
        if row.cells and row.action != "approve":
            return "takes corrections only with an approval"
        for column in row.cells.keys() - (wait.edit or {}).keys():
            return f"does not have {column!r} among the columns of its `edit`"
    return None


def with_checked_answer(wait: Wait, decision: Decision) -> Decision:
    """Converts an answer, or corrected cells, to what their schemas ask for.

    Never call this in workflow code: a stricter validator would break the replay of an answer it once took.
    """
    if wait.edit and decision.rows:
        return decision.model_copy(update={"rows": _checked_rows(wait.edit, decision.rows)})
    if decision.action != "answer" or not wait.answer_schema:
        return decision
    try:
        return decision.model_copy(update={"value": Schema(wait.answer_schema).convert(decision.value)})
    except ChainstayError as error:
        raise ChainstayError("invalid_input", f"The answer does not fit the question. {error.message}") from None


def _checked_rows(edit: dict[str, dict[str, Any]], rows: dict[int, RowDecision]) -> dict[int, RowDecision]:
    schemas = {column: Schema(schema) for column, schema in edit.items()}
    checked = {number: row.model_copy(deep=True) for number, row in rows.items()}
    problems: dict[int, dict[str, str]] = {}
    for number, row in checked.items():
        for column, cell in row.cells.items():
            try:
                row.cells[column] = schemas[column].convert(cell)
            except ChainstayError as error:
                problems.setdefault(number, {})[column] = error.message
    if problems:
        said = [f"row {row}, {column}: {why}" for row, cells in problems.items() for column, why in cells.items()]
        message = "\n  ".join(["A correction does not fit, so nothing changed.", *said[:10]])
        raise ChainstayError("invalid_input", message, details={"cells": problems})
    return checked


def overlap(first: list[tuple[int, int]], second: list[tuple[int, int]]) -> list[tuple[int, int]]:
    both = ((max(a, c), min(b, d)) for a, b in first for c, d in second)
    return [(start, end) for start, end in both if start <= end]


def describe_rows(rows: list[tuple[int, int]]) -> str:
    """As `--only` takes them."""
    shown = ",".join(str(first) if first == last else f"{first}-{last}" for first, last in rows[:30])
    return shown + ",…" * (len(rows) > 30)
