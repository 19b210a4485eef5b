"""What each way that an attempt can end means for its entry: the rules of when a call is sent again."""

from typing import Any, cast

from chainstay import limits
from chainstay.engine import waits
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.metrics import record_tokens
from chainstay.errors import ChainstayError, NoAnswerError, QuestionError, TransientError, UnprovenError
from chainstay.flow.step import CallStep
from chainstay.json_values import follow, loads, shorten
from chainstay.protocol.messages import Job, Options
from chainstay.protocol.record import add_counts
from chainstay.storage import once_keys
from chainstay.storage.journal import Entry
from chainstay.storage.values import serialise

_CHECK = "It may or may not have taken effect, and it was not sent again. Check the server."
_STILL_UNKNOWN = (
    "An earlier attempt left its outcome unknown. Check the server; then `retry --unknown` sends it again, which can "
    "duplicate it, and `retry --skip-unknown` goes on without it."
)
_IDENTITY = ("key", "write", "job", "resumable")
_HEADROOM = 100
"""The JSON parser stops at 200 levels, and a value is stored inside others."""


def is_unknown(entry: Entry) -> bool:
    """A write that may have happened. A job's own entries answer for the writes inside it."""
    unsettled = entry["state"] in ("sending", "doubt") and entry.get("unsafe", True)
    return not entry.get("job") and (unsettled or entry.get("error", {}).get("code") == "outcome_unknown")


def inherit(old: Entry, index: int, options: Options) -> Entry:
    """The entry that a retry starts from."""
    if "before" in old:
        old = old["before"]
    fresh = Entry(i=index, state="new")
    same = fresh | cast(Entry, {name: value for name, value in old.items() if name in _IDENTITY})
    kept = old | Entry(i=index, state=old["state"], kept=True)
    if old["state"] == "ok":
        same["before"] = old
    elif old.get("ran") or (is_unknown(old) and old["state"] == "skipped"):
        return kept
    elif is_unknown(old) and options.unknown != "resend":
        kept["state"] = "skipped" if options.unknown == "skip" else "failed"
        kept["error"] = {"code": "outcome_unknown", "message": _STILL_UNKNOWN}
        return kept
    elif is_unknown(old):
        same["decision"] = {"action": "retry", "by": "retry --unknown", "reason": ""}
    elif not old.get("job"):
        return fresh
    return same


