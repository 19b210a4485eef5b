"""Every call and decision of a run, from its journal."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime
from itertools import groupby
from typing import Any

from chainstay.json_values import loads
from chainstay.protocol.messages import Notice, Run
from chainstay.storage.blobs import Blobs
from chainstay.storage.journal import PAGE, Entry, latest

_OUTCOMES = {
    "ok": "succeeded",
    "new": "not_sent",
    "job": "running",
    "asked": "awaiting_approval",
    "question": "awaiting_answer",
    "sending": "outcome_unknown",
    "doubt": "outcome_unknown",
}


async def audit(blobs: Blobs, run: Run, *, waiting: bool = False) -> AsyncIterator[dict[str, Any]]:
    """In order of time, except that a table's rows stay together and in order. Sub-flows are included.

    With `waiting`, only the calls that wait for a person.
    """
    keys = await blobs.keys(run.journal)
    pages = [list(group) for _, group in groupby((k for k in keys if PAGE in k), lambda k: k.rpartition("/")[0])]
    parts: list[tuple[float, dict[str, Any] | list[list[str]]]] = []
    for _, group in groupby(pages, lambda page: page[0].rpartition(PAGE)[0]):
        unit = list(group)
        parts.append((loads(await blobs.get(unit[0][-1]))["at"], unit))
    for content in await blobs.get_all([key for key in keys if "/decisions/" in key and not waiting]):
        notice = Notice.model_validate_json(content)
        parts.append((notice.at, _decision(notice)))
    for _, part in sorted(parts, key=lambda each: each[0]):
        if isinstance(part, dict):
            yield part
            continue
        for page in part:
            segments = [loads(content) for content in await blobs.get_all(page)]
            for _, entry in sorted(latest(entry for each in segments for entry in each["entries"]).items()):
                if _is_a_call(entry) and ("wait" in entry or not waiting):
                    yield _call(segments[0], entry)


def _is_a_call(entry: Entry) -> bool:
    """One refused before it had a request counts too. What a retry kept is listed once, where it happened."""
    refused = entry["state"] == "failed" and "digest" not in entry and not entry.get("covered")
    happened = "request" in entry or entry.get("remembered") or refused
    return bool(happened) and not (entry.get("kept") or "before" in entry)


def _call(about: dict[str, Any], entry: Entry) -> dict[str, Any]:
    request, decision, error = entry.get("request", {}), entry.get("decision", {}), entry.get("error", {})
    outcome = error.get("code") or _OUTCOMES.get(entry["state"], entry["state"])
    return {
        "kind": "call",
        "flow": about["flow"],
        "step": about["step"],
        "row": entry["i"] + 1 if about["table"] else None,
        "connection": request.get("connection"),
        "tool": request.get("tool"),
        "arguments": request.get("arguments"),
        "outcome": "remembered" if entry.get("remembered") else "withheld" if entry.get("withheld") else outcome,
        "error": error.get("message"),
        "attempts": entry.get("attempts", 0),
        "time": _time(entry.get("at", about["at"])),
        "seconds": entry.get("seconds"),
        "wait": entry.get("wait"),
        "decision": decision.get("action"),
        "decided_by": decision.get("by"),
        "reason": decision.get("reason") or None,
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
