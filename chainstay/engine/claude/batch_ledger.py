"""The message batches of one step, over all of a run's generations. Each is a write with an entry in the journal.

The API cannot be told that a batch is one that it already has. So when the answer to its creation is lost, the batch
is looked for among the account's: by its time and size, and once that has ended, by the ids of its requests.
"""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import aclosing, suppress
from functools import reduce
from typing import cast

from chainstay.clients.claude.client import Claude
from chainstay.clients.claude.message_batches import BatchApi
from chainstay.clients.claude.prices import cost_counts
from chainstay.clients.claude.reply import Json, Reply
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import CallContext
from chainstay.engine.claude.capped_request import seen_in
from chainstay.engine.claude.caps import most_seen
from chainstay.engine.claude.prompts import find_account
from chainstay.engine.heartbeat import STALL_SECONDS
from chainstay.engine.metrics import record_tokens
from chainstay.engine.tasks import markers_of
from chainstay.engine.write_ledger import Event, move
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError, TransientError
from chainstay.json_values import digest, dumps, loads
from chainstay.nodes.base.claude_step import ClaudeStep
from chainstay.protocol.batch import JournalMark
from chainstay.protocol.interrupts import BatchOverError
from chainstay.protocol.record import Usage, add_counts
from chainstay.storage.batch_files import Asked, BatchFiles
from chainstay.storage.entries import Entry
from chainstay.storage.journal import Journal, generation_folder
from chainstay.storage.spending import Seen

UNDER_WAY = ("sending", "confirming", "working")
_CREATING_SECONDS = 60.0
_UPLOAD_BYTES_A_SECOND = 250_000
_CLOCK_ERROR = 3600.0
_PATIENCE_SECONDS = 2 * 86_400.0
"""A batch ends within a day. At this age, one that cannot be asked about fails its rows."""


