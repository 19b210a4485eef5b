"""Lists runs, a page at a time. Temporal does what filtering it can, and its list may be a moment behind."""

import asyncio
import json
import math
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import get_args

from temporalio.client import Client, WorkflowExecution

from chainstay.clients.workflow_ids import is_sub_flow
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError, suggest
from chainstay.flow.fields import seconds
from chainstay.protocol.messages import Options
from chainstay.protocol.record import RUN_MEMO, STEP_MEMO, Counts, Record, Status, StepRecord
from chainstay.runs.handle import RunHandle, as_temporal_sees, read_record
from chainstay.storage.blobs import STORE_ERRORS
from chainstay.storage.cipher import LockedError

STATUSES: tuple[Status, ...] = get_args(Status)
_IN_TEMPORAL = {
    "running": ["Running"],
    "waiting": ["Running"],
    "completed": ["Completed"],
    "failed": ["Failed", "TimedOut"],
    "cancelled": ["Canceled", "Terminated"],
}
_CURRENT = "ExecutionStatus != 'ContinuedAsNew'"
_OF_THE_LAST = {"succeeded", "skipped", "remembered"}
_LARGEST_PAGE = 200
_CROWD = 20
"""This many sub-flows of one run on a page are worth a clause that leaves out the rest of them."""
_MOST_CLAUSES = 30


@dataclass(frozen=True)
class RunFilter:
    """Which runs to list. One that waits for a person counts as `waiting`, even while another branch is running."""

    flow: str | None = None
    status: str | None = None
    since: datetime | None = None

    def __post_init__(self) -> None:
        if self.status and self.status not in STATUSES:
            known = suggest(self.status, STATUSES, "statuses")
            raise ChainstayError("invalid_input", f"There is no status {self.status!r}. {known}")

    def query(self) -> list[str]:
        clauses = [f"ExecutionStatus IN ({_quoted(*_IN_TEMPORAL[self.status])})" if self.status else _CURRENT]
        clauses += [f"WorkflowType = {_quoted(self.flow)}"] if self.flow else []
        return clauses + ([f"StartTime >= {_quoted(self.since.isoformat())}"] if self.since else [])

    def matches(self, record: Record) -> bool:
        in_time = not self.since or datetime.fromisoformat(record.started_at) >= self.since
        return in_time and (bool(record.waiting) if self.status == "waiting" else self.status in (None, record.status))


@dataclass
class Listed:
    """A run in a list. Its record has no output."""

    record: Record
    options: Options | None = None
    """How it was started. None until a worker has begun it."""
    overflown: bool = False
    """Some of its steps or waits did not fit in its memo."""


_Hit = tuple[WorkflowExecution, Listed]


@dataclass
class RunPage:
    runs: list[Listed]
    following: bytes | None
    """Where the next page starts, unless this is the last."""


def moment(text: str) -> datetime:
    """A time ago, such as `2d`, or a date or time, which is local unless it has an offset."""
    with suppress(ValueError, OverflowError):
        return datetime.fromisoformat(text.strip()).astimezone(UTC)
    with suppress(ValueError):
        if text.strip()[-1:].isalpha():
            return datetime.now(UTC) - timedelta(seconds=seconds(text))
    message = f"{text!r} is not a time. Give how long ago, such as 90m or 2d, or a date, such as 2027-01-31."
    raise ChainstayError("invalid_input", message)


def seconds_taken(record: Record) -> float:
    """From its start until its end, or until now."""
    ended = datetime.fromisoformat(record.ended_at) if record.ended_at else datetime.now(UTC)
    return max(0.0, (ended - datetime.fromisoformat(record.started_at)).total_seconds())


def row_counts(record: Record) -> Counts | None:
    """The rows that its last table got through, and those that failed in any step. None if it has had no table."""
    tables = [counts for step in record.steps.values() if (counts := counts_so_far(step))]
    return sum(tables, Counts()).model_copy(update=tables[-1].model_dump(include=_OF_THE_LAST)) if tables else None


def counts_so_far(step: StepRecord) -> Counts | None:
    """While a table is under way, the rows that it has skipped are among its successes."""
    progress = step.progress or {}
    if step.rows is None and progress.get("phase") == "calling":
        return Counts(succeeded=max(0, progress["done"] - progress["failed"]), failed=progress["failed"])
    return step.rows


