"""One live link to a server: a stdio process or an HTTP session. It is not a flow's `connections` entry, which only
says where.

A single asyncio task owns it from start to end, as the SDK's transports require.
"""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Mapping
from typing import Any

import anyio
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.inbound import NAME_BEARING_METHODS
from mcp_types import CONNECTION_CLOSED, METHOD_NOT_FOUND

from chainstay.clients import memory
from chainstay.clients.mcp.child import Child
from chainstay.clients.mcp.delivery import Delivery, OnProgress
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import ExpiredError, StatusError, not_run, translate, unwrapped
from chainstay.clients.mcp.framing import SseServerError
from chainstay.clients.mcp.messages import Json, at
from chainstay.clients.mcp.oauth import Credentials
from chainstay.clients.mcp.open_tasks import OpenTasks
from chainstay.clients.mcp.peer import Peer
from chainstay.clients.mcp.questions import OpenCalls, Resume
from chainstay.clients.mcp.remote import Remote
from chainstay.clients.mcp.replies import Replies
from chainstay.clients.mcp.rounds import in_rounds
from chainstay.clients.mcp.session_check import SessionCheck
from chainstay.clients.mcp.slots import Queued, Slots
from chainstay.clients.mcp.stateless import Stateless
from chainstay.clients.stall import has_stalled
from chainstay.errors import ChainstayError

CLOSE_SECONDS = 1.0
_QUEUED_SECONDS = 0.2
# The protocol has a client try the older SSE transport when `initialize` gets one of these.
_TRY_SSE = (400, 404, 405)
_RELATED_TASK = "io.modelcontextprotocol/related-task"

# Their failures reach us as exceptions, and their log lines quote whole URLs.
for _name in ("mcp", "httpx2", "httpcore2"):
    logging.getLogger(_name).propagate = False
    logging.getLogger(_name).addHandler(logging.NullHandler())


