"""Follows the calls that a server runs as tasks. Each task's id is in its call's entry, so any worker can poll it."""

import math
import time
from typing import TYPE_CHECKING, Any

from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call, CallContext, Prepare
from chainstay.engine.once import OnceKeys
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.sender import Sender
from chainstay.engine.table_row import TableRow
from chainstay.engine.write_ledger import move
from chainstay.errors import ChainstayError, LoginNeededError, NoAnswerError, TransientError, UnprovenError
from chainstay.json_values import digest, dumps
from chainstay.protocol.messages import Run
from chainstay.storage.entries import ANY_TIME, Entry

if TYPE_CHECKING:
    from chainstay.clients.mcp.session import Session
    from chainstay.clients.mcp.tasks import Polled

PATIENCE_SECONDS = 600.0
"""For how long every poll may fail before the task is given up."""
_SHORTEST_GAP = 0.05
_COARSEST_GRID = 64.0


def markers_of(run: Run) -> str:
    """The folder that holds a batch for each unit with tasks, by which a cancelled run finds them."""
    return f"{run.root}/tasks"


def next_poll(now: float, age: float, interval: float, ttl: float) -> float:
    """A young task is polled soon, as many end at once. An old one is polled ever less often, within its time to live.

    Old tasks' polls fall on a common grid, so that one activity serves all the rows of a table.
    """
    soonest = now + max(min(interval, age), _SHORTEST_GAP)
    slack = min(age / 4, (ttl or math.inf) / 4, _COARSEST_GRID)
    if slack < 1:
        return soonest
    grid = 2.0 ** math.floor(math.log2(slack))
    return math.ceil(soonest / grid) * grid


