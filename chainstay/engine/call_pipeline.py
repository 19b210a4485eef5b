"""The one call path: prepare, gate, rate limit, fence, send, classify. It serves single calls, rows and agents."""

import asyncio
import logging
import time
from dataclasses import asdict, dataclass
from typing import Any
from weakref import WeakValueDictionary

from chainstay.activities import rounds
from chainstay.clients.stall import has_stalled
from chainstay.engine import waits
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext, HandBackError
from chainstay.engine.metrics import record_call
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.runtime import Prepare
from chainstay.errors import ChainstayError, LoginNeededError, NoAnswerError, QuestionError
from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.json_values import MISSING, digest, loads
from chainstay.protocol.messages import Job, Report
from chainstay.protocol.record import Preview, Wait
from chainstay.storage import once_keys
from chainstay.storage.blobs import STORE_ERRORS
from chainstay.storage.journal import SETTLED, Entry
from chainstay.storage.values import serialise
from chainstay.templates.render import condition

log = logging.getLogger(__name__)
_ONCE_PATIENCE = 300.0
"""How long others wait for a call that holds a `once` key and has no timeout."""


@dataclass(slots=True)
class Slot:
    """A call's place in its unit."""

    page: int
    entry: Entry
    row: Any = MISSING


class CallPipeline:
    def __init__(self, work: BatchContext, prepare: Prepare) -> None:
        self._work = work
        self._batch = work.batch
        self._step = work.step
        self._calls = work.step if isinstance(work.step, CallStep) and not work.batch.in_round else None
        self._prepare: Prepare = rounds.prepare if self._calls and self._calls.repeat else prepare
        self._keys = digest(work.journal.folder.encode())[:16]
        self._once_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self.outcomes = ResendRules(work)
        self.preview = Preview()
        self.jobs: list[Job] = []
        self.home: str | None = None

    async def advance(self, slot: Slot, *, checking: bool = False) -> None:
        """Takes a call as far as one attempt can. With `checking` it stops short of sending."""
        entry = slot.entry
        if entry["state"] != "new" and await self.outcomes.resume(entry):
            self._record(slot)
        if entry["state"] != "new" or ("due" in entry and entry["due"] > self._work.now()):
            return
        attempts = entry.get("attempts", 0)
        try:
            if not await self._attempt(slot, checking):
                return
        except LoginNeededError as error:
            await self._unsend(slot)
            raise HandBackError(Report(waits=[self._login(error)])) from None
        except QuestionError as question:
            self.home = await self._work.runtime.sessions.offer() if question.live else self.home
            entry["attempts"] = attempts
            self.outcomes.question(entry, question)
        except asyncio.CancelledError:
            if entry.get("attempts", 0) > attempts and entry["state"] in ("new", "sending"):
                self.outcomes.cancelled(entry)
                self._record(slot)
            raise
        except (HandBackError, *STORE_ERRORS):
            raise
        except Exception as error:
            if not isinstance(error, ChainstayError):
                log.exception("Unexpected failure in step %s", self._step.id)
            await self.outcomes.failed(entry, error, attempts + 1)
        self._record(slot)

    async def cover(self, slot: Slot, first: Entry, *, checking: bool) -> None:
        """Under `first_only`, gives a row the outcome of the one call."""
        entry = slot.entry
        if checking or entry["state"] != "new" or first["state"] not in SETTLED:
            return
        if await self._wants(self._context(slot)):
            entry.update({name: first[name] for name in ("state", "value", "error") if name in first})  # type: ignore[typeddict-item]
            entry["covered"] = True
        else:
            entry["state"] = "skipped"
        self._record(slot)

    async def fingerprint(self, slot: Slot) -> str | None:
        """The digest of what a call would send now."""
        try:
            return digest(serialise((await self._prepare(self._step, self._context(slot))).request)[0])
        except ChainstayError:
            return None

    async def _attempt(self, slot: Slot, checking: bool) -> bool:
        """False if there is nothing to record."""
        entry, work = slot.entry, self._work
        before = entry.get("before")
        if before and before.get("write") and not before.get("resumable"):
            differs = await self.fingerprint(slot) not in (None, before.get("digest"))
            return self.outcomes.keep(entry, differs=differs)
        context = self._context(slot)
        if slot.row is not MISSING and not await self._wants(context):
            entry["state"] = "skipped"
            return True
        if self._calls and self._calls.once:
            entry["once"] = once_keys.once_key(work.flow.name, self._step.id, await context.render(self._calls.once))
            if await self.outcomes.recall(entry):
                return True
        call = await self._prepare(self._step, context)
        content = serialise(call.request)[0]
        entry["digest"] = digest(content)
        if before and before.get("digest") == entry["digest"] and not (before.get("partial") or self._batch.in_round):
            return self.outcomes.keep(entry)
        if entry.pop("before", None) and not call.resumable:
            entry["key"] = f"{self._keys}-{entry['i']}"
        if call.audited:
            entry["request"] = work.runtime.secrets.clean(loads(content), content)
        if await self._gate(slot, call, checking):
            return True
        if checking:
            return False
        if "once" not in entry:
            await self._send(slot, call)
            return True
        async with self._once_locks.setdefault(entry["once"], asyncio.Lock()):
            if await self._key_is_free(entry):
                await self._send(slot, call)
        return True

    async def _wants(self, context: CallContext) -> bool:
        step = self._calls
        if step is None:
            return True
        if rows.has_failed(context.scope["row"]) and not step.include_failed:
            self._work.notes["Rows marked `_success: false` were passed through uncalled; see `include_failed`."] = None
            return False
        return step.where is True or await context.compute(condition, step.where)

    def _context(self, slot: Slot) -> CallContext:
        key = slot.entry.setdefault("key", f"{self._keys}-{slot.entry['i']}")
        scope = {**self._work.scope, "run": {**self._work.scope["run"], "call_key": key}}
        if slot.row is not MISSING:
            scope["row"] = slot.row
        return CallContext(self._work, slot.entry, scope)

    async def _gate(self, slot: Slot, call: Call, checking: bool) -> bool:
        """True if the call goes no further for now."""
        entry, options = slot.entry, self._batch.run.options
        if call.link and call.write and not options.dry_run:
            await self._work.hold(call.link, write=True)
        ask = call.review() if call.review else None
        withheld = options.dry_run and (call.write or call.costly or ask is not None)
        if checking or not self._work.table:
            self._show(entry, call, withheld)
        if withheld and not checking:
            entry["state"], entry["withheld"] = "skipped", True
            return True
        if ask is None or withheld or entry.get("approved") == entry["digest"]:
            return False
        if options.approved_by and not ask.strict:
            entry["decision"] = {"action": "approve", "by": options.approved_by, "reason": ""}
            return False
        asked = {**asdict(ask), "message": self._work.runtime.secrets.redact(ask.message)}
        waits.park(self._batch, entry, "asked", asked)
        return True

    def _show(self, entry: Entry, call: Call, withheld: bool) -> None:
        preview = self.preview
        preview.calls += 1
        if withheld:
            preview.withheld += 1
        for name in call.left_out:
            preview.left_out[name] = preview.left_out.get(name, 0) + 1
        waits.add_sample(preview.samples, entry, table=self._work.table)

    async def _key_is_free(self, entry: Entry) -> bool:
        while not await self.outcomes.recall(entry):
            held = await once_keys.recall(self._work.runtime.blobs, entry["once"])
            if held is None or held.get("call") == entry["key"] or self.outcomes.may_resend(entry):
                return True
            if "call" in held and time.time() > held["until"]:
                self.outcomes.doubt(entry, f"Run {held['run']} sent a call with this `once` key and saw no answer.")
                break
            await self._work.idle(0.1)
        return False

    async def _send(self, slot: Slot, call: Call) -> None:
        entry, work = slot.entry, self._work
        if (call.write or call.costly) and not call.delegated and work.pulse.local:
            raise HandBackError
        if call.connect:
            await call.connect()
        entry["write"] = call.write or (call.delegated and entry.get("write", False))
        entry["unsafe"] = call.write and not call.repeatable
        while not await self._cleared(slot, call):
            await self._unsend(slot)
            await work.idle(0.1)
        entry["attempts"] = entry.get("attempts", 0) + 1
        entry["at"] = time.time()
        entry.pop("due", None)
        if call.delegated:
            self.jobs.append(self.outcomes.delegate(entry, slot.page, await call.send(), resumable=call.resumable))
            return
        timeout = (self._step.timeout or call.timeout) if call.timed else None
        code: str | None = "cancelled"
        guard = has_stalled.set(work.pulse.stall_check() if call.write else None)
        try:
            async with asyncio.timeout(timeout):
                output = await call.send()
            code = None
        except TimeoutError:
            code = "timeout"
            raise NoAnswerError("timeout", f"No answer within {timeout:g} s. A longer `timeout` may help.") from None
        except ChainstayError as error:
            code = error.code
            if call.link and error.code == "rate_limited":
                await work.runtime.controls.slow_down(call.link, getattr(error, "retry_after", None) or 1.0)
            raise
        finally:
            has_stalled.reset(guard)
            entry["seconds"] = round(time.time() - entry["at"], 4)
            if call.audited and {"connection", "tool"} <= call.request.keys():
                record_call(call.request["connection"], call.request["tool"], entry["seconds"], code)
        await self.outcomes.succeeded(entry, output)

    async def _cleared(self, slot: Slot, call: Call) -> bool:
        """The last checks, after which nothing waits before the call is sent."""
        entry, work = slot.entry, self._work
        while call.link:
            await work.hold(call.link, write=call.write)
            await work.declared()
            if work.edited:
                raise HandBackError  # The next batch gates the call afresh.
            if not (delay := await work.runtime.controls.turn(call.link)):
                break
            await work.idle(delay)
        if work.pulse.stopping:
            raise HandBackError
        if call.write:
            entry["state"], entry["at"] = "sending", time.time()
            self._record(slot)
        try:
            if (call.write or not work.pulse.fresh) and not await work.pulse.fence(entry["i"]):
                return False
            claims = "once" in entry and (call.write or call.delegated)
            if claims and not await self.outcomes.claim(entry, self._step.timeout or call.timeout or _ONCE_PATIENCE):
                await self._unsend(slot)
                raise HandBackError  # Another run took the key just now; the next batch waits for its outcome.
            if call.link and not await work.runtime.controls.depart(call.link):
                return False
        except asyncio.CancelledError:
            await self._unsend(slot)
            raise
        return work.pulse.fresh

    async def _unsend(self, slot: Slot) -> None:
        """Withdraws the claim of a call that was not sent after all."""
        if slot.entry["state"] == "sending":
            slot.entry["state"] = "new"
            self._record(slot)
            await self.outcomes.release(slot.entry)

    def _login(self, error: LoginNeededError) -> Wait:
        message = self._work.runtime.secrets.redact(error.message)
        return Wait(id=waits.wait_id(self._batch, "login"), kind="login", step=self._batch.step, message=message)

    def _record(self, slot: Slot) -> None:
        self._work.journal.add(slot.page, slot.entry)
