"""Calls that wait for a person: parking them, and acting on what the person decides."""

from bisect import insort
from typing import Any

from chainstay.json_values import digest, dumps, shorten
from chainstay.protocol.decisions import Decision
from chainstay.protocol.messages import Batch
from chainstay.protocol.record import Wait, WaitKind
from chainstay.storage.journal import Entry, EntryState

KINDS: dict[EntryState, WaitKind] = {"asked": "approval", "doubt": "outcome_unknown", "question": "question"}
_SAMPLES = 5
_SAMPLE_BYTES = 20_000


def wait_id(batch: Batch, *what: Any) -> str:
    return f"{batch.step}-{digest(dumps([batch.run.journal, batch.run.generation, batch.unit, *what]))[:8]}"


def park(batch: Batch, entry: Entry, state: EntryState, ask: dict[str, Any]) -> None:
    """The rows of a table share one wait of each kind, except that each question is its own."""
    entry["state"], entry["ask"] = state, ask
    entry["wait"] = wait_id(batch, batch.asked, state, entry["i"] if state == "question" else None)


def apply(entry: Entry, decision: Decision) -> None:
    state = entry["state"]
    entry["decision"] = decision.model_dump(include={"action", "by", "reason"})
    ask = entry.pop("ask")
    del entry["wait"]
    entry["state"] = "new"
    if decision.action == "approve":
        entry["approved"] = entry["digest"]
    elif state == "question":
        accepted = decision.action == "answer"
        entry["answer"] = {"action": "accept", "content": decision.value} if accepted else {"action": "decline"}
    elif decision.action == "deny":
        entry["state"] = "failed"
        reason = f": {decision.reason}" if decision.reason else "."
        entry["error"] = {"code": "denied", "message": f"Denied by {decision.by}{reason}"}
    elif decision.action == "retry":
        entry.pop("answer", None)
    else:
        entry["state"] = "skipped" if decision.action == "skip" else "failed"
        entry["error"] = {"code": "outcome_unknown", "message": ask["message"]}


class Waits:
    """Gathers parked calls into what a person is shown."""

    def __init__(self, batch: Batch, *, table: bool) -> None:
        self._batch = batch
        self._table = table
        self._found: dict[str, Wait] = {}

    def add(self, entry: Entry) -> None:
        wait = self._found.get(entry["wait"])
        if wait is None:
            wait = Wait(id=entry["wait"], kind=KINDS[entry["state"]], step=self._batch.step, count=0, **entry["ask"])
            self._found[wait.id] = wait
        wait.count += 1
        wait.strict |= entry["ask"].get("strict", False)
        said = entry["ask"]["message"]
        if said not in wait.message and wait.message.count("\n") < 2 * _SAMPLES:  # Or the first reason would hide it.
            call = {"row": entry["i"] + 1, **entry.get("request", {})}
            wait.message += f"\n{said}\n  {describe_call(call)}"
        add_sample(wait.calls, entry, table=self._table)

    def all(self) -> list[Wait]:
        return [wait.model_copy(update={"message": self._describe(wait)}) for wait in self._found.values()]

    def _describe(self, wait: Wait) -> str:
        lines = [wait.message]
        if self._table:
            lines.append(f"{wait.count:,} row{'s' * (wait.count != 1)}{', such as' * (wait.count > len(wait.calls))}:")
        lines += [f"  {describe_call(call)}" for call in wait.calls if "arguments" in call]
        return "\n".join(lines)


def add_sample(samples: list[dict[str, Any]], entry: Entry, *, table: bool) -> None:
    """Keeps the first few rows, in whatever order they come."""
    row = entry["i"] + 1
    if "request" not in entry or (len(samples) == _SAMPLES and row > samples[-1].get("row", 0)):
        return
    shown = entry["request"]
    if len(dumps(shown)) > _SAMPLE_BYTES:  # The memo is small; `audit` has them whole.
        shown = {key: shorten(value, _SAMPLE_BYTES) for key, value in shown.items()}
    insort(samples, {"row": row, **shown} if table else shown, key=lambda sample: sample.get("row", 0))
    del samples[_SAMPLES:]


def describe_call(call: dict[str, Any]) -> str:
    row = f"row {call['row']}: " if "row" in call else ""
    return f"{row}{call.get('tool', '')} {shorten(call.get('arguments'), 2 * _SAMPLE_BYTES)}"
