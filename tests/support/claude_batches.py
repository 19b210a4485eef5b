"""The stand-in's Message Batches API. Each request is held to the usual rules, and answered by the usual script.

As with the real one, creating is not idempotent, a request's faults show only in its result, and results come only at
the end, in any order. A batch ends when it is first asked about, unless `open` is cleared.

    claude.batches.open.clear()                  # batches stay in progress until `.set()`
    claude.batches.expire = lambda body: ...     # which requests expire
    claude.batches.faults["create"] = [status(429), CUT, hold(event)]      # one for each call, and then none
    claude.batches.made                          # each batch, with its `requests`

The calls are `create`, `retrieve`, `list`, `results` and `cancel`. A status refuses one. `CUT` and `hold` come after it
has taken effect, or halfway through results. `LOST` is a cut before.
"""

import json
import random
import re
import socket
import threading
from dataclasses import dataclass, field
from datetime import UTC, datetime
from urllib.parse import parse_qs, urlsplit

from chainstay import exact_json
from tests.support.claude_rules import VERSION, Rejected, need
from tests.support.claude_script import Fault, Status

LOST = Fault("lost")
PATH = re.compile(r"/v1/messages/batches(?:/(\w+)(?:/(results|cancel))?)?")
CALLS = {
    ("POST", False, None): "create",
    ("GET", False, None): "list",
    ("GET", True, None): "retrieve",
    ("GET", True, "results"): "results",
    ("POST", True, "cancel"): "cancel",
}


@dataclass
class Batch:
    id: str
    requests: list
    headers: dict
    created_at: datetime = field(default_factory=lambda: datetime.now(UTC))
    results: dict = field(default_factory=dict)
    cancelled: bool = False
    ended: bool = False


class Batches:
    def __init__(self, claude, answerer):
        self.made, self.calls, self.faults = [], [], {}
        self.open = threading.Event()
        self.open.set()
        self.expire = lambda body: False
        self.most_requests, self.most_bytes = 100_000, 256_000_000
        self._claude, self._answerer = claude, answerer
        self._lock = threading.RLock()

    def add(self, requests, headers=None):
        """Also for someone else's batch on the same account."""
        usual = {"authorization": f"Bearer {self._claude.api_key}", "anthropic-version": VERSION}
        self.made.append(batch := Batch(f"msgbatch_{next(self._claude.ids)}", requests, headers or usual))
        return batch

    def work(self, batch, count=None):
        """Answers the batch's first `count` requests, or ends it."""
        with self._lock:
            for request in batch.requests[:count]:
                if request["custom_id"] not in batch.results:
                    batch.results[request["custom_id"]] = self._result(batch, request["params"])
            batch.ended = count is None

    def serve(self, handler):
        url, headers = urlsplit(handler.path), {name.lower(): value for name, value in handler.headers.items()}
        size = int(headers.get("content-length", 0))
        if len(content := handler.rfile.read(size)) < size:
            return _cut(handler)
        try:
            need(found := PATH.fullmatch(url.path), "Not found", 404)
            need(call := CALLS.get((handler.command, bool(found[1]), found[2])), "Method not allowed", 405)
            need(headers.get("authorization") == f"Bearer {self._claude.api_key}", "invalid bearer token", 401)
            need(headers.get("anthropic-version") == VERSION, f"anthropic-version: must be {VERSION}")
            fault = self.faults[call].pop(0) if self.faults.get(call) else None
            if isinstance(fault, Status) or fault == LOST:
                self.calls.append(call)
                return _cut(handler) if fault == LOST else handler._fail(fault)
            batch = next((each for each in self.made if each.id == found[1]), None)
            need(batch or not found[1], "No such batch", 404)
            answer = self._answer(call, batch, content, headers, parse_qs(url.query))
            self.calls.append(call)
        except Rejected as rejected:
            self._claude.rejections.append(str(rejected))
            return handler._fail(Status(rejected.status, str(rejected)))
        half = len(answer) // 2 if call == "results" else 0
        if half:
            handler._head(200, {"content-type": "application/x-jsonl", "content-length": len(answer)})
            handler.wfile.write(answer[:half])
        if fault and fault.kind == "cut":
            return _cut(handler)
        while fault and not (fault.value.wait(0.02) or self._claude.closing.is_set()):
            pass
        return handler.wfile.write(answer[half:]) if half else handler._finish(200, answer)

    def _answer(self, call, batch, content, headers, query):
        if call == "create":
            return self._describe(self.add(self._checked(content), headers), asked=False)
        if call == "list":
            newest_first = self.made[::-1]
            ids = [each.id for each in newest_first]
            start = ids.index(query["after_id"][0]) + 1 if "after_id" in query else 0
            need(1 <= (limit := int(query.get("limit", [20])[0])) <= 1000, "limit: must be between 1 and 1000")
            page = [self._describe(each) for each in newest_first[start : start + limit]]
            return {"data": page, "has_more": start + limit < len(ids)}
        if call == "results":
            need(batch.ended, "The batch has not ended")
            lines = [exact_json.encode({"custom_id": key, "result": each}) for key, each in batch.results.items()]
            random.Random(len(lines)).shuffle(lines)
            return "\n".join([*lines, ""]).encode()
        batch.cancelled |= call == "cancel" and not batch.ended
        return self._describe(batch, asked=call == "retrieve")

    def _checked(self, content):
        need(len(content) <= self.most_bytes, "The batch exceeds the maximum size", 413)
        try:
            body = exact_json.decode(content.decode())
        except json.JSONDecodeError:
            raise Rejected("The request body is not valid JSON") from None
        need(body.keys() == {"requests"}, "Extra inputs are not permitted")
        need(1 <= len(requests := body["requests"]) <= self.most_requests, "requests: too few or too many")
        for each in requests:
            need(each.keys() == {"custom_id", "params"}, "requests: each takes custom_id and params")
            need(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", each["custom_id"]), "custom_id: does not match the pattern")
            need(not each["params"].get("stream"), "params.stream: not supported in a batch")
        need(len({each["custom_id"] for each in requests}) == len(requests), "custom_id: must be unique")
        return requests

    def _result(self, batch, body):
        if batch.cancelled or self.expire(body):
            return {"type": "canceled" if batch.cancelled else "expired"}
        return self._answerer(self._claude, batch.headers, body).result

    def _describe(self, batch, asked=True):
        if asked and not batch.ended and (self.open.is_set() or batch.cancelled):
            self.work(batch)
        counts = dict.fromkeys(("processing", "succeeded", "errored", "canceled", "expired"), 0)
        for kind in (each["type"] for each in batch.results.values()) if batch.ended else ():
            counts[kind] += 1
        return {
            "id": batch.id,
            "type": "message_batch",
            "processing_status": "ended" if batch.ended else "canceling" if batch.cancelled else "in_progress",
            "request_counts": counts | {"processing": 0 if batch.ended else len(batch.requests)},
            "created_at": batch.created_at.isoformat().replace("+00:00", "Z"),
            "results_url": f"{self._claude.url}/v1/messages/batches/{batch.id}/results" if batch.ended else None,
        }


def _cut(handler):
    handler.close_connection = True
    handler.connection.shutdown(socket.SHUT_RDWR)
