"""A call to a stateless server, which returns its questions and expects the call again with the answers.

The server's `requestState` may have expired by the time a person answers. The call can then only begin again, which
repeats whatever the tool did before it asked. So a write begins again only on proof that its tool has not been entered,
or once someone has had it sent again.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable

from mcp_types import INVALID_PARAMS

from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.messages import Json
from chainstay.clients.mcp.questions import Resume, filled, question_error, questions_in
from chainstay.clients.mcp.results import text_of, tool_result
from chainstay.errors import ChainstayError, LoginNeededError, NoAnswerError, NotRunError, UnprovenError

SILENT_ROUND_SECONDS = 0.25
# Python's SDK names a question after the resolver that asks it, as `module:function`. A bare module is left out,
# since a tool that asks by itself might well choose a name like `order:confirm`. `mcp run` imports as `server_module`.
_RESOLVER = re.compile(r"(__main__|server_module|\w+(\.\w+)+):[\w.<>]+(#\d+)?")
_PYTHON_SEAL = "v1."
_NEW: Json = {"asked": {}, "answers": {}, "requestState": None, "given": []}
"""`given` holds each question that a person has answered, with its key and the answer."""


async def in_rounds(
    endpoint: Endpoint, send: Callable[[Json], Awaitable[Json]], resume: Resume | None, *, repeatable: bool
) -> Json:
    if resume is None:
        return await _Rounds(endpoint, send, repeatable).run(_NEW)
    state = _answered(_NEW | resume[0], resume[1])
    if not state.get("resend"):
        rounds = _Rounds(endpoint, send, repeatable)
        try:
            return await rounds.run(state)
        except ChainstayError as error:
            if rounds.under_way or not _refuses_state(error):
                raise
        if not (repeatable or state.get("not_entered")):
            raise UnprovenError(
                "tool_error",
                f"{endpoint} forgot the call while its question waited, and the tool may have acted before it asked. "
                "If the call is sent again, the answer is given again too.",
            )
    return await _Rounds(endpoint, send, repeatable, stored=state["given"]).run(_NEW)


class _Rounds:
    """Sends rounds until the call ends or needs a person. A `stored` answer serves the very same question once."""

    def __init__(
        self,
        endpoint: Endpoint,
        send: Callable[[Json], Awaitable[Json]],
        repeatable: bool,
        stored: list[Json] | None = None,
    ) -> None:
        self._endpoint = endpoint
        self._send = send
        self._repeatable = repeatable
        self._stored = list(stored or ())
        self.under_way = False

    async def run(self, state: Json) -> Json:
        while not state["asked"]:
            result = await self._round(state)
            if result.get("resultType") != "input_required":
                return result
            state = self._after(state, result)
            if not result.get("inputRequests"):
                await asyncio.sleep(SILENT_ROUND_SECONDS)
        if self.under_way and not (self._repeatable or "not_entered" in state) and _may_be_resolvers(state):
            return await self._seek_proof(state)
        raise question_error(next(iter(state["asked"].values())), state)

    async def _seek_proof(self, state: Json) -> Json:
        """Python's SDK enters a tool that has resolvers only once they have their answers, and it cannot ask after.

        Nothing in a question shows who asks it. But the SDK turns an answer of the wrong kind away itself, naming the
        resolver, and the state stays good. That has to be tried now, while the server still knows the call.
        """
        key = next(iter(state["asked"]))
        result: Json = {"isError": True}
        try:
            result = await self._send({"requestState": state["requestState"], "inputResponses": {key: {"roots": []}}})
        except ChainstayError as error:
            if isinstance(error, NoAnswerError | UnprovenError):
                raise
        if result.get("resultType") == "input_required":
            return await self.run(self._after(state, result) | {"not_entered": False})
        if not (refusal := tool_result(result)).get("isError"):
            return result  # It needed no answer after all.
        proven = text_of(refusal).endswith(f"Resolver {key!r} received a non-elicitation response")
        return await self.run(state | {"not_entered": proven})

    def _after(self, state: Json, result: Json) -> Json:
        asked = questions_in(self._endpoint, result)
        state = state | {"asked": asked, "answers": {}, "requestState": result.get("requestState")}
        for key, question in asked.items():
            if known := next((each for each in self._stored if each["asked"] == [key, question]), None):
                self._stored.remove(known)
                state = _answered(state, known["answer"], key)
        return state

    async def _round(self, state: Json) -> Json:
        carried = {"inputResponses": state["answers"] or None, "requestState": state["requestState"]}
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


def _may_be_resolvers(state: Json) -> bool:
    """Whether the questions are named as Python's SDK names its resolvers'.

    Other tools are never sent a wrong answer as a test.
    """
    return str(state["requestState"]).startswith(_PYTHON_SEAL) and all(map(_RESOLVER.fullmatch, state["asked"]))


def _refuses_state(error: ChainstayError) -> bool:
    """The round was turned away before the tool saw it. The person's answer has been checked against its schema."""
    return type(error) is ChainstayError and (error.details or {}).get("rpc_code") == INVALID_PARAMS