class Tasks:
    """The tasks of one batch's calls."""

    def __init__(
        self, shared: BatchContext, prepare: Prepare, sender: Sender, rules: ResendRules, once: OnceKeys
    ) -> None:
        self._shared = shared
        self._prepare = prepare
        self._sender = sender
        self._rules = rules
        self._once = once
        self._marked = False

    async def started(self, row: TableRow, call: Call, task: dict[str, Any]) -> None:
        entry, shared = row.entry, self._shared
        move(entry, "start_task")
        entry["task"] = task | {"connection": call.request["connection"], "tool": call.request["tool"]}
        entry["task"]["since"] = time.time()
        entry["lands_by"] = ANY_TIME
        entry.pop("answer", None)
        self._shared.record(row)
        await shared.journal.flush()
        await self._once.note_task(entry, running=True)
        await self._follow(entry)
        self._schedule(entry)

    async def poll(self, row: TableRow, context: CallContext) -> None:
        entry, task = row.entry, row.entry["task"]
        await self._follow(entry)
        try:
            call, session = await self._reach(entry, context)
            polled = await self._ask(row, call, session, context)
        except LoginNeededError:
            raise
        except ChainstayError as error:
            return await self._could_not_poll(row, context, error)
        if polled is None:
            return None
        changed = task.pop("failing_since", None) is not None
        if entry.pop("answer", None):
            changed, task["since"] = True, time.time() - task.pop("spent", 0)  # A person's time is not the call's.
            if not polled.answered:
                context.note("The server had withdrawn a question by the time it was answered, and went on without.")
        if polled.result is not None:
            await self._take_result(row, call, session, polled.result, context)
        elif polled.failure:
            await self._fail(entry, polled.failure)
        elif polled.lost:
            message = f"{session.endpoint} no longer knows the call's task: it has expired, or ended with its session."
            await self._fail(entry, NoAnswerError("connection", message))
        elif polled.question:
            task["spent"] = time.time() - task["since"]
            entry.pop("due", None)
            self._rules.question(entry, polled.question)
        elif self._is_overdue(entry):
            await self._time_out(entry, context)
        else:
            task["interval"] = polled.interval
            if polled.message and not self._shared.many:
                context.progress(0, None, polled.message)
            self._schedule(entry)
            if not changed:  # Every batch reads the whole journal, so an hour's polls are kept out of it.
                return None
        return self._shared.record(row)

    async def cancel(self, row: TableRow, context: CallContext) -> None:
        """A task that cannot be cancelled stays as it is, and a retry finds out what became of it."""
        entry = row.entry
        if await self._send_cancel(entry, context):
            if entry["state"] == "question":
                move(entry, "answer_task")
                del entry["ask"], entry["wait"]
            await self._leave(entry)
            self._rules.cancelled(entry)
            if entry["error"]["code"] == "cancelled":
                await self._once.release(entry)
            self._shared.record(row)

    async def _reach(self, entry: Entry, context: CallContext) -> tuple[Call, "Session"]:
        """The call is prepared only for its connection, and is not sent."""
        task, call = entry["task"], await self._prepare(self._shared.step, context)
        same = all(call.request.get(name) == task[name] for name in ("connection", "tool"))
        if not (same and call.connection and call.read_reply):
            raise ChainstayError("blocked", f"The step no longer calls {task['tool']} on {task['connection']}.")
        if task["shared"]:
            return call, await self._shared.runtime.sessions.shared(call.connection)
        return call, await context.session(call.connection, write=True)

    async def _ask(self, row: TableRow, call: Call, session: "Session", context: CallContext) -> "Polled | None":
        """A poll is a read, which waits its turn like any other. None if it must be prepared again."""
        look = Call(
            lambda: session.poll_task(row.entry["task"], context.answer),
            {},
            write=False,
            audited=False,
            timed=False,
            timeout=session.endpoint.timeout,
            connection=call.connection,
        )
        async with self._sender.place(look):
            if not await self._sender.clear(look):
                return None
            polled: Polled = await self._sender.send(look, time.time())
        return polled

    async def _take_result(
        self, row: TableRow, call: Call, session: "Session", result: dict[str, Any], context: CallContext
    ) -> None:
        """From here on it is the answer to an ordinary call."""
        entry = row.entry
        assert call.read_reply
        await self._leave(entry)
        try:
            reply = await session.checked(call.request["tool"], result, read_only=not entry["write"])
            await self._rules.answered(entry, call, call.read_reply(reply), context)
        except ChainstayError as error:
            await self._rules.failed(entry, error, entry["attempts"])

    async def _could_not_poll(self, row: TableRow, context: CallContext, error: ChainstayError) -> None:
        entry, task = row.entry, row.entry["task"]
        is_first = "failing_since" not in task
        failing = time.time() - task.setdefault("failing_since", time.time())
        may_pass = isinstance(error, TransientError | UnprovenError) and error.code != "too_large"
        if self._is_overdue(entry):
            await self._time_out(entry, context)
        elif may_pass and failing < PATIENCE_SECONDS:
            self._schedule(entry)
            entry["due"] = max(entry["due"], self._shared.now() + (getattr(error, "retry_after", None) or 0))
            if not is_first:
                return
        else:
            message = f"The call's task cannot be followed. {error.message}"
            await self._fail(entry, UnprovenError(error.code, message))
            if entry.get("error", {}).get("code") == "outcome_unknown":
                del task["failing_since"]
                entry["task"] = task  # A retry asks for it again.
        self._shared.record(row)

    async def _time_out(self, entry: Entry, context: CallContext) -> None:
        fate = "was cancelled" if await self._send_cancel(entry, context) else "could not be cancelled"
        message = f"Its task had not ended within {self._shared.step.timeout:g} s, and {fate}."
        await self._fail(entry, NoAnswerError("timeout", f"{message} A longer `timeout` may help."))

    async def _send_cancel(self, entry: Entry, context: CallContext) -> bool:
        try:
            _, session = await self._reach(entry, context)
            await session.cancel_task(entry["task"])
        except ChainstayError:
            return False
        return True

    async def _fail(self, entry: Entry, error: ChainstayError) -> None:
        """The task had begun, so no failure of this kind proves that a write was not made."""
        assert isinstance(error, NoAnswerError | UnprovenError)
        await self._leave(entry)
        await self._rules.failed(entry, error, entry["attempts"])

    async def _leave(self, entry: Entry) -> None:
        await self._once.note_task(entry, running=False)
        if not self._shared.many:
            await self._shared.runtime.blobs.delete(self._marker())
            self._marked = False
        move(entry, "end_task" if entry["write"] else "repeat")
        entry["seconds"] = round(time.time() - entry["at"], 4)
        del entry["task"]
        entry.pop("due", None)
        entry.pop("answer", None)

    async def _follow(self, entry: Entry) -> None:
        """Keeps the run on the worker whose session holds the task, and lets a cancel find it."""
        batch, runtime = self._shared.top.batch, self._shared.runtime
        if entry["task"]["live"]:
            await self._shared.stay_on_this_worker()
        if not self._marked:
            self._marked = True
            await runtime.blobs.put(self._marker(), dumps(batch), sync=False)

    def _marker(self) -> str:
        return f"{markers_of(self._shared.batch.run)}/{digest(self._shared.top.journal.folder.encode())[:20]}"

    def _is_overdue(self, entry: Entry) -> bool:
        return "answer" not in entry and self._time_left(entry) <= 0

    def _time_left(self, entry: Entry) -> float:
        """Only the step's own `timeout` bounds a task. The connection's bounds each request."""
        return float(entry["task"]["since"] + (self._shared.step.timeout or math.inf) - time.time())

    def _schedule(self, entry: Entry) -> None:
        task, now = entry["task"], self._shared.now()
        due = next_poll(now, time.time() - task["since"], task["interval"], task["ttl"])
        entry["due"] = due if "answer" in entry else min(due, now + max(self._time_left(entry), _SHORTEST_GAP))
