"""One activity of a step with `via: batch`: poll its message batches, and once they have ended, go through the rows.

A pass over the rows settles those whose replies have come, and gathers the requests of the others into new batches.
Between activities the workflow waits on a timer, so no worker is held.
"""

import math
import time
from collections.abc import Awaitable, Callable
from typing import Any

from chainstay.clients.claude.client import Account
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import CallContext
from chainstay.engine.claude.batch_ledger import BatchLedger
from chainstay.engine.claude.batch_queue import BatchQueue
from chainstay.engine.claude.batch_replies import BatchReplies, RowRequests
from chainstay.errors import ChainstayError, NoReplyYetError
from chainstay.json_values import dumps
from chainstay.protocol.batch import BatchResult
from chainstay.protocol.interrupts import BatchOverError, look_again_in
from chainstay.protocol.record import usage_and_cost
from chainstay.storage.entries import Entry

Converse = Callable[[RowRequests], Awaitable[dict[str, Any]]]
_UNPRICED = "No price is known for a model that the step used, so its cost is not known."


class BatchedTable:
    """`around` is the activity's work, and `answer` is each row's part in it."""

    def __init__(self) -> None:
        self._failure: ChainstayError | None = None
        """Why no row that still waits will get a reply."""
        self._failures_wait = False
        """A row that fails stops the step, so it lets the others have the replies that were paid for first."""
        self._has_failures = False
        self._keys: dict[str, str] = {}
        """For each `once` key, the one row that is asked for."""
        self._new_keys_wait = False
        """A row that has had a reply settles its `once` key before another row with that key is looked at."""

    async def around(self, shared: BatchContext, go_through: Callable[[], Awaitable[BatchResult]]) -> BatchResult:
        self._shared, self._ledger = shared, BatchLedger(shared)
        self._queue = BatchQueue(shared, self._ledger)
        self._replies = BatchReplies(shared, self._ledger, self._queue)
        shared.slice_seconds = math.inf  # A pass that was cut short would begin with the same rows again.
        await self._ledger.open()
        self._failure = await self._ledger.poll()
        await self._queue.update_caps()
        try:
            result = await self._only_wait() or await self._work(go_through)
        except BatchOverError as over:
            result = over.result
        await self._queue.update_caps(ended=result.outcome is not None)
        result.spent = self._ledger.spent()
        if usage_and_cost(result.spent)["cost_usd"] is None:
            shared.notes[_UNPRICED] = None
        return result

    async def answer(self, context: CallContext, account: Account, once: str | None, converse: Converse) -> Any:
        """The row's output. Raises `NoReplyYetError` until its conversation has ended."""
        row = await self._replies.name_of(context)
        requests = RowRequests(self._replies, row, account, self._shared.step.retry.attempts)
        try:
            is_new = once and not self._replies.has_asked(row)
            if once and is_new and (self._new_keys_wait or self._keys.setdefault(once, row) != row):
                raise NoReplyYetError
            while True:
                try:
                    return await converse(requests)
                except ChainstayError:
                    if not requests.start_over():
                        raise
        except NoReplyYetError:
            if once and not is_new:
                self._keys[once] = row
            if self._failure and not self._failures_wait:
                raise ChainstayError(self._failure.code, self._failure.message, details=self._failure.details) from None
        except ChainstayError as error:
            (error.details or {}).pop("usage", None)  # It was counted with its batch.
            if not self._failures_wait:
                raise
            self._has_failures = self._queue.closed = True
        raise NoReplyYetError

    async def _only_wait(self) -> BatchResult | None:
        """The rows are left alone while all that can be asked for has been."""
        if self._failure:
            return None
        progress: dict[str, Any] | None = await self._shared.runtime.blobs.load_if_there(self._asked_all())
        due = self._next_try()
        waits = due > self._shared.now() if due else self._ledger.under_way()
        return self._wait(progress) if progress and waits else None

    async def _work(self, go_through: Callable[[], Awaitable[BatchResult]]) -> BatchResult:
        shared, ledger, queue = self._shared, self._ledger, self._queue
        await self._replies.open()
        queue.closed = self._failure is not None
        self._failures_wait = not shared.step.continue_on_error or queue.closed
        self._new_keys_wait = bool(shared.calls and shared.calls.once and ledger.entries)
        result = await go_through()
        if self._new_keys_wait and not result.outcome:
            self._new_keys_wait = False
            result = await go_through()
        if result.outcome or shared.stopping:
            return result
        if not (self._has_failures or self._failure):
            await queue.send()
            self._failure = queue.refusal or self._turned_away()
        if self._has_failures or self._failure:
            self._failures_wait, queue.closed = False, True
            return await go_through()
        if result.model_copy(update={"progress": None}) != BatchResult():
            return result  # Some rows need something else first, such as a login or the end of a pause.
        progress = shared.rows_progress()
        await shared.runtime.blobs.put(self._asked_all(), dumps(progress))
        return self._wait(progress)

    def _wait(self, progress: dict[str, Any]) -> BatchResult:
        shared, under_way = self._shared, self._ledger.under_way()
        if under_way:
            progress["batched"] = sum(entry["task"]["size"] for entry in under_way)
            progress |= {"unreached": shared.progress["unreached"]} if "unreached" in shared.progress else {}
            wake_in = look_again_in(time.time() - under_way[-1]["at"])
            wake_in = min(wake_in, max((self._next_try() or math.inf) - shared.now(), 0.001))
        elif (due := max(self._next_try(), self._queue.due)) > shared.now():
            wake_in = due - shared.now()
        else:  # Other steps hold the money for now, or rows have only to find their `once` keys settled.
            wake_in = look_again_in(shared.run_age()) if self._queue.closed else 0
        return BatchResult(progress=progress, wake_in=wake_in)

    def _asked_all(self) -> str:
        """A blob which says that a whole pass has been made since a batch was last created or found to be unsent."""
        states = "".join(str(int(entry["state"] in ("new", "failed"))) for entry in self._ledger.entries)
        return f"{self._shared.journal.folder}/asked-{len(states)}-{states.count('1')}"

    def _next_try(self) -> float:
        """When to try again to create a batch that could not be; 0 if there is none, or no attempt is left."""
        if not (unmade := list(self._ledger.unmade())) or self._is_hopeless(unmade):
            return 0
        task = unmade[0]["task"]
        return float(task["ended_at"] + max(task["retry_after"], self._shared.step.retry.interval(len(unmade))))

    def _is_hopeless(self, unmade: list[Entry]) -> bool:
        return unmade[0]["state"] == "failed" or len(unmade) >= self._shared.step.retry.attempts

    def _turned_away(self) -> ChainstayError | None:
        """Why no batch can be created. While others are under way that is not final: their end may make room."""
        unmade = list(self._ledger.unmade())
        if not (unmade and self._is_hopeless(unmade)) or self._ledger.under_way():
            return None
        error, tried = unmade[0]["error"], f" (tried {len(unmade)} times)" * (len(unmade) > 1)
        return ChainstayError(error["code"], f"Its message batch was not created. {error['message']}{tried}")
