"""How a call's outcome joins its row."""

from collections import Counter
from typing import Any

from chainstay.binary import is_bytes
from chainstay.flow.step import CallStep
from chainstay.json_schema.spellings import boolean
from chainstay.json_values import as_text, is_list
from chainstay.notation import as_in
from chainstay.templates.render import template, texts, uses_data
from chainstay.words import counted

MARKERS = ("_success", "_remembered", "_error", "_error_code", "_error_step")
_ALSO_FALSE = ("0.0", "falsch", "faux", "falso", "onwaar", "falskt", "fałsz", "nepravda", "ложь")
"""As a data frame saves it, and a spreadsheet in another language."""
Cells = dict[str, Any]
Diverted = Counter[tuple[str, str]]
"""How many values were meant for the first column and went to the second."""


def as_row(item: Any, column: str = "value") -> Cells:
    return item if isinstance(item, dict) and not is_bytes(item) else {column: item}


def has_failed(item: Any) -> bool:
    """Any spelling of false counts, since a table may have been through a CSV file or a spreadsheet."""
    mark = item.get("_success") if isinstance(item, dict) else None
    if isinstance(mark, str):
        return boolean(mark) is False or mark.strip().lower() in _ALSO_FALSE
    return bool(mark == 0)


def untouched(item: Any) -> Cells:
    return {**as_row(item), "_success": not has_failed(item)}


def failed(item: Any, step: str, code: str, message: str) -> Cells:
    if has_failed(item) and item.get("_error_code") == "outcome_unknown":
        return untouched(item)  # A later failure must not hide a write that may have happened.
    return {**as_row(item), "_success": False, "_error": message, "_error_code": code, "_error_step": step}


def merged(item: Any, step: CallStep, value: Any, diverted: Diverted | None = None) -> Cells:
    """The row with the value's fields. `diverted` counts each that found its column filled and went to another."""
    row = dict(as_row(item))
    value = as_in(value, row)  # The journal keeps it as plain JSON.
    for field, cell in ({step.into: value} if step.into else as_row(value, step.id)).items():
        if field not in MARKERS and _overwrites(step, field):
            row[_column_for(step, field, row)] = cell
            continue
        name = field
        while name in MARKERS or (row.get(name) not in (None, "") and as_text(row[name]) != as_text(cell)):
            name = f"{step.id}_{name}"
        if row.get(name) in (None, ""):
            row[name] = cell
        if diverted is not None and name != field and field not in MARKERS:
            diverted[field, name] += 1
    row["_success"] = not has_failed(item)
    return row


def _column_for(step: CallStep, field: str, row: Cells) -> str:
    """`row.email` finds the column `Email`, so a value for `email` that is made from it goes back there."""
    if field in row:
        return field
    alike = [name for name in row if name.strip().casefold() == field.casefold() and name not in MARKERS]
    sources = (text for _, written, _ in step.templates() for _, text in texts(written) if uses_data(text))
    return alike[0] if len(alike) == 1 and any(("row", field) in template(each).reads for each in sources) else field


def _overwrites(step: CallStep, column: str) -> bool:
    return step.overwrite if isinstance(step.overwrite, bool) else column in step.overwrite


def diversion_notes(diverted: Diverted) -> list[str]:
    """What a step's record says about the values that `merged` diverted."""
    return [
        f"{counted(count, 'value')} differed from the filled column {field!r} and went to {column!r}. "
        f"To replace such cells, set `overwrite: [{field}]`."
        for (field, column), count in diverted.items()
    ]


def from_value(step: CallStep, value: Any, source: Any = None) -> list[Cells]:
    """The rows that a value gives under `replace` and `append`. `source` is the row that it was made for."""
    value = as_in(value, source)
    items = value if is_list(value) else [] if value is None else [value]
    return [untouched({step.into: item} if step.into else as_row(item, step.id)) for item in items]


def ordered_columns(columns: list[str]) -> list[str]:
    """The markers last, where a spreadsheet's reader expects them."""
    return [name for name in columns if name not in MARKERS] + [name for name in MARKERS if name in columns]
