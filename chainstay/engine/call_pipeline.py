"""The path that every call takes, be it a step's, a row's or an agent's: prepare, gate, send, judge, record."""

import asyncio
import logging
import time
from dataclasses import asdict
from typing import Any

from chainstay.engine import answers, waits
from chainstay.engine.activity_errors import NOT_THE_CALLS_FAULT
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext, Prepare
from chainstay.engine.once import OnceKeys, OtherSystemError
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.sender import Sender, TableRow
from chainstay.engine.tasks import Tasks
from chainstay.engine.write_ledger import Written, move, written
from chainstay.errors import (
    ChainstayError,
    LoginNeededError,
    NoEventYetError,
    QuestionError,
    TaskRequiredError,
    TaskStartedError,
    TransientError,
)
from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.json_values import MISSING, digest, dumps, loads
from chainstay.nodes.mcp_call import McpCall
from chainstay.protocol.batch import Job
from chainstay.protocol.interrupts import BatchInterruptError, NeedsLoginError
from chainstay.protocol.messages import Value
from chainstay.protocol.record import Preview, Wait
from chainstay.storage.entries import SETTLED, Entry
from chainstay.storage.once_keys import KeyRecord
from chainstay.storage.values import serialise
from chainstay.templates.render import condition

log = logging.getLogger(__name__)
_OUTCOME = ("state", "value", "rest", "notations", "error", "remembered")
_OUTSIDE_THE_ROW = ("auth", "connection", "blocked", "unknown_tool", "invalid_flow")
_DAMAGED = "Its entry in the blob store is damaged, so it is not known whether this write was sent."


