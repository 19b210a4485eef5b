"""Who is asking. The token comes as a bearer token, or once, in a form or an address, in return for a cookie."""

import hmac
import time
from hashlib import sha256

from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from chainstay.storage.signing import seal, unseal
from chainstay.web.bodies import person, read_form, text
from chainstay.web.console import console_of
from chainstay.web.responses import page, wants_json

_SESSION_SECONDS = 7 * 86_400
_NAMELESS = "the console's operator"
_LOCKED = "The console is locked. Set CHAINSTAY_WEB_TOKEN where it runs, and restart it."


class Locked:
    """Lets in only those who have shown the token. Pages find their name in `request.state.user`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, answer = Request(scope), self._app
        given = request.query_params
        if "token" in given and request.method == "GET":
            answer = _admit(request, given["token"], given.get("name", ""), _here(request))
        elif user := _user(request):
            request.state.user = user
        elif wants_json(request) or "authorization" in request.headers:
            message = "You are not signed in, so nothing changed. Sign in again in another tab, and try once more."
            answer = JSONResponse({"error": message}, 401, {"WWW-Authenticate": "Bearer"})
        else:
            answer = _form(request, _here(request))
        await answer(scope, receive, send)


async def sign_in(request: Request) -> Response:
    if request.method != "POST":
        return _form(request, "/", status=200)
    async with read_form(request) as form:
        return _admit(request, text(form, "token"), text(form, "name"), text(form, "next"))


async def sign_out(request: Request) -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(_cookie(request))
    return response


def _admit(request: Request, token: str, name: str, destination: str) -> Response:
    # A browser reads `//host` and `/\host` as another site.
    destination = destination if destination[:1] == "/" and destination[1:2] not in ("/", "\\") else "/"
    if not _is_token(request, token):
        return _form(request, destination, "That is not the token.", name)
    session = seal(_key(request), "session", [person(name) or _NAMELESS, time.time() + _SESSION_SECONDS])
    response = RedirectResponse(destination, 303)
    address = console_of(request).runs.runtime.settings.web_url
    secure = request.headers.get("origin", "").startswith("https:") or address == f"https://{request.url.netloc}"
    response.set_cookie(_cookie(request), session, _SESSION_SECONDS, httponly=True, secure=secure, samesite="lax")
    return response


def _form(request: Request, destination: str, problem: str = "", name: str = "", status: int = 401) -> Response:
    locked = None if console_of(request).token else _LOCKED
    response = page(request, "sign_in", status, next=destination, problem=problem, name=name, locked=locked)
    response.headers["WWW-Authenticate"] = "Bearer"
    return response


def _user(request: Request) -> str | None:
    scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer" and _is_token(request, bearer):
        # Only a proxy that has the token is believed about who it has signed in.
        return person(request.headers.get("x-forwarded-user", "")) or _NAMELESS
    session = console_of(request).token and unseal(_key(request), "session", request.cookies.get(_cookie(request), ""))
    return session[0] if session and time.time() < session[1] else None


def _is_token(request: Request, given: str) -> bool:
    return bool(console_of(request).token) and hmac.compare_digest(_hashed(given.strip()), _key(request))


def _key(request: Request) -> bytes:
    """A new token ends every session."""
    return _hashed(console_of(request).token or "")


def _hashed(token: str) -> bytes:
    return sha256(token.encode(errors="replace")).digest()


def _cookie(request: Request) -> str:
    """A browser shares a host's cookies among its ports, so two consoles need two names."""
    return f"chainstay_{request.url.port or 0}"


def _here(request: Request) -> str:
    query = request.url.remove_query_params(["token", "name"]).query
    return request.scope["raw_path"].decode(errors="replace") + f"?{query}" * bool(query)  # type: ignore[no-any-return]