class Connection:
    def __init__(
        self, endpoint: Endpoint, slots: Slots, credentials: Credentials, *, shared: bool, run: str | None
    ) -> None:
        self.endpoint = endpoint
        self.slots = slots
        self.shared = shared
        self.run = run
        self.usable = True  # From the start, so that callers share one attempt to connect.
        self.connected = False
        self.tool_changes = 0
        self.tasks = OpenTasks()
        self._credentials = credentials
        self._replies = Replies(rejoined=bool(endpoint.rejoins))
        self._transport = self._new_transport(endpoint.transport)
        self.peer = Peer(endpoint, self._replies)
        self.session_check = SessionCheck(self.peer, self._retire)
        self._requests_received = 0
        self._calls = OpenCalls()
        self._busy = 0
        self._last_used = time.monotonic()
        self._failure: BaseException = ConnectionClosedError(CONNECTION_CLOSED, "")
        self._dequeued = asyncio.Event()
        self._settled = asyncio.Event()
        self._stop = asyncio.Event()
        self._scope = anyio.CancelScope()
        self.closed = asyncio.Event()
        self.task = asyncio.create_task(self._own(), context=contextvars.Context())
        self.task.add_done_callback(lambda _: self._finish())

    @property
    def stateless(self) -> bool:
        return self.peer.modern or not self._transport.has_session

    @property
    def holds_state(self) -> bool:
        """What the server remembers may be known only to this session or process."""
        return not self.stateless or isinstance(self._transport, Child)

    @property
    def idle_since(self) -> float | None:
        busy = self._busy or (self.holds_state and self.tasks.at_work)
        return self._last_used if self.connected and not busy else None

    @property
    def has_question(self) -> bool:
        return self._calls.waiting or (self.holds_state and self.tasks.waiting)

    @property
    def session(self) -> list[str] | None:
        """What lets another connection go on in this one's session."""
        session_id, version = self._transport.session_id, self.peer.version
        return [session_id, version] if session_id and version and not self.peer.modern else None

    def touch(self) -> None:
        self._last_used = time.monotonic()

    async def ready(self, queued: Queued | None) -> None:
        """A caller that gives up leaves the connection its place in the queue for a slot."""
        while queued and not self._dequeued.is_set():
            with anyio.move_on_after(_QUEUED_SECONDS) as waited:
                await self._dequeued.wait()
            if waited.cancelled_caught:
                await queued()
        await self._settled.wait()
        if not self.connected:
            raise not_run(self._explain(self._failure))

    def close(self) -> None:
        self.usable = False
        if self.tasks and self.session and isinstance(self._transport, Remote):
            self._transport.silent = True  # Another worker, or a retry, picks the tasks up there.
        self._stop.set()
        self._scope.deadline = min(self._scope.deadline, anyio.current_time() + CLOSE_SECONDS * self.connected)

    async def request(
        self,
        method: str,
        params: Json,
        headers: Mapping[str, str] | None = None,
        on_progress: OnProgress | None = None,
        resume: Resume | None = None,
        *,
        read_only: bool = False,
        repeatable: bool = False,
    ) -> Json:
        async def send(delivery: Delivery, carried: Json) -> Json:
            received = self._requests_received
            try:
                return await self.peer.send(delivery, method, params | carried, headers)
            except Exception as error:
                # A tool that asked us for something may fail with the very code that we refused it with.
                delivery.began |= self._requests_received != received
                cause = unwrapped(error)
                if isinstance(cause, StatusError) and cause.may_be_lost_session and not cause.is_lost_session:
                    cause.session_gone = await self.session_check.is_gone()
                raise self._explain(cause, delivery) from None

        def new_delivery() -> Delivery:
            holder = None if method == "tools/list" else memory.holder.get()  # A listing serves many calls.
            return Delivery(on_progress, has_stalled.get(), read_only, holder)

        self._busy += 1
        try:
            if resume and ("call" in resume[0] or not self.peer.modern):
                if not resume[0].get("resend"):
                    return await self._calls.resume(self.endpoint, resume, on_progress)
                resume = None
            if self.peer.modern:
                return await in_rounds(
                    self.endpoint,
                    lambda carried: send(new_delivery(), carried),
                    resume,
                    repeatable=read_only or repeatable,
                )
            # A 400 after a write proves nothing, so a lost session has to be found before the write is sent.
            if not read_only and self._transport.may_have_lost_session and await self.session_check.is_gone():
                raise ExpiredError("connection", f"{self.endpoint} has lost the session.")
            delivery = new_delivery()
            if method not in NAME_BEARING_METHODS:  # Only those can lead to a question.
                return await send(delivery, {})
            return await self._calls.run(delivery, send(delivery, {}))
        except ExpiredError:
            self.usable = False
            raise
        finally:
            self._busy -= 1
            self.touch()
            if not self.usable:
                self._retire()

    def _retire(self) -> None:
        """Each call on an expired session must get its own refusal, or its outcome would be unknown."""
        self.usable = False
        if not self._busy:
            self.close()

    def _new_transport(self, kind: str) -> Child | Remote:
        if kind == "stdio":
            return Child(self.endpoint, self._replies, self._on_message)
        try:
            return Remote(self.endpoint, self._credentials, self._replies, legacy=kind == "sse")
        except ChainstayError as error:
            raise not_run(error) from None

    def _explain(self, error: BaseException, delivery: Delivery | None = None) -> ChainstayError:
        lost = isinstance(error, ConnectionClosedError | TimeoutError)
        failure = translate(self.endpoint, error, delivery)
        if lost and isinstance(self._transport, Child):
            self.usable = False
            return type(failure)(failure.code, failure.message + self._transport.last_words())
        return failure

    async def _own(self) -> None:
        with self._scope:
            async with self.slots.hold(self):
                self._dequeued.set()
                self._scope.deadline = min(self._scope.deadline, anyio.current_time() + self.endpoint.timeout)
                try:
                    await self._serve(probe=self.endpoint.transport != "sse")
                except Exception as error:
                    self._failure = error
                except asyncio.CancelledError:
                    if not self._stop.is_set():
                        self._failure = TimeoutError()
                    raise
                finally:
                    self._finish()
                    if isinstance(self._transport, Child):  # A process keeps its slot until it is gone.
                        with anyio.move_on_after(10, shield=True):
                            await self._transport.ended()

    def _finish(self) -> None:
        self.usable = False
        self._dequeued.set()
        self._settled.set()
        self.closed.set()

    async def _serve(self, *, probe: bool) -> None:
        failure: Exception | None = None
        async with self._transport.open() as (read, write), anyio.create_task_group() as tasks:
            self.peer.attach(read, write)
            direct = self._transport
            self.peer.post = (direct if isinstance(direct, Child) else Stateless(direct, self._on_message)).post
            await tasks.start(self._dispatch)
            try:
                await self.peer.negotiate(probe=probe)
                if isinstance(self._transport, Remote):
                    await self._transport.listening()
            except Exception as error:
                failure = error
            else:
                if not self._stop.is_set():
                    self._scope.deadline = math.inf
                self.connected = True
                self.touch()
                self._settled.set()
                await self._stop.wait()
            tasks.cancel_scope.cancel()
        if isinstance(failure, ConnectionClosedError) and self.peer.modern and isinstance(self._transport, Child):
            # Some older servers crash on any first request but `initialize`.
            self._transport = self._new_transport("stdio")
            await self._serve(probe=False)
        elif failure and probe and not self._transport.has_session and _suggests_sse(unwrapped(failure)):
            self._transport = self._new_transport("sse")
            try:
                await self._serve(probe=False)
            except Exception as error:
                cause = unwrapped(error)
                needs_login = self._explain(cause).code == "auth"
                raise (cause if self.connected or needs_login else failure) from None
        elif failure:
            raise failure

    async def _dispatch(self, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        try:
            await self.peer.dispatcher.run(self._on_request, self._on_notify, task_status=task_status)
        finally:
            if self.connected:
                self.close()

    async def _on_request(self, request: Any, method: str, params: Mapping[str, Any] | None) -> Json:
        if method == "ping":
            return {}
        self._requests_received += 1
        if method == "elicitation/create":
            if isinstance(task_id := at(params, "_meta", _RELATED_TASK, "taskId"), str):
                return await self.tasks.of(task_id).ask(params or {}, request.request_id)
            return await self._calls.ask(params or {})
        raise MCPError(METHOD_NOT_FOUND, "Method not found")

    async def _on_notify(self, _: object, method: str, params: object) -> None:
        self._on_message({"method": method})

    def _on_message(self, message: Json) -> None:
        self._requests_received += "id" in message
        self.tool_changes += message["method"] == "notifications/tools/list_changed"


def _suggests_sse(error: BaseException) -> bool:
    return isinstance(error, SseServerError) or (isinstance(error, StatusError) and error.status in _TRY_SSE)
