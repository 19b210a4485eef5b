"""`rows_per_call`: gives each row of a chunk its own share of the call's answer, or of its error.

A row is checked, approved and entered in the journal as if it were sent alone. So it keeps its own outcome, and a retry
may put the rows that are left in any chunks.
"""

from copy import copy
from typing import Any, cast

from chainstay.engine import answers
from chainstay.engine.call import Call, CallContext
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.table_row import TableRow
from chainstay.errors import ChainstayError, UnprovenError
from chainstay.flow.step import CallStep, Step
from chainstay.json_values import follow, is_list
from chainstay.storage.entries import Entry


async def deal_answer(
    step: CallStep, rules: ResendRules, call: Call, output: Any, rows: list[tuple[TableRow, CallContext]]
) -> None:
    items = _items(step, output)
    is_dealt = items is not None and len(items) == len(rows)
    if items is not None and not is_dealt:
        rows[0][1].note("A chunk's answer was a list of another length than the chunk, so each row has all of it.")
    # With no telling whose item is an error, each row is in doubt.
    doubt = None if is_dealt else _first_error(step, call, output, items or [])
    for place, (row, context) in enumerate(rows):
        own = output | {"usage": {}} if step.spends_tokens and place else output  # The call is paid for once.
        if is_dealt and items:
            doubt, own = _first_error(step, call, own, [items[place]]), _with_item(step, own, items, place)
        else:
            row.entry["undealt"] = place
        try:
            if doubt:
                raise doubt
            await rules.answered(row.entry, call, own, context)
        except ChainstayError as error:
            await rules.failed(row.entry, error, row.entry["attempts"])


def dealt_now(step: Step, entry: Entry, output: Any) -> Any:
    """A stored answer as the row gets it under a `select` that has been put right."""
    if "undealt" not in entry or not isinstance(step, CallStep):
        return output
    if (items := _items(step, output)) is None or len(items) != entry["chunk"][1]:
        return output
    return _with_item(step, output, items, entry.pop("undealt"))


def as_meant_for_chunk(step: CallStep, call: Call, error: ChainstayError, size: int) -> ChainstayError:
    """A tool that fails on one item may have written those before it, so its error proves nothing of the others."""
    rule = step.fail_when if step.fail_when is not None else call.connection and call.connection.spec.fail_when
    is_flagged = type(error) is ChainstayError and error.code == "tool_error" and not error.details
    if not (is_flagged and call.write and size > 1) or rule is not None or step.retry.tool_errors:
        return error
    remedy = "It may have written some of its rows. Set `fail_when: false` if the tool writes all of them or none."
    return UnprovenError(error.code, f"{error.message.rstrip('.')}. {remedy}")


def share_of(error: Exception, place: int) -> Exception:
    """The tokens that a failed call used count for its first row alone."""
    if not (place and isinstance(error, ChainstayError) and error.details):
        return error
    own = type(error).__new__(type(error))
    vars(own).update(vars(error), details={key: value for key, value in error.details.items() if key != "usage"})
    return own


def _first_error(step: CallStep, call: Call, output: Any, items: list[Any]) -> ChainstayError | None:
    bare = output | {"content": []} if "content" in (step.outputs or ()) else output
    try:
        for item in items:
            answers.refuse_plain_error(step, call, step.with_value(bare, item))
    except ChainstayError as error:
        return error
    return None


def _with_item(step: CallStep, output: Any, items: list[Any], place: int) -> Any:
    if "content" in (step.outputs or ()):  # Files and images go to the first row.
        output = output | {"content": [] if place else step.rest(output)}
    return step.with_value(output, _replaced(step.value(output), step.select or "", items[place]))


def _items(step: CallStep, output: Any) -> list[Any] | None:
    """The step's value, if that is a list."""
    try:
        value = follow(step.value(output), step.select or "", "select")
    except ChainstayError:
        return None
    if isinstance(value, dict) and value.keys() == {"result"}:  # The Python SDK wraps a tool's list in this.
        value = value["result"]
    return list(value) if is_list(value) else None


def _replaced(value: Any, path: str, item: Any) -> Any:
    """A copy with the item at the dot path, so that `select` finds it and `fail_when` still sees what is around it."""
    first, _, rest = path.strip(".").partition(".")
    if not first:
        return item
    changed = cast(Any, copy(value))
    changed[int(first) if is_list(value) else first] = _replaced(follow(value, first, "select"), rest, item)
    return changed
