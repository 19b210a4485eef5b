"""What a node type gives the call pipeline, and what it is given.

A node type is one function, `prepare(step, context) -> Call`. It renders and checks, and has no effect: it also runs in
the check before a table's first call. Only the call's `send` acts.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from chainstay.connections.policy import Ask
from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.inner_entries import InnerEntries
from chainstay.engine.redacted import RedactedTexts
from chainstay.engine.runtime import C
from chainstay.flow.connection import Connection, Connections
from chainstay.flow.model import Flow
from chainstay.flow.step import Step
from chainstay.json_values import Row
from chainstay.protocol.batch import Batch
from chainstay.protocol.messages import Options, Run, Value
from chainstay.protocol.record import Usage, total_tokens
from chainstay.secrets.vault import Secrets
from chainstay.storage.entries import Entry
from chainstay.storage.events import Inbox
from chainstay.storage.live_output import LiveOutput
from chainstay.storage.values import Values
from chainstay.templates.render import render, render_text

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session

T = TypeVar("T")
_RELIST_SECONDS = 5.0


@dataclass(slots=True)
class Call:
    """A call that is ready to be sent."""

    send: Callable[[], Awaitable[Any]]
    """Makes one attempt, and gives the step's output. It raises the errors of `chainstay.errors`."""
    request: dict[str, Any]
    """Exactly what will be sent. An approval covers this, and a retry compares it."""
    write: bool = True
    """It may change something outside: it is entered in the journal first, and never sent again once it succeeded."""
    repeatable: bool = False
    """A write that is safe to send again when its outcome is unknown. What is not a write always is."""
    costly: bool = False
    """A dry run withholds it, as it does a write."""
    audited: bool = True
    timeout: float | None = None
    """Used when the step sets none."""
    timed: bool = True
    """False when `send` keeps its own time. `timeout` is then the most that it takes in all."""
    connection: ResolvedConnection | None = None
    """The connection whose pause, rate limit and `fail_when` apply."""
    review: Callable[[], Ask | None] | None = None
    """Guardrails and approval policy. It raises to refuse."""
    connect: Callable[[], Awaitable[None]] | None = None
    """Runs before a write is entered in the journal, so that failing to connect leaves no doubt."""
    may_hide_errors: bool = False
    """It goes to a server, which may answer with an error and not flag it."""
    read_reply: Callable[[dict[str, Any]], Any] | None = None
    """For a call that a server may run as a task: turns the tool's result into the step's output, as `send` would."""
    may_be_task: bool = False
    """If its answer is lost, it may be running as a task, which can take effect at any time."""
    confirm: "Call | None" = None
    """A read that shows whether this write was made, should its answer be lost."""
    delegated: bool = False
    """`send` gives a `Job` for the workflow, whose own calls are entered in the journal one by one."""
    resumable: bool = False
    """A job that can be run again with other inputs, because each write inside it is recognised."""
    left_out: list[str] = field(default_factory=list)
    """The optional arguments that were empty."""
    unrecorded: Any = None
    """What is sent besides `request` and kept out of the record, such as headers."""

    def besides_request(self) -> Any:
        server = self.connection and self.connection.endpoint
        return [self.unrecorded, server and [server.url, server.headers, server.args, server.env]]


