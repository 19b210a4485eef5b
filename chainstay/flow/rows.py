"""How a call's outcome joins its row."""

from typing import Any

from chainstay.flow.step import CallStep
from chainstay.json_values import as_text, is_list

MARKERS = ("_success", "_error", "_error_code", "_error_step")
Cells = dict[str, Any]


def as_row(item: Any, column: str = "value") -> Cells:
    return item if isinstance(item, dict) else {column: item}


def has_failed(item: Any) -> bool:
    """Text counts too, since a table that has been through a CSV file is all text."""
    return isinstance(item, dict) and (item.get("_success") is False or item.get("_success") in ("false", "FALSE"))


def untouched(item: Any) -> Cells:
    return {**as_row(item), "_success": not has_failed(item)}


def failed(item: Any, step: str, code: str, message: str) -> Cells:
    if has_failed(item) and item.get("_error_code") == "outcome_unknown":
        return untouched(item)  # A later failure must not hide a write that may have happened.
    return {**as_row(item), "_success": False, "_error": message, "_error_code": code, "_error_step": step}


def merged(item: Any, step: CallStep, value: Any) -> Cells:
    row = dict(as_row(item))
    for name, cell in ({step.into: value} if step.into else as_row(value, step.id)).items():
        while name in MARKERS or (row.get(name) not in (None, "") and as_text(row[name]) != as_text(cell)):
            name = f"{step.id}_{name}"
        if row.get(name) in (None, ""):
            row[name] = cell
    row["_success"] = not has_failed(item)
    return row


def from_value(step: CallStep, value: Any) -> list[Cells]:
    """The rows that a value gives under `replace` and `append`."""
    items = value if is_list(value) else [] if value is None else [value]
    return [untouched({step.into: item} if step.into else as_row(item, step.id)) for item in items]


def ordered_columns(columns: list[str]) -> list[str]:
    """The markers last, where a spreadsheet's reader expects them."""
    return [name for name in columns if name not in MARKERS] + [name for name in MARKERS if name in columns]
