"""What a node type gives the call path, and what it is given.

A node's activity is one function, `prepare(step, context) -> Call`. It renders and checks, and has no effect: it
also runs in the check before a table's first call. Only the call's `send` acts.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.flow.connection import Connection
from chainstay.protocol.messages import Report
from chainstay.templates.render import render, render_text

if TYPE_CHECKING:
    from chainstay.engine.batch_context import BatchContext
    from chainstay.storage.journal import Entry

T = TypeVar("T")


class HandBackError(Exception):
    """This batch ends here, with its call unsent, and the workflow starts another."""

    def __init__(self, report: Report | None = None) -> None:
        self.report = report or Report()


@dataclass(frozen=True)
class ResolvedConnection:
    """A connection, resolved."""

    name: str
    spec: Connection
    endpoint: Endpoint
    key: str
    """What its pause and rate limit are kept under."""


@dataclass(frozen=True)
class Ask:
    """Why a call needs a person's approval."""

    message: str
    deadline: float | None = None
    notify: str | None = None
    strict: bool = False


@dataclass(slots=True)
class Call:
    send: Callable[[], Awaitable[Any]]
    """Makes one attempt, and gives the step's output. It raises the errors of `chainstay.errors`."""
    request: dict[str, Any]
    """Exactly what will be sent. An approval covers this, and a retry compares it."""
    write: bool = True
    """It may change something outside: it is fenced, and never sent again once it has succeeded."""
    repeatable: bool = False
    """A write that is safe to send again when its outcome is unknown. What is not a write always is."""
    costly: bool = False
    """A dry run withholds it, as it does a write."""
    audited: bool = True
    timeout: float | None = None
    """Used when the step sets none."""
    timed: bool = True
    """False when `send` keeps its own time."""
    link: ResolvedConnection | None = None
    """The connection whose pause and rate limit apply."""
    review: Callable[[], Ask | None] | None = None
    """Guardrails and approval policy. It raises to refuse."""
    connect: Callable[[], Awaitable[None]] | None = None
    """Runs before the call is fenced, so that failing to connect leaves no doubt."""
    delegated: bool = False
    """`send` gives a `Job` for the workflow, whose own calls are fenced one by one."""
    resumable: bool = False
    """A job that can be run again with other inputs, because each write inside it is recognised."""
    left_out: list[str] = field(default_factory=list)


class CallContext:
    """One call's view of its run."""

    __slots__ = ("entry", "scope", "work")

    def __init__(self, work: "BatchContext", entry: "Entry", scope: dict[str, Any]) -> None:
        self.work = work
        self.entry = entry
        self.scope = scope

    async def compute(self, function: Callable[[Any, dict[str, Any]], T], written: Any) -> T:
        """Applies a template function to this call's scope."""
        return await self.work.compute(function, written, self.scope)

    async def render(self, written: Any) -> Any:
        return await self.work.compute(render, written, self.scope)

    async def text(self, written: Any) -> str:
        return await self.work.compute(render_text, written, self.scope)

    async def link(self, written: str | Connection, tool: str | None = None) -> ResolvedConnection:
        """A declared, active connection that allows the tool, once it is not paused."""
        return await self.work.link(written, self.scope, tool)

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        said = self.work.runtime.secrets.redact(message or "")[:200]
        self.work.pulse.progress["call"] = {"done": done, "total": total, "message": said}

    @property
    def answer(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The state of a server's question, and the person's answer."""
        return (self.entry["resume"], self.entry["answer"]) if "answer" in self.entry else None


def computed(output: Any, request: dict[str, Any] | None = None) -> Call:
    """A call that touches nothing outside, whose output is already known."""

    async def send() -> Any:
        return output

    return Call(send, {"output": output} if request is None else request, write=False, audited=False)
