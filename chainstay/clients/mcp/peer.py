"""Finds out which version of MCP a server speaks, and puts each request in that version's form."""

import math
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
from mcp.shared.message import SessionMessage
from mcp.shared.transport_context import TransportContext
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    PROTOCOL_VERSION_META_KEY,
    UNSUPPORTED_PROTOCOL_VERSION,
    JSONRPCResponse,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION, LATEST_MODERN_VERSION
from opentelemetry.trace import get_current_span

from chainstay.clients import memory
from chainstay.clients.mcp.delivery import Delivery, current
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import StatusError, WireError
from chainstay.clients.mcp.framing import SseServerError
from chainstay.clients.mcp.messages import Json, RpcError, Unparsed, UnreadableError, at
from chainstay.clients.mcp.replies import Replies
from chainstay.clients.mcp.stateless import Post
from chainstay.errors import ChainstayError

PROBE_SECONDS = 5.0
TASKS = "io.modelcontextprotocol/tasks"
# Statuses that say nothing about which protocol a server speaks.
_NO_VERDICT = (401, 429, 502, 503, 504)
_CLIENT = {"name": "chainstay", "version": version("chainstay")}
_CAPABILITIES: Json = {"elicitation": {"form": {}}}
_ENVELOPE: Json = {
    PROTOCOL_VERSION_META_KEY: LATEST_MODERN_VERSION,
    CLIENT_INFO_META_KEY: _CLIENT,
    CLIENT_CAPABILITIES_META_KEY: _CAPABILITIES,
}
_WITH_TASKS: Json = _ENVELOPE | {CLIENT_CAPABILITIES_META_KEY: _CAPABILITIES | {"extensions": {TASKS: {}}}}


class Peer:
    """Uses the SDK's dispatcher without its typed client, which drops keys and resends calls."""

    def __init__(self, endpoint: Endpoint, replies: Replies) -> None:
        self._endpoint = endpoint
        self._replies = replies
        self.version: str | None = None
        self.modern = False
        self.offers_tasks = False
        self._agreed = False
        self.post: Post | None = None
        """The short way, past the SDK: for stateless requests over HTTP, and those without progress over stdio."""

    def attach(self, read: Any, write: Any) -> None:
        """To the streams of a transport that has been opened."""
        self.dispatcher, self._write = JSONRPCDispatcher[TransportContext](read, write), write

    async def respond(self, request_id: int | str, result: Json) -> None:
        """Answers a request that the server made of an earlier connection of the session."""
        await self._write.send(SessionMessage(JSONRPCResponse(jsonrpc="2.0", id=request_id, result=result)))

    async def send(self, delivery: Delivery, method: str, params: Json, extra: Mapping[str, str] | None = None) -> Json:
        headers = {MCP_PROTOCOL_VERSION_HEADER: self.version} if self.version else {}
        if self.modern:
            # Here the server chooses whether a call is a task, so `task` only says that it may be.
            about_task = method.startswith("tasks/")
            envelope = _WITH_TASKS if about_task or "task" in params else _ENVELOPE
            params = params | {"_meta": params.get("_meta", {}) | envelope}
            params.pop("task", None)
            headers |= {MCP_METHOD_HEADER: method, **(extra or {})}
            if key := "taskId" if about_task else NAME_BEARING_METHODS.get(method):
                headers[MCP_NAME_HEADER] = encode_header_value(params[key])
        options: Any = {"headers": headers, "cancel_on_abandon": self._agreed}
        if delivery.on_progress:
            options["on_progress"] = delivery.report
        token = current.set(delivery)
        try:
            with self._replies.expecting(delivery):
                options["request_id"] = delivery.id
                # Only the SDK's way gives the request a span, and passes the trace on to the server.
                is_short = self._agreed and (self.modern if self._endpoint.url else not delivery.on_progress)
                if self.post and is_short and not get_current_span().get_span_context().is_valid:
                    await self.post(delivery, method, params, headers)
                else:
                    await self.dispatcher.send_raw_request(method, params, options)
        except BaseException as error:
            if not (isinstance(error, MCPError) and isinstance(delivery.reply, RpcError)):
                delivery.abandon()  # The SDK might still send it, after we have said that it did not run.
                raise
        finally:
            current.reset(token)
        reply = delivery.reply
        if isinstance(reply, Unparsed):
            delivery.reply = {}  # It stays answered, without keeping the bytes.
            reply = await memory.parsed(reply.data, reply.outcome)
        if isinstance(reply, dict):
            return reply
        raise reply or UnreadableError("it is empty")

    async def negotiate(self, *, probe: bool) -> None:
        """With `probe`, the stateless protocol is tried first."""
        patience = PROBE_SECONDS if self._endpoint.command else math.inf  # Over stdio, some just ignore it.
        if self._endpoint.rejoins:
            self.version = self._endpoint.rejoins[1]
        elif not (probe and await self._discover(min(patience, self._endpoint.timeout / 2))):
            await self._shake_hands()
        self._agreed = True

    async def _shake_hands(self) -> None:
        self.modern, self.version = False, None
        params = {"protocolVersion": LATEST_HANDSHAKE_VERSION, "capabilities": _CAPABILITIES, "clientInfo": _CLIENT}
        try:
            result = await self.send(Delivery(), "initialize", params)
        except RpcError as error:
            # A server that was slow to start has by now taken the probe, and with it the newer protocol.
            if error.code == UNSUPPORTED_PROTOCOL_VERSION and await self._discover(math.inf):
                return
            raise
        self.offers_tasks = at(result, "capabilities", "tasks", "requests", "tools", "call") is not None
        self.version = result.get("protocolVersion") or LATEST_HANDSHAKE_VERSION
        if self.version not in HANDSHAKE_PROTOCOL_VERSIONS:
            raise ChainstayError(
                "connection", f"{self._endpoint} speaks MCP version {self.version!r}, which Chainstay does not know."
            )
        headers = {MCP_PROTOCOL_VERSION_HEADER: self.version}
        await self.dispatcher.notify("notifications/initialized", None, {"headers": headers})

    async def _discover(self, seconds: float) -> bool:
        """Whether the server speaks the stateless protocol. Older ones refuse the question in many ways."""
        self.modern, self.version = True, LATEST_MODERN_VERSION
        with anyio.move_on_after(seconds):
            try:
                result = await self.send(Delivery(), "server/discover", {})
            except SseServerError:
                raise
            except (RpcError, UnreadableError):
                pass
            except WireError as error:
                refused = isinstance(error.reason, StatusError) and error.reason.status not in _NO_VERDICT
                if not (refused or isinstance(error.reason, UnreadableError)):
                    raise
            except MCPError as error:
                if isinstance(error, ConnectionClosedError) and self._endpoint.command:
                    raise
            else:
                self.offers_tasks = at(result, "capabilities", "extensions", TASKS) is not None
                return LATEST_MODERN_VERSION in (result.get("supportedVersions") or ())
        return False