class BatchLedger:
    """Creates, finds, polls and cancels a step's message batches.

    An entry's `task` holds what is known of its batch.
    """

    def __init__(self, shared: BatchContext) -> None:
        self._shared = shared
        self._step = cast(ClaudeStep, shared.step)
        self._context = CallContext(shared, Entry(i=0, state="new"), shared.scope)
        batch = shared.batch
        self.generation = batch.run.generation
        self.folder = generation_folder(batch.run, f"{batch.unit}/message batches", 0)
        about = {"flow": batch.run.flow, "step": batch.step, "table": False, "at": time.time()}
        witness = shared.journal.mark.newest or batch.witness
        self._journal = Journal(shared.runtime.blobs, self.folder, about, JournalMark(), witness)
        self.entries: list[Entry] = []
        self._afresh_from = 0
        self._api: BatchApi | None = None

    async def open(self) -> None:
        page = await self._journal.open(0)
        if page.torn:
            message = "The entries of the step's message batches are damaged, so no more were sent. Restore the store."
            raise ChainstayError("storage", message)
        self.entries = [entry for _, entry in sorted(page.entries.items())]
        asked = (entry["task"]["afresh_from"] for entry in self.entries)
        self._afresh_from = self.generation if self._context.is_redone else max(asked, default=0)

    async def api(self) -> BatchApi:
        if self._api is None:
            account = await find_account(self._step, self._context)
            self._api = BatchApi(await self._context.client(Claude).open(account))
        return self._api

    def files(self, entry: Entry) -> BatchFiles:
        return BatchFiles(self._shared.runtime.blobs, f"{self.folder}/{entry['key']}")

    def is_wanted(self, entry: Entry) -> bool:
        """False once `retry --from` has asked for the step afresh."""
        return bool(entry["task"]["generation"] >= self._afresh_from)

    def under_way(self) -> list[Entry]:
        return [entry for entry in self.entries if entry["state"] in UNDER_WAY and self.is_wanted(entry)]

    def unmade(self) -> Iterator[Entry]:
        """This generation's latest tries that came to no batch, newest first. A crash is not counted as one."""
        for entry in reversed(self.entries):
            if entry["state"] not in ("new", "failed") or entry["task"]["generation"] != self.generation:
                return
            if "error" in entry:
                yield entry

    def spent(self) -> Usage:
        """The usage of the message batches whose results have come since the run was last started or retried."""
        ours = (entry["usage"] for entry in self.entries if entry["task"].get("ended_in") == self.generation)
        return reduce(add_counts, ours, {})

    async def create(self, requests: list[Asked], lines: list[bytes], *, most: int, connector: bool) -> None:
        """Sends a message batch that can cost at most `most`. Success, failure or doubt is recorded in its entry."""
        shared, api = self._shared, await self.api()
        timeout = self._step.timeout or _CREATING_SECONDS + sum(map(len, lines)) / _UPLOAD_BYTES_A_SECOND
        task = {"size": len(lines), "most": most, "generation": self.generation, "afresh_from": self._afresh_from}
        request = {"connection": "claude", "tool": "message batch", "arguments": {"requests": len(lines)}}
        entry = Entry(i=len(self.entries), state="new", key=os.urandom(8).hex(), request=request, task=task)
        await self.files(entry).save_requests(requests)
        await shared.runtime.blobs.put(
            f"{markers_of(shared.batch.run)}/{digest(self.folder.encode())[:20]}", dumps(shared.batch)
        )
        if not await shared.heartbeat.stands() or shared.stopping:
            raise BatchOverError
        entry.update({"write": True, "unsafe": True, "attempts": 1, "at": time.time()})
        entry["lands_by"] = entry["at"] + timeout + STALL_SECONDS
        self.entries.append(entry)
        # A cancel waits for the answer: without the batch's id, it could not be cancelled.
        sending = asyncio.create_task(self._send(api, entry, lines, connector, timeout))
        try:
            await asyncio.shield(sending)
        except asyncio.CancelledError:
            await sending
            raise

    async def poll(self) -> ChainstayError | None:
        """Takes in the results of the batches that have ended. Gives why one cannot be followed, if one cannot."""
        problem = None
        for entry in self.under_way():
            try:
                await self._poll(entry)
            except ChainstayError as error:
                if isinstance(error, TransientError) and time.time() < entry["at"] + _PATIENCE_SECONDS:
                    self._shared.progress["unreached"] = self._shared.secrets.redact(error.message)
                    continue
                advice = "`retry` asks about it again, and `retry --from` sends the step's prompts anew."
                problem = ChainstayError(error.code, f"Its message batch cannot be followed. {error.message} {advice}")
        return problem

    async def cancel(self) -> None:
        """One in doubt is left alone, since a batch of its size may be someone else's."""
        await self.open()
        for entry in self.entries:
            if entry["state"] == "working":
                with suppress(ChainstayError):
                    await (await self.api()).cancel(entry["task"]["id"])

    async def _send(self, api: BatchApi, entry: Entry, lines: list[bytes], connector: bool, timeout: float) -> None:
        move(entry, "announce")
        await self._record(entry)
        if self._shared.runtime.stalls.last_stall() > entry["at"]:  # Another worker may have given it up by now.
            move(entry, "prove_unsent")
            return await self._record(entry)
        try:
            created = await api.create(lines, connector=connector, timeout=entry["at"] + timeout - time.time())
            entry["task"]["id"] = entry["request"]["arguments"]["id"] = created["id"]
            move(entry, "start_task")
        except ChainstayError as error:
            entry["error"] = {"code": error.code, "message": self._shared.secrets.redact(error.message)}
            entry["task"] |= {"ended_at": time.time(), "retry_after": getattr(error, "retry_after", None) or 0}
            certain: Event = "prove_unsent" if isinstance(error, NotRunError) else "prove_failed"
            move(entry, "look_for_it" if isinstance(error, NoAnswerError) else certain)
        return await self._record(entry)

    async def _poll(self, entry: Entry) -> None:
        api = await self.api()
        if entry["state"] == "sending":
            move(entry, "look_for_it")
            await self._record(entry)
        if entry["state"] == "confirming":
            await self._look_for(api, entry)
        elif (batch := await api.retrieve(entry["task"]["id"]))["processing_status"] == "ended":
            await self._take_results(api, entry, batch)

    async def _look_for(self, api: BatchApi, entry: Entry) -> None:
        task, looked_at = entry["task"], time.time()
        known = {each["task"].get("id") for each in self.entries} | set(task.get("not_ours", ()))
        listed = await api.created_since(entry["at"] - _CLOCK_ERROR)
        alike = [
            each for each in listed if each["id"] not in known and sum(each["request_counts"].values()) == task["size"]
        ]
        ended = [each for each in alike if each["processing_status"] == "ended"]
        ids = {each.custom_id for each in await self.files(entry).requests()} if ended else set()
        for batch in ended:
            async with aclosing(api.results(batch)) as lines:
                first = _parsed(await anext(lines, b""))
            if first["custom_id"] in ids:
                return await self._take_results(api, entry, batch)
            task["not_ours"] = [*task.get("not_ours", ()), batch["id"]]
        if len(ended) == len(alike) and looked_at > entry["lands_by"]:
            move(entry, "prove_unsent")
        if ended or entry["state"] == "new":
            await self._record(entry)
        return None

    async def _take_results(self, api: BatchApi, entry: Entry, batch: Json) -> None:
        shared, files, usage, seen = self._shared, self.files(entry), Usage(), Seen()
        missing = {each.custom_id: (position, each) for position, each in enumerate(await files.requests())}
        async with aclosing(api.results(batch)) as lines:
            async for line in lines:
                found = _parsed(line)
                if found["custom_id"] not in missing:
                    continue
                position, asked = missing.pop(found["custom_id"])
                await files.add_result(position, shared.redacted.without_credentials(found["result"], line))
                if found["result"]["type"] == "succeeded":
                    reply = Reply(found["result"]["message"], [])
                    usage = add_counts(usage, reply.usage | cost_counts(asked.model, reply.usage, batch=True))
                    if asked.input_tokens:
                        cut = asked.lowered and reply.stop_reason == "max_tokens"
                        seen = most_seen(seen, seen_in(reply.usage, asked.input_tokens, asked.max_tokens * cut))
        if missing:
            raise NoAnswerError("connection", f"The batch's results lack {len(missing):,} of its requests.")
        await files.save_results()
        await shared.redacted.save()
        record_tokens(shared.batch.run.flow, usage)
        entry["task"] |= {"id": batch["id"], "ended_at": time.time(), "ended_in": self.generation}
        entry["task"] |= {"seen": seen.model_dump(), "capped": bool(shared.batch.run.caps)}
        entry["request"]["arguments"]["id"] = batch["id"]
        entry.update({"usage": usage, "seconds": round(time.time() - entry["at"], 4)})
        entry.pop("error", None)
        if entry["state"] == "working":
            move(entry, "end_task")
        else:
            entry["confirmed"] = True
        move(entry, "succeed")
        await self._record(entry)

    async def _record(self, entry: Entry) -> None:
        self._journal.add(0, entry)
        await self._journal.commit()
        self._shared.journal.mark.newest = self._journal.mark.newest  # So a store that loses the entry stops the run.


def _parsed(line: bytes) -> Json:
    with suppress(ValueError, KeyError, TypeError):
        found: Json = loads(line)
        if found["custom_id"] and found["result"]["type"]:
            return found
    raise NoAnswerError("connection", "The batch's results are cut short or garbled.")