class CallContext:
    """All that a node type may see and use while it makes one call."""

    __slots__ = ("_entry", "_shared", "entries", "scope")

    def __init__(
        self, shared: BatchContext, entry: Entry, scope: dict[str, Any], entries: InnerEntries | None = None
    ) -> None:
        self._shared = shared
        self._entry = entry
        self.scope = scope
        """What its templates see."""
        self.entries = entries
        """The journal entries of the inline job that this call starts, or is inside."""

    def with_scope(self, scope: dict[str, Any]) -> "CallContext":
        return CallContext(self._shared, self._entry, scope, self.entries)

    # Templates

    async def compute(self, function: Callable[[Any, dict[str, Any]], T], written: Any) -> T:
        """Applies a template function to this call's scope."""
        return await self._shared.compute(function, written, self.scope)

    async def render(self, written: Any) -> Any:
        return await self._shared.compute(render, written, self.scope)

    async def text(self, written: Any) -> str:
        return await self._shared.compute(render_text, written, self.scope)

    # The run and the call

    @property
    def batch(self) -> Batch:
        """What the workflow asked for: the run, the step and the tokens that are left."""
        return self._shared.batch

    @property
    def shared(self) -> BatchContext:
        """For the engine's own use."""
        return self._shared

    @property
    def in_table(self) -> bool:
        return self._shared.table

    @property
    def is_for_a_row(self) -> bool:
        """Whether the call is made for a row, of this step's table or of a table around the step."""
        return self._shared.for_rows

    @property
    def is_among_many(self) -> bool:
        """The same activity makes this call for other rows too."""
        return self._shared.many

    @property
    def index(self) -> int:
        return self._entry["i"]

    @property
    def place(self) -> tuple[str, int]:
        """Its unit and its row's index there."""
        return (self._entry["unit"], 0) if "unit" in self._entry else (self.batch.unit, self._entry["i"])

    @property
    def key(self) -> str:
        return self._entry["key"]

    @property
    def decision(self) -> dict[str, Any]:
        """The approval that let it through."""
        return self._entry["decision"]

    @property
    def answer(self) -> tuple[dict[str, Any], dict[str, Any]] | None:
        """The state of a server's question, and the person's answer. With `resend`, the call is to begin again."""
        entry = self._entry
        if "answer" not in entry:
            return None
        return entry["resume"] | ({"resend": True} if entry.get("resend") else {}), entry["answer"]

    @property
    def inbox(self) -> Inbox:
        return self._shared.inbox

    # The worker

    @property
    def values(self) -> Values:
        return self._shared.values

    @property
    def secrets(self) -> Secrets:
        return self._shared.secrets

    @property
    def redacted(self) -> RedactedTexts:
        return self._shared.redacted

    @property
    def live_output(self) -> LiveOutput:
        return self._shared.live_output

    @property
    def data_folder(self) -> Path:
        return self._shared.runtime.settings.data

    def client(self, kind: Callable[[], C]) -> C:
        """The worker's one client of this kind, made when first needed and closed with the worker."""
        return self._shared.runtime.client(kind)

    # Servers

    async def declared(self) -> Connections:
        return await self._shared.declared()

    async def connection(self, written: str | Connection, tool: str | None = None) -> ResolvedConnection:
        """A declared, active connection that allows the tool and is not paused."""
        return await self._shared.connection(written, self.scope, tool)

    async def check_pause(self, connection: ResolvedConnection, *, write: bool) -> None:
        await self._shared.check_pause(connection, write=write)

    async def session(self, connection: ResolvedConnection, *, write: bool = False) -> "Session":
        shared = self._shared
        return await shared.runtime.sessions.for_call(connection, shared.top.batch, shared.queued, write=write)

    def may_relist(self, *, first: bool = False) -> bool:
        """Whether to have the server list its tools again. A table's rows do so at `first`, and then now and then."""
        relisted, step = self._shared.top.relisted, f"{self.batch.run.flow} {self.batch.step}"
        if step in relisted and (first or time.monotonic() - relisted[step] < _RELIST_SECONDS):
            return False
        relisted[step] = time.monotonic()
        return True

    # What it has to tell

    def note(self, text: str) -> None:
        """Adds a remark to the step's record."""
        self._shared.notes[text] = None

    def progress(self, done: float, total: float | None = None, message: str | None = None) -> None:
        said = self.secrets.redact(message or "")[:200]
        self._shared.progress["call"] = {"done": done, "total": total, "message": said}

    def spend(self, usage: Usage) -> int:
        """Counts tokens that the call has used before it ends, and gives its total."""
        self._shared.spend(self._entry, usage)
        return total_tokens(self._entry["usage"])

    def has_written(self) -> None:
        """The write was made, so it is never sent again, even if the call now fails."""
        self._entry["ran"] = True

    async def may_go_on(self) -> bool:
        """For a call of several requests: whether this attempt may send the next."""
        return await self._shared.heartbeat.stands() and not self._shared.heartbeat.given_up

    # Jobs

    def flow(self, name: str) -> Flow:
        """A flow that the run recorded with its own."""
        return self._shared.recorded.flows[name].flow

    @property
    def is_inline(self) -> bool:
        """The job runs inside this activity, and not in the workflow."""
        return self._entry.get("inline", False)

    @property
    def is_redone(self) -> bool:
        """`retry --from` has asked for this step afresh."""
        return self.batch.step in self._shared.recorded.redone(self.batch.run.options)

    @property
    def sub_flow_options(self) -> Options:
        options, redo_from = self.batch.run.options, "*" if self.is_redone else None
        return options.model_copy(
            update={"depth": options.depth + 1, "redo_from": redo_from, "in_row": self.is_for_a_row}
        )

    def seen(self, reads: list[str]) -> dict[str, Any]:
        """A summary of the values that a job's calls read, by which a retry tells whether they have changed."""
        shared, scope = self._shared, self.scope
        seen = {name: scope[name] for name in ("row", "error", "previous") if name in scope}
        if shared.top is not shared:
            return seen | {name: scope["steps"].get(name[6:]) if "." in name else scope.get(name) for name in reads}
        return seen | {name: value.model_dump() for name, value in self.batch.scope.items() if name in reads}

    @property
    def job_run(self) -> Run:
        """The run as a job's own calls see it. Under a `once` key, their journal is the key's."""
        if "shared" not in self._entry:
            return self.batch.run
        journal, generation = self._entry["shared"]
        return self.batch.run.model_copy(update={"journal": journal, "shared": journal, "generation": generation})

    @property
    def job_name(self) -> str:
        """The job's name, which is unique within the journal of `job_run`."""
        return "once" if "shared" in self._entry else self.key

    @property
    def job_age(self) -> float:
        """The seconds since the job was first handed to the workflow, which a reset may since have lost."""
        return max(0.0, time.time() - self._entry["at"]) if self._entry["attempts"] > 1 else 0.0

    async def job_scope(self) -> dict[str, Value]:
        """The row, for the calls inside a job."""
        if not self.in_table or self.is_inline:
            return {}
        row = self.scope["row"]
        return {
            "row": await self.values.pack(row),
            "columns": Value(data=row.columns if isinstance(row, Row) else None),
        }


Prepare = Callable[[Any, CallContext], Awaitable[Call]]


@dataclass(frozen=True)
class NodeType:
    """A custom node type: its spec, and the function that turns a step into a call."""

    spec: type[Step]
    prepare: Prepare


def computed(output: Any, request: dict[str, Any] | None = None) -> Call:
    """A call that touches nothing outside, whose output is already known."""

    async def send() -> Any:
        return output

    return Call(send, {"output": output} if request is None else request, write=False, audited=False)
