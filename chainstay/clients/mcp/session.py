"""What callers hold: a server's tools, resources and prompts, over a connection that is replaced when it is lost."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from mcp.shared.inbound import find_invalid_x_mcp_header, mcp_param_headers, x_mcp_header_map
from mcp_types import METHOD_NOT_FOUND
from pydantic_core import to_json

from chainstay import limits
from chainstay.clients.mcp import tasks
from chainstay.clients.mcp.connection import Connection
from chainstay.clients.mcp.delivery import OnProgress
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import ExpiredError, not_run, translate
from chainstay.clients.mcp.messages import Json, at, whole_number
from chainstay.clients.mcp.questions import Resume
from chainstay.clients.mcp.results import check_complete, check_flagged, output_problems, resource_result, tool_result
from chainstay.clients.mcp.slots import Queued
from chainstay.clients.memory import compute
from chainstay.errors import (
    ChainstayError,
    NoAnswerError,
    NotRunError,
    TaskRequiredError,
    TaskStartedError,
    TransientError,
    UnprovenError,
)
from chainstay.exact_json import may_be_quoted, tagged
from chainstay.json_schema.schema import Schema

T = TypeVar("T")
# How long a tool list is kept: where the server gives no `ttlMs`, and at the most.
TOOLS_SECONDS = 5.0
LONGEST_TOOLS_SECONDS = 3600.0
RELIST_SECONDS = 1.0


class Session:
    def __init__(
        self,
        endpoint: Endpoint,
        connect: Callable[[], Connection],
        on_loss: Callable[[], None],
        find: Callable[[Endpoint], Awaitable["Session"]],
    ) -> None:
        self.endpoint = endpoint
        self.stateless = False
        self.connection: Connection | None = None
        self._connect = connect
        self._on_loss = on_loss
        self._find = find
        self._require_tasks: set[str] = set()
        self._closed = False
        self._tools: dict[str, Json] = {}
        self._header_maps: dict[str, dict[tuple[str, ...], str]] = {}
        self._listing: asyncio.Task[None] | None = None
        self._listed: tuple[Connection, int] | None = None
        self._listed_at = 0.0
        self._ttl: float | None = None
        self._output_schemas: dict[str, Schema] = {}

    async def open(self, queued: Queued | None = None) -> Connection:
        connection = self.connection
        if connection is None or not connection.usable:
            if self._closed:
                raise NotRunError("connection", f"The session with {self.endpoint} has been closed.")
            if connection and connection.connected and not connection.stateless:
                self._on_loss()
            self.connection = None
            connection = self.connection = self._connect()
        connection.slots.use(connection)
        if not connection.connected:
            await connection.ready(queued)
        self.stateless = connection.stateless
        connection.touch()
        return connection

    def close(self) -> None:
        self._closed = True
        if self.connection:
            self.connection.close()

    async def tools(self, refresh: bool = False) -> dict[str, Json]:
        """Every tool by name, as the server wrote it. A tool that has not changed stays the same object."""
        connection = await self.open()
        fresh = self._listed == (connection, connection.tool_changes)
        if refresh or not fresh or time.monotonic() - self._listed_at > (self._ttl or TOOLS_SECONDS):
            if self._listing is None or self._listing.done():
                self._listing = asyncio.create_task(self._list())
                self._listing.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.shield(self._listing)
        return self._tools

    async def call_tool(
        self,
        name: str,
        arguments: Json,
        *,
        meta: Json | None = None,
        on_progress: OnProgress | None = None,
        resume: Resume | None = None,
        read_only: bool = False,
        repeatable: bool = False,
        as_task: bool | None = None,
    ) -> Json:
        """Unless `read_only`, the call is taken for a write, and is sent again only on proof that it did not run.

        A caller that can follow a task says in `as_task` whether this call may become one. It then gets
        `TaskStartedError` if it has, and `TaskRequiredError` if the server will run it in no other way.
        """
        params: Json = {"name": name, "arguments": arguments}
        if meta:
            params["_meta"] = meta
        if as_task:
            params["task"] = {}
        try:
            result = await self._request(
                "tools/call",
                params,
                on_progress,
                resume,
                read_only=read_only,
                repeatable=repeatable,
                follows_tasks=as_task is not None,
            )
        except ChainstayError as error:
            if error.code in ("unknown_tool", "invalid_arguments"):
                self._listed = None
            if as_task is False and tasks.is_required(error):
                self._require_tasks.add(name)
                raise TaskRequiredError from None
            raise
        return await self.checked(name, result, read_only=read_only)

    async def checked(self, name: str, result: Json, *, read_only: bool) -> Json:
        """A tool's result in the protocol's form, whether it came at once or from a task."""
        check_complete(self.endpoint, result)
        result = await compute(tool_result, result)
        if result.get("isError"):
            check_flagged(name, result, read_only=read_only)
        else:
            await self._check_output(name, result)
        return result

    async def poll_task(self, task: Json, resume: Resume | None) -> tasks.Polled:
        return await self._about(task, lambda connection: tasks.poll(connection, task["id"], resume))

    async def cancel_task(self, task: Json) -> None:
        await self._about(task, lambda connection: tasks.cancel(connection, task["id"]))

    async def _about(self, task: Json, ask: Callable[[Connection], Awaitable[T]]) -> T:
        """Asks in the session that started the task, for as long as the server keeps that, and then in this one."""
        own = await self.open()
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                if task["session"] not in (None, own.session):
                    earlier = await (await self._find(replace(self.endpoint, rejoins=tuple(task["session"])))).open()
                    try:
                        return await ask(earlier)
                    except TransientError as error:
                        if not (isinstance(error, ExpiredError) or earlier.session_check.gone):
                            raise
                return await ask(own)
        except TimeoutError as error:
            raise translate(self.endpoint, error) from None

    async def may_be_task(self, name: str, *, only_if_required: bool = False) -> bool:
        """A stateless server does not list which tools run as tasks. It chooses for each call that allows one."""
        peer = (await self.open()).peer
        if peer.modern:
            return name in self._require_tasks or (peer.offers_tasks and not only_if_required)
        listed = await self.tools() if peer.offers_tasks else {}
        return at(listed, name, "execution", "taskSupport") in ("optional", "required")

    async def read_resource(self, uri: str, *, resume: Resume | None = None) -> Json:
        return resource_result(await self._request("resources/read", {"uri": uri}, resume=resume))

    async def get_prompt(self, name: str, arguments: Json, *, resume: Resume | None = None) -> Json:
        return await self._request("prompts/get", {"name": name, "arguments": arguments}, resume=resume)

    async def _check_output(self, name: str, result: Json) -> None:
        if not await compute(self._output_problems, name, result):
            return
        if time.monotonic() - self._listed_at > RELIST_SECONDS:  # The schema may have changed since it was listed.
            with suppress(ChainstayError):
                await self.tools(refresh=True)
        if problems := await compute(self._output_problems, name, result):
            message = f"The result of {name} does not fit the tool's own `outputSchema`: {' '.join(problems)}"
            raise UnprovenError("tool_error", message)

    def _output_problems(self, name: str, result: Json) -> list[str]:
        declared = self._tools.get(name, {}).get("outputSchema")
        if not (declared and isinstance(declared, dict)):
            return []
        schemas = self._output_schemas  # A new listing replaces it, perhaps while this runs in a thread.
        if name not in schemas:
            schemas[name] = Schema(declared)
        return output_problems(schemas[name], result)

    async def _request(
        self,
        method: str,
        params: Json,
        on_progress: OnProgress | None = None,
        resume: Resume | None = None,
        *,
        read_only: bool = True,
        repeatable: bool = False,
        follows_tasks: bool = False,
    ) -> Json:
        try:
            content = to_json(params)  # Inside the SDK, this failure would end the connection under every other call.
        except ValueError as error:
            raise ChainstayError("invalid_arguments", f"The arguments cannot be sent as JSON: {error}") from None

        exact = tagged(params) if may_be_quoted(content) else params
        connection: Connection | None = None

        async def send() -> Json:
            nonlocal connection
            connection, headers = await self.open(), None
            if method == "tools/call" and connection.peer.modern and self.endpoint.url:
                # Such a server may want some arguments repeated as headers, which only its listing tells.
                if self._listed is None or self._listed[0] is not connection:
                    await self.tools()
                    connection = await self.open()
                headers = mcp_param_headers(self._header_maps.get(params["name"], {}), params["arguments"])
            result = await connection.request(
                method, exact, headers, on_progress, resume, read_only=read_only, repeatable=repeatable
            )
            if follows_tasks and (started := tasks.started(connection, result)):
                raise TaskStartedError(started)
            check_complete(self.endpoint, result)
            return result

        try:
            return await send()
        except ExpiredError:
            pass
        except NoAnswerError:
            if not (read_only and connection and connection.session_check.gone):
                raise
        return await send()

    async def _list(self) -> None:
        connection = await self.open()
        changes = connection.tool_changes
        try:
            async with asyncio.timeout(self.endpoint.timeout):
                found, self._ttl = await self._pages()
        except ChainstayError as error:
            if (error.details or {}).get("rpc_code") != METHOD_NOT_FOUND:
                raise not_run(error) from None
            found = {}  # It has only resources or prompts.
        except TimeoutError as error:
            raise translate(self.endpoint, error) from None
        if found != self._tools:
            self._output_schemas = {}
            self._tools = {
                name: old if (old := self._tools.get(name)) == tool else tool for name, tool in found.items()
            }
            schemas = {name: tool.get("inputSchema") for name, tool in found.items()}
            self._header_maps = {
                name: x_mcp_header_map(schema)
                for name, schema in schemas.items()
                if not find_invalid_x_mcp_header(schema)
            }
        self._listed, self._listed_at = (connection, changes), time.monotonic()

    async def _pages(self) -> tuple[dict[str, Json], float | None]:
        """The tools, and the seconds for which the server lets them be kept."""
        found: dict[str, Json] = {}
        ttl: float | None = None
        cursors: list[object] = []
        for _ in range(limits.TOOL_PAGES):
            try:
                page = await self._request("tools/list", {"cursor": cursors[-1]} if cursors else {})
            except ChainstayError as error:
                # An empty cursor is a valid one, but some servers mean "no more" by it, and refuse to take it back.
                if cursors[-1:] == [""] and not isinstance(error, TransientError):
                    return found, ttl
                raise
            tools = page.get("tools") or []
            if not isinstance(tools, list):
                raise ChainstayError(
                    "connection", f"{self.endpoint} sent a tool list that is no list. Check the server."
                )
            known = len(found)
            found |= {each["name"]: each for each in tools if isinstance(each, dict) and type(each.get("name")) is str}
            # Zero is what SDKs send when nobody has chosen, and to obey it would list the tools for every row.
            if (milliseconds := whole_number(page.get("ttlMs")) or 0) > 0:
                ttl = min(milliseconds, 1000 * (ttl or LONGEST_TOOLS_SECONDS)) / 1000
            cursor = page.get("nextCursor")
            if cursor is None or cursor is False or (cursor in cursors and len(found) == known):
                return found, ttl
            cursors.append(cursor)
        raise ChainstayError("too_large", f"The tool list of {self.endpoint} goes on past {limits.TOOL_PAGES} pages.")
