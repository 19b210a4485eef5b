"""`rows_per_call`: gives each row of a chunk its own share of the call's answer, or of its error.

A row is checked, approved and entered in the journal as if it were sent alone. So it keeps its own outcome, and a retry
may put the rows that are left in any chunks.
"""

from copy import copy
from typing import Any, cast

from chainstay.engine import answers
from chainstay.engine.call import Call, CallContext
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.sender import TableRow
from chainstay.errors import ChainstayError
from chainstay.flow.step import CallStep
from chainstay.json_values import follow, is_list


async def deal_answer(
    step: CallStep, rules: ResendRules, call: Call, output: Any, rows: list[tuple[TableRow, CallContext]]
) -> None:
    items = _items(step, output, len(rows))
    for place, (row, context) in enumerate(rows):
        own = output | {"usage": {}} if step.spends_tokens and place else output  # The call is paid for once.
        try:
            if items is not None:
                if "content" in (step.outputs or ()):  # Files and images go to the first row.
                    own = own | {"content": [] if place else step.rest(output)}
                answers.refuse_plain_error(step, call, step.with_value(own, items[place]))
                own = step.with_value(own, _replaced(step.value(output), step.select or "", items[place]))
            await rules.answered(row.entry, call, own, context)
        except ChainstayError as error:
            await rules.failed(row.entry, error, row.entry["attempts"])


def share_of(error: Exception, place: int) -> Exception:
    """The tokens that a failed call used count for its first row alone."""
    if not (place and isinstance(error, ChainstayError) and error.details):
        return error
    own = type(error).__new__(type(error))
    vars(own).update(vars(error), details={key: value for key, value in error.details.items() if key != "usage"})
    return own


def _items(step: CallStep, output: Any, count: int) -> list[Any] | None:
    """The step's value, if that is a list with an item for each row."""
    try:
        value = follow(step.value(output), step.select or "", "select")
    except ChainstayError:
        return None
    if isinstance(value, dict) and value.keys() == {"result"}:  # The Python SDK wraps a tool's list in this.
        value = value["result"]
    return list(value) if is_list(value) and len(value) == count else None


def _replaced(value: Any, path: str, item: Any) -> Any:
    """A copy with the item at the dot path, so that `select` finds it and `fail_when` still sees what is around it."""
    first, _, rest = path.strip(".").partition(".")
    if not first:
        return item
    changed = cast(Any, copy(value))
    changed[int(first) if is_list(value) else first] = _replaced(follow(value, first, "select"), rest, item)
    return changed
