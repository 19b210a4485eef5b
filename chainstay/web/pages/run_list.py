"""The list of runs."""

import asyncio
from base64 import b64decode, b64encode

from starlette.requests import Request
from starlette.responses import Response

from chainstay.errors import ChainstayError
from chainstay.runs.listing import STATUSES, Listed, RunFilter, moment
from chainstay.storage import signing
from chainstay.web.bodies import text
from chainstay.web.console import PATIENCE, console_of
from chainstay.web.responses import page

_RUNS = 40
_TIMES = {"1h": "In the last hour", "1d": "In the last day", "7d": "In the last week", "30d": "In the last 30 days"}


async def runs(request: Request) -> Response:
    flow, status, since = (text(request.query_params, name) for name in ("flow", "status", "since"))
    wanted = RunFilter(flow or None, status or None, moment(since) if since else None)
    found, following = await find_runs(request, wanted, _RUNS)
    served = await asyncio.to_thread(console_of(request).runs.runtime.catalog.flows)
    return page(
        request,
        "runs",
        runs=found,
        following=following,
        unfinished=following and len(found) < _RUNS,
        flows=sorted({*served, *(each.record.flow for each in found), flow} - {""}),
        statuses=STATUSES,
        times=_TIMES | ({since: f"Since {since}"} if since and since not in _TIMES else {}),
        filtered=wanted != RunFilter(),
        refresh=0 if "after" in request.query_params else 3,
    )


async def find_runs(request: Request, wanted: RunFilter, limit: int) -> tuple[list[Listed], str]:
    """The page that the parameter `after` names, and that parameter for the next."""
    runs, given = console_of(request).runs, text(request.query_params, "after")
    # It is signed, since Temporal takes one that has been cut short for an outage of its own.
    after = given and await signing.verify(runs.runtime.blobs, "page", given)
    if given and not after:
        raise ChainstayError("invalid_input", "This address is cut short. Start from the first page.")
    found = await runs.listing(wanted).page(limit, b64decode(after) if after else None, PATIENCE)
    following = found.following and await signing.sign(runs.runtime.blobs, "page", b64encode(found.following).decode())
    return found.runs, following or ""
