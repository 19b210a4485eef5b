"""One wait, with the form that settles it. The inbox and a link show the same page."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from chainstay.errors import ChainstayError
from chainstay.protocol.decisions import with_checked_answer
from chainstay.protocol.record import Wait
from chainstay.runs.excerpts import excerpt
from chainstay.runs.rows import ShownRow
from chainstay.runs.waits import Standing, find_standing, for_a_reviewer, is_over_rows, rows_decided, waiting_rows
from chainstay.web import decision_form
from chainstay.web.bodies import number, person, read_form, text
from chainstay.web.console import PATIENCE, console_of
from chainstay.web.pages.downloads import waiting_calls
from chainstay.web.responses import address, go_to, page

_ROWS = 50
_COLUMNS = 30
_LONGEST_VALUE = 2000
_SETTLED = (
    "This has been decided already, or no longer waits, so nothing changed. Reload the page to see how it stands."
)


class Asked(NamedTuple):
    run: str
    inside: str
    """The sub-flow that waits, if it is not the run itself."""
    wait: str


@dataclass
class WaitingRow:
    number: int
    target: str
    why: str
    arguments: dict[str, Any]
    cells: dict[str, Any]
    """Those that may be corrected."""


async def show_or_settle(request: Request, asked: Asked) -> Response:
    """Only a POST decides, since mail scanners and chat programs open links."""
    if request.method == "POST":
        return await _settle(request, asked)
    runs = console_of(request).runs
    standing = await find_standing(runs, *asked)
    wait, waiter = standing.open, standing.waiter
    if wait and waiter and (kind := text(request.query_params, "download")):
        return await waiting_calls(runs, waiter, wait, kind)
    shown: dict[str, Any] = {"rows": None}
    if wait and waiter and is_over_rows(wait):
        found = await waiting_rows(runs, waiter, wait, number(request.query_params, "from", 1), _ROWS, PATIENCE)
        shown = _table(wait, found.rows) | {"following": found.following}
    elif wait:
        call = wait.calls[0] if wait.calls else {}
        shown |= {"call": call, "arguments": excerpt(call["arguments"]) if call.get("arguments") else None}
    return page(
        request,
        "wait",
        record=standing.view.record,
        standing=standing,
        wait=wait,
        decided=[(notice, rows_decided(notice)) for notice in standing.decided],
        fields=decision_form.answer_fields(wait) if wait else [],
        refresh=1 if standing.in_progress else 0,
        **shown,
    )


def _table(wait: Wait, found: list[ShownRow]) -> dict[str, Any]:
    """What all the rows have in common is said once, above them."""
    rows = [_waiting_row(row) for row in found]
    editors = decision_form.editors(wait)
    columns = list(dict.fromkeys(name for row in rows for name in row.arguments))
    return {
        "rows": rows,
        "columns": list(dict.fromkeys([*columns[:_COLUMNS], *editors])),
        "more_columns": [name for name in columns[_COLUMNS:] if name not in editors],
        "editors": editors,
        "longest": _LONGEST_VALUE,
        "one_target": len({row.target for row in rows}) == 1,
        "one_reason": len({row.why for row in rows}) == 1,
    }


def _waiting_row(row: ShownRow) -> WaitingRow:
    assert row.entry
    call = row.entry.get("request", {})
    arguments = call.get("arguments")
    named = arguments if isinstance(arguments, dict) else {} if arguments is None else {"arguments": arguments}
    target = f"{call.get('tool')} on {call['connection']}" if "connection" in call else ""
    return WaitingRow(row.number, target, for_a_reviewer(row.entry["ask"]["message"]), named, call.get("cells", {}))


async def _settle(request: Request, asked: Asked) -> Response:
    console = console_of(request)
    async with read_form(request) as form:
        name = person(text(form, "name"))
        by = getattr(request.state, "user", None) or (f"{name} (by link)" if name else "someone with the link")
        if text(form, "do") == "check":
            wait = _still_open(await find_standing(console.runs, *asked), text(form, "wait"))
            with_checked_answer(wait, decision_form.corrections(wait, form))
            return JSONResponse({})
        async with console.changing(asked.run):
            wait = _still_open(await find_standing(console.runs, *asked), text(form, "wait"))
            try:
                await console.runs.get(asked.run).decide(decision_form.read_decision(wait, form, by))
            except ChainstayError:  # Someone elsewhere may have been quicker.
                _still_open(await find_standing(console.runs, *asked), wait.id)
                raise
    kept = {key: request.query_params.get(key) for key in ("wait", "inside")}
    return go_to(request, address(request.scope["raw_path"].decode(), **kept))


def _still_open(standing: Standing, shown: str) -> Wait:
    """The form names the wait that it showed, so one that is sent twice decides no other rows."""
    if standing.open is None or standing.open.id != shown:
        raise HTTPException(409, _SETTLED)
    return standing.open