class CallPipeline:
    """Takes each call of one batch as far as one attempt can."""

    def __init__(self, shared: BatchContext, prepare: Prepare) -> None:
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
        self._tasks = Tasks(shared, prepare, self._sender, self.rules, self._once)
        self.preview = Preview()
        self.jobs: list[Job] = []
        self.quick: bool | None = None
        """Whether its calls are of a kind that a local activity could make."""

    async def advance(self, row: TableRow, *, checking: bool = False) -> None:
        """With `checking` it stops short of sending."""
        entry = row.entry
        if entry["state"] != "new" and await self.rules.resume(entry):
            self._record(row)
        if entry.get("due", 0) > self._shared.now():
            return
        try:
            if entry["state"] == "new":
                await self._attempt(row, checking)
            elif entry["state"] == "confirming" and not checking:
                await self._confirm(row)
            elif entry["state"] == "working" and not checking:
                await self._tasks.poll(row, self._context(row))
        except LoginNeededError as error:
            message = self._shared.secrets.redact(error.message)
            name = waits.wait_id(self._batch, "login")
            raise NeedsLoginError(Wait(id=name, kind="login", step=self._batch.step, message=message)) from None
        finally:
            self._once.detach(entry)

    async def cancel_task(self, row: TableRow) -> None:
        await self._tasks.cancel(row, self._context(row))

    async def cover(self, row: TableRow, first: Entry, *, checking: bool) -> None:
        """Under `first_only`, gives a row the outcome of the one call."""
        entry = row.entry
        if checking or entry["state"] != "new" or first["state"] not in SETTLED:
            return
        entry.pop("before", None)
        if await self._wants(self._context(row)):
            entry.update({name: first[name] for name in _OUTCOME if name in first})  # type: ignore[typeddict-item, literal-required]
        else:
            move(entry, "skip")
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
        context = self._context(TableRow(0, Entry(i=0, state="new"), item))
        try:
            call = await self._prepare(self._step, context) if await self._wants(context) else None
        except ChainstayError as error:
            if isinstance(error, TransientError) or error.code in _OUTSIDE_THE_ROW:
                raise  # The row may well be sent later, so it must not pass for one that makes no call.
            return None
        return (digest(serialise(call.request)[0]), call.write or call.delegated) if call else None

    async def _attempt(self, row: TableRow, checking: bool) -> None:
        entry = row.entry
        attempts = entry.get("attempts", 0)
        try:
            while (changed := await self._try(row, checking)) is None:
                pass
        except QuestionError as question:
            if question.live:
                self._batch.session_worker = self._batch.session_worker or await self._shared.runtime.sessions.offer()
            entry["attempts"], changed = attempts, True
            self.rules.question(entry, question)
        except NoEventYetError as awaited:
            entry["attempts"], changed = attempts, True
            self.rules.listen(entry, awaited)
        except asyncio.CancelledError:
            if entry.get("attempts", 0) > attempts and entry["state"] in ("new", "sending"):
                self.rules.cancelled(entry)
                self._record(row)
            raise
        except LoginNeededError:
            if entry["state"] == "sending":
                move(entry, "prove_unsent")
                self._record(row)
                await self._once.release(entry)
            raise
        except (BatchInterruptError, OtherSystemError, *NOT_THE_CALLS_FAULT):
            raise
        except Exception as error:
            if not isinstance(error, ChainstayError):
                log.exception("Unexpected failure in step %s", self._step.id)
            await self.rules.failed(entry, error, attempts + 1)
            changed = True
        if changed:
            self._record(row)

    async def _try(self, row: TableRow, checking: bool) -> bool | None:
        """Says whether the entry has changed. None if the call must be prepared again."""
        entry, context = row.entry, self._context(row)
        before = entry.get("before")
        if before and written(before) is not Written.NO and not before.get("resumable"):
            return await self._keep(row, await self._prepare_if_possible(context))
        if not await self._wants(context):
            move(entry, "skip")
            return True
        if before and before.get("edited") and self._step.spends_tokens and not before.get("resumable"):
            return await self._keep(row, await self._prepare_if_possible(context))
        if self._calls and self._calls.once:
            await self._once.attach(entry, self._calls.once, context.scope)
        if "once" in entry and await self.rules.recall(entry, await self._once.read(entry)):
            return True
        edits, call = self._shared.edits, await self._prepare(self._step, context)
        content = serialise(call.request)[0]
        entry["digest"] = digest(content)
        if before and self._still_stands(before, entry, call):
            return await self._keep(row, call)
        if entry.pop("before", None) and not call.resumable:
            entry["key"] = f"{self._keys}-{entry['i']}"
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
        if await self._gate(row, call, checking):
            return True
        if checking:
            return False
        if call.connect:
            await call.connect()
        async with self._sender.place(call):
            return await self._send_once(row, call, context) if edits == self._shared.edits else None

    def _still_stands(self, before: Entry, entry: Entry, call: Call) -> bool:
        if before.get("write") and not call.resumable:  # The step has been edited into one that would write again.
            return True
        unchanged = before.get("digest") == entry["digest"] and not before.get("edited")
        return unchanged and not (before.get("partial") or self._batch.in_round)

    async def _prepare_if_possible(self, context: CallContext) -> Call | None:
        try:
            return await self._prepare(self._step, context)
        except ChainstayError:
            return None

    async def _keep(self, row: TableRow, call: Call | None) -> bool | None:
        """The outcome of an earlier attempt stands. If its answer was stored, the flow as it is now reads that."""
        entry = row.entry
        before = entry.pop("before")
        differs = call is not None and digest(serialise(call.request)[0]) != before.get("digest")
        entry.update(before | {"i": entry["i"], "kept": True, "differs": differs})
        edited, doubted = entry.pop("edited", False), written(entry) is Written.MAYBE
        if "output" not in entry or (entry["state"] == "ok" and not edited) or (doubted and call is None):
            return True
        output, known = await self._shared.values.unpack(Value(**entry["output"])), entry.get("attempts", 0)
        move(entry, "reconsider")
        try:
            if doubted:
                await answers.check_answer(self._step, call, output, self._context(row))
            await self.rules.succeeded(entry, output)
        except ChainstayError as error:
            if doubted and not entry.get("ran") and not isinstance(error, answers.DoubtfulAnswerError):
                await self._once.release(entry)  # `fail_when` now says that it had no effect.
                fresh = Entry(i=entry["i"], state="new")
                entry.clear()  # type: ignore[attr-defined]
                entry.update(fresh)
                return None
            await self.rules.failed(entry, error, max(known, self._step.retry.attempts))
            entry["attempts"] = known
        return True

    async def _wants(self, context: CallContext) -> bool:
        step = self._calls
        if step is None or not self._shared.table:
            return True
        if rows.has_failed(context.scope["row"]) and not step.include_failed:
            context.note("Rows marked `_success: false` were passed through uncalled; see `include_failed`.")
            return False
        return step.where is True or await context.compute(condition, step.where)

    def _context(self, row: TableRow) -> CallContext:
        key = row.entry.setdefault("key", f"{self._keys}-{row.entry['i']}")
        scope = {**self._shared.scope, "run": {**self._shared.scope["run"], "call_key": key}}
        if row.item is not MISSING:
            scope["row"] = row.item
        return CallContext(self._shared, row.entry, self._shared.redacted.watched(scope))

    async def _gate(self, row: TableRow, call: Call, checking: bool) -> bool:
        """True if the call goes no further for now."""
        entry, options = row.entry, self._batch.run.options
        if call.connection and call.write and not options.dry_run:
            await self._shared.check_pause(call.connection, write=True)
        ask = call.review() if call.review else None
        withheld = options.dry_run and (call.write or call.costly or ask is not None)
        if checking or not self._shared.table:
            waits.add_to_preview(self.preview, entry, call.left_out, withheld=withheld, table=self._shared.table)
        if withheld and not checking:
            move(entry, "skip")
            entry["withheld"] = True
            return True
        if ask is None or withheld or entry.get("approved") == entry["digest"]:
            return False
        if options.approved_by and not ask.strict:
            entry["decision"] = entry.get("decision") or {"action": "approve", "by": options.approved_by, "reason": ""}
            return False
        asked = {**asdict(ask), "message": self._shared.secrets.redact(ask.message)}
        waits.park(self._batch, entry, "ask_approval", asked)
        return True

    async def _send_once(self, row: TableRow, call: Call, context: CallContext) -> bool | None:
        """Sends the call, unless another with its `once` key has succeeded or is under way."""
        entry = row.entry
        if "once" not in entry:
            return await self._send(row, call, context, None)
        if entry["once"] in self._keys_in_use:
            entry["due"] = self._shared.now() + 0.05
            return False
        self._keys_in_use.add(entry["once"])
        try:
            if await self.rules.recall(entry, key := await self._once.read(entry)):
                return True
            dry = self._batch.run.options.dry_run
            held = None if dry else await self._once.in_the_way(entry, key, may_resend=entry.get("resend", False))
            if held is None:
                return await self._send(row, call, context, key)
            entry.pop("due", None)
            if held.doubt:
                entry["lands_by"] = held.lands_by
                self.rules.in_doubt(entry, "connection", held.doubt, crashed=True)
            elif held.ask_again_in:
                entry["due"] = self._shared.now() + held.ask_again_in
            return bool(held.doubt)
        finally:
            self._keys_in_use.discard(entry.get("once", ""))

    async def _send(self, row: TableRow, call: Call, context: CallContext, key: KeyRecord | None) -> bool | None:
        entry = row.entry
        entry["write"] = call.write or (call.delegated and entry.get("write", False))
        entry["unsafe"] = call.write and not call.repeatable
        limited = call.connection and call.connection.spec.rate_limit
        self.quick = not (call.costly or call.delegated or limited)
        if not await self._sender.clear(row, call, key):
            return None
        # A job that began before its step had a key carries on in the run's own journal.
        shares = call.delegated and "once" in entry and ("shared" in entry or not entry.get("job"))
        if shares and not self._batch.run.options.dry_run and not await self._once.claim_for_job(entry, key):
            return None
        entry["attempts"] = entry.get("attempts", 0) + 1
        entry.pop("due", None)
        if call.delegated:
            entry.setdefault("at", time.time())
            job = await call.send()
            move(entry, "delegate")
            entry.update({"job": True, "resumable": call.resumable})
            inside = context.job_run if "shared" in entry else None
            self.jobs.append(
                job.model_copy(update={"key": entry["key"], "page": row.page, "index": entry["i"], "run": inside})
            )
            return True
        if not call.write:
            entry["at"] = time.time()
        try:
            output = await self._sender.send(call, entry["at"])
        except TaskStartedError as started:
            await self._tasks.started(row, call, started.task)
            return False
        except TaskRequiredError:
            move(entry, "prove_unsent" if call.write else "repeat")
            entry["attempts"] -= 1
            self._record(row)
            await self._once.release(entry)
            return None
        finally:
            entry["seconds"] = round(time.time() - entry["at"], 4)
        await self.rules.answered(entry, call, output, context)
        return True

    async def _confirm(self, row: TableRow) -> None:
        """Looks for the effect of a write whose answer is lost."""
        entry, context, step = row.entry, self._context(row), self._step
        try:
            write = await self._prepare(step, context)
            look = write.confirm
            if not (look and isinstance(step, McpCall) and step.confirm):
                raise ChainstayError("blocked", "The step no longer has it.")
            if digest(serialise(write.request)[0]) != entry["digest"]:
                raise ChainstayError("blocked", "The call would now differ, so it would look for another write.")
            if look.review and look.review():
                raise ChainstayError("blocked", "A guardrail asks about its tool.")
            if look.connect:
                await look.connect()
            entry.setdefault("lands_by", entry.get("at", time.time()) + (self._sender.timeout(write) or 0))
            async with self._sender.place(look):
                if not await self._sender.clear(row, look, None):
                    return
                looked_at = time.time()
                output = await self._sender.send(look, looked_at)
            if await answers.holds(step.confirm.found, step, output, context):
                await self.rules.found(entry, output)
            else:
                await self.rules.not_found(entry, looked_at)
        except LoginNeededError:
            raise
        except ChainstayError as error:
            self.rules.could_not_look(entry, error)
        except QuestionError:
            self.rules.could_not_look(entry, ChainstayError("blocked", "Its tool asked a question."))
        self._record(row)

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
