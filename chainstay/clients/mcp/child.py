"""A stdio server. The SDK's transport lets it outlive a killed worker, and cannot tell whether a call was written."""

import asyncio
import math
import os
import re
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any, Self

import anyio
from mcp.client.stdio import get_default_environment
from mcp.shared.exceptions import ConnectionClosedError
from mcp.shared.message import SessionMessage
from mcp_types import CONNECTION_CLOSED, JSONRPCRequest, jsonrpc_message_adapter
from pydantic_core import to_json

from chainstay.clients.mcp.delivery import Delivery, current
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.framing import Lines
from chainstay.clients.mcp.messages import Json
from chainstay.clients.mcp.replies import Replies
from chainstay.errors import ChainstayError
from chainstay.exact_json import untag_json

# The guard reads the server's id and waits for its pipe to close, as it does even when the worker is killed.
_GUARD = ["/bin/sh", "-c", 'read -r server || exit; read -r _; exec "$@" "$server"', "chainstay-guard"]
_REAPER = [sys.executable, "-P", str(Path(__file__).with_name("reaper.py"))]
STDERR_BYTES = 2_000
# Time for the exit status and the end of both pipes to arrive, once any of them has.
LAST_WORDS_SECONDS = 0.2


class Child:
    """The transport to a server that we start. It is also the stream that the SDK writes to."""

    has_session = True
    session_id = None
    may_have_lost_session = False

    def __init__(self, endpoint: Endpoint, replies: Replies, on_message: Callable[[Json], None]) -> None:
        self._endpoint = endpoint
        self._on_message = on_message
        self._posted: dict[int | None, asyncio.Future[bool]] = {}
        """The requests that went past the SDK. Each is told whether it was answered."""
        self._is_closed = False
        self._inbox, self._messages = anyio.create_memory_object_stream[SessionMessage | Exception](math.inf)
        self._lines = Lines(replies)
        self._stderr = b""
        self._exited = asyncio.Event()
        self._process: subprocess.Popen[bytes] | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[tuple[Any, Any]]:
        loop = asyncio.get_running_loop()
        process, guard = self._start()
        assert guard.stdin
        threading.Thread(target=self._watch, args=(loop, process, guard), daemon=True).start()
        pipes: list[asyncio.BaseTransport] = []
        try:
            for pipe, receive in ((process.stdout, self._on_stdout), (process.stderr, self._on_stderr)):
                pipes.append((await loop.connect_read_pipe(_Reader(receive), _given_to(loop, pipe)))[0])
            self._stdin, _ = await loop.connect_write_pipe(asyncio.Protocol, _given_to(loop, process.stdin))
            try:
                yield self._messages, self
            finally:
                if not self._stdin.is_closing():
                    self._stdin.abort()
        finally:
            guard.stdin.close()
            self._close_inbox()
            for transport in pipes:
                transport.close()

    async def ended(self) -> None:
        if self._process:
            await self._exited.wait()

    def last_words(self) -> str:
        """What the server's exit status and standard error add to a message about losing it."""
        status = self._process and self._process.returncode
        words = "" if status is None else f" Its process exited with status {status}."
        tail = self._stderr.decode(errors="replace").strip()
        return f"{words} The end of its stderr:\n{tail}" if tail else words

    async def send(self, item: SessionMessage, /) -> None:
        content = item.message.model_dump_json(by_alias=True, exclude_unset=True).encode()
        await self._write(content, current.get() if isinstance(item.message, JSONRPCRequest) else None)

    async def post(self, delivery: Delivery, method: str, params: Json, _: Mapping[str, str]) -> None:
        """Returns once the delivery has its reply. It hears no progress, and costs a third of the SDK's way."""
        answered = self._posted[delivery.id] = asyncio.get_running_loop().create_future()
        request = {"jsonrpc": "2.0", "id": delivery.id, "method": method, **({"params": params} if params else {})}
        try:
            with suppress(anyio.BrokenResourceError):
                await self._write(to_json(request, inf_nan_mode="null"), delivery)
                if await answered:
                    return
        except asyncio.CancelledError:
            if self._listening:
                said = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": delivery.id}}
                self._stdin.write(to_json(said) + b"\n")
            raise
        finally:
            del self._posted[delivery.id]
        raise ConnectionClosedError(CONNECTION_CLOSED, "Connection closed")

    async def _write(self, content: bytes, delivery: Delivery | None) -> None:
        if self._is_closed or (delivery and delivery.is_stale):
            raise anyio.BrokenResourceError
        if self._listening:
            self._stdin.write(untag_json(content) + b"\n")
        if not self._listening:  # A write to a broken pipe does not raise, but closes the transport.
            await asyncio.sleep(LAST_WORDS_SECONDS)
            raise anyio.BrokenResourceError
        if delivery:
            delivery.may_have_run = True

    @property
    def _listening(self) -> bool:
        return not (self._stdin.is_closing() or self._exited.is_set())

    async def aclose(self) -> None:
        """The pipes belong to `open`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    def _start(self) -> tuple[subprocess.Popen[bytes], subprocess.Popen[bytes]]:
        endpoint = self._endpoint
        try:
            self._process = process = subprocess.Popen(
                [endpoint.command or "", *endpoint.args],
                env=get_default_environment() | dict(endpoint.env),
                cwd=endpoint.cwd,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            cause = f"{error.strerror}: {error.filename!r}" if isinstance(error, OSError) else str(error)
            raise ChainstayError(
                "connection", f"Cannot start {endpoint}: {cause}. Check its `command` and `cwd`, and the worker's PATH."
            ) from None
        guard = subprocess.Popen(
            [*_GUARD, *_REAPER],
            stdin=subprocess.PIPE,
            stdout=process.stdin,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        assert guard.stdin
        os.write(guard.stdin.fileno(), b"%d\n" % process.pid)
        return process, guard

    def _watch(
        self, loop: asyncio.AbstractEventLoop, process: subprocess.Popen[bytes], guard: subprocess.Popen[bytes]
    ) -> None:
        process.wait()
        with suppress(RuntimeError):  # The loop may have closed.
            loop.call_soon_threadsafe(self._on_exit)
        guard.wait()

    def _on_exit(self) -> None:
        self._exited.set()
        # A grandchild may hold the pipe open, so its end cannot be waited for.
        asyncio.get_running_loop().call_later(LAST_WORDS_SECONDS, self._close_inbox)

    def _on_stderr(self, data: bytes) -> None:
        self._stderr += data
        if len(self._stderr) > STDERR_BYTES:  # Cut between words: half a secret would escape redaction.
            self._stderr = re.sub(rb"^\S*", b"", self._stderr[-STDERR_BYTES:])

    def _on_stdout(self, data: bytes) -> None:
        if not data:
            asyncio.get_running_loop().call_later(LAST_WORDS_SECONDS, self._close_inbox)
        for message in self._lines.feed(data or b"\n"):
            if "method" not in message and (answered := self._posted.get(message["id"])):
                if not answered.done():
                    answered.set_result(True)
                continue
            if message.get("method", "ping") != "ping":  # At once, since the reply after it may overtake the SDK.
                self._on_message(message)
            with suppress(ValueError, anyio.BrokenResourceError, anyio.ClosedResourceError):
                self._inbox.send_nowait(SessionMessage(jsonrpc_message_adapter.validate_python(message)))

    def _close_inbox(self) -> None:
        self._is_closed = True
        self._inbox.close()
        for answered in self._posted.values():
            if not answered.done():
                answered.set_result(False)


def _given_to(loop: asyncio.AbstractEventLoop, pipe: Any) -> Any:
    """uvloop closes a pipe's descriptor and then the pipe, by when another thread may have reused the number."""
    if isinstance(loop, asyncio.BaseEventLoop):
        return pipe
    with pipe:
        return FileIO(os.dup(pipe.fileno()), pipe.mode, closefd=False)


class _Reader(asyncio.Protocol):
    """Passes on what a pipe gives, and then no bytes at its end. Calling it makes it its own protocol factory."""

    def __init__(self, receive: Callable[[bytes], None]) -> None:
        self._receive = receive

    def __call__(self) -> Self:
        return self

    def data_received(self, data: bytes) -> None:
        self._receive(data)

    def eof_received(self) -> None:
        self._receive(b"")
