"""Everything that waits for a person."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from chainstay.runs.listing import RunFilter
from chainstay.web.bodies import text
from chainstay.web.console import console_of
from chainstay.web.pages.run_list import find_runs
from chainstay.web.pages.wait import Asked, show_or_settle
from chainstay.web.responses import page

_RUNS = 20


async def inbox(request: Request) -> Response:
    found, following = await find_runs(request, RunFilter(status="waiting"), _RUNS)
    # The list still has a wait whose decision no worker has heard yet.
    views = await asyncio.gather(*(console_of(request).runs.get(each.record.id).view() for each in found))
    return page(
        request,
        "inbox",
        records=[view.record for view in views if view.record.waiting],
        following=following,
        unfinished=following and len(found) < _RUNS,
        refresh=0 if "after" in request.query_params else 3,
    )


async def wait(request: Request) -> Response:
    given = request.query_params
    return await show_or_settle(request, Asked(request.path_params["run"], text(given, "inside"), text(given, "wait")))
