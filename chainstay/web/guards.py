"""Keeps other web sites out: from reaching the console under a name of theirs, posting to it, or running in it."""

import ipaddress
import re
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chainstay.settings import Settings
from chainstay.web.console import console_of

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
    # With `no-referrer`, a browser would leave the Origin out of our own forms.
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Robots-Tag": "noindex, nofollow",
}
_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::\d{1,5})?")


class SecurityHeaders:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                keeping = "no-cache" if scope["path"].startswith("/static/") else "no-store"
                MutableHeaders(scope=message).update(_HEADERS | {"Cache-Control": keeping})
            await send(message)

        await self._app(scope, receive, send_with_headers)


class SameSite:
    """Refuses a Host that is not ours, and a change that another site's page asks for."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        settings, host = console_of(request).runs.runtime.settings, request.headers.get("host", "").lower()
        if not _is_our_host(host, settings):
            raise HTTPException(
                400, "This host name is not the console's. Set CHAINSTAY_WEB_URL or CHAINSTAY_WEB_HOSTS."
            )
        # A browser names the origin of every POST. A program that names none has no cookie but its own.
        origin = request.headers.get("origin", f"http://{host}").lower()
        ours = origin in (f"http://{host}", f"https://{host}", settings.web_url)
        foreign = not ours or request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none")
        if foreign and request.method not in ("GET", "HEAD"):
            raise HTTPException(403, "This request came from another site's page, so nothing changed.")
        await self._app(scope, receive, send)


def _is_our_host(host: str, settings: Settings) -> bool:
    """An address is safe, since it is only a name that another site can point at this machine."""
    name = _name(host)
    with suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    named = [(settings.web_url or "").partition("://")[2], *settings.web_hosts.lower().split(","), "localhost"]
    return bool(name) and name in map(_name, named)


def _name(host: str) -> str:
    found = _HOST.fullmatch(host.strip())
    return found[1] or found[2] if found else ""
