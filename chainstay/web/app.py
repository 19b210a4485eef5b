"""The application's routes. The public ones carry their own proof, and all the others need the operator's token."""

from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from chainstay.engine import wait_links
from chainstay.web import failures, hooks, sign_in
from chainstay.web.console import Console
from chainstay.web.guards import SameSite, SecurityHeaders
from chainstay.web.pages import downloads, flows, inbox, link, run, run_actions, run_list
from chainstay.web.responses import compile_templates

_FORM = ["GET", "POST"]


def public_routes() -> list[BaseRoute]:
    """Each is under a prefix of its own, so that a proxy can expose these and nothing else."""
    return [
        *hooks.routes(),
        Mount("/static", StaticFiles(directory=Path(__file__).with_name("static"))),
        Route(wait_links.PATH + "{token}", link.wait, methods=_FORM, middleware=[Middleware(SameSite)]),
    ]


def console_routes() -> list[BaseRoute]:
    """A run's id may hold slashes, so it always ends the path."""
    locked = [
        Route("/", run_list.runs),
        Route("/runs/{run:path}", run.run),
        Route("/runs/{run:path}", run_actions.act, methods=["POST"]),
        Route("/retry/{run:path}", run_actions.retry, methods=_FORM),
        Route("/downloads/{run:path}", downloads.download),
        Route("/inbox", inbox.inbox),
        Route("/inbox/{run:path}", inbox.wait, methods=_FORM),
        Route("/flows", flows.flows),
        Route("/flows/{flow:path}", flows.flow),
        Route("/flows/{flow:path}", flows.start, methods=["POST"]),
        Route("/sign-out", sign_in.sign_out, methods=["POST"]),
    ]
    return [
        Route("/sign-in", sign_in.sign_in, methods=_FORM),
        Mount("", routes=locked, middleware=[Middleware(sign_in.Locked)]),
    ]


def build_app(console: Console) -> ASGIApp:
    compile_templates()
    app = Starlette(
        routes=[*public_routes(), Mount("", routes=console_routes(), middleware=[Middleware(SameSite)])],
        exception_handlers=failures.HANDLERS,
    )
    app.state.console = console
    return SecurityHeaders(app)


def build_hooks_app(console: Console) -> ASGIApp:
    """Webhooks and callbacks alone, for a port that anyone may reach."""
    app = Starlette(routes=hooks.routes())
    app.router.redirect_slashes = False
    app.state.console = console
    return SecurityHeaders(app)
