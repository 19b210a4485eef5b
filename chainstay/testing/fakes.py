"""What stands in for the outside world under the test helper."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, cast

from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from chainstay.activities import http
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.pool import Pool
from chainstay.clients.mcp.session import Session
from chainstay.engine.call import Call, CallContext, NodeType
from chainstay.errors import ChainstayError
from chainstay.flow.step import Step
from chainstay.json_values import as_text
from chainstay.nodes import NODES
from chainstay.nodes.http import Http

Json = dict[str, Any]


@dataclass(frozen=True)
class FakeCall:
    """For a faked step, `connection` is its type and `tool` its id."""

    connection: str
    tool: str
    arguments: Json


class Fakes(Pool):
    def __init__(self) -> None:
        self.calls: list[FakeCall] = []
        self.outputs: dict[str, Json | Callable[..., Any]] = {}
        self._servers: dict[str, _Server] = {}

    def add_tool(self, connection: str, name: str, answer: Any, hints: dict[str, bool]) -> None:
        server = self._servers.setdefault(connection, _Server(connection, self.calls))
        schema = TypeAdapter(answer).json_schema() if callable(answer) else {"type": "object"}
        server.listing[name] = {"name": name, "inputSchema": schema, "annotations": hints}
        server.answers[name] = answer

    def nodes(self) -> list[NodeType]:
        return [NodeType(spec, self._prepare) for spec in NODES.values() if spec.faked]

    async def session(self, endpoint: Endpoint, owner: str | None = None, **_: Any) -> Session:
        if endpoint.name not in self._servers:
            message = f"The test has faked no tool of {endpoint.name!r}. Call `tool({endpoint.name!r}, NAME, ...)`."
            raise ChainstayError("blocked", message)
        return cast(Session, self._servers[endpoint.name])

    def take_losses(self, owner: str) -> list[str]:
        return []

    async def release(self, owner: str) -> None:
        """A fake holds nothing for a run."""

    async def close(self) -> None:
        """A fake holds nothing to close."""

    async def _prepare(self, step: Step, context: CallContext) -> Call:
        if step.id not in self.outputs:
            raise ChainstayError("blocked", f"The test has not faked this step. Call `step({step.id!r}, OUTPUT)`.")
        real = await http.prepare(step, context) if isinstance(step, Http) else None
        asked = step.model_dump(include={"prompt", "system", "uri", "arguments"}, exclude_unset=True)
        arguments = real.request["arguments"] if real else await context.render(asked)

        async def send() -> Json:
            self.calls.append(FakeCall(step.type, step.id, arguments))
            output: Json = await _answer(self.outputs[step.id], arguments)
            return {"usage": {}, **output} if step.spends_tokens else output

        return replace(real, send=send) if real else Call(send, {"arguments": arguments}, write=False)


class _Server:
    stateless = True

    def __init__(self, name: str, calls: list[FakeCall]) -> None:
        self._name = name
        self._calls = calls
        self.listing: dict[str, Json] = {}
        self.answers: dict[str, Any] = {}

    async def tools(self, refresh: bool = False) -> dict[str, Json]:
        return self.listing

    async def may_be_task(self, name: str, **_: Any) -> bool:
        return False

    async def call_tool(self, name: str, arguments: Json, **_: Any) -> Json:
        self._calls.append(FakeCall(self._name, name, arguments))
        try:
            result = await _answer(self.answers[name], arguments)
        except ChainstayError:
            raise
        except Exception as error:  # As a real server reports it.
            return {"isError": True, "content": [{"type": "text", "text": f"{type(error).__name__}: {error}"}]}
        content = [] if result is None else [{"type": "text", "text": as_text(result)}]
        return {"content": content, "structuredContent": result if isinstance(result, dict) else None}


async def _answer(answer: Any, arguments: Json) -> Any:
    result = answer(**arguments) if callable(answer) else answer
    return to_jsonable_python(await result if inspect.isawaitable(result) else result)
