"""What the calls of one batch share. A batch is one activity's work on a step's calls."""

import asyncio
import math
import time
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any, TypeVar

from temporalio import activity
from temporalio.service import RPCError

from chainstay.connections import policy, resolve
from chainstay.connections.resolve import ResolvedConnection
from chainstay.engine.activity_errors import describe_outage
from chainstay.engine.catalog import unknown_connection
from chainstay.engine.definitions import RecordedFlow
from chainstay.engine.heartbeat import Heartbeat
from chainstay.engine.redacted import RedactedTexts
from chainstay.engine.runtime import Runtime
from chainstay.engine.table_row import TableRow
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.connection import Connection, Connections
from chainstay.flow.step import CallStep
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.protocol.batch import Batch, JournalMark
from chainstay.protocol.interrupts import (
    BatchOverError,
    ConnectionPausedError,
    NeedsMoreTimeError,
    NeedsRegularActivityError,
)
from chainstay.protocol.record import Preview, Usage, add_counts, total_tokens
from chainstay.storage.entries import Entry
from chainstay.storage.events import Inbox
from chainstay.storage.journal import Journal, generation_folder
from chainstay.storage.live_output import LiveOutput
from chainstay.templates.render import may_take_long, render_text, texts, uses_data

T = TypeVar("T")
HEAVY = "$heavy"
"""In one row's scope if that has tables or large values, which are kept off the event loop."""
SLICE_SECONDS = 300.0
"""A batch takes new rows for this long, so that its run can continue as new now and then."""
_POLICY_SECONDS = 1.0
_POLL_SECONDS = 0.2
_LOCAL_PATIENCE = 0.5
"""A local activity holds its workflow task, so it waits no longer than this for anything but its call."""
_STORING_SECONDS = 2.0
"""What a call leaves of its activity's time, for storing its outcome."""


