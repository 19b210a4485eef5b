"""Turns a prompt into messages, and a conversation's blocks into what a step gives."""

from collections.abc import Callable, Iterable
from itertools import groupby
from typing import Any

from chainstay.clients.claude.reply import TEXT_EVENT, Json
from chainstay.errors import ChainstayError
from chainstay.flow.blocks import text_value
from chainstay.json_values import as_text

_ROLES = ("user", "assistant", "system")
_PAYLOADS = {"text": "text", "image": "source", "document": "source"}


def opening_messages(prompt: Any, system: str) -> tuple[str, list[Json]]:
    """The system prompt and the messages. A list that is neither chat messages nor content blocks is data."""
    is_chat = _all(prompt, lambda item: item.get("role") in _ROLES and "content" in item)
    chat = prompt if is_chat else [{"role": "user", "content": prompt}]
    said = [(each["role"], content) for each in chat if (content := _content(each["content"]))]
    systems = [each if isinstance(each, str) else text_of(each) for role, each in said if role == "system"]
    messages = [{"role": role, "content": content} for role, content in said if role != "system"]
    if not messages:
        raise ChainstayError("invalid_input", "The prompt is empty. Write what Claude should do in `prompt`.")
    if messages[-1]["role"] != "user":
        raise ChainstayError("invalid_input", "The prompt's last message is not the user's. End it with one that is.")
    return "\n\n".join(each for each in (system, *systems) if each.strip()), messages


def sendable(blocks: Iterable[Json]) -> list[Json]:
    """The API refuses blank text, even where Claude wrote it."""
    return [block for block in blocks if block["type"] != "text" or block["text"].strip()]


def text_of(blocks: Iterable[Json]) -> str:
    """All the text. Where a tool call came between two pieces, they do not run together."""
    text, apart = "", False
    for block in blocks:
        if block["type"] == "text" and block["text"]:
            touching = apart and text[-1:].strip() and block["text"][0].strip()
            text += "\n\n" * bool(touching) + block["text"]
            apart = False
        apart = apart or block["type"].endswith("tool_use")
    return text


def calls_of(blocks: list[Json], names: dict[str, tuple[str | None, str]]) -> list[Json]:
    """Each tool call with its result. `names` gives the server and tool behind a name that Claude saw."""
    results = {block["tool_use_id"]: block for block in blocks if block["type"].endswith("tool_result")}
    calls = []
    for block in blocks:
        if block["type"].endswith("tool_use"):
            server, name = names.get(block["name"], (block.get("server_name"), block["name"]))
            result = results.get(block["id"], {})
            content = result.get("content") or []
            texts = [content] if isinstance(content, str) else [each["text"] for each in content if "text" in each]
            outcome = {
                "result": text_value([{"type": "text", "text": text} for text in texts or [""]]),
                "is_error": bool(result.get("is_error")),
            }
            calls.append({"id": block["id"], "server": server, "name": name, "arguments": block["input"], **outcome})
    return calls


def whole_secrets(events: list[Json], redact: Callable[[str], str]) -> list[Json]:
    """Pieces of text that spell a credential between them become one piece, without it."""
    safe: list[Json] = []
    for is_text, group in groupby(events, lambda event: event["type"] == TEXT_EVENT):
        run = list(group)
        text = "".join(event["text"] for event in run) if is_text else ""
        safe += run if redact(text) == text else [{"type": TEXT_EVENT, "text": redact(text)}]
    return safe


def _content(value: Any) -> str | list[Json]:
    if _all(value, lambda item: _PAYLOADS.get(as_text(item.get("type"))) in item):
        return sendable(each | {"text": as_text(each["text"])} if each["type"] == "text" else each for each in value)
    text = "" if value == [] else as_text(value)
    return text if text.strip() else ""


def _all(value: Any, fits: Callable[[Json], bool]) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) and fits(item) for item in value)