class Listing:
    """The open runs first, and then the latest to end. Each run comes once, without its sub-flows."""

    def __init__(self, client: Client, runtime: Runtime, wanted: RunFilter) -> None:
        self._client = client
        self._runtime = runtime
        self._wanted = wanted
        self._left_out: list[str] = []

    async def page(self, limit: int, after: bytes | None = None, patience: float = math.inf) -> RunPage:
        """`limit` runs, or up to a quarter more where that saves a query.

        After `patience` seconds it gives what it has found, which may be nothing.
        """
        most = limit + limit // 4
        give_up, size = time.monotonic() + patience, min(most, _LARGEST_PAGE)
        found: list[_Hit] = []
        while True:
            query = " AND ".join([*self._wanted.query(), *self._left_out])
            executions, following = await self._fetch(query, size, after)
            hits = await self._matching(executions)
            if len(hits) > (room := most - len(found)):  # A page can only end where one of Temporal's does.
                executions, following = await self._fetch(query, executions.index(hits[room][0]), after)
                hits = await self._matching(executions)
            found += await self._current(hits)
            self._leave_out_crowds(executions)
            after, size = following, min(4 * size, _LARGEST_PAGE)
            if not after or len(found) >= limit or time.monotonic() > give_up:
                return RunPage(await asyncio.gather(*(self._with_steps(*each) for each in found)), after)

    async def _fetch(self, query: str, size: int, after: bytes | None) -> tuple[list[WorkflowExecution], bytes | None]:
        pages = self._client.list_workflows(query, page_size=size, next_page_token=after)
        await pages.fetch_next_page()
        return list(pages.current_page or ()), pages.next_page_token

    async def _matching(self, executions: list[WorkflowExecution]) -> list[_Hit]:
        hits = []
        for found in executions:
            ours = RUN_MEMO in found.raw_info.memo.fields or found.task_queue == self._runtime.settings.task_queue
            if ours and not is_sub_flow(found) and self._wanted.matches((listed := await _read(found)).record):
                hits.append((found, listed))
        return hits

    async def _current(self, hits: list[_Hit]) -> list[_Hit]:
        """A run that was retried or reset has several executions, and only the latest says how it stands."""
        starts: dict[str, datetime] = {}
        if ids := {found.id for found, _ in hits if found.close_time}:
            async for each in self._client.list_workflows(f"WorkflowId IN ({_quoted(*sorted(ids))}) AND {_CURRENT}"):
                starts[each.id] = max(each.start_time, starts.get(each.id, each.start_time))
        return [(found, listed) for found, listed in hits if found.start_time >= starts.get(found.id, found.start_time)]

    def _leave_out_crowds(self, executions: list[WorkflowExecution]) -> None:
        """Drops a run's sub-flows from the query once there are many, or they would fill page after page."""
        parents = Counter(each.parent_id for each in executions if each.id.startswith(f"{each.parent_id}/"))
        for parent in (parent for parent, count in parents.items() if count >= _CROWD and parent):
            own = f"ParentWorkflowId != {_quoted(parent)} OR WorkflowId NOT STARTS_WITH {_quoted(f'{parent}/')}"
            self._left_out = [*self._left_out, f"(ParentWorkflowId IS NULL OR {own})"][-_MOST_CLAUSES:]

    async def _with_steps(self, found: WorkflowExecution, listed: Listed) -> Listed:
        """The list has the memo, but neither a table's progress nor the steps that did not fit."""
        record = listed.record
        with suppress(ChainstayError, KeyError, *STORE_ERRORS):
            keys = [key for key in found.raw_info.memo.fields if key.startswith(STEP_MEMO)]
            written = await self._client.data_converter.decode([found.raw_info.memo.fields[key] for key in keys])
            steps = {
                key.removeprefix(STEP_MEMO): StepRecord(**step) for key, step in zip(keys, written, strict=True) if step
            }
            record.steps = dict(sorted(steps.items(), key=lambda item: item[1].position))
            if record.status == "running" or listed.overflown:
                listed.record = (await RunHandle(self._client, self._runtime, found.id).view()).record
        return listed


async def _read(found: WorkflowExecution) -> Listed:
    try:
        record, header = await read_record(found)
    except (ChainstayError, LockedError):  # Another codec or key must not hide the other runs.
        return Listed(as_temporal_sees(found))
    return Listed(record, header.run.options if header.run else None, header.overflow is not None)


def _quoted(*texts: str) -> str:
    return ", ".join(json.dumps(text, ensure_ascii=False) for text in texts)
