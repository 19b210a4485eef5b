"""What a connection holds for the tasks that its server is running."""

import asyncio
import contextvars
import time
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4

from chainstay.clients.mcp.messages import Json
from chainstay.clients.mcp.questions import filled

_GRACE_SECONDS = 180.0
"""A task whose poll is this much overdue is taken to be followed no more."""


@dataclass
class Question:
    params: Mapping[str, Any]
    request_id: int | str
    reply: asyncio.Future[Json]
    key: str = field(default_factory=lambda: uuid4().hex)


class OpenTask:
    """Only a handshake server's task has an open request and open questions."""

    def __init__(self) -> None:
        self.polled_by = 0.0
        self.waits_for_person = False
        self.outcome: asyncio.Task[Json] | None = None
        self._questions: list[Question] = []
        self._asked = asyncio.Event()

    def await_outcome(self, request: Coroutine[Any, Any, Json]) -> None:
        """The request outlasts the poll that made it, since the server sends its questions in the response."""
        self.outcome = asyncio.create_task(request, context=contextvars.Context())
        self.outcome.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def ask(self, params: Mapping[str, Any], request_id: int | str) -> Json:
        """Answers the server's request, once a person has."""
        question = Question(params, request_id, asyncio.get_running_loop().create_future())
        self._questions.append(question)
        self._asked.set()
        try:
            return await question.reply
        finally:
            self._questions.remove(question)

    async def question(self, patience: float) -> Question | None:
        if patience and not self._questions:
            self._asked.clear()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), patience)
        return next((each for each in self._questions if not each.reply.done()), None)

    def answer(self, key: object, answer: Json) -> bool:
        """False if the server no longer asks it."""
        for question in self._questions:
            if question.key == key and not question.reply.done():
                question.reply.set_result(filled(question.params, answer))
                return True
        return False

    def close(self) -> None:
        if self.outcome:
            self.outcome.cancel()
        for question in self._questions:
            self.answer(question.key, {"action": "cancel"})


class OpenTasks:
    """Between polls a connection looks idle, but to close it would end the tasks that its session or process holds."""

    def __init__(self) -> None:
        self._tasks: dict[str, OpenTask] = {}

    def __bool__(self) -> bool:
        return bool(self._tasks)

    @property
    def at_work(self) -> bool:
        return any(task.polled_by > time.monotonic() for task in self._tasks.values())

    @property
    def waiting(self) -> bool:
        return any(task.waits_for_person for task in self._tasks.values())

    def of(self, task_id: str) -> OpenTask:
        return self._tasks.get(task_id) or self._tasks.setdefault(task_id, OpenTask())

    def keep(self, task_id: str, interval: float) -> None:
        task = self.of(task_id)
        task.polled_by, task.waits_for_person = time.monotonic() + interval + _GRACE_SECONDS, False

    def keep_for_person(self, task_id: str) -> None:
        task = self.of(task_id)
        task.polled_by, task.waits_for_person = 0, True

    def forget(self, task_id: str) -> None:
        if task := self._tasks.pop(task_id, None):
            task.close()
