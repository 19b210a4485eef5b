"""Everything that waits for a person."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from chainstay.errors import ChainstayError
from chainstay.protocol.record import Record
from chainstay.runs.control import Runs
from chainstay.runs.listing import RunFilter
from chainstay.storage.blobs import STORE_ERRORS
from chainstay.web.bodies import text
from chainstay.web.console import console_of
from chainstay.web.pages.run_list import find_runs
from chainstay.web.pages.wait import Asked, show_or_settle
from chainstay.web.responses import page

_RUNS = 20


async def inbox(request: Request) -> Response:
    found, following = await find_runs(request, RunFilter(status="waiting"), _RUNS)
    records = await asyncio.gather(*(_as_it_is_now(console_of(request).runs, each.record) for each in found))
    return page(
        request,
        "inbox",
        records=[record for record in records if record.waiting],
        following=following,
        unfinished=following and len(found) < _RUNS,
        refresh=0 if "after" in request.query_params else 3,
    )


async def _as_it_is_now(runs: Runs, listed: Record) -> Record:
    """The list still has a wait whose decision no worker has heard. One unreadable run must not hide the others."""
    try:
        return (await runs.get(listed.id).view()).record
    except (ChainstayError, *STORE_ERRORS):
        return listed


async def wait(request: Request) -> Response:
    given = request.query_params
    return await show_or_settle(request, Asked(request.path_params["run"], text(given, "inside"), text(given, "wait")))
