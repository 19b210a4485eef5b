"""When the outcome that a call had before a retry stands in place of a new call."""

from chainstay.engine import answers, chunks
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext
from chainstay.engine.once import OnceKeys
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.write_ledger import Written, move, written
from chainstay.errors import ChainstayError
from chainstay.json_values import digest
from chainstay.protocol.messages import Value
from chainstay.storage.entries import Entry
from chainstay.storage.values import serialise


class KeptCalls:
    """Judges the entries that have `before`, which is the call's outcome in an earlier attempt of the run."""

    def __init__(self, shared: BatchContext, rules: ResendRules, once: OnceKeys) -> None:
        self._shared = shared
        self._step = shared.step
        self._rules = rules
        self._once = once

    def still_stands(self, before: Entry, entry: Entry, call: Call) -> bool:
        if before.get("write") and not call.resumable:  # The step has been edited into one that would write again.
            return True
        unchanged = before.get("digest") == entry["digest"] and not before.get("edited")
        return unchanged and not (before.get("partial") or self._shared.batch.in_round)

    async def keep(self, entry: Entry, call: Call | None, context: CallContext) -> bool | None:
        """Takes the earlier outcome over. A stored answer is judged again by the flow as it is now.

        Returns None if the call is to be made after all.
        """
        before = entry.pop("before")
        differs = call is not None and digest(serialise(call.request)[0]) != before.get("digest")
        entry.update(before | {"i": entry["i"], "kept": True, "differs": differs})
        edited, doubted = entry.pop("edited", False), written(entry) is Written.MAYBE
        if "output" not in entry or (entry["state"] == "ok" and not edited) or (doubted and call is None):
            return True
        output, known = await self._shared.values.unpack(Value(**entry["output"])), entry.get("attempts", 0)
        output = chunks.dealt_now(self._step, entry, output)
        move(entry, "reconsider")
        try:
            if doubted:
                await answers.check_answer(self._step, call, output, context)
            await self._rules.succeeded(entry, output)
        except ChainstayError as error:
            if doubted and not entry.get("ran") and not isinstance(error, answers.DoubtfulAnswerError):
                await self._once.release(entry)  # `fail_when` now says that it had no effect.
                fresh = Entry(i=entry["i"], state="new")
                if "unit" in entry:
                    fresh.update({"unit": entry["unit"], "of": entry["of"]})
                entry.clear()  # type: ignore[attr-defined]
                entry.update(fresh)
                return None
            await self._rules.failed(entry, error, max(known, self._step.retry.attempts))
            entry["attempts"] = known
        return True
