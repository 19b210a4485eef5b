"""A run's record in words."""

import shlex
from collections.abc import Iterator
from typing import Any

from chainstay.engine.waits import describe_call
from chainstay.json_values import shorten
from chainstay.protocol.decisions import describe_rows
from chainstay.protocol.record import Counts, Preview, Record, StepRecord, Wait, total_tokens
from chainstay.words import counted, dollars, duration

_HEADINGS = {
    "approval": "needs approval",
    "outcome_unknown": "may or may not have written",
    "question": "has a question",
    "login": "needs a login",
}
DUPLICATES = "can duplicate a write that did happen"


def command(*words: str) -> str:
    return shlex.join(["chainstay", *words])


def describe_step(step: StepRecord) -> str:
    """What follows a step's id and status."""
    parts = [duration(step.seconds)] if step.seconds >= 0.05 else []
    if step.progress:
        parts.append(describe_progress(step.progress))
    elif step.rows:
        parts.append(_rows(step.rows))
    elif step.attempts > 1:
        parts.append(f"{step.attempts} attempts")
    if total_tokens(step.usage):
        parts.append("cost unknown" if step.cost_usd is None else dollars(step.cost_usd))
    if step.error and step.status != "cancelled":
        parts.append(step.error.code)
    return ", ".join(filter(None, parts))


def describe_progress(progress: dict[str, Any]) -> str:
    parts = []
    if "total" in progress:
        checking = "checked " * (progress["phase"] == "checking")
        parts.append(f"{checking}{progress['done']:,} of {counted(progress['total'], 'row')}")
        parts += [f"{progress['failed']:,} failed"] if progress["failed"] else []
    if call := progress.get("call"):
        parts.append(f"{call['done']:g} of {call['total']:g}" if call["total"] else f"{call['done']:g}")
        parts += [" ".join(shorten(call["message"]).split())] if call["message"] else []
    if "event" in progress:
        more = f" and {progress['listening'] - 1:,} more" * (progress["listening"] > 1)
        parts.append(f"waiting for the event {progress['event']}{more}")
    if "batched" in progress:
        parts.append(f"waiting for {counted(progress['batched'], 'request')} in message batches")
    if "unreached" in progress:
        parts.append(f"which cannot be asked about for now: {progress['unreached']}")
    if "paused" in progress:
        parts.append(f"paused until `{command('unpause', progress['paused'])}`")
    return ", ".join(parts)


def describe_wait(wait: Wait) -> str:
    lines = [f"{wait.step} {_HEADINGS[wait.kind]}: {wait.message}"]
    if wait.deadline is not None:
        lines.append(f"It is denied {duration(wait.deadline)} after it was asked.")
    return "\n".join(lines)


def describe_waits(record: Record, again: list[str]) -> Iterator[str]:
    """Each wait, with the commands that settle it. `again` are the options to repeat in them."""
    for wait in record.waiting:
        # With its id, a command that is run twice cannot settle the next wait unseen.
        which = [] if wait.kind == "login" else ["--request", wait.id]
        yield describe_wait(wait)
        for (name, *rest), remark in _remedies(wait):
            yield f"  {command(name, record.id, *rest, *which, *again)}{remark and f'  # {remark}'}"
        if wait.count > 1 and wait.rows and wait.kind != "question":
            yield f"  Add --only to decide some of the rows {describe_rows(wait.rows)}."
        if wait.count > len(wait.calls) > 0:
            listing = command("audit", record.id, "--waiting", "--out", "waiting.csv")
            yield f"  {listing}  # lists all {wait.count:,}"


def _remedies(wait: Wait) -> list[tuple[list[str], str]]:
    if wait.kind == "approval":
        return [(["approve"], ""), (["deny"], "")]
    if wait.kind == "question":
        fields = answer_fields(wait)
        example = ", ".join(f'"{name}": <{describe_type(schema)}>' for name, schema in fields.items())
        return [(["answer", "--value", f"{{{example}}}"], ""), (["deny"], "declines to answer")]
    if wait.kind == "login":
        return [(["resume"], "after logging in")]
    return [
        (["resolve", "--retry"], f"sends it again, which {DUPLICATES}"),
        (["resolve", "--skip"], "goes on without it"),
        (["resolve", "--fail"], "counts it as failed"),
    ]


