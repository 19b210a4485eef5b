"""What becomes of a call that has passed the gate: it takes its `once` key, and is sent or run as a job."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from chainstay.engine import answers
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext
from chainstay.engine.job_placement import Placement
from chainstay.engine.once import OnceKeys
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.sender import Sender
from chainstay.engine.table_row import TableRow
from chainstay.engine.tasks import Tasks
from chainstay.engine.write_ledger import move
from chainstay.errors import (
    ChainstayError,
    TaskRequiredError,
    TaskStartedError,
)
from chainstay.protocol.batch import Job

RunInline = Callable[[TableRow, Call, CallContext], Awaitable[tuple[Job, bool]]]


class Dispatch:
    """Sends one batch's calls or starts them as jobs, and gives each answer to `ResendRules` to judge."""

    def __init__(
        self,
        shared: BatchContext,
        sender: Sender,
        rules: ResendRules,
        once: OnceKeys,
        tasks: Tasks,
        run_inline: RunInline,
    ) -> None:
        self._shared = shared
        self._batch = shared.batch
        self._sender = sender
        self._rules = rules
        self._once = once
        self._tasks = tasks
        self._run_inline = run_inline
        self._placement = Placement(shared)
        self._keys_in_use: set[str] = set()
        self.jobs: list[Job] = []
        """The jobs that this batch hands to the workflow to run."""
        self.quick: bool | None = None
        """Whether its calls are of a kind that a local activity could make."""

    async def send_once(self, row: TableRow, call: Call, context: CallContext) -> bool | None:
        """Sends the call, unless another with its `once` key has succeeded or is under way."""
        if (changed := await self.take_key(row)) is not None:
            return changed
        try:
            if call.delegated:
                return await self._delegate(row, call, context)
            return await self.send([row], call, lambda output: self._rules.answered(row.entry, call, output, context))
        finally:
            self.free_key(row)

    async def take_key(self, row: TableRow) -> bool | None:
        """Reserves the call's `once` key against this batch's other rows, and returns None if the call may go on.

        Otherwise the key has succeeded or is held, and this returns whether the row's entry has changed.
        """
        entry = row.entry
        if "once" not in entry:
            return None
        if entry["once"] in self._keys_in_use:
            entry["due"] = self._shared.now() + 0.05
            return False
        self._keys_in_use.add(entry["once"])
        changed: bool | None = False
        try:
            row.key = await self._once.read(entry)
            changed = await self._rules.recall(entry, row.key) or await self._rules.give_way(entry, row.key)
        finally:
            if changed is not None:
                self._keys_in_use.discard(entry["once"])
        return changed

    def free_key(self, row: TableRow) -> None:
        self._keys_in_use.discard(row.entry.get("once", ""))

    async def end_job(self, row: TableRow, job: Job, context: CallContext) -> None:
        entry, step = row.entry, self._shared.calls
        await self._rules.job_ended(entry, job)
        if job.outcome and entry["state"] == "job":
            output = await self._shared.values.unpack(job.outcome.value)
            try:
                # Each round has been judged already.
                if step and not step.repeat:
                    await answers.check_answer(step, None, output, context)
                await self._rules.succeeded(entry, output)
            except ChainstayError as error:
                await self._rules.failed(entry, error, entry["attempts"])
        self._shared.record(row)

    async def _clear(self, rows: list[TableRow], call: Call) -> bool:
        for row in rows:
            row.entry["write"] = call.write or (call.delegated and row.entry.get("write", False))
            row.entry["unsafe"] = call.write and not call.repeatable
        self.quick = not (call.costly or call.delegated or (call.connection and call.connection.spec.rate_limit))
        return await self._sender.clear(call, rows)

    async def _delegate(self, row: TableRow, call: Call, context: CallContext) -> bool | None:
        entry, claim = row.entry, row.entry.get("shared")
        if not await self._clear([row], call):
            return None
        # A job that began before its step had a key carries on in the run's own journal.
        shares = "once" in entry and ("shared" in entry or not entry.get("job"))
        self._placement.decide(entry, row.key if shares else None)
        if shares and not self._batch.run.options.dry_run and not await self._once.claim_for_job(entry, row.key):
            return None
        goes_on = context.is_inline and "at" in entry
        entry["attempts"] = entry.get("attempts", 0) + (not goes_on)
        entry.pop("due", None)
        entry.pop("asleep", None)
        entry.setdefault("at", self._shared.now() if context.is_inline else time.time())
        job = None if context.is_inline else await call.send()
        move(entry, "delegate")
        entry.update({"job": True, "resumable": call.resumable})
        if job:
            inside = context.job_run if "shared" in entry else None
            place = {"key": entry["key"], "page": row.page, "index": entry["i"], "run": inside}
            self.jobs.append(job.model_copy(update=place))
            return True
        if not goes_on or tuple(claim or ()) != entry.get("shared", ()):
            self._shared.record(row)
        job, cancelled = await self._run_inline(row, call, context)
        if job.outcome:
            await self.end_job(row, job, context)
        if cancelled:
            raise asyncio.CancelledError
        return False

    async def send(self, rows: list[TableRow], call: Call, judge: Callable[[Any], Awaitable[None]]) -> bool | None:
        if not await self._clear(rows, call):
            return None
        first, began = rows[0], rows[0].entry["at"] if call.write else time.time()
        for row in rows:
            row.entry.update({"attempts": row.entry.get("attempts", 0) + 1, "at": began})
            row.entry.pop("due", None)
        try:
            output = await self._sender.send(call, began)
        except TaskStartedError as started:
            await self._tasks.started(first, call, started.task)
            return False
        except TaskRequiredError:
            move(first.entry, "prove_unsent" if call.write else "repeat")
            first.entry["attempts"] -= 1
            self._shared.record(first)
            await self._once.release(first.entry)
            return None
        finally:
            for row in rows:
                row.entry["seconds"] = round(time.time() - began, 4)
        await judge(output)
        return True
