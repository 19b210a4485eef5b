"""A server's questions (elicitation), and the calls that a handshake server keeps open while it asks."""

import asyncio
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from mcp.shared.exceptions import MCPError
from mcp_types import INVALID_REQUEST

from chainstay.clients.mcp.delivery import Delivery, OnProgress, current
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.messages import Json
from chainstay.errors import ChainstayError, NoAnswerError, QuestionError

Resume = tuple[Json, Json]

_UNCLEAR = (
    "Chainstay cannot tell which of several calls this question belongs to. "
    "Call this tool one row at a time, with `concurrency: 1`."
)


@dataclass(eq=False)
class _Call:
    delivery: Delivery
    task: asyncio.Task[Json]
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    questions: list[tuple[Mapping[str, Any], asyncio.Future[Json]]] = field(default_factory=list)


class OpenCalls:
    """The calls on a handshake-era connection. Each runs in a task, which stays open while its question waits."""

    def __init__(self) -> None:
        self._calls: dict[Delivery, _Call] = {}
        self._parked: dict[str, _Call] = {}
        self._unplaced = 0

    @property
    def waiting(self) -> bool:
        return bool(self._parked)

    async def run(self, delivery: Delivery, request: Coroutine[Any, Any, Json]) -> Json:
        call = self._calls[delivery] = _Call(delivery, asyncio.create_task(request))

        def finish(task: asyncio.Task[Json]) -> None:
            del self._calls[delivery]
            call.changed.set()
            if not task.cancelled():
                task.exception()  # Nobody may come back for it, and asyncio would log that.

        call.task.add_done_callback(finish)
        return await self._follow(call)

    async def resume(self, endpoint: Endpoint, resume: Resume, on_progress: OnProgress | None) -> Json:
        state, answer = resume
        call = self._parked.pop(state.get("call", ""), None)
        if call is None:
            raise NoAnswerError(
                "connection", f"The call that {endpoint} asked about ended with its session, before the answer came."
            )
        call.delivery.on_progress = on_progress
        question, reply = call.questions.pop(0)
        if not reply.done():
            reply.set_result(filled(question, answer))
        return await self._follow(call)

    async def ask(self, question: Mapping[str, Any]) -> Json:
        """Answer the server's request, once a person has."""
        delivery = current.get()  # Set when the question came on the call's own HTTP response.
        call = self._calls.get(delivery) if delivery else await self._asker()
        if call is None:
            return {"action": "cancel"}
        reply: asyncio.Future[Json] = asyncio.get_running_loop().create_future()
        call.questions.append((question, reply))
        call.changed.set()
        return await reply

    async def _asker(self) -> _Call | None:
        """A question on a shared stream names no call, so wait until every call but one has been answered."""
        suspects = [call for call in self._calls.values() if not call.questions]
        self._unplaced += 1
        try:
            while len(suspects) > 1:
                if self._unplaced >= len(suspects):
                    await asyncio.sleep(0.1)  # Let the other questions see the same, before their calls end.
                    raise MCPError(INVALID_REQUEST, _UNCLEAR)
                await asyncio.sleep(0.02)
                if any(call.task.done() and (call.task.cancelled() or call.task.exception()) for call in suspects):
                    raise MCPError(INVALID_REQUEST, _UNCLEAR)  # The call that broke off may be the one that asked.
                suspects = [call for call in suspects if not call.task.done() and not call.questions]
        finally:
            self._unplaced -= 1
        return suspects[0] if suspects else None

    async def _follow(self, call: _Call) -> Json:
        try:
            while not (call.task.done() or call.questions):
                call.changed.clear()
                await call.changed.wait()
        except asyncio.CancelledError:
            call.task.cancel()
            await asyncio.wait([call.task], timeout=1)  # It tells the server.
            raise
        if call.task.done():
            return call.task.result()
        key = uuid4().hex
        self._parked[key] = call
        raise question_error(call.questions[0][0], {"call": key}, live=True)


def questions_in(endpoint: Endpoint, result: Json) -> Json:
    asked = {}
    for key, request in (result.get("inputRequests") or {}).items():
        if request.get("method") != "elicitation/create":
            raise ChainstayError(
                "tool_error", f"{endpoint} needs {request.get('method')!r} from its client, which Chainstay lacks."
            )
        asked[key] = request.get("params") or {}
    if not asked and result.get("requestState") is None:
        raise NoAnswerError("connection", f"{endpoint} asked for input without saying what. Check the server.")
    return asked


def _schema(question: Mapping[str, Any]) -> Json:
    return question.get("requestedSchema") or {"type": "object", "properties": {}}


def question_error(question: Mapping[str, Any], state: Json, *, live: bool = False) -> QuestionError:
    message = " ".join(str(question[key]) for key in ("message", "url") if key in question)
    return QuestionError(message, _schema(question), state, live=live)


def filled(question: Mapping[str, Any], answer: Json) -> Json:
    if answer["action"] != "accept":
        return {"action": answer["action"]}
    fields = _schema(question).get("properties", {})
    defaults = {name: each["default"] for name, each in fields.items() if each.get("default") is not None}
    return {"action": "accept", "content": defaults | (answer.get("content") or {})}