class BatchContext:
    """One step's scope, journal and clock in an activity, and the connections as they are in force for it."""

    def __init__(
        self,
        runtime: Runtime,
        batch: Batch,
        recorded: RecordedFlow,
        outer: "BatchContext | None" = None,
        journal: Journal | None = None,
    ) -> None:
        """For a step inside a row's inline job, `outer` is the context of the step around it.

        `journal` is given if that outer step's journal also holds this step's entries.
        """
        self.runtime = runtime
        self.batch = batch
        self.recorded = recorded
        self.top: BatchContext = outer.top if outer else self
        """The context of the step that the activity was started for. It is `self`, except inside an inline job."""
        step = recorded.steps[batch.step]
        self.step = step.part(batch.part) if batch.part else step
        self.calls = self.step if isinstance(self.step, CallStep) and not batch.in_round else None
        """The step, where its `for_each`, `once` and `repeat` apply. They are not for one round of it."""
        self.table = self.step.is_table and not batch.in_round
        self.many = self.table or outer is not None
        """It makes the calls of many rows."""
        self.for_rows = self.table or batch.in_row or batch.run.options.in_row
        """Its calls are for rows, whose replies are not streamed: they would scroll by in pieces."""
        self.values = runtime.values(batch.run)
        self.secrets = recorded.secrets
        self.scope: dict[str, Any] = {}
        self.progress: dict[str, Any] = {"step": batch.step}
        """What `status` shows while the batch runs."""
        self.live_output = LiveOutput(
            runtime.blobs, batch.run.root, batch.step, self.secrets, streams=not self.for_rows
        )
        self.inbox = Inbox(runtime.blobs, batch.run, many=self.many)
        self.edits = 0
        """How often the connections have changed since the batch began."""
        self._heavy = self._is_heavy()
        self._resolved: dict[str | int, ResolvedConnection] = {}
        self._declared = (-math.inf, Connections.model_construct())
        by_templates = not (batch.part or type(self.step) in runtime.prepares)
        mark = batch.mark
        if outer:
            self.redacted: RedactedTexts = outer.redacted.inside(by_templates=by_templates)
            self.heartbeat: Heartbeat = outer.heartbeat
        else:
            self.redacted = RedactedTexts(runtime.blobs, batch.run, self.secrets, by_templates=by_templates)
            self.heartbeat = Heartbeat(
                runtime.stalls, lambda: {**self.progress, "mark": self.journal.mark.model_dump()}
            )
            # An attempt that died has told Temporal how far its journal had come.
            mark = mark.merged(JournalMark(**(activity.info().heartbeat_details or [{}])[0].get("mark", {})))
        about = {"flow": batch.run.flow, "step": batch.step, "table": self.table, "at": time.time()}
        about |= {"outer_rows": batch.outer_rows} if batch.outer_rows else {}
        folder = generation_folder(batch.run, batch.unit, batch.run.generation)
        self.journal: Journal = journal or Journal(runtime.blobs, folder, about, mark, batch.witness)
        self.began: float = outer.began if outer else time.monotonic()
        self.slice_seconds = SLICE_SECONDS
        allowed = activity.info().start_to_close_timeout
        self._ends = self.began + (allowed.total_seconds() if allowed else math.inf) - _STORING_SECONDS

        # The attributes below serve the whole activity, so they are used on `self.top`.
        self.notes: dict[str, None] = outer.notes if outer else {}
        """For the step's record, each said once."""
        self.inside: set[BatchContext] = set()
        self.inner_preview = Preview()
        """In a dry run, the calls of the steps inside."""
        self.relisted: dict[str, float] = {}
        """When each step last had its server list the tools again."""
        self.cancels_tasks = False
        """The run has been cancelled, and its jobs are walked only to find the tasks that they left running."""
        self.tokens_used = 0
        """By a table's rows, beyond what the workflow has counted."""
        self.key_awaited = False
        """A call has given way to an inline job of this table that holds its `once` key."""
        self.key_freed = False
        """A job has ended since, so another pass is due."""

    @property
    def stopping(self) -> bool:
        """No new call may start."""
        return self.heartbeat.stopping or self.journal.fenced or self.top.journal.fenced

    @property
    def is_over(self) -> bool:
        is_late = time.monotonic() > min(self.began + self.top.slice_seconds, self._ends)
        return is_late or self.stopping or (self.top.tokens_used > 0 and self.top.is_over_budget)

    @property
    def is_over_budget(self) -> bool:
        return self.batch.tokens_left is not None and self.tokens_used > max(self.batch.tokens_left, 0)

    @property
    def spent(self) -> Usage:
        """What the workflow has counted for the table's rows. Message batches are counted apart from those."""
        return {} if isinstance(self.step, ClaudeStep) and self.step.is_batched else self.batch.spent

    def spend(self, entry: Entry, usage: Usage) -> None:
        """A job may run for long, so the calls inside it count towards the budget as they end."""
        entry["usage"] = add_counts(entry.get("usage", {}), usage)
        if self.top is not self:
            self.top.tokens_used += total_tokens(usage)

    def record(self, row: TableRow) -> None:
        """Adds the row's entry, as it now is, to the journal's next segment."""
        self.journal.add(row.page, row.entry)

    def rows_progress(self) -> dict[str, Any]:
        """How far a table has come, for the run's record while no activity reports it."""
        return {name: self.progress[name] for name in ("phase", "total", "done", "failed")}

    def extend_slice(self) -> None:
        self.top.slice_seconds = max(self.top.slice_seconds, time.monotonic() - self.began + SLICE_SECONDS)

    def now(self) -> float:
        """Never behind the workflow's clock, which has already waited out any back-off that was left to it."""
        return max(time.time(), self.batch.now + time.monotonic() - self.began)

    def run_age(self) -> float:
        return time.time() - datetime.fromisoformat(self.batch.run.started_at).timestamp()

    def need_time(self, seconds: float | None) -> None:
        """Ends the batch if Temporal would time the activity out within `seconds`.

        A call must end by its own timeout.
        """
        if seconds and time.monotonic() + seconds > self._ends:
            raise NeedsMoreTimeError(seconds)

    async def idle(self, seconds: float) -> None:
        """Sleeps briefly.

        It ends the batch instead if its time is up, or if it is a local activity that has waited too long.
        """
        if self.heartbeat.local and time.monotonic() + seconds > self.began + _LOCAL_PATIENCE:
            raise NeedsRegularActivityError
        if self.is_over:
            raise BatchOverError
        await asyncio.sleep(min(seconds, _POLL_SECONDS))

    async def stay_on_this_worker(self) -> None:
        """Keeps the run's calls on this worker, whose MCP session alone can follow up an open question or task."""
        batch = self.top.batch
        batch.session_worker = batch.session_worker or await self.runtime.sessions.offer()

    def forget_scope(self) -> None:
        """A batch's objects refer to one another, so its large values would stay until the next full collection."""
        self.scope.get("steps", {}).clear()
        self.scope.clear()

    async def queued(self) -> None:
        """Called now and then by a call that waits behind other runs' calls."""
        if not self.top.journal.has_added:  # A table that is under way has its turns, however many rows wait.
            self.runtime.admission.note_queued(self.top.journal.folder)
        await self.idle(0)

    async def flush(self) -> None:
        await self.redacted.save()
        await self.flush_inside()
        await self.journal.flush()
        await self.live_output.flush()

    async def flush_inside(self) -> None:
        for each in list(self.inside):
            await each.flush()

    async def compute(
        self, function: Callable[[Any, Any], T], written: Any, scope: dict[str, Any], *, heavy: bool | None = None
    ) -> T:
        in_thread = (self._heavy if heavy is None else heavy) or HEAVY in scope
        return await asyncio.to_thread(function, written, scope) if in_thread else function(written, scope)

    def has_large_values(self, reads: Collection[str]) -> bool:
        return any(value.is_large for name, value in self.batch.scope.items() if name in reads)

    async def declared(self) -> Connections:
        """The connections and accounts in force. An edit applies within a second, even in the middle of a table."""
        if time.monotonic() - self._declared[0] > _POLICY_SECONDS:
            before, catalog, flow = self._declared, self.runtime.catalog, self.recorded.flow
            found = (
                catalog.declared(flow)
                if catalog.is_up_to_date(flow)
                else await asyncio.to_thread(catalog.declared, flow)
            )
            self.edits += before[0] > -math.inf and found != before[1]
            self._declared = (time.monotonic(), found)
            self._resolved.clear()
        return self._declared[1]

    async def connection(
        self, written: str | Connection, scope: dict[str, Any], tool: str | None
    ) -> ResolvedConnection:
        declared = (await self.declared()).connections
        name = await self.compute(render_text, written, scope) if isinstance(written, str) else id(written)
        connection = self._resolved.get(name)
        if connection is None:
            spec = written if isinstance(written, Connection) else declared.get(str(name))
            if spec is None:
                raise ChainstayError("blocked", unknown_connection(str(name)[:100], list(declared)))
            self.secrets.learn({"connection": spec.address()})
            label = name if isinstance(name, str) else spec.inline_name
            connection = await self.compute(lambda spec, scope: resolve.resolve(label, spec, scope), spec, scope)
            self.secrets.use_login(connection.endpoint.url)
            if not any(uses_data(text) for _, text in texts(spec.address())):
                self._resolved[name] = connection
        if tool is not None:
            policy.check_allowed(connection, tool)
        await self.check_pause(connection, write=False)
        return connection

    async def check_pause(self, connection: ResolvedConnection, *, write: bool) -> None:
        """Ends the batch if the connection is paused. While Temporal cannot say, calls are held."""
        while True:
            try:
                paused = await self.runtime.pauses.holds(connection.name, write=write)
                break
            except RPCError as error:
                self.top.progress["held"] = describe_outage(error)
                await self.idle(_POLL_SECONDS)
                self.top.progress.pop("held", None)
        if paused:
            raise ConnectionPausedError(connection.name, write=write)

    async def notify_flow(self) -> str | None:
        """The flow that the step's connection starts when something waits."""
        declared = (await self.declared()).connections
        used = (declared.get(each) if isinstance(each, str) else each for each in self.step.connections_used())
        return next((each.notify for each in used if each and each.notify), None)

    def _is_heavy(self) -> bool:
        """Templates that loop or search, or that read tables or large values, are kept off the event loop."""
        name = (self.batch.step, self.batch.part)
        if name not in self.recorded.heavy:
            written = [value for field, value, _ in self.step.templates() if field != "for_each"]
            self.recorded.heavy[name] = (may_take_long(written), graph.reads(self.recorded.flow, written))
        loops, reads = self.recorded.heavy[name]
        return loops or self.has_large_values(reads)
