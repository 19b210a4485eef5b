"""A step's output table, put together a page at a time from its source rows and their entries."""

import asyncio
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.notation import with_notations
from chainstay.protocol.record import Counts, Message, Usage, add_counts
from chainstay.storage import large_rows
from chainstay.storage.blobs import Blobs
from chainstay.storage.entries import SETTLED, Entry
from chainstay.storage.journal import page_folder, read_page
from chainstay.storage.values import Page, Table, Values

UNANSWERED = ("sending", "working", "doubt", "confirming")


class Tally(Message):
    """What a number of settled rows come to."""

    counts: Counts = Counts()
    attempts: int = 0
    usage: Usage = {}
    wrote: bool = False
    in_doubt: bool = False
    partial: bool = False
    differs: bool = False
    confirmed: int = 0
    error: dict[str, Any] | None = None
    """The error of the first failed row."""

    def add(self, other: "Tally") -> None:
        self.counts += other.counts
        self.attempts += other.attempts
        self.usage = add_counts(self.usage, other.usage)
        self.wrote |= other.wrote
        self.in_doubt |= other.in_doubt
        self.partial |= other.partial
        self.differs |= other.differs
        self.confirmed += other.confirmed
        self.error = self.error or other.error


class DonePage(Message):
    """A source page whose rows have all settled."""

    tally: Tally
    kept: tuple[list[Page], list[str]]
    added: tuple[list[Page], list[str]]
    """Under `append`, the rows that go after all the kept ones."""
    diverted: list[tuple[tuple[str, str], int]] = []
    """How many values `merge` put in the second column because the first was filled."""
    length: int = 0
    """How many segments its journal has on disk."""


class Source(NamedTuple):
    """The table that a step ran over in one generation."""

    table: Table
    inputs: str | None = None
    """A digest of all that its calls were made from. A retry with the same can take the rows over by position."""


def _leaves_doubt(entry: Entry) -> bool:
    if entry["state"] in SETTLED:
        return entry["state"] == "failed" and entry["error"]["code"] == "outcome_unknown"
    return entry.get("holds_doubt", False) or (entry["state"] in UNANSWERED and entry.get("unsafe", True))


def tally(entries: Iterable[Entry]) -> Tally:
    entries = list(entries)
    settled = [entry for entry in entries if entry["state"] in SETTLED]
    failures = [entry for entry in settled if entry["state"] == "failed"]
    rejections = [entry for entry in settled if entry["state"] == "ok" and "rejected" in entry]
    succeeded = sum(entry["state"] == "ok" for entry in settled)
    found = Tally(
        counts=Counts(
            succeeded=succeeded - len(rejections),
            failed=len(failures),
            skipped=len(settled) - succeeded - len(failures),
            dropped=sum("dropped" in entry for entry in settled),
            remembered=sum(entry["state"] == "ok" and "remembered" in entry for entry in settled),
        ),
        attempts=sum(entry.get("attempts", 0) for entry in settled),
        wrote=any(entry.get("write") or (entry["state"] not in SETTLED and "inline" in entry) for entry in entries),
        in_doubt=any(_leaves_doubt(entry) for entry in entries if entry["state"] != "ok"),
        partial=bool(failures) or any(entry.get("partial") for entry in settled),
        differs=any(entry.get("differs") for entry in settled),
        confirmed=sum("confirmed" in entry for entry in settled),
    )
    for entry in failures:
        found.counts.errors[entry["error"]["code"]] = found.counts.errors.get(entry["error"]["code"], 0) + 1
    if failures:
        found.counts.first_error = f"row {failures[0]['i'] + 1}: {failures[0]['error']['message']}"
        found.error = {**failures[0]["error"], "message": found.counts.first_error}
    for entry in rejections:
        first = f"row {entry['i'] + 1}: {entry['rejected']}"
        found.counts += Counts(failed=1, rejected=not entry["partial"], errors={"denied": 1}, first_error=first)
    for entry in entries:  # One that is backing off has used something too.
        if "usage" in entry and not entry.get("kept"):
            found.usage = add_counts(found.usage, entry["usage"])
        if "inner_rows" in entry and entry["state"] == "ok":
            inner = Counts(**entry["inner_rows"])
            first = f"row {entry['i'] + 1}, in its sub-flow: {inner.first_error}"
            found.counts += Counts(
                failed=inner.failed,
                failed_inside=inner.failed,
                rejected=inner.rejected,
                errors=inner.errors,
                first_error=first,
            )
    return found


