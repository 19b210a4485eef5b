"""Renders pages. Every value is escaped, and has its control codes spelt out."""

import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote, unquote, urlencode

from jinja2 import Environment, PackageLoader
from markupsafe import Markup
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from chainstay import limits
from chainstay.json_values import as_text, shorten
from chainstay.protocol.record import total_tokens
from chainstay.runs.excerpts import excerpt, start_of
from chainstay.runs.exports import table_of
from chainstay.runs.listing import counts_so_far, row_counts, seconds_taken
from chainstay.runs.waits import question_of
from chainstay.web.console import console_of
from chainstay.words import counted, dollars, duration, printable

_NOTICE = "chainstay_notice"


def address(path: str, name: str = "", /, **query: Any) -> str:
    """The address of a page. `name` is a run's or a flow's, and what is empty stays out of the query."""
    given = urlencode({key: value for key, value in query.items() if value not in (None, "")})
    return path + quote(name, safe="") + f"?{given}" * bool(given)


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    def here(**changes: Any) -> str:
        """This page, with other parameters."""
        return address(request.scope["raw_path"].decode(errors="replace"), **{**request.query_params, **changes})

    user = getattr(request.state, "user", None)
    notice = unquote(request.cookies.get(_NOTICE, "")) if user else ""
    shared = {"user": user, "notice": notice, "here": here, "query": request.query_params, "refresh": 0}
    shared |= {"temporal_ui": console_of(request).temporal_ui}
    response = HTMLResponse(_templates.get_template(f"{template}.html").render(shared | values), status)
    if notice:
        response.delete_cookie(_NOTICE)
    return response


def compile_templates() -> None:
    """Compiles them all at the start, so that the first visitor to each page does not wait for it."""
    for name in _templates.list_templates():
        _templates.get_template(name)


def go_to(request: Request, destination: str, notice: str = "") -> Response:
    """Ends a POST. The next page shows `notice` once."""
    response = JSONResponse({"to": destination}) if wants_json(request) else RedirectResponse(destination, 303)
    if notice:
        response.set_cookie(_NOTICE, quote(notice)[:3500], 60, httponly=True, samesite="strict")
    return response


def wants_json(request: Request) -> bool:
    """The pages' script sends forms this way, so that one which is refused keeps what was typed in it."""
    return request.headers.get("accept") == "application/json"


def _moment(when: str | float) -> Markup:
    """The script turns it into the reader's own time."""
    at = (datetime.fromisoformat(when) if isinstance(when, str) else datetime.fromtimestamp(when, UTC)).astimezone(UTC)
    return Markup('<time datetime="{}">{}</time>').format(at.isoformat(timespec="seconds"), f"{at:%Y-%m-%d %H:%M} UTC")


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 0.95 else re.sub(r" 0 \w+$", "", duration(seconds))


def _ticked(message: str) -> Markup:
    """Messages put commands and field names in backticks."""
    parts = re.split(r"`([^`\n]+)`", printable(message))
    return Markup().join(Markup("<code>{}</code>").format(part) if at % 2 else part for at, part in enumerate(parts))


def _spelt_out(value: Any) -> Any:
    is_data = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value) if is_data else "" if value is None else value


_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    finalize=_spelt_out,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_templates.globals |= {"address": address, "limits": limits}
_templates.filters |= {
    "moment": _moment,
    "ticked": _ticked,
    "number": "{:,}".format,
    "duration": _duration,
    **{each.__name__: each for each in (as_text, shorten, counted, dollars, total_tokens, question_of)},
    **{each.__name__: each for each in (counts_so_far, row_counts, seconds_taken, excerpt, start_of, table_of)},
}
