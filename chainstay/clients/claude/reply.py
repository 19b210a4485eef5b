"""Claude's reply: put together from a stream, and refused unless it is whole."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from chainstay.errors import ChainstayError, NotRunError
from chainstay.exact_json import decode

Json = dict[str, Any]

# The name that Robomotion's MCP Message node gives these events, which its users' scripts look for.
TEXT_EVENT = "anthropic.BetaRawContentBlockDeltaEvent"
_COUNTERS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_WHOLE = ("end_turn", "stop_sequence", "tool_use", "pause_turn")
_NOT_WHOLE = {
    "max_tokens": "Claude's reply was cut off at its token limit. Raise `max_tokens`, or ask for less.",
    "model_context_window_exceeded": (
        "Claude's reply was cut off because the conversation filled the model's context window. "
        "Shorten the prompt, or use tools that return less."
    ),
    "refusal": "Claude refused the request. Reword the prompt.",
    "schema_enforcement_failed": "Claude could not fit its reply to the schema. Try again, or simplify the schema.",
}

Fault = Literal["schema", "image", "length"]


class RefusedError(ChainstayError):
    """The API refused a request for a `fault` that another form of the request may not have."""

    def __init__(self, error: ChainstayError, fault: Fault) -> None:
        super().__init__(error.code, error.message, details=error.details)
        self.fault = fault


@dataclass(frozen=True)
class Reply:
    """`message` is as the API sent it, so its `content` can go back as the assistant's turn.

    `events` holds, in order, each piece of streamed text and each finished tool block. It is empty without streaming.
    """

    message: Json
    events: list[Json]

    @property
    def text(self) -> str:
        return "".join(block["text"] for block in self.message["content"] if block["type"] == "text")

    @property
    def usage(self) -> dict[str, int]:
        usage = self.message.get("usage") or {}
        return {counter: usage.get(counter) or 0 for counter in _COUNTERS}

    @property
    def stop_reason(self) -> str:
        return self.message.get("stop_reason") or ""

    @property
    def connector_calls(self) -> list[str]:
        """The names of the tools that Anthropic's connector began to call."""
        return [block["name"] for block in self.message["content"] if block["type"] == "mcp_tool_use"]


class Assembly:
    """Gathers a reply, which can be read at any point to see how far it got.

    The SDK's own helper makes half of a tool's arguments look like all of them, so it is not used.
    """

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self.reply = Reply({"content": []}, [])
        self._on_text = on_text
        self._open: dict[int, tuple[Json, list[str]]] = {}
        self._garbled = False

    @property
    def started(self) -> bool:
        return self.reply.message != {"content": []}

    def add(self, event: Json) -> None:
        message = self.reply.message
        match event.get("type"):
            case "message_start":
                message.update(event["message"])
            case "content_block_start":
                block = event["content_block"]
                message["content"].append(block)
                self._open[event["index"]] = block, []
                if block["type"] == "text":
                    self._say(block["text"])
            case "content_block_delta":
                self._extend(*self._open[event["index"]], event["delta"])
            case "content_block_stop":
                block, fragments = self._open.pop(event["index"])
                self._close(block, "".join(fragments), incomplete=bool(event.get("incomplete")))
            case "message_delta":
                message.update(event["delta"])
                totals = {name: count for name, count in (event.get("usage") or {}).items() if count is not None}
                message["usage"] = (message.get("usage") or {}) | totals

    def whole(self) -> Reply:
        """The reply, once it has a stop reason. Raises if it was truncated or refused."""
        reply = self.reply
        if reply.stop_reason not in _WHOLE:
            problem = _NOT_WHOLE.get(reply.stop_reason, f"Claude stopped early ({reply.stop_reason}). Try again.")
        elif self._garbled or self._open:
            problem = "Part of Claude's reply was unfinished, so none of it was used. Try again."
        else:
            return reply
        if category := (reply.message.get("stop_details") or {}).get("category"):
            problem += f" The category given was {category}."
        if reply.connector_calls:
            problem += f" These tools may have run already: {', '.join(dict.fromkeys(reply.connector_calls))}."
        ran = {"tools": reply.connector_calls} if reply.connector_calls else {}
        details = {"usage": reply.usage, "stop_reason": reply.stop_reason, **ran}
        # Anthropic's advice for this stop reason is to send the request again.
        may_pass = reply.stop_reason == "schema_enforcement_failed" and not reply.connector_calls
        raise (NotRunError if may_pass else ChainstayError)("model_error", problem, details=details)

    def _extend(self, block: Json, fragments: list[str], delta: Json) -> None:
        match delta["type"]:
            case "text_delta":
                block["text"] += delta["text"]
                self._say(delta["text"])
            case "thinking_delta":
                block["thinking"] += delta["thinking"]
            case "signature_delta":
                block["signature"] = delta["signature"]
            case "input_json_delta":
                fragments.append(delta["partial_json"])
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or []), delta["citation"]]

    def _close(self, block: Json, arguments: str, *, incomplete: bool) -> None:
        try:
            if arguments:
                block["input"] = decode(arguments)
        except (ValueError, RecursionError):
            incomplete = True
        if incomplete:
            self._garbled = True
        elif block["type"].endswith(("tool_use", "tool_result")):
            self.reply.events.append(block)

    def _say(self, text: str) -> None:
        if text:
            self.reply.events.append({"type": TEXT_EVENT, "text": text})
            self._on_text(text)
