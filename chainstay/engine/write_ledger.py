"""The ledger of writes. Before each write it answers one question: has it been made, may it have been, or has it not?

The answer comes from the call's entry in the journal. `_MOVES` lists the only ways in which an entry changes, and
`carried_over` is the only way in which one reaches a retry.
"""

import time
from enum import Enum
from typing import Any, Literal, cast

from chainstay.protocol.messages import Options
from chainstay.storage.entries import SETTLED, Doubt, Entry, EntryState

Event = Literal[
    "announce",
    "succeed",
    "fail",
    "prove_unsent",
    "prove_failed",
    "spoil",
    "repeat",
    "lose_answer",
    "look_for_it",
    "ask_about_it",
    "ask_approval",
    "ask_question",
    "start_task",
    "answer_task",
    "end_task",
    "listen",
    "delegate",
    "skip",
    "decide",
    "reconsider",
]

_UNANSWERED: dict[Event, EntryState] = {
    "lose_answer": "failed",  # With `outcome_unknown`, so that it still counts as possibly made.
    "look_for_it": "confirming",
    "ask_about_it": "doubt",
}
_MOVES: dict[EntryState, dict[Event, EntryState]] = {
    # Not sent. A read stays here while it is under way, since sending it again does no harm.
    "new": {
        "announce": "sending",
        "succeed": "ok",
        "fail": "failed",
        "repeat": "new",
        "ask_approval": "asked",
        "ask_question": "question",
        "start_task": "working",
        "listen": "listening",
        "delegate": "job",
        "skip": "skipped",
        **_UNANSWERED,  # Another run may have sent it under the same `once` key, or its entry is damaged.
    },
    # A `wait_for`, until its event or its deadline comes.
    "listening": {"repeat": "new"},
    # A write that may have left. Only proof, or its being safe to repeat, takes it back to "not made".
    "sending": {
        "succeed": "ok",
        "prove_unsent": "new",
        "prove_failed": "failed",
        "spoil": "failed",  # It was made, but its result cannot be used. With `ran`, so that it counts as made.
        "repeat": "new",
        "ask_question": "question",
        "start_task": "working",
        **_UNANSWERED,
    },
    # The server runs it as a task, which is polled. However that ends, a write is then judged like any that was sent.
    "working": {"end_task": "sending", "ask_question": "question", "repeat": "new"},
    # Its answer is lost, and the step's `confirm` looks for its effect.
    "confirming": {"succeed": "ok", "prove_unsent": "new", "prove_failed": "failed", **_UNANSWERED},
    # These three wait for a person, who alone may have a write in doubt sent again.
    "doubt": {"decide": "new", "succeed": "ok", "skip": "skipped", "lose_answer": "failed"},
    "asked": {"decide": "new", "fail": "failed"},
    "question": {"decide": "new", "answer_task": "working"},
    # The workflow runs it. The calls inside have entries of their own, so starting it again repeats none.
    "job": {"succeed": "ok", "fail": "failed", "skip": "skipped", "repeat": "new"},
    # A retry may judge a stored answer again, by a flow that has been put right.
    "failed": {"reconsider": "sending"},
    "ok": {"reconsider": "sending"},
    "skipped": {},
}

_STILL_UNKNOWN = (
    "An earlier attempt left its outcome unknown. Check the server; then `retry --unknown` sends it again, which can "
    "duplicate it, and `retry --skip-unknown` goes on without it."
)
_IDENTITY = ("key", "write", "job", "resumable", "shared", "inline", "earlier")


class Written(Enum):
    """Whether a call has changed something outside."""

    NO = "no"
    MAYBE = "maybe"
    YES = "yes"


def move(entry: Entry, event: Event) -> None:
    """Raises `KeyError` for a move that the table does not have, which is a fault in the code."""
    assert event != "repeat" or entry["state"] not in ("sending", "working") or not entry["unsafe"]
    entry["state"] = _MOVES[entry["state"]][event]


