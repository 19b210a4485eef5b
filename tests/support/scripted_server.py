"""An MCP server on no SDK, whose answers a test writes byte by byte. Run as a program, it speaks stdio.

A call's `reply` argument is the text to answer with, in which `$ID` stands for the request's id. It is sent as
Latin-1, so that it can hold any bytes. Over HTTP, `status`, `type` and `headers` shape the response.
"""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager, suppress
from uuid import uuid4

from chainstay.exact_json import decode

OK = '{"jsonrpc": "2.0", "id": $ID, "result": {"content": [{"type": "text", "text": "ok"}]}}'


def result(**fields):
    return f'{{"jsonrpc": "2.0", "id": $ID, "result": {json.dumps(fields)}}}'


def error(code, message="no", **fields):
    return f'{{"jsonrpc": "2.0", "id": $ID, "error": {json.dumps({"code": code, "message": message, **fields})}}}'


def answer(message, pages):
    params = message.get("params") or {}
    match message["method"]:
        case "initialize":
            text = result(protocolVersion="2025-06-18", capabilities={}, serverInfo={"name": "scripted"})
        case "tools/list":
            text = pages.get(params.get("cursor"), error(-32602, "bad cursor"))
        case "tools/call":
            text = params["arguments"].get("reply", OK)
        case _:
            text = error(-32601)
    return text.replace("$ID", json.dumps(message["id"])).encode("latin-1")


class Scripted:
    """`calls` is the ledger. A connection idle for `idle` seconds loses the request that arrives on it."""

    def __init__(self, *, idle=None, lost_status=404, refuses_ping=False, legacy=None, stateless=False):
        self.calls, self.methods, self.sessions, self.writers = [], [], set(), []
        self.pages = {None: result(tools=[])}
        self.idle, self.lost_status, self.refuses_ping, self.legacy = idle, lost_status, refuses_ping, legacy
        self.stateless, self.headers = stateless, []
        self._stream = None

    async def handle(self, reader, writer):
        self.writers.append(writer)
        answered = None
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value.strip() for name, _, value in (each.partition(":") for each in lines)}
                body = await reader.readexactly(int(headers.get("content-length", 0)))
                if self.idle and answered and time.monotonic() - answered >= self.idle:
                    break
                verb, target, _ = first.split()
                if self.legacy and target == "/mcp" and (verb == "GET" or self.legacy == 200):
                    self._stream = writer
                    writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")
                    writer.write(b"event: endpoint\r\ndata: /messages\r\n\r\n")
                    continue
                status, fields, content = self._respond(verb, target, headers, body)
                head = "".join(f"{name}: {value}\r\n" for name, value in fields.items() if value)
                writer.write(f"HTTP/1.1 {status} X\r\ncontent-length: {len(content)}\r\n{head}\r\n".encode() + content)
                answered = time.monotonic()
        writer.close()

    def _respond(self, verb, target, headers, body):
        if target.endswith("/plain"):
            self.calls.append(body)
            return 200, {}, b""
        if verb != "POST" or (self.legacy and target == "/mcp"):
            return self.legacy or 405, {}, b""
        message, fields = decode(body.decode()), {"content-type": "application/json"}
        method, session = message.get("method"), headers.get("mcp-session-id")
        self.methods.append(method)
        self.headers.append(headers)
        if self.stateless and method == "server/discover":
            found = result(supportedVersions=[headers["mcp-protocol-version"]], capabilities={})
            return 200, fields, found.replace("$ID", str(message["id"])).encode()
        if session and session not in self.sessions:
            return self.lost_status, {}, b"No valid session ID provided"
        if "id" not in message or not method:
            return 202, {}, b""
        if method == "ping" and self.refuses_ping:
            return 400, {}, b"unknown method"
        if method == "initialize":
            fields["mcp-session-id"] = uuid4().hex
            self.sessions.add(fields["mcp-session-id"])
        arguments = message["params"]["arguments"] if method == "tools/call" else {}
        if method == "tools/call":
            self.calls.append(arguments)
        if arguments.get("then_forget"):
            self.sessions.clear()
        content = answer(message, self.pages)
        if self.legacy:
            self._stream.write(b"".join(b"data: %b\n" % line for line in content.split(b"\n")) + b"\n")
            return 202, {}, b""
        fields |= {"content-type": arguments.get("type", "application/json"), **arguments.get("headers", {})}
        return arguments.get("status", 200), fields, content


@asynccontextmanager
async def scripted(**options):
    """With `legacy`, it speaks the older SSE transport, and answers a POST to its address with that status."""
    server = Scripted(**options)
    async with await asyncio.start_server(server.handle, "127.0.0.1", limit=2**20) as listener:
        server.port = listener.sockets[0].getsockname()[1]
        server.origin = f"http://127.0.0.1:{server.port}"
        server.url = f"{server.origin}/mcp"
        try:
            yield server
        finally:
            for writer in server.writers:
                writer.close()


if __name__ == "__main__":
    for line in sys.stdin:
        if {"id", "method"} <= (request := json.loads(line)).keys():
            sys.stdout.buffer.write(answer(request, {None: result(tools=[])}) + b"\n")
            sys.stdout.flush()
