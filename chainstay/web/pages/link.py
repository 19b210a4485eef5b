"""The page behind the link that `notify` sends. It needs no account, and opens one wait."""

import time

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from chainstay.engine.wait_links import read_link
from chainstay.runs.handle import NoRunError
from chainstay.web.console import console_of
from chainstay.web.pages.wait import Asked, show_or_settle


async def wait(request: Request) -> Response:
    link = await read_link(console_of(request).runs.runtime.blobs, request.path_params["token"])
    if link is None:
        raise HTTPException(404, "This link is not valid. Check that all of it was copied.")
    if time.time() >= link.expires:
        raise HTTPException(410, "Ask whoever runs this flow. If it still waits, they can decide it in the console.")
    try:
        return await show_or_settle(request, Asked(link.run, link.inside, link.wait))
    except NoRunError:
        raise HTTPException(410, "What it was about is no longer kept.") from None
