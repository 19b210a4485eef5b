"""A call to a stateless server, which returns its questions and expects the call again with the answers.

The server's `requestState` may have expired by the time a person answers. The call can then only begin again, which
repeats whatever the tool did before it asked.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

from mcp_types import INVALID_PARAMS

from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.messages import Json
from chainstay.clients.mcp.questions import Resume, filled, question_error, questions_in
from chainstay.errors import ChainstayError, LoginNeededError, NoAnswerError, NotRunError, QuestionError, UnprovenError

SILENT_ROUND_SECONDS = 0.25
# Python's SDK names a question after the resolver that asks it, as `module:function`. A bare module does not count,
# since a tool that asks by itself might well choose a name like `order:confirm`. `mcp run` imports as `server_module`.
_RESOLVER = re.compile(r"(__main__|server_module|\w+(\.\w+)+):[\w.<>]+(#\d+)?")
_BEGIN_AGAIN = (
    "The server has forgotten this call, so it can only begin again, which repeats anything that the tool did before "
    "it asked. Answer once more to allow that, or deny to stop. The question was:"
)
_NEW: Json = {"asked": {}, "answers": {}, "requestState": None, "given": [], "body_began": False}
"""`given` holds each question that a person has answered, with its key and the answer."""


async def in_rounds(
    endpoint: Endpoint, send: Callable[[Json], Awaitable[Json]], resume: Resume | None, *, repeatable: bool
) -> Json:
    if resume is None:
        return await _Rounds(endpoint, send, _NEW).run()
    before, answer = resume
    state = _answered(_NEW | {"body_began": not _by_resolvers(before["asked"])} | before, answer)
    if "forgotten" not in state:
        rounds = _Rounds(endpoint, send, state)
        try:
            return await rounds.run()
        except ChainstayError as error:
            if rounds.under_way or not _is_forgotten(error):
                raise
    if state["body_began"] and not repeatable:
        if answer["action"] != "accept":
            raise UnprovenError("tool_error", f"{endpoint} forgot the call while its question waited.")
        if "forgotten" not in state:
            asked = question_error(next(iter(before["asked"].values())), before | {"forgotten": True})
            raise QuestionError(f"{_BEGIN_AGAIN} {asked.message}", asked.schema, asked.state)
    return await _Rounds(endpoint, send, _NEW, stored=state["given"]).run()


class _Rounds:
    """Sends rounds until the call ends or needs a person. A `stored` answer serves the very same question once."""

    def __init__(
        self, endpoint: Endpoint, send: Callable[[Json], Awaitable[Json]], state: Json, stored: list[Json] | None = None
    ) -> None:
        self._endpoint = endpoint
        self._send = send
        self._state = state
        self._stored = list(stored or ())
        self.under_way = False

    async def run(self) -> Json:
        state = self._state
        while not state["asked"]:
            result = await self._round(
                {"inputResponses": state["answers"] or None, "requestState": state["requestState"]}
            )
            if result.get("resultType") != "input_required":
                return result
            asked = questions_in(self._endpoint, result)
            state = state | {"asked": asked, "answers": {}, "requestState": result.get("requestState")}
            state["body_began"] |= not _by_resolvers(asked)
            for key, question in asked.items():
                if known := next((each for each in self._stored if each["asked"] == [key, question]), None):
                    self._stored.remove(known)
                    state = _answered(state, known["answer"], key)
            if not asked:
                await asyncio.sleep(SILENT_ROUND_SECONDS)
        raise question_error(next(iter(state["asked"].values())), state)

    async def _round(self, carried: Json) -> Json:
        try:
            result = await self._send({key: value for key, value in carried.items() if value is not None})
        except (NotRunError, LoginNeededError) as error:
            if self.under_way:  # This round did not run, but sending the call again would repeat the earlier ones.
                raise NoAnswerError("connection", f"A call broke off between its rounds. {error}") from None
            raise
        except ChainstayError as error:
            if self.under_way and type(error) is ChainstayError:
                raise UnprovenError(error.code, error.message, details=error.details) from None
            raise
        self.under_way = True
        return result


def _answered(state: Json, answer: Json, key: str | None = None) -> Json:
    """A person is asked the first of the open questions."""
    asked = dict(state["asked"])
    key = next(iter(asked)) if key is None else key
    question = asked.pop(key)
    return state | {
        "asked": asked,
        "answers": state["answers"] | {key: filled(question, answer)},
        "given": [*state["given"], {"asked": [key, question], "answer": answer}],
    }


def _by_resolvers(asked: Json) -> bool:
    """Python's SDK runs a tool's body only after its resolvers have their answers, and runs those anew each round.

    So beginning such a call again repeats nothing that answering it would not.
    """
    return bool(asked) and all(map(_RESOLVER.fullmatch, asked))


def _is_forgotten(error: ChainstayError) -> bool:
    """The official SDKs check the state before the tool sees the round."""
    details = error.details or {}
    reason = details["data"].get("reason") if isinstance(details.get("data"), dict) else None
    return details.get("rpc_code") == INVALID_PARAMS and reason == "invalid_request_state"