def written(entry: Entry) -> Written:
    """For a sub-flow, an agent or rounds, it speaks of any of the calls inside."""
    entry = entry.get("before", entry)
    if entry.get("job"):
        return Written.YES if entry.get("write") else Written.NO if entry["state"] in SETTLED else Written.MAYBE
    if entry.get("ran") or (entry["state"] == "ok" and entry.get("write")):
        return Written.YES
    return Written.MAYBE if _in_doubt(entry) or entry.get("torn") else Written.NO


def stands_in_doubt(entry: Entry) -> bool:
    """Whether its write, or one inside its job, is in doubt, and no person has chosen to go on without it."""
    if entry["state"] == "skipped":
        return False
    if entry.get("job"):
        is_parked = entry["state"] not in SETTLED and entry.get("holds_doubt")
        inside = is_parked or entry.get("table", {}).get("doubt")
        return bool(inside) or entry.get("error", {}).get("code") == "outcome_unknown"
    return written(entry) is Written.MAYBE


def _in_doubt(entry: Entry) -> bool:
    unsettled = entry["state"] in ("confirming", "doubt") or (entry["state"] == "sending" and entry["unsafe"])
    unsettled |= "task" in entry and entry["write"]
    unsettled |= _stopped_at_question(entry)
    return unsettled or entry.get("error", {}).get("code") == "outcome_unknown"


def _stopped_at_question(entry: Entry) -> bool:
    """A tool may act before it asks, so from then on only its own refusal shows that the write was not made."""
    asked = "resume" in entry and entry["unsafe"] and not entry["resume"].get("not_entered")
    return asked and entry.get("error", {}).get("code") != "tool_error"


def carried_over(old: Entry, index: int, options: Options, *, redo: bool, can_confirm: bool) -> Entry | None:
    """The entry that a retry starts from; None if the call starts afresh. `redo` drops what is not a write."""
    old, verdict = old.get("before", old), written(old)
    same = Entry(i=index, state="new") | cast(Entry, {name: cast(Any, old)[name] for name in _IDENTITY if name in old})
    if "shared" in old:
        same["once"] = old["once"]
    if verdict is Written.NO and (redo or not (old["state"] == "ok" or old.get("job"))):
        return None
    if old["state"] == "ok":
        return same | Entry(i=index, state="new", before=old | Entry(i=index, state="ok", edited=True) if redo else old)
    if old.get("job"):
        return same | Entry(i=index, state="new", write=verdict is not Written.NO)
    if verdict is Written.MAYBE and not _in_doubt(old):
        return same | Entry(i=index, state="new", torn=True)
    carried = _unsettled_write(old, same, options, verdict, can_confirm=can_confirm)
    if carried.get("resend") and "answer" in old and not redo:
        carried.update({"resume": old["resume"], "answer": old["answer"]})
    return carried


def _unsettled_write(old: Entry, same: Entry, options: Options, verdict: Written, *, can_confirm: bool) -> Entry:
    """A write that is in doubt, or that was made but whose result could not be used."""
    kept = old | Entry(i=same["i"], state=old["state"], kept=True)
    for waiting in ("wait", "ask", "due"):
        cast(dict[str, Any], kept).pop(waiting, None)
    if old["state"] == "skipped":
        return kept
    if "task" in old and (old["state"] != "failed" or options.unknown == "keep"):
        for stale in ("kept", "error", "answer"):
            cast(dict[str, Any], kept).pop(stale, None)
        return kept | Entry(i=same["i"], state="working", task=old["task"] | {"since": time.time()})
    kept.pop("task", None)
    if verdict is Written.MAYBE and options.unknown == "resend":
        decision = {"action": "retry", "by": "retry --unknown", "reason": ""}
        return same | Entry(i=same["i"], state="new", resend=True, decision=decision)
    if verdict is Written.MAYBE:
        kept["state"] = "skipped" if options.unknown == "skip" else "failed"
        kept["error"] = {"code": "outcome_unknown", "message": _STILL_UNKNOWN}
    if kept["state"] == "failed" and "output" in old:
        return same | Entry(i=same["i"], state="new", before=kept)
    if kept["state"] == "failed" and verdict is Written.MAYBE and can_confirm:
        del kept["error"], kept["kept"]
        kept["state"] = "confirming"
        kept["doubt"] = Doubt(code="connection", message="An earlier attempt got no answer.", crashed=True, looks=0)
    return kept