def answer_fields(wait: Wait) -> dict[str, Any]:
    fields = (wait.answer_schema or {}).get("properties")
    return fields if isinstance(fields, dict) else {}


def describe_type(schema: Any) -> str:
    if not isinstance(schema, dict):
        return "any"
    if isinstance(choices := schema.get("enum", [schema["const"]] if "const" in schema else None), list):
        return " | ".join(shorten(choice, 40) or "null" for choice in choices)
    if isinstance(branches := schema.get("anyOf") or schema.get("oneOf"), list):
        return " | ".join(dict.fromkeys(map(describe_type, branches)))
    kind = schema.get("type", "object" if "$ref" in schema else "any")
    if kind == "array" and schema.get("items"):
        return f"array of {describe_type(schema['items'])}"
    return " | ".join(map(str, kind)) if isinstance(kind, list) else str(kind)


def describe_preview(step: str, preview: Preview) -> Iterator[str]:
    rows = f"{counted(preview.rows, 'row')}, " if preview.rows else ""
    yield f"Dry run of {step}: {rows}{counted(preview.calls, 'call')}, {preview.withheld:,} of them not sent."
    if preview.invalid:
        yield f"  {counted(preview.invalid, 'row')} cannot be sent:"
        yield from (f"    {problem}" for problem in preview.problems)
    for name, count in preview.left_out.items():
        yield f"  `{name}` is left out of {counted(count, 'call')}, for an empty cell."
    yield from (f"  {describe_call(call)}" for call in preview.samples)


def describe_retry(kept: list[str], redone: dict[str, str], removed: list[str]) -> Iterator[str]:
    yield f"Kept as they ended: {', '.join(kept) or 'none'}."
    if removed:
        yield f"No longer in the flow: {', '.join(removed)}."
    yield "Run again, keeping each finished write:" if redone else "There is nothing to run again."
    yield from (f"  {name}: {why}" for name, why in redone.items())


def describe_end(record: Record) -> Iterator[str]:
    """Why rows and the run failed, then the closing line."""
    failures = {name: step.rows for name, step in record.steps.items() if step.rows and step.rows.failed}
    error = record.error if record.status == "failed" else None
    for name, rows in failures.items():
        if rows.first_error and not (error and error.step == name):
            yield f"The first failure in {name}: {shorten(rows.first_error, 500)}"
    if error:
        yield f"{shorten(error.message, 10_000)} [{error.code}]"
    yield from record.notes
    parts = [f"Run {record.id} {'was ' * (record.status == 'cancelled')}{record.status}."]
    parts += [f"{counted(rows.failed, 'row')} failed in {name} ({_causes(rows)})." for name, rows in failures.items()]
    yield " ".join([*parts, *([_usage(record)] if total_tokens(record.usage) else [])])


def _rows(rows: Counts) -> str:
    others = [f"{count:,} {how}" for how, count in (("failed", rows.failed), ("skipped", rows.skipped)) if count]
    remembered = f" ({rows.remembered:,} remembered by `once`, with no call)" if rows.remembered else ""
    inside = [f"{rows.failed_inside:,} of those inside sub-flows"] if rows.failed_inside else []
    said = ", ".join([f"{counted(rows.succeeded, 'row')} succeeded{remembered}", *others[:1], *inside, *others[1:]])
    return said + f" ({rows.dropped:,} left out by `keep`)" * bool(rows.dropped)


def _causes(rows: Counts) -> str:
    return ", ".join(f"{count:,} {code}" for code, count in sorted(rows.errors.items(), key=lambda each: -each[1]))


def _usage(record: Record) -> str:
    usage = record.usage
    kinds = {name.removesuffix("_tokens"): n for name, n in usage.items() if n and name.endswith("_tokens")}
    each = ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in kinds.items())
    cost = "whose price is not known" if record.cost_usd is None else f"which cost {dollars(record.cost_usd)}"
    return f"Claude used {counted(total_tokens(usage), 'token')} ({each}), {cost}."
