"""The last stretch of every call: wait for its turn, enter a write in the journal, and send."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from chainstay.clients.memory import Holder, holder
from chainstay.clients.stall import has_stalled
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call
from chainstay.engine.heartbeat import STALL_SECONDS
from chainstay.engine.metrics import record_call
from chainstay.engine.once import OnceKeys
from chainstay.engine.table_row import TableRow
from chainstay.engine.write_ledger import move
from chainstay.errors import ChainstayError, NoAnswerError
from chainstay.protocol.interrupts import BatchOverError
from chainstay.storage.entries import ANY_TIME

_UNTIMED_SECONDS = 300.0
"""How long a write that has no timeout is taken to be on its way."""
_SINGLE_WRITES_PATIENCE = 8.0
"""How long a single write's answer may wait for memory. Any longer, and Temporal would time its activity out."""


class Sender:
    """Lets the calls of one batch leave, in turn and under their timeouts."""

    def __init__(self, shared: BatchContext, once: OnceKeys) -> None:
        self._shared = shared
        self._limits = shared.runtime.rate_limits
        self._once = once
        self._leeway = STALL_SECONDS
        """A write leaves within this long of its entry, so that `confirm` can tell when it is overdue."""

    def timeout(self, call: Call) -> float | None:
        return self._shared.step.timeout or call.timeout if call.timed else call.timeout

    @asynccontextmanager
    async def place(self, call: Call) -> AsyncIterator[None]:
        """Holds one of the connection's `concurrency` places, and a memory share, until the call's answer is stored."""
        shared = self._shared
        patience = _SINGLE_WRITES_PATIENCE if call.write and not shared.table else math.inf
        async with shared.runtime.concurrency.turn(call.connection, shared.step, shared.queued, write=call.write):
            with Holder(shared.runtime.memory, is_call=True, patience=patience):
                yield

    async def clear(self, call: Call, rows: Sequence[TableRow] = ()) -> bool:
        """Waits for the call's turn, and for a write syncs a `sending` entry to the journal for each of `rows`.

        True if the call may now be sent. False if something changed meanwhile, so that it must be prepared again.
        """
        shared = self._shared
        if not await self.wait_turn(call):
            return False
        if not call.write:
            return not call.connection or await self._limits.depart(call.connection)
        at = time.time()
        answered_by = at + (self.timeout(call) or _UNTIMED_SECONDS) + self._leeway
        for row in rows:
            row.entry.update({"at": at, "lands_by": ANY_TIME if call.may_be_task else answered_by})
            move(row.entry, "announce")
            shared.record(row)
        keyed, cleared = [row for row in rows if "once" in row.entry and row.entry["unsafe"]], False
        try:
            await shared.journal.commit()
            claims = (self._once.claim(row.entry, row.key, answered_by) for row in keyed)
            cleared = (
                (not keyed or all(await asyncio.gather(*claims)))
                and (not call.connection or await self._limits.depart(call.connection))
                and self._is_on_time(at, call)
            )
        finally:
            for row in () if cleared else rows:
                move(row.entry, "prove_unsent")
                shared.record(row)
        for row in () if cleared else rows:
            if row.key is None:
                await self._once.release(row.entry)
        return cleared

    async def wait_turn(self, call: Call) -> bool:
        """Waits for the rate limit. False if a connection was edited meanwhile, so the gate must be passed anew."""
        shared = self._shared
        edits = shared.edits
        while call.connection:
            await shared.check_pause(call.connection, write=call.write)
            await shared.declared()
            if shared.edits != edits:
                return False
            if not (delay := await self._limits.delay(call.connection)):
                break
            await shared.idle(delay)
        while not await shared.heartbeat.stands():
            await shared.idle(0.1)
        if shared.stopping:
            raise BatchOverError
        shared.need_time(None if call.delegated else self.timeout(call))
        return True

    async def send(self, call: Call, entered_at: float) -> Any:
        """One attempt. A write is held back at the socket if the process has stalled since `entered_at`."""
        timeout, stalls = self.timeout(call) if call.timed else None, self._shared.runtime.stalls
        code: str | None = "cancelled"
        began = time.monotonic()
        guard = has_stalled.set((lambda: stalls.last_stall() > entered_at) if call.write else None)
        try:
            output = await self._within(timeout, call) if timeout else await call.send()
            code = None
        except TimeoutError:
            code = "timeout"
            raise NoAnswerError("timeout", f"No answer within {timeout:g} s. A longer `timeout` may help.") from None
        except ChainstayError as error:
            code = error.code
            if call.connection and error.code == "rate_limited":
                await self._limits.slow_down(call.connection, getattr(error, "retry_after", None) or 1.0)
            raise
        finally:
            has_stalled.reset(guard)
            if call.audited and {"connection", "tool"} <= call.request.keys():
                record_call(call.request["connection"], call.request["tool"], time.monotonic() - began, code)
        return output

    async def _within(self, timeout: float, call: Call) -> Any:
        """Only the time that the server takes counts, and not that for which the worker keeps its answer waiting."""
        deadlines, present = self._shared.runtime.deadlines, holder.get() or Holder(self._shared.runtime.memory)
        async with asyncio.timeout(timeout) as deadline:
            deadlines.add(deadline)
            present.deadline = deadline
            try:
                return await call.send()
            finally:
                deadlines.remove(deadline)
                present.deadline = None

    def _is_on_time(self, entered_at: float, call: Call) -> bool:
        took = time.time() - entered_at
        if self._shared.runtime.stalls.last_stall() > entered_at:
            return False
        if call.confirm and took > self._leeway:
            self._leeway = 2 * took  # The store is slow.
            return False
        return True
