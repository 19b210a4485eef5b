"""A loopback stand-in for Claude's Messages API, as strict as the documented one (see claude_rules.py).

    from tests.support.claude_script import CUT, by_turn, mcp_use, reply, status, tool_use

    with FakeClaude([status(429, retry_after=1), reply("Hel", CUT), "Hello"]) as claude:
        Account(claude.api_key, claude.url)        # or subprocess.run(..., env=claude.environment())
        claude.requests                            # every request's body, in order; also claude.headers
        claude.rejections                          # why any of them broke a rule

A script is a list with one answer for each valid request, or a function from the request's body to its answer. Use a
function where a killed worker may ask twice; `by_turn` makes one:

    FakeClaude(by_turn(reply("Saving.", tool_use("create", {"id": 1})), "Saved."))

An answer is text, `status(...)`, `reply(*parts)`, or a function from the body to one of those. The parts go out in
order, streamed if the request asks for that:

    "some text"                        a text block, streamed a word at a time
    tool_use(name, arguments)          a call for the client to run; `half_tool_use` stops in mid-argument
    mcp_use(server, name, arguments)   the connector really calls the tool, if the request's toolset allows it
    {"type": ...}                      any other block, as it is
    lambda content: part               a part made from the blocks so far, to quote a tool's result
    CUT, EARLY_END, error_event(kind), hold(event)     faults

`reply` also takes `stop` ("max_tokens", "pause_turn", "refusal"...), `delay` and `usage` (10 tokens in, 5 out).
One with more output than the request's `max_tokens` is cut off there. `claude.dollars` is the bill for all that began.

The connector takes only https URLs, so `routes={"https://crm.example/mcp": ledger.url}` says where each really is; any
other is unreachable. `claude.batches` is the Message Batches API: see claude_batches.py.
`models` adds custom ids to the current ones, and `window` sets their context window in tokens.
"""

import itertools
import json
import os
import re
import socket
import threading
from contextlib import suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from chainstay import exact_json
from tests.support.claude_batches import Batches
from tests.support.claude_connector import Connector
from tests.support.claude_rules import Rejected, check_request, check_size, need, signature, transcript
from tests.support.claude_script import Fault, Status, Turn, reply

ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


class FakeClaude:
    def __init__(self, script, *, routes=None, api_key="made-up-key", models=(), window=None):
        self.api_key, self.models, self.routes, self.window = api_key, models, routes or {}, window
        self.requests, self.headers, self.rejections = [], [], []
        self.billed, self.counted = [], []
        self.batches = Batches(self, _Unsent)
        self.paused, self.thought_before = [], {}
        self.ids = itertools.count(1)
        self.closing = threading.Event()
        self._script = script if callable(script) else list(script)
        self._lock = threading.Lock()
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.claude = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=[0.02], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def environment(self):
        """This process's environment, with the stand-in as the only Anthropic account."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
        return kept | {"ANTHROPIC_API_KEY": self.api_key, "ANTHROPIC_BASE_URL": self.url}

    def admit(self, path, headers, body):
        with self._lock:
            self.requests.append(body)
            self.headers.append(headers)
        need(path.partition("?")[0] == "/v1/messages", "Not found", 404)
        known = {"paused": self.paused, "thought_before": self.thought_before, "window": self.window}
        try:
            check_request(headers, body, api_key=self.api_key, models=self.models, **known)
        except (AttributeError, KeyError, TypeError) as error:
            raise Rejected(f"malformed request: {error!r}") from error

    def answer(self, body):
        answer = self._script
        if isinstance(answer, list):
            with self._lock:
                need(answer, "the stand-in's script has run out")
                answer = answer.pop(0)
        try:
            while callable(answer):
                answer = answer(body)
        except Exception as error:
            raise Rejected(f"the stand-in's script failed: {error!r}") from error
        answer = reply(answer) if isinstance(answer, str) else answer
        if isinstance(answer, Turn) and answer.usage["output_tokens"] > body["max_tokens"]:
            return replace(answer, stop="max_tokens", usage=answer.usage | {"output_tokens": body["max_tokens"]})
        return answer

    @property
    def dollars(self):
        """At Sonnet 5.6's rates for plain input and output."""
        return (
            sum(share * (2 * usage["input_tokens"] + 10 * usage["output_tokens"]) for usage, share in self.billed) / 1e6
        )


