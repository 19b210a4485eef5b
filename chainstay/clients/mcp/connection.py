"""One connection to a server, from start to end. A single task owns it, as the SDK's transports require."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import anyio
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.inbound import (
    MCP_METHOD_HEADER,
    MCP_NAME_HEADER,
    MCP_PROTOCOL_VERSION_HEADER,
    NAME_BEARING_METHODS,
    encode_header_value,
)
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.shared.transport_context import TransportContext
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    CONNECTION_CLOSED,
    METHOD_NOT_FOUND,
    PROTOCOL_VERSION_META_KEY,
    UNSUPPORTED_PROTOCOL_VERSION,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION

from chainstay.clients.mcp.child import Child
from chainstay.clients.mcp.delivery import Delivery, OnProgress, current
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import ExpiredError, StatusError, WireError, not_run, translate, unwrapped
from chainstay.clients.mcp.framing import SseServerError
from chainstay.clients.mcp.messages import Json, RpcError, UnreadableError
from chainstay.clients.mcp.oauth import Credentials
from chainstay.clients.mcp.open_tasks import OpenTasks
from chainstay.clients.mcp.questions import OpenCalls, Resume
from chainstay.clients.mcp.remote import Remote
from chainstay.clients.mcp.replies import Replies
from chainstay.clients.mcp.rounds import in_rounds
from chainstay.clients.mcp.slots import Slots
from chainstay.clients.stall import has_stalled
from chainstay.errors import ChainstayError

PROBE_SECONDS = 5.0
CHECK_SECONDS = 2.0
CLOSE_SECONDS = 1.0
# Statuses that say nothing about which protocol a server speaks.
_NO_VERDICT = (401, 429, 502, 503, 504)
# The protocol has a client try the older SSE transport when `initialize` gets one of these.
_TRY_SSE = (400, 404, 405)
_CLIENT = {"name": "chainstay", "version": version("chainstay")}
_CAPABILITIES: Json = {"elicitation": {"form": {}}}
_ENVELOPE = {
    PROTOCOL_VERSION_META_KEY: LATEST_MODERN_VERSION,
    CLIENT_INFO_META_KEY: _CLIENT,
    CLIENT_CAPABILITIES_META_KEY: _CAPABILITIES,
}
_TASKS = "io.modelcontextprotocol/tasks"
_WITH_TASKS: Json = {CLIENT_CAPABILITIES_META_KEY: _CAPABILITIES | {"extensions": {_TASKS: {}}}}
_RELATED_TASK = "io.modelcontextprotocol/related-task"

# Their failures reach us as exceptions, and their log lines quote whole URLs.
for _name in ("mcp", "httpx2", "httpcore2"):
    logging.getLogger(_name).propagate = False
    logging.getLogger(_name).addHandler(logging.NullHandler())


class Connection:
    """Uses the SDK's transports and dispatcher without its typed client, which drops keys and resends calls."""

    def __init__(self, endpoint: Endpoint, slots: Slots, credentials: Credentials, *, shared: bool) -> None:
        self.endpoint = endpoint
        self.shared = shared
        self.usable = True  # From the start, so that callers share one attempt to connect.
        self.connected = False
        self.modern = False
        self.tool_changes = 0
        self.offers_tasks = False
        """The server has said that its tools may run as tasks."""
        self.tasks = OpenTasks()
        self._credentials = credentials
        self._replies = Replies()
        self._link = self._new_link(endpoint.transport)
        self._check: asyncio.Task[None] | None = None
        self._ignores_ping = False
        self.session_gone = False
        self._requests_received = 0
        self._version: str | None = None
        self._calls = OpenCalls()
        self._busy = 0
        self._last_used = time.monotonic()
        self._failure: BaseException = ConnectionClosedError(CONNECTION_CLOSED, "")
        self._settled = asyncio.Event()
        self._stop = asyncio.Event()
        self._scope = anyio.CancelScope()
        self.closed = asyncio.Event()
        self.task = asyncio.create_task(self._own(slots), context=contextvars.Context())
        self.task.add_done_callback(lambda _: self._finish())

    @property
    def stateless(self) -> bool:
        return self.modern or not self._link.has_session

    @property
    def holds_state(self) -> bool:
        """What the server remembers may be known only to this session or process."""
        return not self.stateless or isinstance(self._link, Child)

    @property
    def idle_since(self) -> float | None:
        busy = self._busy or (self.holds_state and self.tasks.at_work)
        return self._last_used if self.connected and not busy else None

    @property
    def has_question(self) -> bool:
        return self._calls.waiting or (self.holds_state and self.tasks.waiting)

    def touch(self) -> None:
        self._last_used = time.monotonic()

    async def ready(self) -> None:
        await self._settled.wait()
        if not self.connected:
            raise not_run(self._explain(self._failure))

    def close(self) -> None:
        self.usable = False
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
                return await self._send(delivery, method, params | carried, headers)
            except Exception as error:
                # A tool that asked us for something may fail with the very code that we refused it with.
                delivery.began |= self._requests_received != received
                cause = unwrapped(error)
                if isinstance(cause, StatusError) and cause.may_be_lost_session and not cause.is_lost_session:
                    cause.session_gone = await self._is_session_gone()
                raise self._explain(cause, delivery) from None

        def new_delivery() -> Delivery:
            return Delivery(on_progress, has_stalled.get(), read_only)

        self._busy += 1
        try:
            if resume and ("call" in resume[0] or not self.modern):
                return await self._calls.resume(self.endpoint, resume, on_progress)
            if self.modern:
                return await in_rounds(
                    self.endpoint,
                    lambda carried: send(new_delivery(), carried),
                    resume,
                    repeatable=read_only or repeatable,
                )
            # A 400 after a write proves nothing, so a lost session has to be found before the write is sent.
            if not read_only and self._link.may_have_lost_session and await self._is_session_gone():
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
            # Each call on an expired session must get its own refusal, or its outcome would be unknown.
            if not self.usable and not self._busy:
                self.close()

    async def _is_session_gone(self) -> bool:
        """Asks the server. The calls that wonder at the same time share one answer."""
        if not self.session_gone:
            if self._check is None or self._check.done():
                self._check = asyncio.create_task(self._check_session(), context=contextvars.Context())
            await asyncio.shield(self._check)
        return self.session_gone

    async def _check_session(self) -> None:
        """A listing confirms a refused ping, since some servers refuse or ignore every ping."""
        for method in ("tools/list",) if self._ignores_ping else ("ping", "tools/list"):
            try:
                async with asyncio.timeout(CHECK_SECONDS):
                    await self._send(Delivery(), method, {})
                return
            except Exception as error:
                self._ignores_ping |= isinstance(error, TimeoutError)
                cause = unwrapped(error)
                if not (isinstance(cause, StatusError) and cause.may_be_lost_session):
                    return
        self.session_gone, self.usable = True, False
        if not self._busy:
            self.close()

    async def _send(
        self, delivery: Delivery, method: str, params: Json, extra: Mapping[str, str] | None = None
    ) -> Json:
        headers = {MCP_PROTOCOL_VERSION_HEADER: self._version} if self._version else {}
        if self.modern:
            # Here the server chooses whether a call is a task, so `task` only says that it may be.
            about_task = method.startswith("tasks/")
            envelope = _ENVELOPE | _WITH_TASKS if about_task or "task" in params else _ENVELOPE
            params = params | {"_meta": params.get("_meta", {}) | envelope}
            params.pop("task", None)
            headers |= {MCP_METHOD_HEADER: method, **(extra or {})}
            if key := "taskId" if about_task else NAME_BEARING_METHODS.get(method):
                headers[MCP_NAME_HEADER] = encode_header_value(params[key])
        options: Any = {"headers": headers, "cancel_on_abandon": self.connected}
        if delivery.on_progress:
            options["on_progress"] = delivery.report
        token = current.set(delivery)
        try:
            with self._replies.expecting(delivery):
                options["request_id"] = delivery.id
                await self._dispatcher.send_raw_request(method, params, options)
        except BaseException as error:
            if not (isinstance(error, MCPError) and isinstance(delivery.reply, RpcError)):
                delivery.abandon()  # The SDK might still send it, after we have said that it did not run.
                raise
        finally:
            current.reset(token)
        if isinstance(delivery.reply, dict):
            return delivery.reply
        raise delivery.reply or UnreadableError("it is empty")

    def _new_link(self, transport: str) -> Child | Remote:
        if transport == "stdio":
            return Child(self.endpoint, self._replies)
        try:
            return Remote(self.endpoint, self._credentials, self._replies, legacy=transport == "sse")
        except ChainstayError as error:
            raise not_run(error) from None

    def _explain(self, error: BaseException, delivery: Delivery | None = None) -> ChainstayError:
        lost = isinstance(error, ConnectionClosedError | TimeoutError)
        failure = translate(self.endpoint, error, delivery)
        if lost and isinstance(self._link, Child):
            self.usable = False
            return type(failure)(failure.code, failure.message + self._link.last_words())
        return failure

    async def _own(self, slots: Slots) -> None:
        with self._scope:
            async with slots.hold(self):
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
                    if isinstance(self._link, Child):  # A process keeps its slot until it is gone.
                        with anyio.move_on_after(10, shield=True):
                            await self._link.ended()

    def _finish(self) -> None:
        self.usable = False
        self._settled.set()
        self.closed.set()

    async def _serve(self, *, probe: bool) -> None:
        failure: Exception | None = None
        async with self._link.open() as (read, write), anyio.create_task_group() as tasks:
            self._dispatcher = JSONRPCDispatcher[TransportContext](read, write)
            await tasks.start(self._dispatch)
            try:
                await self._negotiate(probe)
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
        if isinstance(failure, ConnectionClosedError) and self.modern and isinstance(self._link, Child):
            # Some older servers crash on any first request but `initialize`.
            self._link = self._new_link("stdio")
            await self._serve(probe=False)
        elif failure and probe and not self._link.has_session and _suggests_sse(unwrapped(failure)):
            self._link = self._new_link("sse")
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
            await self._dispatcher.run(self._on_request, self._on_notify, task_status=task_status)
        finally:
            if self.connected:
                self.close()

    async def _negotiate(self, probe: bool) -> None:
        patience = PROBE_SECONDS if isinstance(self._link, Child) else math.inf  # Over stdio, some just ignore it.
        if probe and await self._discover(min(patience, self.endpoint.timeout / 2)):
            return
        self.modern, self._version = False, None
        params = {"protocolVersion": LATEST_HANDSHAKE_VERSION, "capabilities": _CAPABILITIES, "clientInfo": _CLIENT}
        try:
            result = await self._send(Delivery(), "initialize", params)
        except RpcError as error:
            # A server that was slow to start has by now taken the probe, and with it the newer protocol.
            if error.code == UNSUPPORTED_PROTOCOL_VERSION and await self._discover(math.inf):
                return
            raise
        self.offers_tasks = _at(result, "capabilities", "tasks", "requests", "tools", "call") is not None
        self._version = result.get("protocolVersion") or LATEST_HANDSHAKE_VERSION
        if self._version not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise ChainstayError(
                "connection", f"{self.endpoint} speaks MCP version {self._version!r}, which Chainstay does not know."
            )
        headers = {MCP_PROTOCOL_VERSION_HEADER: self._version}
        await self._dispatcher.notify("notifications/initialized", None, {"headers": headers})
        if isinstance(self._link, Remote):
            await self._link.listening()

    async def _discover(self, seconds: float) -> bool:
        """Whether the server speaks the stateless protocol. Older ones refuse the question in many ways."""
        self.modern, self._version = True, LATEST_MODERN_VERSION
        with anyio.move_on_after(seconds):
            try:
                result = await self._send(Delivery(), "server/discover", {})
            except SseServerError:
                raise
            except (RpcError, UnreadableError):
                pass
            except WireError as error:
                refused = isinstance(error.reason, StatusError) and error.reason.status not in _NO_VERDICT
                if not (refused or isinstance(error.reason, UnreadableError)):
                    raise
            except MCPError as error:
                if isinstance(error, ConnectionClosedError) and isinstance(self._link, Child):
                    raise
            else:
                self.offers_tasks = _at(result, "capabilities", "extensions", _TASKS) is not None
                return LATEST_MODERN_VERSION in (result.get("supportedVersions") or ())
        return False

    async def _on_request(self, _: object, method: str, params: Mapping[str, Any] | None) -> Json:
        if method == "ping":
            return {}
        self._requests_received += 1
        if method == "elicitation/create":
            if isinstance(task_id := _at(params, "_meta", _RELATED_TASK, "taskId"), str):
                return await self.tasks.of(task_id).ask(params or {})
            return await self._calls.ask(params or {})
        raise MCPError(METHOD_NOT_FOUND, "Method not found")

    async def _on_notify(self, _: object, method: str, params: object) -> None:
        if method == "notifications/tools/list_changed":
            self.tool_changes += 1


def _at(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _suggests_sse(error: BaseException) -> bool:
    return isinstance(error, SseServerError) or (isinstance(error, StatusError) and error.status in _TRY_SSE)
