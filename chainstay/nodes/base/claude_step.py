"""What the steps that prompt Claude share."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from chainstay.flow.connection import Connection
from chainstay.flow.fields import Names, Spec, Text
from chainstay.flow.step import CallStep, Step
from chainstay.protocol.names import CLAUDE_TOOL, CLAUDE_TURN, MESSAGE_BATCH
from chainstay.templates.render import template, uses_data

EMPTY_PROMPT = "the prompt is empty. Write what Claude should do in `prompt`"

Effort = Literal["low", "medium", "high", "xhigh", "max"]
EFFORTS = ", ".join(get_args(Effort))


def _not_empty(prompt: Any) -> Any:
    if not (prompt.strip() if isinstance(prompt, str) else prompt):
        raise ValueError(EMPTY_PROMPT)
    return prompt


def _is_effort(effort: str) -> str:
    if effort not in get_args(Effort) and not re.search(r"\{[{%]|\$\{", effort):
        raise ValueError(f"{effort!r} is not an effort. Write one of {EFFORTS}, or a template that gives one")
    return effort


def check_distinct(names: list[str], what: str) -> None:
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two {what} are named {name!r}. Give each a name of its own")


class Narrowed(Spec):
    """A connection, of which this step may use only some tools."""

    connection: str | Connection
    """A connection's name, a template that gives one, or a connection written here."""
    tools: Names = []
    """Names or globs, within the connection's own allow-list; empty means all."""


class ClaudeStep(CallStep):
    """A step that prompts Claude."""

    effect = "tools"
    faked = True
    spends_tokens = True
    default_timeout: ClassVar[float] = 120

    prompt: Annotated[Text | list[dict[str, Any]], AfterValidator(_not_empty)]
    """Text, a list of content blocks, or a list of chat messages, each with `role` and `content`."""
    system: Text | None = None
    """The system prompt."""
    connections: list[str | Connection | Narrowed] | str = []
    """The MCP servers whose tools Claude may use: names, connections written here, or `{connection, tools}`."""
    model: Text | None = None
    """An id, or a label such as Claude Opus 5.6; by default claude-sonnet-5-6."""
    max_tokens: Annotated[int, Field(ge=1)] | str = 4096
    """The most tokens in one reply, its thinking included."""
    effort: Annotated[str, AfterValidator(_is_effort)] | None = None
    """How hard Claude thinks: low, medium, high, xhigh or max. By default the model decides."""
    max_tool_result: Annotated[int, Field(ge=1)] | str = 50_000
    """The most characters that Claude sees of one result of a tool that the worker calls. The output keeps it whole."""
    max_steps: Annotated[int, Field(ge=1)] | str = 10
    """The most requests to Claude. Reaching it without an answer fails the step."""
    stream: bool | str = True
    """Show the text as it arrives, and keep its pieces in `events`."""
    include_raw: bool | str = False
    """Keep the API's last message in `raw`."""
    account: Text | None = None
    """The name of one of `accounts`; by default the Anthropic SDK's environment variables."""
    api_key: Text | None = None
    """A key for this step, in place of the account's."""

    @property
    def is_batched(self) -> bool:
        return getattr(self, "via", None) == "batch"

    @model_validator(mode="after")
    def _fits_a_batch(self) -> Self:
        if not self.is_batched:
            return self
        if self.for_each is None:
            raise ValueError("`via: batch` is for a table of prompts, so it needs `for_each`")
        for name in ("repeat", "rows_per_call"):
            if getattr(self, name):
                raise ValueError(f"`via: batch` cannot be used with `{name}`")
        for text in (self.account or "", self.api_key or ""):
            if uses_data(text) and any(name == "row" for name, _ in template(text).reads):
                raise ValueError("a message batch belongs to one account, so `account` and `api_key` cannot read `row`")
        return self

    def activity_name(self) -> str:
        return MESSAGE_BATCH if self.is_batched else self.activity

    def value(self, output: Any) -> Any:
        return output["text"]

    def with_value(self, output: Any, value: Any) -> Any:
        return {**output, "text": value}

    @property
    def request_timeout(self) -> float:
        return self.timeout or self.default_timeout

    def target(self) -> str:
        names = [each if isinstance(each, str) else each.inline_name for each in self.connections_used()]
        return f"{self.model or 'Claude'}{' with ' * bool(names)}{', '.join(names)}"

    def uses(self) -> list[Narrowed]:
        listed = [self.connections] if isinstance(self.connections, str) else self.connections
        return [each if isinstance(each, Narrowed) else Narrowed(connection=each) for each in listed]

    def connections_used(self) -> list[str | Connection]:
        return [each.connection for each in self.uses()]

    def part(self, name: str) -> Step:
        """`turn`, or a tool call: `mcp:NAME`, or `own:ID` for one of an agent's own."""
        kind = Turn if name == "turn" else ToolCall
        return kind(id=self.id, owner=self, retry=self.retry, timeout=self.timeout)


class Part(CallStep):
    """A piece of a conversation that runs as an activity of its own. No file can name one."""

    type: str = "part"
    owner: ClaudeStep

    def templates(self) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
        return self.owner.templates()

    def connections_used(self) -> list[str | Connection]:
        return self.owner.connections_used()


class Turn(Part):
    """One request to Claude."""

    activity = CLAUDE_TURN
    spends_tokens = True


class ToolCall(Part):
    """One call that Claude asked for."""

    activity = CLAUDE_TOOL

    tool: Step | None = None
    """One of the agent's own, if it is not an MCP server's."""

    def value(self, output: Any) -> Any:
        return self.tool.value(output) if self.tool else super().value(output)

    def with_value(self, output: Any, value: Any) -> Any:
        return self.tool.with_value(output, value) if self.tool else super().with_value(output, value)
