"""Tasks: calls that a server goes on with after it has answered, in both of the protocol's forms.

A handshake server gives the outcome, and any question, in answer to `tasks/result`. A stateless one gives both in
`tasks/get`, and takes answers by `tasks/update`.
"""

import asyncio
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mcp_types import INVALID_PARAMS, METHOD_NOT_FOUND, MISSING_REQUIRED_CLIENT_CAPABILITY

from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import excerpt
from chainstay.clients.mcp.messages import Json, RpcError, at, whole_number
from chainstay.clients.mcp.peer import TASKS
from chainstay.clients.mcp.questions import Resume, filled, question_error, questions_in
from chainstay.errors import ChainstayError, LoginNeededError, QuestionError, TransientError, UnprovenError
from chainstay.json_values import as_text

if TYPE_CHECKING:
    from chainstay.clients.mcp.connection import Connection
    from chainstay.clients.mcp.open_tasks import OpenTask

_USUAL_INTERVAL = 1.0
_QUESTION_SECONDS = 2.0
"""How long one poll waits for the question of a task that says it has one."""
_UNKNOWN = re.compile(r"task\b.{0,100}\b(not found|expired)|(unknown|no such) task", re.I)


@dataclass
class Polled:
    """How a task stands. With none of the last four set, it is still at work."""

    interval: float = _USUAL_INTERVAL
    """The seconds that the server wants between polls."""
    message: str = ""
    answered: bool = False
    """The answer that came with the poll was one to an open question."""
    question: QuestionError | None = None
    result: Json | None = None
    failure: ChainstayError | None = None
    """It ended with no result."""
    lost: bool = False


def started(connection: "Connection", result: Json) -> Json | None:
    """The task, if the answer to a call is one, as the JSON that finds it again."""
    found = result if result.get("resultType") == "task" else None if result.get("content") else result.get("task")
    if not (isinstance(found, dict) and isinstance(found.get("taskId"), str)):
        return None
    connection.tasks.keep(found["taskId"], _interval(found))
    ttl = whole_number(found.get("ttlMs", found.get("ttl"))) or 0
    task = {"id": found["taskId"], "interval": _interval(found), "ttl": max(ttl, 0) / 1000}
    return task | {"live": connection.holds_state, "shared": connection.shared, "session": connection.session}


def is_required(error: ChainstayError) -> bool:
    """Whether a stateless server turned a call away because it runs that tool only as a task."""
    details = error.details or {}
    wanted = at(details, "data", "requiredCapabilities", "extensions", TASKS) is not None
    return type(error) is ChainstayError and details.get("rpc_code") == MISSING_REQUIRED_CLIENT_CAPABILITY and wanted


async def poll(connection: "Connection", task_id: str, resume: Resume | None) -> Polled:
    """Hands over a person's answer, if there is one. It raises only when the server cannot be asked."""
    try:
        status = await _ask(connection, "tasks/get", task_id)
        connection.tasks.keep(task_id, _interval(status))
        polled = Polled(_interval(status), excerpt(str(status.get("statusMessage") or "")))
        if status.get("status") == "cancelled":
            polled.failure = UnprovenError("tool_error", f"{connection.endpoint} says that the task was cancelled.")
        elif connection.peer.modern:
            await _read_status(connection, task_id, status, resume, polled)
        else:
            await _fetch_outcome(connection, task_id, status, resume, polled)
    except ChainstayError as error:
        if not _is_unknown(error):
            raise
        polled = Polled(lost=True)
    if polled.lost or polled.failure or polled.result is not None:
        connection.tasks.forget(task_id)
    elif polled.question:
        connection.tasks.keep_for_person(task_id)
    return polled


async def cancel(connection: "Connection", task_id: str) -> None:
    await _ask(connection, "tasks/cancel", task_id)
    connection.tasks.forget(task_id)


async def _read_status(
    connection: "Connection", task_id: str, status: Json, resume: Resume | None, polled: Polled
) -> None:
    endpoint, state = connection.endpoint, status.get("status")
    if state in ("completed", "failed"):
        if isinstance(result := status.get("result"), dict):
            _take(endpoint, result, state, polled)
        else:
            said = RpcError(status["error"]).message if isinstance(status.get("error"), dict) else polled.message
            polled.failure = _without_result(endpoint, state, said)
    elif state == "input_required" and status.get("inputRequests"):
        asked, answers = questions_in(endpoint, status), {}
        if resume:
            # An answer is given only to the very question that the person saw.
            before, answer = resume
            given = before["given"] | {before["key"]: [before["question"], filled(before["question"], answer)]}
            answers = {key: pair for key, pair in given.items() if asked.get(key) == pair[0]}
            polled.answered = before["key"] in answers
        if (key := next((key for key in asked if key not in answers), None)) is not None:
            polled.question = question_error(asked[key], {"key": key, "question": asked[key], "given": answers})
        else:
            responses = {key: response for key, (_, response) in answers.items()}
            await _ask(connection, "tasks/update", task_id, inputResponses=responses)


async def _fetch_outcome(
    connection: "Connection", task_id: str, status: Json, resume: Resume | None, polled: Polled
) -> None:
    task, state = connection.tasks.of(task_id), status.get("status")
    if resume and task.answer(resume[0].get("key"), resume[1]):
        polled.answered = True
        return
    if resume and connection.endpoint.rejoins and state == "input_required":
        await connection.peer.respond(resume[0]["request_id"], filled(resume[0]["question"], resume[1]))
        polled.answered = True
        return
    ended = state in ("completed", "failed")
    if (ended or state == "input_required") and (task.outcome is None or _broke_off(task)):
        task.await_outcome(_ask(connection, "tasks/result", task_id))
    if ended and task.outcome:
        await asyncio.wait([task.outcome])
        try:
            _take(connection.endpoint, task.outcome.result(), state, polled)
        except (TransientError, LoginNeededError):
            raise
        except ChainstayError as error:
            polled.failure = _without_result(connection.endpoint, state, f"{polled.message} {error.message}")
    elif question := await task.question(_QUESTION_SECONDS if state == "input_required" else 0):
        asked = {"key": question.key, "request_id": question.request_id, "question": dict(question.params)}
        polled.question = question_error(question.params, asked, live=True)


def _broke_off(task: "OpenTask") -> bool:
    return bool(task.outcome and task.outcome.done() and task.outcome.exception())


def _take(endpoint: Endpoint, result: Json, state: object, polled: Polled) -> None:
    """A failed task's result is never a success, and only the tool's own flag makes it a plain refusal."""
    if state == "failed" and not result.get("isError"):
        polled.failure = _without_result(endpoint, state, polled.message or as_text(result.get("content")))
    else:
        polled.result = result


def _without_result(endpoint: Endpoint, state: object, said: str) -> UnprovenError:
    ending = "failed" if state == "failed" else "ended with no result"
    return UnprovenError("tool_error", f"The task on {endpoint} {ending}: {excerpt(said) or 'it gave no message'}")


async def _ask(connection: "Connection", method: str, task_id: str, **more: Json) -> Json:
    return await connection.request(method, {"taskId": task_id, **more}, read_only=True)


def _is_unknown(error: ChainstayError) -> bool:
    code = (error.details or {}).get("rpc_code")
    return code in (INVALID_PARAMS, METHOD_NOT_FOUND) or (code is not None and bool(_UNKNOWN.search(error.message)))


def _interval(status: Json) -> float:
    milliseconds = whole_number(status.get("pollIntervalMs", status.get("pollInterval"))) or 0
    return min(milliseconds / 1000, 3600.0) if milliseconds > 0 else _USUAL_INTERVAL
