"""Calls that wait for a person: marking their journal entries as waiting, and acting on what the person decides."""

from array import array
from bisect import insort
from collections import defaultdict
from typing import Any

from chainstay.engine.write_ledger import Event, move
from chainstay.json_values import digest, dumps, shorten
from chainstay.protocol.batch import Batch
from chainstay.protocol.decisions import DEADLINE, Decision, RowDecision
from chainstay.protocol.messages import FORMAT
from chainstay.protocol.record import Preview, Wait, WaitKind, add_counts
from chainstay.storage.entries import Entry, EntryState
from chainstay.words import counted

KINDS: dict[EntryState, WaitKind] = {"asked": "approval", "doubt": "outcome_unknown", "question": "question"}
_SAMPLES = 5
_MOST_STRETCHES = 1000
_SAMPLE_BYTES = 20_000


def wait_id(batch: Batch, *what: Any) -> str:
    """The id holds the stored format's version, since an upgraded run numbers its waits afresh and must not match old
    decisions.
    """
    return f"{batch.step}-{digest(dumps([FORMAT, *place_of(batch), *what]))[:8]}"


def place_of(batch: Batch) -> list[Any]:
    """What tells a batch's waits from those of every other."""
    return [batch.asks_as] if batch.asks_as else [batch.run.journal, batch.run.generation, batch.unit]


def park(batch: Batch, entry: Entry, event: Event, ask: dict[str, Any]) -> None:
    """The rows of a table share one wait of each kind, except that each question is its own."""
    move(entry, event)
    entry["ask"], state = ask, entry["state"]
    entry["wait"] = wait_id(batch, batch.asked, state, entry["key"] if state == "question" else None)


def apply_decisions(batch: Batch, entry: Entry) -> bool:
    """Acts on what has been decided about the entry's wait, and says whether anything has."""
    first = entry["wait"]
    while decision := batch.decisions.get(entry["wait"]):
        if own := decision.about(entry["i"] + 1):
            _apply(entry, decision, own)
            return True
        # The rows that are left get a wait with another id, so that a command which is run twice decides nothing more.
        entry["ask"]["follows"], entry["wait"] = entry["wait"], wait_id(batch, entry["wait"])
    return entry["wait"] != first


def _apply(entry: Entry, decision: Decision, own: RowDecision) -> None:
    state, ask = entry["state"], entry.pop("ask")
    del entry["wait"]
    entry.pop("rejected", None)
    entry["decision"] = {"action": own.action, "by": decision.by, "reason": own.reason}
    if decision.only is not None or decision.rows:
        entry["decision"]["only"] = True
    denial = f"Denied by {decision.by}{f': {own.reason}' if own.reason else '.'}"
    if state == "question":
        accepted = own.action == "answer"
        entry["answer"] = {"action": "accept", "content": decision.value} if accepted else {"action": "decline"}
        move(entry, "answer_task" if "task" in entry else "decide")
    elif own.action == "approve" or ask.get("edit") is not None:
        entry["approved"] = entry["digest"]
        if own.action == "deny":
            # That is the step's answer, which a retry keeps. Only a row that nobody looked at is asked about again.
            entry["rejected"], entry["partial"] = denial, decision.by == DEADLINE
        elif own.cells:
            cells = entry["request"]["cells"]
            entry["decision"]["edits"] = {name: {"from": cells[name], "to": cell} for name, cell in own.cells.items()}
        move(entry, "decide")
    elif own.action == "retry":
        entry["resend"] = True
        move(entry, "decide")
    elif own.action == "deny":
        entry["error"] = {"code": "denied", "message": denial}
        move(entry, "fail")
    else:
        entry["error"] = {"code": "outcome_unknown", "message": ask["message"]}
        move(entry, "skip" if own.action == "skip" else "lose_answer")


class Waits:
    """Gathers parked calls into what a person is shown."""

    def __init__(self, batch: Batch, *, table: bool) -> None:
        self._batch = batch
        self._table = table
        self._found: dict[str, Wait] = {}
        self.nested: list[Wait] = []
        """The waits of the tables inside the rows' inline jobs."""
        self._rows: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def __bool__(self) -> bool:
        return bool(self._found or self.nested)

    def add(self, entry: Entry) -> None:
        wait = self._found.get(entry["wait"])
        if wait is None:
            wait = Wait(id=entry["wait"], kind=KINDS[entry["state"]], step=self._batch.step, count=0, **entry["ask"])
            self._found[wait.id] = wait
        wait.count += 1
        if self._table:
            self._rows[wait.id].append(entry["i"] + 1)
        wait.strict |= entry["ask"].get("strict", False)
        said = entry["ask"]["message"]
        if said not in wait.message and wait.message.count("\n") < 2 * _SAMPLES:  # Or the first reason would hide it.
            call = {"row": entry["i"] + 1, **entry.get("request", {})}
            wait.message += f"\n{said}\n  {describe_call(call)}"
        _add_sample(wait.calls, entry, table=self._table)

    def all(self) -> list[Wait]:
        return [
            wait.model_copy(update={"message": self._describe(wait), "rows": _stretches(self._rows[wait.id])})
            for wait in self._found.values()
        ] + [wait.model_copy(update={"step": self._batch.step}) for wait in self.nested]

    def _describe(self, wait: Wait) -> str:
        lines = [wait.message]
        if self._table:
            lines.append(f"{counted(wait.count, 'row')}{', such as' * (wait.count > len(wait.calls))}:")
        lines += [f"  {describe_call(call)}" for call in wait.calls if "arguments" in call]
        return "\n".join(lines)


def _stretches(numbers: "array[int]") -> list[tuple[int, int]]:
    found: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if found and found[-1][1] == number - 1:
            found[-1] = (found[-1][0], number)
        else:
            found.append((number, number))
    return found if len(found) <= _MOST_STRETCHES else []


def add_to_preview(preview: Preview, entry: Entry, left_out: list[str], *, withheld: bool, table: bool) -> None:
    preview.calls += 1
    preview.withheld += withheld
    for name in left_out:
        preview.left_out[name] = preview.left_out.get(name, 0) + 1
    _add_sample(preview.samples, entry, table=table)


def merge_previews(preview: Preview, other: Preview) -> None:
    preview.calls += other.calls
    preview.withheld += other.withheld
    preview.left_out = add_counts(preview.left_out, other.left_out)
    preview.samples = (preview.samples + other.samples)[:_SAMPLES]


def _add_sample(samples: list[dict[str, Any]], entry: Entry, *, table: bool) -> None:
    """Keeps the first few rows, in whatever order they come."""
    row = entry["i"] + 1
    if "request" not in entry or (len(samples) == _SAMPLES and row > samples[-1].get("row", 0)):
        return
    shown = entry["request"]
    if len(dumps(shown)) > _SAMPLE_BYTES:  # History is small; `audit` has them whole.
        shown = {key: shorten(value, _SAMPLE_BYTES) for key, value in shown.items()}
    insort(samples, {"row": row, **shown} if table else shown, key=lambda sample: sample.get("row", 0))
    del samples[_SAMPLES:]


def describe_call(call: dict[str, Any]) -> str:
    row = f"row {call['row']}: " if "row" in call else ""
    return f"{row}{call.get('tool', '')} {shorten(call.get('arguments'), 2 * _SAMPLE_BYTES)}"
