"""Every call and decision of a run, from its journal."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Run, launch_key
from chainstay.protocol.state import Notice
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import Entry
from chainstay.storage.journal import PAGE, generation_of, read_page

_OUTCOMES = {
    "ok": "succeeded",
    "new": "not_sent",
    "listening": "awaiting_event",
    "job": "running",
    "working": "running",
    "asked": "awaiting_approval",
    "question": "awaiting_answer",
    "sending": "outcome_unknown",
    "doubt": "outcome_unknown",
    "confirming": "outcome_unknown",
}


async def audit(blobs: Blobs, run: Run, *, waiting: bool = False) -> AsyncIterator[dict[str, Any]]:
    """In order of time, except that a table's rows stay together and in order. Sub-flows are included.

    With `waiting`, only the calls that wait for a person.
    """
    if not await blobs.exists(launch_key(run.journal, run.generation)):
        raise ChainstayError(
            "storage",
            f"The blob store {blobs.location} does not have the calls of {run.id}. Set CHAINSTAY_HOME or "
            "CHAINSTAY_BLOBS as they were for the run.",
        )
    async for line in _lines(blobs, run.journal, None, waiting=waiting):
        yield line


async def _lines(blobs: Blobs, journal: str, generation: int | None, *, waiting: bool) -> AsyncIterator[dict[str, Any]]:
    keys = await blobs.keys(journal)
    folders = dict.fromkeys(key.rpartition("/")[0] for key in keys if PAGE in key)
    wanted = (folder for folder in folders if generation in (None, generation_of(folder.rpartition("/")[2])))
    parts: list[tuple[float, dict[str, Any] | list[str]]] = []
    for _, group in groupby(wanted, lambda folder: folder.rpartition(PAGE)[0]):
        unit = list(group)
        parts.append(((await read_page(blobs, unit[0])).about.get("at", 0), unit))
    for notice in await blobs.load_all(
        [key for key in keys if "/decisions/" in key and not waiting], Notice.model_validate_json
    ):
        if generation in (None, notice.run.generation):
            parts.append((notice.at, _decision(notice)))
    seen: set[tuple[str, int]] = set()
    for _, part in sorted(parts, key=lambda each: each[0]):
        if isinstance(part, dict):
            yield part
            continue
        for folder in part:
            page = await read_page(blobs, folder)
            for entry in page.every_entry():
                if _is_a_call(entry) and ("wait" in entry or not waiting):
                    yield _call(page.about, entry)
                # A sub-flow or agent under a `once` key has its calls in the key's journal.
                if "shared" in entry and "at" in entry and not entry.get("kept"):
                    inner, attempt = entry["shared"]
                    if (inner, attempt) not in seen:
                        seen.add((inner, attempt))
                        async for line in _lines(blobs, inner, attempt, waiting=waiting):
                            yield line


def _is_a_call(entry: Entry) -> bool:
    """One refused before it had a request counts too. What a retry kept is listed once, where it happened."""
    refused = entry["state"] == "failed" and not entry.keys() & {"digest", "covered", "table"}
    happened = "request" in entry or entry.get("remembered") or refused
    return bool(happened) and not (entry.get("kept") or "before" in entry)


def _call(about: dict[str, Any], entry: Entry) -> dict[str, Any]:
    request, decision, error = entry.get("request", {}), entry.get("decision", {}), entry.get("error", {})
    error = {"code": "denied", "message": entry["rejected"]} if "rejected" in entry else error
    outcome = error.get("code") or _OUTCOMES.get(entry["state"], entry["state"])
    flow, step = entry.get("of") or (about["flow"], about["step"])
    return {
        "kind": "call",
        "flow": flow,
        "step": step,
        "row": entry["i"] + 1 if about["table"] else None,
        "outer_rows": about.get("outer_rows", []),
        "connection": request.get("connection"),
        "tool": request.get("tool"),
        "arguments": request.get("arguments"),
        "outcome": "remembered" if entry.get("remembered") else "withheld" if entry.get("withheld") else outcome,
        "error": error.get("message"),
        "chunk": dict(zip(("id", "rows"), entry["chunk"], strict=True)) if "chunk" in entry else None,
        "confirmed": "confirmed" in entry,
        "attempts": entry.get("attempts", 0),
        "time": _time(entry.get("at", about["at"])),
        "seconds": entry.get("seconds"),
        "wait": entry.get("wait"),
        "decision": decision.get("action"),
        "decided_by": decision.get("by"),
        "reason": decision.get("reason") or None,
        "edits": decision.get("edits"),
    }


def _decision(notice: Notice) -> dict[str, Any]:
    assert notice.decision
    return {
        "kind": "decision",
        "flow": notice.run.flow,
        "step": notice.wait.step,
        "wait": notice.wait.id,
        "calls": notice.wait.count,
        "time": _time(notice.at),
        "decision": notice.decision.action,
        "decided_by": notice.decision.by,
        "reason": notice.decision.reason or None,
    }


def _time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds")
