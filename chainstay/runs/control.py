"""Starts runs and finds them again."""

import asyncio
import random
import re
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import islice
from typing import Any

from temporalio.api.taskqueue.v1 import TaskQueue
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest, DescribeTaskQueueRequest
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError, RPCStatusCode

from chainstay.engine.launches import prepare_launch
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow.model import Flow
from chainstay.protocol.messages import FORMAT, Header, Options, Run
from chainstay.protocol.record import RUN_MEMO, Record
from chainstay.runs.handle import RunHandle
from chainstay.runs.listing import Listing, RunFilter
from chainstay.runs.retry import RetryPlan, plan_retry
from chainstay.runs.used_ids import refuse_if_different, refuse_if_forgotten
from chainstay.storage.launches import save_launch
from chainstay.storage.namespace_marker import mark_journal
from chainstay.worker import ChainstayPlugin

TASK_TIMEOUT = timedelta(seconds=7)
"""How long a run waits for a worker that died in the middle of a workflow task."""
_POLL_SECONDS = 75


def new_run_id(flow: str, seed: str | None = None) -> str:
    """The same `seed` gives the same id, so that a request which comes twice starts one run."""
    name = re.sub(r"[^\w.-]+", "-", flow).strip("-")[:60] or "run"
    chance = random.Random(seed) if seed else random.SystemRandom()
    return f"{name}-{''.join(chance.choices('23456789abcdefghjkmnpqrstuvwxyz', k=8))}"


class Runs:
    """The runs on a client that has the Chainstay plugin."""

    def __init__(self, client: Client) -> None:
        plugin = next((each for each in client.config()["plugins"] if isinstance(each, ChainstayPlugin)), None)
        if plugin is None:
            raise ValueError("Connect the client with plugins=[ChainstayPlugin()].")
        self.client = client
        self.runtime: Runtime = plugin.runtime

    def get(self, run_id: str) -> RunHandle:
        return RunHandle(self.client, self.runtime, run_id)

    async def start(
        self,
        flow: str | Flow,
        input: Any = None,
        *,
        rows: Iterable[Any] | None = None,
        limit: int | None = None,
        id: str | None = None,
        task_queue: str | None = None,
        options: Options | None = None,
    ) -> RunHandle:
        """Starts a flow. An id that has been used gives that run, whatever its state, and starts nothing.
        It raises if that run has other rows or another input.

        A name alone is looked up by the workers. With rows or options the flow is read here, and reaches the workers
        through the blob store.
        """
        name = flow if isinstance(flow, str) else flow.name
        handle = self.get(id or new_run_id(name))
        rest: Iterable[Any] = ()
        if rows is not None and limit is not None:
            rows = islice(rest := iter(rows), limit)
        if id and await handle.exists():
            if run := (await handle.view()).run:
                await refuse_if_different(self.runtime, run, input, rows)
            return handle
        if id:
            try:
                await refuse_if_forgotten(self.client, self.runtime, id)
            except ChainstayError:
                if await handle.exists():  # Someone else has started it just now.
                    return handle
                raise
        arguments = [input]
        header = Header(record=Record(id=handle.id, flow=name), format=FORMAT)
        if isinstance(flow, Flow) or rows is not None or options:
            find = (lambda: flow) if isinstance(flow, Flow) else partial(self.runtime.catalog.named, flow)
            launch = await prepare_launch(self.runtime, find, handle.id, secrets.token_hex(8), input, rows, options)
            if limit and (left_out := await self._count_for_estimate(launch.run, rest)):
                launch.run.options = launch.run.options.model_copy(update={"sample": (limit, limit + left_out)})
            await mark_journal(self.client, self.runtime.blobs, launch.run.journal, handle.id)
            arguments = [None, await save_launch(self.runtime.blobs, launch)]
            header.run = launch.run
        queue = task_queue or self.runtime.settings.task_queue
        handle.started = await self._start(header, arguments, queue, WorkflowIDReusePolicy.REJECT_DUPLICATE)
        return handle

    async def plan_retry(
        self, run_id: str, *, reload: bool = False, from_step: str | None = None, **changes: Any
    ) -> RetryPlan:
        """What `retry` would keep and redo. It raises what `retry` would."""
        return await plan_retry(
            self.runtime, await self.get(run_id).view(), reload=reload, from_step=from_step, **changes
        )

    async def retry(self, run_id: str, plan: RetryPlan | None = None, **how: Any) -> RunHandle:
        """Starts a new execution of an ended run, which redoes only what failed.

        `reload=True` takes the flow from its file again, and `from_step` redoes that step and what follows. The other
        keywords are `Options` fields.
        """
        handle = self.get(run_id)
        launch = await (plan or await self.plan_retry(run_id, **how)).stored(self.runtime)
        arguments = [None, await save_launch(self.runtime.blobs, launch)]
        header = Header(record=Record(id=run_id, flow=launch.run.flow), run=launch.run, format=FORMAT)
        queue = (await handle.view()).task_queue
        handle.started = await self._start(header, arguments, queue, WorkflowIDReusePolicy.ALLOW_DUPLICATE)
        return handle

    def listing(self, wanted: RunFilter | None = None) -> Listing:
        return Listing(self.client, self.runtime, wanted or RunFilter())

    async def recent(self) -> AsyncIterator[Record]:
        """Newest first, each run once, without its sub-flows."""
        listing, after = self.listing(), None
        while True:
            page = await listing.page(50, after)
            for each in page.runs:
                yield each.record
            if not (after := page.following):
                return

    async def check_namespace(self) -> None:
        """Raises if the namespace does not exist. Without this, a misspelt one looks like a run that does not exist."""
        try:
            await self.client.workflow_service.describe_namespace(
                DescribeNamespaceRequest(namespace=self.client.namespace)
            )
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                message = (
                    f"Temporal has no namespace {self.client.namespace!r}. Check TEMPORAL_NAMESPACE, or create it."
                )
                raise ChainstayError("connection", message) from None
            raise

    async def is_served(self, task_queue: str) -> bool:
        """Whether a worker has polled the queue lately. An idle one does so once a minute."""
        request = DescribeTaskQueueRequest(namespace=self.client.namespace, task_queue=TaskQueue(name=task_queue))
        pollers = (await self.client.workflow_service.describe_task_queue(request)).pollers
        return any(time.time() - poller.last_access_time.seconds < _POLL_SECONDS for poller in pollers)

    async def _count_for_estimate(self, run: Run, rows: Iterable[Any]) -> int:
        """Only a flow that costs something reads on. A fault in the rest of the file is no reason to refuse it."""
        flows = await self.runtime.definitions.flows(run.definition)
        if any(step.spends_tokens for each in flows.values() for step in each.flow.steps):
            with suppress(ChainstayError):
                return await asyncio.to_thread(sum, (1 for _ in rows))
        return 0

    async def _start(self, header: Header, arguments: list[Any], queue: str, policy: WorkflowIDReusePolicy) -> bool:
        try:
            await self.client.start_workflow(
                header.record.flow,
                args=arguments,
                id=header.record.id,
                task_queue=queue,
                id_reuse_policy=policy,
                task_timeout=TASK_TIMEOUT,
                # On the usual queue a run is known for ours without one.
                memo={RUN_MEMO: header} if header.run or queue != self.runtime.settings.task_queue else None,
                request_eager_start=True,
            )
        except WorkflowAlreadyStartedError:
            return False
        return True
