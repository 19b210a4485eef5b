"""The rules of when a call is sent again: what each way that an attempt can end does to the call's journal entry."""

import time
from typing import Any, cast

from chainstay import limits
from chainstay.clients.memory import compute, parsed
from chainstay.engine import waits
from chainstay.engine.answers import DoubtfulAnswerError, check_answer
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext
from chainstay.engine.metrics import record_tokens
from chainstay.engine.once import OnceKeys
from chainstay.engine.write_ledger import Event, move
from chainstay.errors import (
    ChainstayError,
    NoAnswerError,
    NoEventYetError,
    NotRunError,
    QuestionError,
    TransientError,
    UnprovenError,
)
from chainstay.flow.step import CallStep
from chainstay.json_values import follow, shorten
from chainstay.notation import notations_in
from chainstay.protocol.batch import Job
from chainstay.protocol.record import Failure, Usage
from chainstay.storage import large_rows
from chainstay.storage.entries import ANY_TIME, Doubt, Entry, Setback
from chainstay.storage.once_keys import KeyRecord
from chainstay.storage.values import Table, serialise

_CHECK = "It may or may not have taken effect, and it was not sent again. Check the server."
_LOOK_SECONDS = 5.0
"""How often `confirm` looks for a write that may still be on its way."""
_SETBACKS_KEPT = 10
_CONTAINERS = (dict, list)
_DEEPEST = 100
"""The JSON parser stops at 200 levels, and a value is stored inside others."""


