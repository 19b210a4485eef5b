"""The path that every call takes, be it a step's, a row's or an agent's: prepare, gate, send, judge, record."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any, cast

from chainstay.engine import answers, chunks, waits
from chainstay.engine.activity_errors import NOT_THE_CALLS_FAULT
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext, Prepare
from chainstay.engine.confirm import confirm
from chainstay.engine.gate import Gate
from chainstay.engine.job_placement import Placement
from chainstay.engine.kept_calls import KeptCalls
from chainstay.engine.once import OnceKeys, OtherSystemError
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.sender import Sender, TableRow
from chainstay.engine.tasks import Tasks
from chainstay.engine.write_ledger import Written, move, written
from chainstay.errors import (
    ChainstayError,
    LoginNeededError,
    NoEventYetError,
    NoReplyYetError,
    QuestionError,
    TaskRequiredError,
    TaskStartedError,
    TransientError,
    UnprovenError,
)
from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.json_values import MISSING, digest, dumps, loads
from chainstay.protocol.batch import Job
from chainstay.protocol.interrupts import BatchInterruptError, NeedsLoginError
from chainstay.protocol.record import Wait
from chainstay.storage.entries import SETTLED, Entry
from chainstay.storage.values import serialise
from chainstay.templates.render import condition

log = logging.getLogger(__name__)
_OUTCOME = ("state", "value", "rest", "apart", "stored", "notations", "error", "remembered")
_OUTSIDE_THE_ROW = ("auth", "connection", "blocked", "unknown_tool", "invalid_flow")
_DAMAGED = "Its entry in the blob store is damaged, so it is not known whether this write was sent."
RunInline = Callable[[TableRow, Call, CallContext], Awaitable[tuple[Job, bool]]]


class CallPipeline:
    """Takes each call of one batch as far as one attempt can."""

    def __init__(self, shared: BatchContext, prepare: Prepare, run_inline: RunInline) -> None:
        self._run_inline = run_inline
        self._placement = Placement(shared)
        self._shared = shared
        self._batch = shared.batch
        self._step = shared.step
        self._calls = shared.step if isinstance(shared.step, CallStep) and not shared.batch.in_round else None
        self._prepare = prepare
        self._keys = digest(shared.journal.folder.encode())[:16]
        self._once = OnceKeys(shared)
        self._keys_in_use: set[str] = set()
        self._sender = Sender(shared, self._once)
        self.rules = ResendRules(shared, self._once)
        self._kept = KeptCalls(shared, self.rules, self._once)
        self._in_chunks = bool(shared.table and self._calls and self._calls.rows_per_call)
        self._tasks = Tasks(shared, prepare, self._sender, self.rules, self._once)
        self.gate = Gate(shared)
        self.jobs: list[Job] = []
        self.quick: bool | None = None
        """Whether its calls are of a kind that a local activity could make."""

    async def advance(self, row: TableRow, *, checking: bool = False) -> None:
        """With `checking` it stops short of sending. So it does under `rows_per_call`, leaving the row `ready`."""
        entry = row.entry
        if entry["state"] != "new" and await self.rules.resume(entry):
            self._record(row)
        if entry.get("due", 0) > self._shared.now():
            return
        try:
            if entry["state"] == "new":
                await self._attempt([row], lambda: self._try(row, checking))
            elif entry["state"] == "confirming" and not checking:
                await confirm(self._step, self._prepare, self._sender, self.rules, entry, self._context(row))
                self._record(row)
            elif entry["state"] == "working" and not checking:
                await self._tasks.poll(row, self._context(row))
        except LoginNeededError as error:
            raise self._needs_login(error) from None
        finally:
            if not row.ready:
                self._once.detach(entry)

    async def send_chunk(self, rows: list[TableRow]) -> None:
        """Makes one call for rows that are `ready`."""
        try:
            await self._attempt(rows, lambda: self._try_chunk(rows))
        except LoginNeededError as error:
            raise self._needs_login(error) from None
        finally:
            due = max(row.entry.get("due", 0) for row in rows)
            for row in rows:
                row.ready = False
                self._keys_in_use.discard(row.entry.get("once", ""))
                self._once.detach(row.entry)
                if "due" in row.entry:  # So that they back off together.
                    row.entry["due"] = due

    def _needs_login(self, error: LoginNeededError) -> NeedsLoginError:
        batch, message = self._shared.top.batch, self._shared.secrets.redact(error.message)
        return NeedsLoginError(Wait(id=waits.wait_id(batch, "login"), kind="login", step=batch.step, message=message))

    async def cancel_task(self, row: TableRow) -> None:
        await self._tasks.cancel(row, self._context(row))

    async def cover(self, row: TableRow, first: Entry, *, checking: bool) -> None:
        """Under `first_only`, gives a row the outcome of the one call."""
        entry = row.entry
        if checking or entry["state"] != "new" or first["state"] not in SETTLED:
            return
        entry.pop("before", None)
        if await self._wants(self._context(row), entry):
            entry.update({name: first[name] for name in _OUTCOME if name in first})  # type: ignore[typeddict-item, literal-required]
        entry["covered"] = True
        self._record(row)

    async def end_job(self, row: TableRow, job: Job) -> None:
        entry = row.entry
        await self.rules.job_ended(entry, job)
        if job.outcome and entry["state"] == "job":
            output, context = await self._shared.values.unpack(job.outcome.value), self._context(row)
            try:
                if self._calls and not self._calls.repeat:  # Each round has been judged already.
                    await answers.check_answer(self._step, None, output, context)
                await self.rules.succeeded(entry, output)
            except ChainstayError as error:
                await self.rules.failed(entry, error, entry["attempts"])
        self._record(row)

    async def request_of(self, item: Any) -> tuple[str, bool] | None:
        """The digest of what a row would send now, and whether that may write. None if it would send nothing."""
        row = TableRow(0, Entry(i=0, state="new"), item)
        context = self._context(row)
        try:
            call = await self._prepare(self._step, context) if await self._wants(context, row.entry) else None
        except ChainstayError as error:
            if isinstance(error, TransientError) or error.code in _OUTSIDE_THE_ROW:
                raise  # The row may well be sent later, so it must not pass for one that makes no call.
            return None
        return (digest(serialise(call.request)[0]), call.write or call.delegated) if call else None

    async def _attempt(self, rows: list[TableRow], try_once: Callable[[], Awaitable[bool | None]]) -> None:
        """The rows share one call. `try_once` says whether their entries have changed, or None to be called again."""
        tried = [(row.entry, row.entry.get("attempts", 0)) for row in rows]
        try:
            while (changed := await try_once()) is None:
                pass
        except QuestionError as question:
            if question.live:
                await self._shared.stay_on_this_worker()
            (entry, entry["attempts"]), changed = tried[0], True
            self.rules.question(entry, question)
        except NoEventYetError as awaited:
            (entry, entry["attempts"]), changed = tried[0], True
            self.rules.listen(entry, awaited)
        except NoReplyYetError:
            changed = False
        except asyncio.CancelledError:
            for row, (entry, attempts) in zip(rows, tried, strict=True):
                if entry.get("attempts", 0) > attempts and entry["state"] in ("new", "sending"):
                    self.rules.cancelled(entry)
                    self._record(row)
            raise
        except LoginNeededError:
            for row in rows:
                if row.entry["state"] == "sending":
                    move(row.entry, "prove_unsent")
                    self._record(row)
                    await self._once.release(row.entry)
            raise
        except BatchInterruptError:
            for row, (entry, attempts) in zip(rows, tried, strict=True):
                if "usage" in entry and entry["state"] == "new":  # It may have paid for a reply in this attempt.
                    entry["attempts"] = attempts
                    self._record(row)
            raise
        except (OtherSystemError, *NOT_THE_CALLS_FAULT):
            raise
        except Exception as error:
            if not isinstance(error, ChainstayError):
                log.exception("Unexpected failure in step %s", self._step.id)
            for place, (entry, attempts) in enumerate(tried):
                if entry.get("inline") and "at" in entry:  # It has begun, and its calls cannot be looked at now.
                    entry["write"] = True
                await self.rules.failed(entry, chunks.share_of(error, place), attempts + 1)
            changed = True
        for row in rows if changed else ():
            self._record(row)

    async def _try(self, row: TableRow, checking: bool) -> bool | None:
        """Says whether the entry has changed. None if the call must be prepared again."""
        entry, context = row.entry, self._context(row)
        before = entry.get("before")
        if before and written(before) is not Written.NO and not before.get("resumable"):
            return await self._kept.keep(entry, await self._prepare_if_possible(context), context)
        if not await self._wants(context, entry):
            return True
        if before and before.get("edited") and self._step.spends_tokens and not before.get("resumable"):
            return await self._kept.keep(entry, await self._prepare_if_possible(context), context)
        if self._calls and self._calls.once:
            await self._once.attach(entry, self._calls.once, context.scope)
        if "once" in entry and await self.rules.recall(entry, await self._once.read(entry)):
            return True
        edits, call = self._shared.edits, await self._prepare(self._step, context)
        content = serialise(call.request)[0]
        entry["digest"] = digest(content)
        if before and self._kept.still_stands(before, entry, call):
            return await self._kept.keep(entry, call, context)
        if entry.pop("before", None) and not call.resumable:
            entry["key"] = self._new_key(entry)
        if entry.get("job") and not call.delegated:
            _stop_being_a_job(entry)
        if call.audited:
            entry["request"] = self._shared.secrets.redact_all(loads(content), content)
        if entry.pop("torn", False) and call.write and not call.repeatable:
            self.rules.in_doubt(entry, "storage", _DAMAGED, crashed=True)
            return True
        await self._shared.redacted.save()
        if call.audited:
            await self._shared.redacted.check(content + dumps(call.besides_request()), context.scope)
        if await self.gate.holds(entry, call, checking=checking):
            return True
        if checking:
            return False
        if self._in_chunks:
            row.ready = (changed := await self._take_key(row)) is None
            return bool(changed)
        if call.connect:
            await call.connect()
        async with self._sender.place(call):
            return await self._send_once(row, call, context) if edits == self._shared.edits else None

    async def _prepare_if_possible(self, context: CallContext) -> Call | None:
        try:
            return await self._prepare(self._step, context)
        except ChainstayError:
            return None

    async def _wants(self, context: CallContext, entry: Entry) -> bool:
        """Skips a row that is not to be called."""
        step = self._calls
        if step is None or not self._shared.table:
            return True
        if rows.has_failed(context.scope["row"]) and not step.include_failed:
            context.note("Rows marked `_success: false` were passed through uncalled; see `include_failed`.")
        elif step.keep is not True and not await context.compute(condition, step.keep):
            entry["dropped"] = True
        elif step.where is True or await context.compute(condition, step.where):
            return True
        move(entry, "skip")
        return False

    def _new_key(self, entry: Entry) -> str:
        unit = digest(f"{self._keys}/{entry['unit']}".encode())[:16] if "unit" in entry else self._keys
        return f"{unit}-{entry['i']}"

    def _context(self, row: TableRow) -> CallContext:
        key = row.entry.get("key") or row.entry.setdefault("key", self._new_key(row.entry))
        seen = row.scope or self._shared.scope
        scope = {**seen, "run": {**seen["run"], "call_key": key}}
        if row.item is not MISSING:
            scope |= {"row": row.item, "chunk": [row.item]} if self._in_chunks else {"row": row.item}
        return CallContext(self._shared, row.entry, self._shared.redacted.watched(scope), row.inside)

    async def _send_once(self, row: TableRow, call: Call, context: CallContext) -> bool | None:
        """Sends the call, unless another with its `once` key has succeeded or is under way."""
        if (changed := await self._take_key(row)) is not None:
            return changed
        try:
            if call.delegated:
                return await self._delegate(row, call, context)
            return await self._send([row], call, lambda output: self.rules.answered(row.entry, call, output, context))
        finally:
            self._keys_in_use.discard(row.entry.get("once", ""))

    async def _take_key(self, row: TableRow) -> bool | None:
        """None if the call may go on, which keeps its key from this batch's other rows. Else whether it has changed."""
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
            changed = await self.rules.recall(entry, row.key) or await self.rules.give_way(entry, row.key)
        finally:
            if changed is not None:
                self._keys_in_use.discard(entry["once"])
        return changed

    async def _try_chunk(self, rows: list[TableRow]) -> bool:
        """Rows that cannot be sent for now are due again, and may then join another chunk."""
        name, edits = digest(dumps([row.entry["key"] for row in rows]))[:16], self._shared.edits
        context = self._context(TableRow(0, rows[0].entry))
        context.scope["chunk"], context.scope["run"]["call_key"] = [row.item for row in rows], name
        call = await self._prepare(self._step, context)
        if call.delegated:
            raise ChainstayError("invalid_flow", "`rows_per_call` cannot be used when the worker calls Claude's tools.")
        call.repeatable = False  # Sent again, its rows might be grouped otherwise, which is another request.
        ask = call.review and call.review()  # A guardrail may be about the chunk's size or total.
        if ask and [row for row in rows if self.gate.needs_approval(row.entry, ask)]:
            return self._make_due(rows)
        if call.connect:
            await call.connect()

        async def deal(output: Any) -> None:
            each = [(row, self._context(row)) for row in rows]
            await chunks.deal_answer(cast(CallStep, self._step), self.rules, call, output, each)

        for row in rows:
            row.entry["chunk"] = (name, len(rows))
        try:
            async with self._sender.place(call):
                return (edits == self._shared.edits and await self._send(rows, call, deal)) or self._make_due(rows)
        except QuestionError:
            message = "The server asked a question, which cannot be answered for a chunk. Remove `rows_per_call`."
            raise UnprovenError("blocked", message) from None
        except ChainstayError:
            for row in rows if rows[0].entry.get("ran") else ():
                row.entry["ran"] = True
            raise

    def _make_due(self, rows: list[TableRow]) -> bool:
        for row in rows:
            if row.entry["state"] == "new":
                row.entry["due"] = self._shared.now()
        return True

    async def _clear(self, rows: list[TableRow], call: Call) -> bool:
        for row in rows:
            row.entry["write"] = call.write or (call.delegated and row.entry.get("write", False))
            row.entry["unsafe"] = call.write and not call.repeatable
        self.quick = not (call.costly or call.delegated or (call.connection and call.connection.spec.rate_limit))
        return await self._sender.clear(call, rows)

    async def _delegate(self, row: TableRow, call: Call, context: CallContext) -> bool | None:
        entry = row.entry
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
        entry.setdefault("at", time.time())
        job = None if context.is_inline else await call.send()
        move(entry, "delegate")
        entry.update({"job": True, "resumable": call.resumable})
        if job:
            inside = context.job_run if "shared" in entry else None
            place = {"key": entry["key"], "page": row.page, "index": entry["i"], "run": inside}
            self.jobs.append(job.model_copy(update=place))
            return True
        if shares or not goes_on:
            self._record(row)
        job, cancelled = await self._run_inline(row, call, context)
        if job.outcome:
            await self.end_job(row, job)
        if cancelled:
            raise asyncio.CancelledError
        return False

    async def _send(self, rows: list[TableRow], call: Call, judge: Callable[[Any], Awaitable[None]]) -> bool | None:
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
            self._record(first)
            await self._once.release(first.entry)
            return None
        finally:
            for row in rows:
                row.entry["seconds"] = round(time.time() - began, 4)
        await judge(output)
        return True

    def _record(self, row: TableRow) -> None:
        self._shared.journal.add(row.page, row.entry)


def _stop_being_a_job(entry: Entry) -> None:
    if entry.get("write"):
        raise ChainstayError(
            "blocked",
            "This step was a sub-flow, an agent or a `repeat` when it wrote, and is now a plain call, which might "
            "repeat that write. Put it back as it was, or remove it.",
        )
    del entry["job"]
    entry.pop("shared", None)
    entry.pop("inline", None)