class _Server(ThreadingHTTPServer):
    request_queue_size = 512


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    share = 1

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # Tests kill clients in mid-reply.
            super().handle()

    def do_GET(self):
        self.claude, self.streaming = self.server.claude, False
        self.claude.batches.serve(self)

    def do_POST(self):
        if self.path.startswith("/v1/messages/batches"):
            return self.do_GET()
        self.claude = self.server.claude
        self.streaming = False
        size = int(self.headers["content-length"])
        self.body = exact_json.decode(self.rfile.read(size).decode())
        if self.path == "/v1/messages/count_tokens" and "max_tokens" not in self.body:
            self.claude.counted.append(self.body)
            return self._finish(200, {"input_tokens": check_size(self.body)})
        return self.respond(size)

    def respond(self, size):
        try:
            need(size <= 32 * 1024 * 1024, "Request exceeds the maximum size", 413)
            self.claude.admit(self.path, {name.lower(): value for name, value in self.headers.items()}, self.body)
            self.connector = Connector(self.body, self.claude.routes)
            answer = self.claude.answer(self.body)
            if isinstance(answer, Status):
                self._fail(answer)
            else:
                self._play(answer)
        except Rejected as rejected:
            self.claude.rejections.append(str(rejected))
            self._fail(Status(rejected.status, str(rejected)))

    def _play(self, turn):
        self.turn, self.content = turn, []
        self.claude.billed.append((turn.usage, self.share))
        message = {"id": f"msg_{next(self.claude.ids)}", "type": "message", "role": "assistant"}
        message |= {"model": self.body["model"], "content": [], "stop_reason": None, "stop_sequence": None}
        if self.body.get("stream"):
            self._head(200, {"content-type": "text/event-stream", "transfer-encoding": "chunked"})
            self.streaming = True
        self._event("message_start", message=message | {"usage": turn.usage | {"output_tokens": 1}})
        fault = self._play_parts()
        if fault is None:
            message |= self._stop()
            self._event("message_stop")
        elif fault.kind == "cut":
            self.close_connection = True
            return self.connection.shutdown(socket.SHUT_RDWR)
        elif fault.kind == "error":
            return self._fail(Status(500, "scripted failure"), fault.value)
        return self._finish(200, message | {"content": self.content, "usage": turn.usage})

    def _play_parts(self):
        """Sends the reply's blocks, up to the fault that ends it if there is one."""
        listed = [block.get("mcp_server_name") for _, block in transcript(self.body["messages"])]
        for name, tools in self.connector.listings.items():
            if name not in listed:
                self._block({"type": "mcp_tool_listing", "mcp_server_name": name, "tools": tools})
        thought = None
        if self.turn.thinking is not None:
            before = transcript([*self.body["messages"], {"role": "assistant", "content": self.content}])
            thought = signature(self.body, before, self.turn.thinking)
            self._block({"type": "thinking", "thinking": self.turn.thinking, "signature": thought})
        for part in self.turn.parts:
            part = part(self.content) if callable(part) else part
            if isinstance(part, Fault):
                if part.kind != "hold":
                    return part
                while not (part.value.wait(0.02) or self.claude.closing.is_set()):
                    pass
            elif isinstance(part, str):
                self._block({"type": "text", "text": part})
            elif part["type"] == "tool_use":
                call = {"id": f"toolu_{next(self.claude.ids)}", **part}
                self.claude.thought_before[call["id"]] = thought
                self._block(call)
            elif part["type"] == "mcp_tool_use":
                call = {"id": f"mcptoolu_{next(self.claude.ids)}", **part}
                self._block(call)
                result = self.connector.call(part["server_name"], part["name"], part["input"])
                self._block({"type": "mcp_tool_result", "tool_use_id": call["id"], **result})
            else:
                self._block(dict(part))
        return None

    def _stop(self):
        calls = any(block["type"] == "tool_use" for block in self.content)
        reason = self.turn.stop or ("tool_use" if calls else "end_turn")
        details = {"type": "refusal", "category": "cyber"} if reason == "refusal" else None
        if reason == "pause_turn":
            self.claude.paused.append(self.content[-1])
        stop = {"stop_reason": reason, "stop_sequence": None, "stop_details": details}
        self._event("message_delta", delta=stop, usage={"output_tokens": self.turn.usage["output_tokens"]})
        return stop

    def _block(self, block):
        half = block.pop("half", False)
        start, deltas = block, []
        if block["type"] == "text":
            start = block | {"text": ""}
            deltas = [{"type": "text_delta", "text": word} for word in re.findall(r"\S+\s*|\s+", block["text"])]
        elif block["type"] == "thinking":
            start = block | {"thinking": "", "signature": ""}
            deltas = [{"type": f"{key}_delta", key: block[key]} for key in ("thinking", "signature")]
        elif "input" in block:
            start, text = block | {"input": {}}, _json(block["input"]).decode()
            pieces = [text[: len(text) // 2], text[len(text) // 2 :]]
            deltas = [{"type": "input_json_delta", "partial_json": piece} for piece in pieces[: 1 if half else 2]]
        index = len(self.content)
        self._event("content_block_start", index=index, content_block=start)
        self._event("ping")
        for delta in deltas:
            if delta["type"] == "text_delta":
                self.claude.closing.wait(self.turn.delay)
            self._event("content_block_delta", index=index, delta=delta)
        self._event("content_block_stop", index=index)
        self.content.append(start if half else block)

    def _fail(self, status, kind=None):
        kind = kind or ERROR_TYPES.get(status.code, "api_error" if status.code >= 500 else "invalid_request_error")
        error = {"type": kind, "message": status.message}
        if status.error_code:
            error["details"] = {"error_code": status.error_code}
        self._event("error", error=error)
        self._finish(status.code, {"type": "error", "error": error}, status.headers)

    def _event(self, kind, **fields):
        if self.streaming:
            self._chunk(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())

    def _chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def _finish(self, code, body, headers=None):
        """Ends the stream, or sends the whole answer if there is no stream."""
        if self.streaming:
            self._chunk(b"")
        else:
            data = _json(body)
            self._head(code, {"content-type": "application/json", "content-length": len(data), **(headers or {})})
            self.wfile.write(data)

    def _head(self, code, headers):
        self.send_response(code)
        for name, value in {"request-id": f"req_{next(self.claude.ids)}", **headers}.items():
            self.send_header(name, value)
        self.end_headers()


class _Unsent(_Handler):
    """Answers one request of a message batch, at half the price, into `result`."""

    share, streaming, path = 0.5, False, "/v1/messages"

    def __init__(self, claude, headers, body):
        self.claude, self.headers, self.body = claude, headers, body
        self.respond(len(_json(body)))

    def _finish(self, code, body, headers=None):
        self.result = {"type": "succeeded", "message": body} if code == 200 else {"type": "errored", "error": body}


def _json(value):
    """A `Decimal` is written as a number, with all its digits."""
    return exact_json.untag_json(json.dumps(exact_json.tagged(value)).encode())