class ResendRules:
    def __init__(self, work: BatchContext) -> None:
        self._work = work
        self._batch = work.batch
        self._step = work.step
        self._blobs = work.runtime.blobs
        self._secrets = work.runtime.secrets

    async def resume(self, entry: Entry) -> bool:
        """Acts on what has happened since an earlier batch left the entry, and says whether anything has."""
        state = entry["state"]
        if state in ("sending", "doubt") and "once" in entry and await self.recall(entry):
            return True
        if state == "sending" and entry["unsafe"]:
            entry["attempts"] = entry.get("attempts", 0) + 1
            self.doubt(entry, "The worker stopped while this write was being sent.")
        elif state == "sending" or (state == "job" and entry["key"] not in self._batch.busy):
            entry["state"] = "new"
        elif state in waits.KINDS and (decision := self._batch.decisions.get(entry["wait"])):
            waits.apply(entry, decision)
        else:
            return False
        return True

    async def succeeded(self, entry: Entry, output: Any) -> None:
        entry["ran"] = entry.get("write", False) and not entry.get("job")
        content = serialise(output)[0]
        _check_size(content)
        output = self._secrets.clean(output, content)
        if "once" in entry and not self._batch.run.options.dry_run:
            await once_keys.remember(self._blobs, entry["once"], output)
        if self._step.spends_tokens and not entry.get("job"):
            self._spend(entry, output["usage"])
        await self._settle(entry, output)
        del entry["ran"]

    async def failed(self, entry: Entry, error: Exception, attempts: int) -> None:
        sent = entry["state"] == "sending"
        expected = isinstance(error, ChainstayError)
        if not isinstance(error, ChainstayError):
            error = ChainstayError("internal", f"{type(error).__name__}: {error}")
        entry["attempts"] = attempts
        self._spend(entry, (error.details or {}).get("usage") if self._step.spends_tokens else None)
        if entry.get("ran") or (sent and error.code == "too_large"):
            entry["ran"] = True
            self._fail(entry, error.code, f"{error.message} The write itself was made, and will not be sent again.")
        elif sent and entry["unsafe"] and (isinstance(error, NoAnswerError | UnprovenError) or not expected):
            self._fail(entry, "outcome_unknown", f"{error.message} {_CHECK}")
        elif attempts < self._step.retry.attempts and self._may_pass(error):
            entry["state"] = "new"
            entry["due"] = self._work.now() + max(
                getattr(error, "retry_after", None) or 0, self._step.retry.interval(attempts)
            )
            entry.pop("answer", None)
            await self.release(entry)
        else:
            tried = f" (tried {attempts} times)" if attempts > 1 else ""
            self._fail(entry, error.code, f"{error.message}{tried}", error.details)
            await self.release(entry)

    def cancelled(self, entry: Entry) -> None:
        if entry["state"] == "sending" and entry["unsafe"]:
            self._fail(entry, "outcome_unknown", f"The run was stopped after this write was sent. {_CHECK}")
        else:
            self._fail(entry, "cancelled", "The run was stopped during this call.")

    def doubt(self, entry: Entry, cause: str) -> None:
        if self._batch.fail_unknown:
            self._fail(entry, "outcome_unknown", f"{cause} {_CHECK}")
        else:
            waits.park(self._batch, entry, "doubt", {"message": f"{cause} {_CHECK}"})

    def question(self, entry: Entry, question: QuestionError) -> None:
        entry["resume"] = question.state
        entry.pop("answer", None)
        message = self._secrets.redact(question.message)
        ask = {"message": message, "answer_schema": question.schema}
        waits.park(self._batch, entry, "question", ask)

    def keep(self, entry: Entry, *, differs: bool = False) -> bool:
        entry.update(entry.pop("before") | {"i": entry["i"], "kept": True, "differs": differs})
        return True

    def delegate(self, entry: Entry, page: int, job: Job, *, resumable: bool) -> Job:
        entry.update({"state": "job", "job": True, "resumable": resumable})
        return job.model_copy(update={"key": entry["key"], "page": page, "index": entry["i"]})

    async def finish(self, entry: Entry, job: Job) -> None:
        """The workflow has done a job."""
        assert job.outcome
        outcome = job.outcome
        entry.update({"write": outcome.wrote or entry["write"], "partial": outcome.partial})
        entry["attempts"] = max(outcome.attempts, 1)
        entry["seconds"] = round(self._work.now() - entry["at"], 4)
        if outcome.error:
            self._fail(entry, outcome.error.code, outcome.error.message, outcome.error.details)
        elif outcome.skipped:
            entry["state"] = "skipped"
        else:
            try:
                return await self.succeeded(entry, await self._work.values.unpack(outcome.value))
            except ChainstayError as error:
                self._fail(entry, error.code, error.message)
        if entry.get("error", {}).get("code") != "outcome_unknown":
            await self.release(entry)
        return None

    async def recall(self, entry: Entry) -> bool:
        known = await once_keys.recall(self._blobs, entry["once"])
        if known is None or "output" not in known:
            return False
        entry["remembered"] = True
        entry.pop("before", None)
        await self._settle(entry, known["output"])
        return True

    def may_resend(self, entry: Entry) -> bool:
        return entry.get("decision", {}).get("action") == "retry"

    async def claim(self, entry: Entry, seconds: float) -> bool:
        if self._batch.run.options.dry_run or (entry["write"] and not entry["unsafe"] and not entry.get("job")):
            return True
        held = await once_keys.recall(self._blobs, entry["once"]) or {}
        take_over = "call" in held and (held["call"] == entry["key"] or self.may_resend(entry))
        return await once_keys.claim(
            self._blobs, entry["once"], entry["key"], self._batch.run.id, seconds, take_over=take_over
        )

    async def release(self, entry: Entry) -> None:
        # A stale worker would release the claim of the attempt that replaced it.
        if "once" in entry and not self._work.pulse.stale:
            await once_keys.release(self._blobs, entry["once"], entry["key"])

    def _may_pass(self, error: ChainstayError) -> bool:
        return isinstance(error, TransientError) or (self._step.retry.tool_errors and error.code == "tool_error")

    async def _settle(self, entry: Entry, output: Any) -> None:
        step = self._step
        calls = step if isinstance(step, CallStep) else None
        gathers = calls is not None and calls.repeat is not None and not self._batch.in_round
        value = output["rows"] if gathers and calls and calls.repeat and calls.repeat.collect else step.value(output)
        if calls and calls.select and not gathers:  # Each round has selected already.
            value = follow(value, calls.select, "select")
            output = step.with_value(output, value)
        entry["value"] = value if self._work.table else (await self._work.values.pack(output)).model_dump()
        entry["state"] = "ok"
        for finished in ("resume", "answer", "error", "ask", "wait"):
            cast(dict[str, Any], entry).pop(finished, None)

    def _spend(self, entry: Entry, usage: dict[str, int] | None) -> None:
        if usage:
            record_tokens(self._batch.run.flow, usage)
            entry["usage"] = add_counts(entry.get("usage", {}), usage)

    def _fail(self, entry: Entry, code: str, message: str, details: dict[str, Any] | None = None) -> None:
        entry["state"] = "failed"
        entry["error"] = {"code": code, "message": shorten(self._secrets.redact(message), 4000)}
        if details and len(content := serialise(details)[0]) < 8000:
            entry["error"]["details"] = self._secrets.clean(details, content)


def _check_size(content: bytes) -> None:
    if len(content) > 3 * limits.RESULT_BYTES:  # A tool's text is in its output twice: as `result` and as `content`.
        raise ChainstayError("too_large", f"The output is larger than the limit of {limits.RESULT_BYTES:,} bytes.")
    if content.count(b"[") + content.count(b"{") > _HEADROOM:
        try:
            loads(b"[" * _HEADROOM + content + b"]" * _HEADROOM)
        except ValueError:
            raise ChainstayError("too_large", f"The output is nested more than {_HEADROOM} deep.") from None
