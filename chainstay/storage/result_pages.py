"""A step's output table, put together a page at a time from its source rows and their entries."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import Any

from chainstay.flow import rows
from chainstay.flow.step import CallStep
from chainstay.json_values import loads
from chainstay.protocol.record import Counts, Message, Usage, add_counts
from chainstay.storage.blobs import Blobs
from chainstay.storage.journal import SETTLED, Entry, read_page
from chainstay.storage.values import Page, Table, Values


class Tally(Message):
    """What a number of settled rows come to."""

    counts: Counts = Counts()
    attempts: int = 0
    usage: Usage = {}
    wrote: bool = False
    partial: bool = False
    differs: bool = False
    error: dict[str, Any] | None = None
    """That of the first failed row."""

    def add(self, other: "Tally") -> None:
        mine, theirs = self.counts, other.counts
        self.counts = Counts(
            succeeded=mine.succeeded + theirs.succeeded,
            failed=mine.failed + theirs.failed,
            skipped=mine.skipped + theirs.skipped,
            errors=add_counts(mine.errors, theirs.errors),
            first_error=mine.first_error or theirs.first_error,
        )
        self.attempts += other.attempts
        self.usage = add_counts(self.usage, other.usage)
        self.wrote |= other.wrote
        self.partial |= other.partial
        self.differs |= other.differs
        self.error = self.error or other.error


class DonePage(Message):
    """A source page whose rows have all settled."""

    tally: Tally
    kept: tuple[list[Page], list[str]]
    added: tuple[list[Page], list[str]]
    """Under `append`, the rows that go after all the kept ones."""


def tally(entries: Iterable[Entry]) -> Tally:
    settled = [entry for entry in entries if entry["state"] in SETTLED]
    failures = [entry for entry in settled if entry["state"] == "failed"]
    succeeded = sum(entry["state"] == "ok" for entry in settled)
    counts = Counts(succeeded=succeeded, failed=len(failures), skipped=len(settled) - succeeded - len(failures))
    found = Tally(
        counts=counts,
        attempts=sum(entry.get("attempts", 0) for entry in settled),
        wrote=any(entry.get("write") for entry in settled),
        partial=bool(failures) or any(entry.get("partial") for entry in settled),
        differs=any(entry.get("differs") for entry in settled),
    )
    for entry in settled:
        if "usage" in entry and not entry.get("kept"):
            found.usage = add_counts(found.usage, entry["usage"])
    for entry in failures:
        counts.errors[entry["error"]["code"]] = counts.errors.get(entry["error"]["code"], 0) + 1
    if failures:
        counts.first_error = f"row {failures[0]['i'] + 1}: {failures[0]['error']['message']}"
        found.error = {**failures[0]["error"], "message": counts.first_error}
    return found


def shape(step: CallStep, items: list[Any], entries: list[Entry]) -> tuple[list[rows.Cells], list[rows.Cells]]:
    """The output rows that stay in place, and those that are appended."""
    kept: list[rows.Cells] = []
    added: list[rows.Cells] = []
    for item, entry in zip(items, entries, strict=True):
        entry = entry.get("before", entry)
        state = entry["state"]
        if state == "ok" and step.mode == "merge":
            kept.append(rows.merged(item, step, entry["value"]))
        elif state == "ok":
            # Under `first_only` the one value gives its rows once, not once for each row that it covers.
            new = [] if entry.get("covered") else rows.from_value(step, entry["value"], item)
            kept += new if step.mode == "replace" else [rows.untouched(item)]
            added += new if step.mode == "append" else []
        elif state in SETTLED and "error" in entry:
            kept.append(rows.failed(item, step.id, entry["error"]["code"], entry["error"]["message"]))
        elif state == "skipped":
            kept.append(rows.untouched(item))
        elif state in ("sending", "doubt"):
            kept.append(rows.failed(item, step.id, "outcome_unknown", "It was sent, and no answer is recorded."))
        else:
            kept.append({**rows.as_row(item), "_success": False if rows.has_failed(item) else None})
    return kept, added


def write_page(values: Values, step: CallStep, items: list[Any], entries: list[Entry]) -> DonePage:
    kept, added = shape(step, items, entries)
    return DonePage(tally=tally(entries), kept=values.write_pages(kept), added=values.write_pages(added))


def join_pages(values: Values, source: Table, pages: list[DonePage]) -> Table:
    columns: list[tuple[list[Page], list[str]]] = [] if len(source) else [([], source.columns)]
    return values.join([*columns, *(page.kept for page in pages), *(page.added for page in pages)])


async def read_source(blobs: Blobs, folder: str) -> Table | None:
    """The table that a step ran over in one generation; None if it did not get that far."""
    content = await blobs.find(f"{folder}/source")
    return None if content is None else Table(blobs, *loads(content))


async def read_done(blobs: Blobs, folder: str) -> dict[int, DonePage]:
    keys = await blobs.keys(f"{folder}/done")
    contents = await blobs.get_all(keys)
    return {int(key[-7:]): DonePage.model_validate_json(content) for key, content in zip(keys, contents, strict=True)}


async def open_page(blobs: Blobs, folder: str, source: Table, number: int) -> tuple[list[Any], list[Entry]]:
    """A page's rows, and an entry for each."""
    items = await asyncio.to_thread(source.page, number)
    known = await read_page(blobs, folder, number)
    start = source.starts[number]
    return items, [known.get(index) or Entry(i=index, state="new") for index in range(start, start + len(items))]


async def walk(blobs: Blobs, folder: str, source: Table) -> AsyncIterator[tuple[int, list[Any], list[Entry]]]:
    for number in range(len(await asyncio.to_thread(lambda: source.pages))):
        yield number, *await open_page(blobs, folder, source, number)


async def rows_so_far(values: Values, step: CallStep, folder: str, source: Table) -> Table:
    """Every row of a step in any state. One that has not been called has a null `_success`."""
    done = await read_done(values.blobs, folder)
    for number in range(len(await asyncio.to_thread(lambda: source.pages))):
        if number not in done:
            done[number] = await asyncio.to_thread(
                write_page, values, step, *await open_page(values.blobs, folder, source, number)
            )
    return await asyncio.to_thread(join_pages, values, source, [done[number] for number in sorted(done)])
