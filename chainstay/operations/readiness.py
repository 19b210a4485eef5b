"""Whether a deployed worker can do work, found by doing a little: one question to Temporal, one write to the store."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import timedelta

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DescribeWorkflowExecutionRequest
from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode

from chainstay.clients.temporal import is_missing
from chainstay.clients.throttling import is_throttled
from chainstay.engine.activity_errors import describe_outage
from chainstay.operations.store import MARKER
from chainstay.storage.blobs import STORE_ERRORS, Blobs

log = logging.getLogger(__name__)
_CHECK_SECONDS = 5.0
_PATIENCE = 4.0
"""With a longer round trip to Temporal, a call's first heartbeat comes too late."""
_ANSWER_SECONDS = 0.7
"""Kubernetes gives a probe one second by default. A check that takes longer than this counts for the next probe."""


class Readiness:
    """Checks every few seconds and whenever it is asked, and logs each change."""

    def __init__(self, client: Client, blobs: Blobs, task_queue: str) -> None:
        self._client = client
        self._blobs = blobs
        self._task_queue = task_queue
        self._key = f"workers/{secrets.token_hex(16)}"
        """Holds a number that each check raises, so that an older copy of the store has a lower one, or none."""
        self._written = 0
        self._throttled = False
        self._has_its_store = True
        self._checked = asyncio.Condition()
        self._checks = [_Check("Temporal", self._ask_temporal), _Check("The blob store", self._write_to_store)]

    async def problems(self) -> list[str]:
        await asyncio.wait([check.start() for check in self._checks], timeout=_ANSWER_SECONDS)
        return [check.problem for check in self._checks if check.problem]

    async def until_store_is(self, *, replaced: bool) -> None:
        async with self._checked:
            await self._checked.wait_for(lambda: self._has_its_store != replaced)

    async def watch(self) -> None:
        try:
            while True:
                await self.problems()
                await asyncio.sleep(_CHECK_SECONDS)
        finally:
            await asyncio.gather(*(check.stop() for check in self._checks))
            with suppress(*STORE_ERRORS, TimeoutError):
                await asyncio.wait_for(self._blobs.delete(self._key), _PATIENCE)

    async def _ask_temporal(self, *, again: bool = False) -> str | None:
        """About a workflow: a namespace's API key may not ask for the health of the server as a whole."""
        request = DescribeWorkflowExecutionRequest(
            namespace=self._client.namespace, execution=WorkflowExecution(workflow_id=f"{MARKER}/{self._task_queue}")
        )
        was_throttled, self._throttled = self._throttled, False
        try:
            await self._client.workflow_service.describe_workflow_execution(
                request, timeout=timedelta(seconds=_PATIENCE)
            )
        except RPCError as error:
            if error.status == RPCStatusCode.CANCELLED and not again:
                return await self._ask_temporal(again=True)  # Temporal closes each connection after five minutes.
            self._throttled = is_throttled(error)
            if not (self._throttled or is_missing(error)):
                return describe_outage(error)
            if self._throttled and not was_throttled:
                log.warning("Temporal is throttling this namespace, which slows runs down: %s", error.message)
        return None

    async def _write_to_store(self) -> str | None:
        try:
            found: int | None = await self._blobs.load_if_there(self._key)
            async with self._checked:
                self._has_its_store = (found or 0) >= self._written
                self._checked.notify_all()
            if not self._has_its_store:
                return (
                    f"The blob store {self._blobs.location} has lost what this worker wrote to it, as when it is "
                    "replaced by an older or empty one. Put the newest copy back, or restart the worker to accept this."
                )
            await self._blobs.put(self._key, b"%d" % (self._written + 1))
        except STORE_ERRORS as error:
            return str(error)
        self._written += 1
        return None


class _Check:
    """The last verdict on one thing that work needs. One look at it is under way at a time."""

    def __init__(self, name: str, look: Callable[[], Awaitable[str | None]]) -> None:
        self.problem: str | None = None
        self._name = name
        self._look = look
        self._running: asyncio.Task[None] | None = None

    def start(self) -> "asyncio.Task[None]":
        if self._running is None or self._running.done():
            self._running = asyncio.create_task(self._run())
        return self._running

    async def stop(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])

    async def _run(self) -> None:
        # A late look is not cancelled, or its write could land after that of the next one.
        overdue = f"{self._name} does not answer within {_PATIENCE:g} s."
        timer = asyncio.get_running_loop().call_later(_PATIENCE, self._note, overdue)
        try:
            self._note(await self._look())
        finally:
            timer.cancel()

    def _note(self, problem: str | None) -> None:
        if problem and not self.problem:
            log.warning("The worker is not ready. %s", problem)
        elif self.problem and not problem:
            log.info("%s is in order again.", self._name)
        self.problem = problem
