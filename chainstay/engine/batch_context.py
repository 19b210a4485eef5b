"""What the calls of one batch share."""

import asyncio
import math
import time
from collections.abc import Callable
from typing import Any, TypeVar

from temporalio import activity

from chainstay.connections import policy, resolve
from chainstay.engine.call import HandBackError, ResolvedConnection
from chainstay.engine.catalog import unknown_connection
from chainstay.engine.heartbeat import Heartbeat
from chainstay.engine.runtime import Recorded, Runtime
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.connection import Connection, Connections
from chainstay.flow.step import CallStep
from chainstay.protocol.messages import Batch, Report
from chainstay.storage.journal import Journal, generation_folder
from chainstay.storage.live_output import LiveOutput
from chainstay.templates.render import render_text, texts, uses_data

T = TypeVar("T")
_NONE = Connections()
_POLICY_SECONDS = 1.0
_POLL_SECONDS = 0.2
SLICE_SECONDS = 300.0
"""A batch takes new rows for this long, so that its run can continue as new now and then."""


class BatchContext:
    def __init__(self, runtime: Runtime, batch: Batch, recorded: Recorded) -> None:
        self.runtime = runtime
        self.batch = batch
        self.recorded = recorded
        self.flow = recorded.flow
        step = recorded.steps[batch.step]
        self.step = step.part(batch.part) if batch.part else step
        self.table = isinstance(self.step, CallStep) and self.step.for_each is not None and not batch.in_round
        self.values = runtime.values(batch.run)
        self.scope: dict[str, Any] = {}
        self.notes: dict[str, None] = {}
        """For the step's record, each said once."""
        self.journal = Journal(
            runtime.blobs,
            generation_folder(batch.run, batch.unit, batch.run.generation),
            f"{batch.number:09}-{activity.info().attempt:04}",
            {"flow": batch.run.flow, "step": batch.step, "table": self.table, "at": time.time()},
        )
        self.feed = LiveOutput(runtime.blobs, batch.run.root, batch.step, runtime.secrets)
        self.pulse = Heartbeat(self.flush)
        self.pulse.progress["step"] = batch.step
        self.began = time.monotonic()
        self.relisted = -math.inf
        """When a call last had its server list the tools again."""
        self.edited = False
        """A connection has changed since the batch began."""
        self._heavy = self._is_heavy()
        self._links: dict[str | int, ResolvedConnection] = {}
        self._declared = (-math.inf, _NONE)

    def now(self) -> float:
        """Never behind the workflow's clock, which has already waited out any back-off that was left to it."""
        return max(time.time(), self.batch.now + time.monotonic() - self.began)

    async def flush(self) -> None:
        await self.journal.flush()
        await self.feed.flush()

    async def compute(self, function: Callable[[Any, Any], T], written: Any, scope: dict[str, Any]) -> T:
        return await asyncio.to_thread(function, written, scope) if self._heavy else function(written, scope)

    async def declared(self) -> Connections:
        """The connections and accounts in force. An edit applies within a second, even in the middle of a table."""
        if time.monotonic() - self._declared[0] > _POLICY_SECONDS:
            before, read = self._declared, self._read_declared
            found = read() if self.runtime.catalog.is_up_to_date(self.flow) else await asyncio.to_thread(read)
            self.edited |= before[0] > -math.inf and found != before[1]
            self._declared = (time.monotonic(), found)
            self._links.clear()
        return self._declared[1]

    async def link(self, written: str | Connection, scope: dict[str, Any], tool: str | None) -> ResolvedConnection:
        declared = (await self.declared()).connections
        name = await self.compute(render_text, written, scope) if isinstance(written, str) else id(written)
        link = self._links.get(name)
        if link is None:
            spec = written if isinstance(written, Connection) else declared.get(str(name))
            if spec is None:
                raise ChainstayError("blocked", unknown_connection(str(name)[:100], list(declared)))
            label = name if isinstance(name, str) else resolve.inline_name(spec)
            link = await self.compute(lambda spec, scope: resolve.resolve(label, spec, scope), spec, scope)
            if not any(uses_data(text) for _, text in texts(spec.address())):
                self._links[name] = link
        if tool is not None:
            policy.check_allowed(link, tool)
        if await self.hold(link, write=False):
            return await self.link(written, scope, tool)  # Its policy may have changed meanwhile.
        return link

    async def notify_flow(self) -> str | None:
        """The flow that the step's connection starts when something waits."""
        declared = (await self.declared()).connections
        used = (declared.get(each) if isinstance(each, str) else each for each in self.step.connections_used())
        return next((each.notify for each in used if each and each.notify), None)

    async def hold(self, link: ResolvedConnection, *, write: bool) -> bool:
        """Waits while the connection is paused, and says whether it had to."""
        held = False
        while await self.runtime.controls.paused(link, write=write):
            held = True
            self.pulse.progress["paused"] = link.name
            await self.idle(_POLL_SECONDS)
        if held:
            self.pulse.progress.pop("paused", None)
        return held

    async def idle(self, seconds: float) -> None:
        """A short wait, which a local activity, or one that should end, leaves to the next batch."""
        if self.pulse.local or self.pulse.stopping or time.monotonic() - self.began > SLICE_SECONDS:
            raise HandBackError(Report())
        await asyncio.sleep(min(seconds, _POLL_SECONDS))

    def _read_declared(self) -> Connections:
        layers = (self.runtime.catalog.connections(), self.runtime.catalog.current(self.flow))
        # One that an edit removed from the flow still serves the runs that began with it, unless it has moved.
        return Connections.model_construct(
            connections=self.flow.connections | layers[0].connections | layers[1].connections,
            accounts=self.flow.accounts | layers[0].accounts | layers[1].accounts,
        )

    def _is_heavy(self) -> bool:
        """Templates that loop, or that read tables or large values, are kept off the event loop."""
        name = (self.batch.step, self.batch.part)
        if name not in self.recorded.heavy:
            written = [value for field, value, _ in self.step.templates() if field != "for_each"]
            loops = any("{%" in text or "range" in text for _, text in texts(written))
            self.recorded.heavy[name] = (loops, graph.reads(self.flow, written))
        loops, reads = self.recorded.heavy[name]
        return loops or any(value.tables or value.blob for key, value in self.batch.scope.items() if key in reads)