class ResendRules:
    """Turns what happened to a call into a move of the write ledger."""

    def __init__(self, shared: BatchContext, once: OnceKeys) -> None:
        self._shared = shared
        self._batch = shared.batch
        self._step = shared.step
        self._secrets = shared.secrets
        self._once = once
        self.retrying: Failure | None = None
        """The last failure after which a call is to be tried again."""

    async def resume(self, entry: Entry) -> bool:
        """Acts on what has happened since an earlier batch left the entry, and says whether anything has."""
        state = entry["state"]
        if (
            state in ("sending", "doubt", "confirming")
            and "once" in entry
            and await self.recall(entry, await self._once.read(entry))
        ):
            return True
        if state == "listening":
            if not (self._is_overdue(entry) or await self._shared.inbox.has(entry["event"])):
                return False
            move(entry, "repeat")
        elif state == "sending" and entry["unsafe"]:
            entry["attempts"] = entry.get("attempts", 0) + 1
            self.in_doubt(entry, "connection", "The worker stopped while this write was being sent.", crashed=True)
        elif state == "job" and entry.get("inline"):  # An inline job is run from its start on every pass.
            move(entry, "repeat")
            return False
        elif state == "sending" or (state == "job" and entry["key"] not in self._batch.busy):
            move(entry, "repeat")
        else:
            return state in waits.KINDS and waits.apply_decisions(self._batch, entry)
        return True

    async def answered(self, entry: Entry, call: Call, output: Any, context: CallContext) -> None:
        """Raises unless the answer is a success."""
        try:
            await check_answer(self._step, call, output, context)
        except DoubtfulAnswerError:
            cleaned = await self._shared.redacted.clean(output, serialise(output)[0])
            entry["output"] = (await self._shared.values.pack(cleaned)).model_dump(exclude_defaults=True)
            raise
        await self.succeeded(entry, output)

    async def succeeded(self, entry: Entry, output: Any) -> None:
        entry["ran"] = entry.get("write", False) and not entry.get("job")
        content = (await compute(serialise, output))[0]
        await parsed(content, lambda: _check_size(output, content))
        output = await self._shared.redacted.clean(output, content, by_claude=self._step.spends_tokens)
        if "once" in entry:
            await (self._once.release(entry) if entry.get("partial") else self._once.remember(entry, output))
        if self._step.spends_tokens and not (entry.get("job") or entry.get("kept")):
            self._spend(entry, output["usage"])
        await self._settle(entry, output, len(content))
        del entry["ran"]

    async def failed(self, entry: Entry, error: Exception, attempts: int) -> None:
        sent = entry["state"] == "sending"
        if not isinstance(error, ChainstayError):
            error = UnprovenError("internal", f"{type(error).__name__}: {error}")
        entry["attempts"] = attempts
        details = error.details or {}
        self._spend(entry, details.get("usage") if self._step.spends_tokens else None)
        unproven = isinstance(error, NoAnswerError | UnprovenError)
        # With a status, it is the request that was too large, and the server turned it away.
        if sent and (entry.get("ran") or (error.code == "too_large" and "status" not in details and not unproven)):
            entry["ran"] = True
            made = f"{error.message} The write itself was made, and will not be sent again."
            self._fail(entry, "spoil", error.code, made)
        elif sent and ((entry["unsafe"] and unproven) or isinstance(error, DoubtfulAnswerError)):
            self.in_doubt(entry, error.code, error.message, crashed=False)
        elif attempts < self._step.retry.attempts and self._may_pass(error):
            move(entry, "prove_unsent" if sent and not unproven else "repeat")
            if not isinstance(error, NotRunError):  # After a NotRunError the server still waits for this answer.
                entry.pop("answer", None)
                entry.pop("resume", None)
            self._back_off(entry, error.code, error.message, getattr(error, "retry_after", None) or 0)
            await self._once.release(entry)
        else:
            tried = f" (tried {attempts} times)" if attempts > 1 else ""
            self._fail(entry, "prove_failed" if sent else "fail", error.code, f"{error.message}{tried}", error.details)
            await self._once.release(entry)

    def cancelled(self, entry: Entry) -> None:
        sent = entry["state"] == "sending"
        if sent and entry["unsafe"]:
            self._fail(
                entry, "lose_answer", "outcome_unknown", f"The run was stopped after this write was sent. {_CHECK}"
            )
            return
        if sent:
            move(entry, "repeat")
        self._fail(entry, "fail", "cancelled", "The run was stopped during this call.")

    def in_doubt(self, entry: Entry, code: str, cause: str, *, crashed: bool) -> None:
        """For a write that may have been made. The step's `confirm` looks for it, if it has one."""
        entry.pop("torn", None)
        entry.pop("resend", None)
        entry["doubt"] = Doubt(code=code, message=shorten(self._secrets.redact(cause), 3500), crashed=crashed, looks=0)
        if getattr(self._step, "confirm", None):
            move(entry, "look_for_it")
            entry["due"] = self._shared.now()
        else:
            self.doubt_stands(entry)

    def doubt_stands(self, entry: Entry, remark: str = "") -> None:
        """Fails a write in doubt.

        After a crash it waits for a person instead, unless the flow handles `outcome_unknown`.
        """
        doubt = entry.pop("doubt")
        entry.pop("due", None)
        message = " ".join(filter(None, [doubt["message"], self._secrets.redact(remark), _CHECK]))
        if doubt["crashed"] and not self._batch.fail_unknown:
            waits.park(self._batch, entry, "ask_about_it", {"message": message})
        else:
            self._fail(entry, "lose_answer", "outcome_unknown", message)

    async def found(self, entry: Entry, output: Any) -> None:
        """`confirm` saw the write's effect. Its answer stands in for the one that was lost."""
        output = await self._shared.redacted.clean(output, serialise(output)[0])
        entry.update({"confirmed": True, "write": True})
        if "once" in entry:
            await self._once.remember(entry, output)
        await self._settle(entry, output)

    async def not_found(self, entry: Entry, looked_at: float) -> None:
        """`confirm` did not see it. That is proof only once the write can no longer be on its way."""
        if entry["lands_by"] == ANY_TIME:
            self.doubt_stands(entry, "`confirm` does not find it, but it may still be running as a task.")
            return
        if looked_at < entry["lands_by"]:
            entry["due"] = self._shared.now() + min(max(entry["lands_by"] - time.time(), 0.01), _LOOK_SECONDS)
            return
        doubt, attempts = entry.pop("doubt"), entry.get("attempts", 0)
        entry.pop("output", None)
        if doubt["crashed"] or attempts < max(self._step.retry.attempts, 2):
            move(entry, "prove_unsent")
            entry["resend"] = True
            entry["due"] = self._shared.now()
        else:
            message = f"{doubt['message']} `confirm` shows that it was not made (tried {attempts} times)."
            self._fail(entry, "prove_failed", doubt["code"], message)
            await self._once.release(entry)

    def could_not_look(self, entry: Entry, error: ChainstayError) -> None:
        entry["doubt"]["looks"] += 1
        if isinstance(error, TransientError) and entry["doubt"]["looks"] < self._step.retry.attempts:
            wait = max(error.retry_after or 0, self._step.retry.interval(entry["doubt"]["looks"]))
            entry["due"] = self._shared.now() + wait
        else:
            self.doubt_stands(entry, f"`confirm` gave no answer: {error.message}")

    def question(self, entry: Entry, question: QuestionError) -> None:
        entry["resume"] = question.state
        entry.pop("answer", None)
        entry.pop("resend", None)
        ask = {"message": self._secrets.redact(question.message), "answer_schema": question.schema}
        waits.park(self._batch, entry, "ask_question", ask)

    def listen(self, entry: Entry, awaited: NoEventYetError) -> None:
        entry["event"] = awaited.event
        entry.setdefault("deadline", awaited.seconds and self._shared.now() + awaited.seconds)
        if self._is_overdue(entry):
            self._fail(entry, "fail", "timeout", f"The event {awaited.event} did not come before the deadline.")
        else:
            move(entry, "listen")

    async def job_ended(self, entry: Entry, job: Job) -> None:
        assert job.outcome
        outcome = job.outcome
        entry.update({"write": outcome.wrote or entry["write"], "partial": outcome.partial})
        entry["attempts"] = max(outcome.attempts, 1)
        entry["seconds"] = round(self._shared.now() - entry["at"], 4)
        if outcome.rows:
            entry["inner_rows"] = outcome.rows.model_dump(exclude_defaults=True)
        if outcome.error:
            self._fail(entry, "fail", outcome.error.code, outcome.error.message, outcome.error.details)
        elif outcome.skipped:
            move(entry, "skip")
        if entry["state"] != "job" and ("shared" in entry or entry.get("error", {}).get("code") != "outcome_unknown"):
            await self._once.release(entry)

    async def recall(self, entry: Entry, record: KeyRecord | None) -> bool:
        """Settles the call if its `once` key has a success."""
        if record is None or "output" not in record:
            return False
        if record.get("call") != entry["key"]:
            entry["remembered"] = True
        entry.pop("before", None)
        content = serialise(record["output"])[0]
        if not record.get("literal"):
            await self._shared.redacted.inherit(record["output"], content)
        await self._settle(entry, record["output"], len(content))
        return True

    async def give_way(self, entry: Entry, record: KeyRecord | None) -> bool | None:
        """Yields to another call that holds the same `once` key, and returns None if there is none.

        Returns True if that call's answer was lost, which puts this one in doubt too, and False if this one is to wait.
        """
        dry = self._batch.run.options.dry_run
        held = None if dry else await self._once.in_the_way(entry, record, may_resend=entry.get("resend", False))
        if held is None:
            return None
        entry.pop("due", None)
        if held.doubt:
            entry["lands_by"] = held.lands_by
            self.in_doubt(entry, "connection", held.doubt, crashed=True)
        elif held.ask_again_in:
            entry["due"] = self._shared.now() + held.ask_again_in
        return bool(held.doubt)

    def _is_overdue(self, entry: Entry) -> bool:
        return entry["deadline"] is not None and self._shared.now() >= entry["deadline"]

    def _may_pass(self, error: ChainstayError) -> bool:
        return isinstance(error, TransientError) or (self._step.retry.tool_errors and error.code == "tool_error")

    def _back_off(self, entry: Entry, code: str, message: str, at_least: float) -> None:
        entry["due"] = self._shared.now() + max(at_least, self._step.retry.interval(entry["attempts"]))
        self.retrying = Failure(code=code, message=shorten(self._secrets.redact(message), 1000))
        took = entry.pop("seconds", 0)
        said = shorten(self.retrying.message, 300)
        setback = Setback(attempt=entry["attempts"], at=time.time() - took, seconds=took, code=code, message=said)
        entry["setbacks"] = [*entry.get("setbacks", []), setback][-_SETBACKS_KEPT:]

    async def _settle(self, entry: Entry, output: Any, size: int = 0) -> None:
        step, values = self._step, self._shared.values
        calls = step if isinstance(step, CallStep) else None
        gathers = self._shared.calls and self._shared.calls.repeat
        value = output["rows"] if gathers and gathers.collect and "rows" in output else step.value(output)
        if calls and calls.select and not gathers:  # Each round has selected already.
            if entry.get("write") or step.spends_tokens:  # It is not asked for again if `select` is put right.
                entry["output"] = (await values.pack(output)).model_dump(exclude_defaults=True)
            try:
                value = follow(value, calls.select, "select")
            except ChainstayError:
                if "confirmed" not in entry:
                    raise
                value = None  # The path was written for the write's own answer.
            output = step.with_value(output, value)
        if self._shared.table and step.reads_files and isinstance(value, Table):
            value, entry["stored"] = value.handle(), True
        entry["value"] = value if self._shared.table else (await values.pack(output)).model_dump()
        entry.pop("rest", None)
        if self._shared.table and (rest := await compute(step.rest, output)):
            entry["rest"] = rest
        entry.pop("notations", None)
        if self._shared.table and "request" not in entry and (notations := notations_in(value)):
            entry["notations"] = notations  # A server's answer, whose request is audited, has no cells.
        entry.pop("apart", None)
        if self._shared.table and size > large_rows.LARGEST_IN_ENTRY:
            await large_rows.set_apart(values, entry)
        move(entry, "succeed")
        for finished in ("resume", "answer", "error", "ask", "wait", "doubt", "due", "torn"):
            cast(dict[str, Any], entry).pop(finished, None)

    def _spend(self, entry: Entry, usage: Usage | None) -> None:
        if usage:
            record_tokens(self._batch.run.flow, usage)
            self._shared.spend(entry, usage)

    def _fail(self, entry: Entry, event: Event, code: str, message: str, details: dict[str, Any] | None = None) -> None:
        move(entry, event)
        entry["error"] = {"code": code, "message": shorten(self._secrets.redact(message), 4000)}
        if details and len(content := serialise(details)[0]) < 8000:
            entry["error"]["details"] = self._secrets.redact_all(details, content)


def _check_size(output: Any, content: bytes) -> None:
    if len(content) > 3 * limits.RESULT_BYTES:  # A tool's text is in its output twice: as `result` and as `content`.
        raise ChainstayError("too_large", f"The output is larger than the limit of {limits.RESULT_BYTES:,} bytes.")
    level = [output] if content.count(b"[") + content.count(b"{") > _DEEPEST else []
    for _ in range(_DEEPEST + 1):
        if not (holders := [each for each in level if isinstance(each, _CONTAINERS)]):
            return
        level = [item for each in holders for item in (each.values() if isinstance(each, dict) else each)]
    raise ChainstayError("too_large", f"The output is nested more than {_DEEPEST} deep.")
