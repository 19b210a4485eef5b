"""Reads a wait's form as one decision.

The button `do` is an action for the whole wait, or `marked` for only the rows that have one. A row's fields are
`row.NUMBER` for its action, `reason.NUMBER`, and for each correction `cell.NUMBER.COLUMN`, with `was.NUMBER.COLUMN` for
what the page showed there.
"""

from collections import defaultdict
from typing import Any

from starlette.datastructures import FormData

from chainstay.errors import ChainstayError
from chainstay.protocol.decisions import ACTIONS, Action, Decision, RowDecision
from chainstay.protocol.record import Wait
from chainstay.web.bodies import number, text
from chainstay.web.fields import Field, field_for, fields_for, read_fields

_LONGEST_REASON = 1000


def answer_fields(wait: Wait) -> list[Field]:
    schema = wait.answer_schema or {}
    return fields_for(schema.get("properties"), schema.get("required") or ())


def editors(wait: Wait) -> dict[str, Field]:
    return {column: field_for(column, schema) for column, schema in (wait.edit or {}).items()}


def read_decision(wait: Wait, form: FormData, by: str) -> Decision:
    marked = {_row(key): text(form, key) for key in form if key.startswith("row.") and text(form, key)}
    cells, reason, only_marked = _changed_cells(wait, form), _reason(form, "reason"), text(form, "do") == "marked"
    if only_marked and not marked:
        raise ChainstayError("invalid_input", "No row is marked, so nothing changed. Mark the rows to decide.")
    action = _action(wait, next(iter(marked.values())) if only_marked else text(form, "do"))
    if only_marked and (undecided := sorted(cells.keys() - marked.keys())):
        message = f"Row {undecided[0]} is corrected but not marked, so nothing changed. Approve it, or undo the change."
        raise ChainstayError("invalid_input", message)
    rows = {}
    for row in sorted({*marked, *cells}):
        own = _action(wait, marked.get(row, action))
        why = (own != "approve" and _reason(form, f"reason.{row}")) or reason
        rows[row] = RowDecision(action=own, reason=why, cells=cells.get(row, {}) if own == "approve" else {})
    value = read_fields(answer_fields(wait), form) if action == "answer" else None
    only: list[tuple[int, int]] | None = [] if only_marked else None
    return Decision(action=action, id=wait.id, by=by, reason=reason, value=value, only=only, rows=rows)


def corrections(wait: Wait, form: FormData) -> Decision:
    """The changed cells alone, to be checked and not sent."""
    rows = {row: RowDecision(action="approve", cells=cells) for row, cells in _changed_cells(wait, form).items()}
    return Decision(action="approve", id=wait.id, only=[], rows=rows)


def _changed_cells(wait: Wait, form: FormData) -> dict[int, dict[str, Any]]:
    """A cell that was not touched keeps its own value, which may not survive being shown as text."""
    changed: dict[int, dict[str, Any]] = defaultdict(dict)
    known = editors(wait)
    for key in (key for key in form if key.startswith("cell.")):
        row, column, typed = _row(key), key.split(".", 2)[-1], text(form, key)
        was = key.replace("cell.", "was.", 1)
        if text(form, f"row.{row}") == "deny" or (was in form and typed == text(form, was)):
            continue
        if column not in known:
            raise ChainstayError(
                "invalid_input", f"The column {column[:80]!r} cannot be corrected, so nothing changed."
            )
        try:
            changed[row][column] = known[column].value_of(typed)
        except ChainstayError as error:
            details = {"cells": {row: {column: error.message}}}
            raise ChainstayError("invalid_input", f"Row {row}: {error.message}", details=details) from None
    return dict(changed)


def _row(key: str) -> int:
    return number({"row": key.split(".")[1]}, "row", 0)


def _action(wait: Wait, written: str) -> Action:
    for action in ACTIONS[wait.kind]:
        if action == written:
            return action
    raise ChainstayError("invalid_input", f"This takes {' or '.join(ACTIONS[wait.kind])}, so nothing changed.")


def _reason(form: FormData, name: str) -> str:
    if len(reason := text(form, name).strip()) > _LONGEST_REASON:
        raise ChainstayError("invalid_input", f"A reason has at most {_LONGEST_REASON:,} characters. Shorten it.")
    return reason