def shape(
    step: CallStep, items: list[Any], entries: list[Entry], diverted: rows.Diverted
) -> tuple[list[rows.Cells], list[rows.Cells]]:
    """The output rows that stay in place, and those that are appended."""
    kept: list[rows.Cells] = []
    added: list[rows.Cells] = []
    for item, entry in zip(items, entries, strict=True):
        entry = entry if entry["state"] in SETTLED else entry.get("before", entry)
        state = entry["state"]
        if state == "ok" and "rejected" in entry:
            kept.append(rows.failed(item, step.id, "denied", entry["rejected"]))
        elif state == "ok":
            value = with_notations(entry["value"], entry.get("notations", []))
            # Under `first_only` the one value gives its rows once, not once for each row that it covers.
            new = [] if entry.get("covered") or step.mode == "merge" else rows.from_value(step, value, item)
            rest = {f"{step.id}_content": entry["rest"]} if "rest" in entry else {}
            if rest and step.mode != "merge" and not entry.get("covered"):
                new[:1] = [rows.untouched({**(new[0] if new else {}), **rest})]
            if step.mode == "merge":
                own = [rows.merged(item, step, value, diverted) | rest]
            else:
                own = new if step.mode == "replace" else [rows.untouched(item)]
            for row in own if step.once else ():
                row.pop("_remembered", None)
                row |= {"_remembered": True} if "remembered" in entry else {}
            kept += own
            added += new if step.mode == "append" else []
        elif state in SETTLED and "error" in entry:
            kept.append(rows.failed(item, step.id, entry["error"]["code"], entry["error"]["message"]))
        elif state == "skipped":
            kept += [] if "dropped" in entry else [rows.untouched(item)]
        elif state in UNANSWERED:
            kept.append(rows.failed(item, step.id, "outcome_unknown", "It was sent, and no answer is recorded."))
        else:
            kept.append({**rows.as_row(item), "_success": False if rows.has_failed(item) else None})
    return kept, added


def _one_by_one(
    blobs: Blobs, step: CallStep, items: list[Any], entries: list[Entry], diverted: rows.Diverted, *, added: bool
) -> Iterator[rows.Cells]:
    """One half of `shape`, for calls whose values are stored tables or large, and must not all be held at once."""
    for item, entry in zip(items, entries, strict=True) if step.mode == "append" or not added else ():
        entry = large_rows.whole(blobs, entry if entry["state"] in SETTLED else entry.get("before", entry))
        if entry["state"] == "ok" and "stored" in entry:
            table = Table(blobs, entry["value"]["$table"], entry["value"]["rows"])
            if step.mode == "replace" and not step.into:
                yield from map(rows.untouched, table)  # A page at a time, since a file may be long.
                continue
            entry = entry | {"value": list(table)}
        yield from shape(step, [item], [entry], diverted)[added]


def write_page(values: Values, step: CallStep, items: list[Any], entries: list[Entry]) -> DonePage:
    diverted = rows.Diverted()
    halves: Iterable[Iterable[rows.Cells]]
    if step.reads_files or any("apart" in entry or "before" in entry for entry in entries):
        halves = [_one_by_one(values.blobs, step, items, entries, diverted, added=each) for each in (False, True)]
    else:
        halves = shape(step, items, entries, diverted)
    kept, added = map(values.write_pages, halves)
    return DonePage(tally=tally(entries), kept=kept, added=added, diverted=list(diverted.items()))


def join_pages(values: Values, source: Table, pages: list[DonePage]) -> Table:
    has_rows = any(page.kept[0] or page.added[0] or not page.tally.counts.dropped for page in pages)
    columns: list[tuple[list[Page], list[str]]] = [] if has_rows else [([], source.columns)]
    return values.join([*columns, *(page.kept for page in pages), *(page.added for page in pages)])


async def read_source(blobs: Blobs, folder: str) -> Source | None:
    """None if the step did not get that far in this generation."""
    found: list[Any] | None = await blobs.load_if_there(f"{folder}/source")
    if found is None:
        return None
    table = Table(blobs, *found[:2])
    await asyncio.to_thread(lambda: table.starts)  # Reads the list of its pages, which then blocks nobody.
    return Source(table, *found[2:])


async def read_done(blobs: Blobs, folder: str) -> dict[int, DonePage]:
    names = await blobs.names(f"{folder}/done")
    pages = await blobs.load_all([f"{folder}/done/{name}" for name in names], DonePage.model_validate_json)
    return dict(zip(map(int, names), pages, strict=True))


async def rows_so_far(values: Values, step: CallStep, folder: str, source: Table) -> Table:
    """Every row of a step in any state. One that has not been called has a null `_success`."""
    done = await read_done(values.blobs, folder)
    for number in range(len(source.pages)):
        if number not in done:
            items = await asyncio.to_thread(source.page, number)
            page = await read_page(values.blobs, page_folder(folder, number))
            entries = [page.entry(index) for index, _ in enumerate(items, source.starts[number])]
            done[number] = await asyncio.to_thread(write_page, values, step, items, entries)
    return await asyncio.to_thread(join_pages, values, source, [done[number] for number in sorted(done)])
