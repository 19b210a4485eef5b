"""The path that every call takes, be it a step's, a row's or an agent's: prepare, gate, send, judge, record."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Any, cast

from chainstay.engine import chunks, waits
from chainstay.engine.activity_errors import NOT_THE_CALLS_FAULT
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext, Prepare
from chainstay.engine.confirm import confirm
from chainstay.engine.dispatch import Dispatch, RunInline
from chainstay.engine.gate import Gate
from chainstay.engine.kept_calls import KeptCalls
from chainstay.engine.once import OnceKeys, OtherSystemError
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.sender import Sender
from chainstay.engine.table_row import TableRow
from chainstay.engine.tasks import Tasks
from chainstay.engine.write_ledger import Written, move, written
from chainstay.errors import (
    ChainstayError,
    LoginNeededError,
    NoEventYetError,
    NoReplyYetError,
    QuestionError,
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


class CallPipeline:
    """Takes each call of one batch as far as one attempt can."""

    def __init__(self, shared: BatchContext, prepare: Prepare, run_inline: RunInline) -> None:
        self._shared = shared
        self._step = shared.step
        self._calls = shared.calls
        self._prepare = prepare
        self._keys = digest(shared.journal.folder.encode())[:16]
        self._once = OnceKeys(shared)
        self._sender = Sender(shared, self._once)
        self.rules = ResendRules(shared, self._once)
        self._kept = KeptCalls(shared, self.rules, self._once)
        self._in_chunks = bool(shared.table and self._calls and self._calls.rows_per_call)
        self._tasks = Tasks(shared, prepare, self._sender, self.rules, self._once)
        self.gate = Gate(shared)
        self.dispatch = Dispatch(shared, self._sender, self.rules, self._once, self._tasks, run_inline)

    async def advance(self, row: TableRow, *, checking: bool = False) -> None:
        """Moves a row's call on by one attempt, or by one poll or `confirm` look-up.

        With `checking` it prepares and gates the call, and sends nothing. Under `rows_per_call` it also sends nothing,
        and leaves the row `ready` for `send_chunk`.
        """
        entry = row.entry
        if entry["state"] != "new" and await self.rules.resume(entry):
            self._shared.record(row)
        if entry.get("due", 0) > self._shared.now():
            return
        try:
            if entry["state"] == "new":
                await self._attempt([row], lambda: self._try(row, checking))
            elif entry["state"] == "confirming" and not checking:
                await confirm(self._step, self._prepare, self._sender, self.rules, entry, self._context(row))
                self._shared.record(row)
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
                self.dispatch.free_key(row)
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
        self._shared.record(row)

    async def end_job(self, row: TableRow, job: Job) -> None:
        await self.dispatch.end_job(row, job, self._context(row))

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
                    self._shared.record(row)
            raise
        except LoginNeededError:
            for row in rows:
                if row.entry["state"] == "sending":
                    move(row.entry, "prove_unsent")
                    self._shared.record(row)
                    await self._once.release(row.entry)
            raise
        except BatchInterruptError:
            for row, (entry, attempts) in zip(rows, tried, strict=True):
                if "usage" in entry and entry["state"] == "new":  # It may have paid for a reply in this attempt.
                    entry["attempts"] = attempts
                    self._shared.record(row)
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
            self._shared.record(row)

    async def _try(self, row: TableRow, checking: bool) -> bool | None:
        """Prepares, gates and sends one row's call, unless an earlier outcome stands for it.

        Returns whether the row's journal entry has changed, or None if the call must be prepared again.
        """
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
            await self._shared.redacted.check(lambda: content + dumps(call.besides_request()), context.scope)
        if await self.gate.holds(entry, call, checking=checking):
            return True
        if checking:
            return False
        if self._in_chunks:
            row.ready = (changed := await self.dispatch.take_key(row)) is None
            return bool(changed)
        if call.connect:
            await call.connect()
        async with self._sender.place(call):
            return await self.dispatch.send_once(row, call, context) if edits == self._shared.edits else None

    async def _prepare_if_possible(self, context: CallContext) -> Call | None:
        try:
            return await self._prepare(self._step, context)
        except ChainstayError:
            return None

    async def _wants(self, context: CallContext, entry: Entry) -> bool:
        """Whether the row is to be called.

        One that failed earlier, or does not match `keep` or `where`, is marked as skipped.
        """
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
                sent = edits == self._shared.edits and await self.dispatch.send(rows, call, deal)
                return sent or self._make_due(rows)
        except QuestionError:
            message = "The server asked a question, which cannot be answered for a chunk. Remove `rows_per_call`."
            raise UnprovenError("blocked", message) from None
        except ChainstayError as error:
            for row in rows if rows[0].entry.get("ran") else ():
                row.entry["ran"] = True
            raise chunks.as_meant_for_chunk(cast(CallStep, self._step), call, error, len(rows)) from None

    def _make_due(self, rows: list[TableRow]) -> bool:
        for row in rows:
            if row.entry["state"] == "new":
                row.entry["due"] = self._shared.now()
        return True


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
