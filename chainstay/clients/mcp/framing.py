"""Cuts a stream of bytes into messages: by lines for a stdio server, and by events for HTTP."""

import re
from collections.abc import Iterator

from pydantic_core import to_json

from chainstay import limits
from chainstay.clients.mcp.delivery import Delivery
from chainstay.clients.mcp.messages import EDGE_BYTES, Json, OversizeError, RpcError, UnreadableError
from chainstay.clients.mcp.replies import Replies, settle

_BOM = b"\xef\xbb\xbf"
_ERROR_BYTES = 16_384
# Text printed with no line break after it runs into the next message. Text that ends in a space or a colon may be
# a log line that quotes some other server's reply.
_RUN_ON = re.compile(rb"""[^{]*[^\s{\[(:='"](?=\{\s*"(?:jsonrpc|id|result)")""")


class SseServerError(UnreadableError):
    """The server answered a POST as the older SSE transport answers a GET."""


class _Buffer:
    """Past the limit on results it keeps only its two ends, which tell whose reply it was."""

    def __init__(self) -> None:
        self.content = bytearray()
        self.oversize = False

    def add(self, data: bytes) -> None:
        self.content += data
        if len(self.content) > limits.RESULT_BYTES:
            self.oversize = True
            del self.content[EDGE_BYTES:-EDGE_BYTES]


class _Framing:
    """Gathers lines into a message."""

    def __init__(self, replies: Replies, owner: Delivery | None = None) -> None:
        self._replies = replies
        self._owner = owner
        self._line = _Buffer()
        self._message = _Buffer()

    def _lines(self, data: bytes) -> Iterator[bytes]:
        for index, part in enumerate(data.split(b"\n")):
            if index:
                line, self._line = self._line, _Buffer()
                self._message.oversize |= line.oversize
                yield bytes(line.content).removeprefix(_BOM)
            self._line.add(part)

    def _finish(self) -> list[Json]:
        message, self._message = self._message, _Buffer()
        if message.oversize:
            return self._replies.unusable(bytes(message.content), OversizeError(), self._owner)
        return self._replies.read(bytes(message.content), self._owner) if message.content else []


class Lines(_Framing):
    """A stdio server's output."""

    def feed(self, data: bytes) -> Iterator[Json]:
        for line in self._lines(data):
            # Indented JSON runs from a lone opening brace to the next line that is not indented.
            if self._message.content and not line.startswith((b" ", b"\t", b"}")):
                self._message = _Buffer()
            if not (self._message.content or line.startswith(b"{")) and (text := _RUN_ON.match(line[:4096])):
                line = line[text.end() :]
            is_open = not line.startswith(b"}") if self._message.content else line[:3].rstrip() == b"{"
            self._message.add(line)
            if not is_open:
                yield from self._finish()


class Events(_Framing):
    """An HTTP response of server-sent events, rewritten for the SDK with its ids and delays for resuming."""

    def __init__(self, replies: Replies, owner: Delivery | None) -> None:
        super().__init__(replies, owner)
        self._after_cr = False
        self._kind = b""
        self._is_bare = False
        self._fields = b""

    def feed(self, data: bytes) -> bytes:
        if self._after_cr:
            data = data.removeprefix(b"\n")
        self._after_cr = data.endswith(b"\r")
        events = b"".join(map(self._on_line, self._lines(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))))
        if self._owner and (self._line.oversize or self._message.oversize):  # The rest need not be read.
            events += as_events(settle(self._owner, OversizeError()))
        return events

    def end(self) -> bytes:
        """Some servers close the stream without ending its last event."""
        return self.feed(b"\n\n\n")

    def _on_line(self, line: bytes) -> bytes:
        if not line:
            return self._on_event()
        if self._is_bare or line.startswith((b"{", b"[")):  # Plain JSON under the content type of events.
            self._is_bare = True
            self._message.add(line)
            return b""
        name, _, value = line.partition(b":")
        if name == b"data":
            self._message.add(b"\n" * bool(self._message.content) + value.removeprefix(b" "))
        elif name == b"event":
            self._kind = value.strip()
        elif name in (b"id", b"retry") and len(self._fields) < limits.MB:
            self._fields += line + b"\n"
        return b""

    def _on_event(self) -> bytes:
        fields, kind = self._fields, self._kind
        self._fields, self._kind, self._is_bare = b"", b"", False
        if kind == b"endpoint":
            address, self._message = bytes(self._message.content), _Buffer()
            if self._owner:
                return as_events(settle(self._owner, SseServerError("it is meant for the SSE transport")))
            return b"event: endpoint\ndata: %b\n\n" % address
        said = self._message.content[:_ERROR_BYTES].decode(errors="replace") if kind == b"error" else None
        events = as_events(self._finish())
        if said:  # A gateway's way to fail a stream that it has begun. It counts unless it held a reply.
            events += as_events(settle(self._owner, RpcError(said)))
        return fields + (events or b"\n") if fields else events


def as_events(messages: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % to_json(message) for message in messages)
