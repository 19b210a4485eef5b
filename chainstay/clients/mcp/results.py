"""Checks what a call returned. The call has run by then, so no failure here lets a write be sent again."""

import re
from typing import Any

from chainstay.clients.half_characters import without_half_characters
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.failures import AFTER_RUNNING, excerpt
from chainstay.clients.mcp.messages import Json
from chainstay.clients.rate_limits import delay, is_rate_limit
from chainstay.errors import NoAnswerError, UnprovenError
from chainstay.exact_json import parsed_or_text
from chainstay.json_schema.schema import Schema
from chainstay.json_values import as_text

_KNOWN = {"content", "structuredContent", "structured_content", "isError", "is_error", "resultType", "_meta"}
# A gateway built on the TypeScript SDK flags its own timeout, or the loss of its upstream, as the tool's error.
_RELAYED = re.compile(r"MCP error -32001\b|MCP error -32000: Connection closed")


def check_complete(endpoint: Endpoint, result: Json) -> None:
    task = result.get("task")
    started = isinstance(task, dict) and "taskId" in task and "content" not in result
    kind = "task" if started else result.get("resultType")
    if kind not in (None, "complete"):
        raise UnprovenError(
            "tool_error",
            f"{endpoint} answered with a result of the type {excerpt(str(kind))!r}, which Chainstay does not know.",
        )


def tool_result(result: Json) -> Json:
    """The result in the protocol's form: `content` is a list of blocks, and `isError` is a boolean."""
    content = result.get("content")
    structured = result.get("structuredContent", result.get("structured_content"))
    if content is None and structured is None:
        bare = {key: value for key, value in result.items() if key not in _KNOWN}
        structured = bare.get("toolResult", bare or None)
    blocks = [each for each in (content if isinstance(content, list) else [content]) if each is not None]
    flag = result.get("isError", result.get("is_error"))
    failed = bool(flag) and str(flag).lower() != "false"
    failed |= any(isinstance(each, dict) and each.get("type") == "error" for each in blocks)
    result = result | {"content": [_block(each) for each in blocks]}
    if structured is not None:
        result["structuredContent"] = structured
    if failed or flag is not None:
        result["isError"] = failed
    return result


def resource_result(result: Json) -> Json:
    """A resource's text may be JSON, which is parsed in its turn."""
    contents = result.get("contents")
    for each in contents if isinstance(contents, list) else ():
        if isinstance(each, dict) and isinstance(each.get("text"), str):
            each["text"] = without_half_characters(each["text"])
    return result


def check_flagged(name: str, result: Json, *, read_only: bool) -> None:
    """Raises where `isError` is not the tool's plain refusal."""
    said = text_of(result) or as_text(result.get("structuredContent"))
    message = f"{name} failed: {excerpt(said)}"
    data = [result.get("_meta"), result.get("structuredContent")]
    if read_only and is_rate_limit(said, data=data):
        raise NoAnswerError("rate_limited", message, retry_after=delay(said, data))
    if not read_only and (AFTER_RUNNING.search(said[:300]) or _RELAYED.search(said[:300])):
        raise UnprovenError("tool_error", message)


def output_problems(schema: Schema, result: Json) -> list[str]:
    """A server that declares an output schema may still give its output only as text."""
    structured = result.get("structuredContent")
    return schema.problems(parsed_or_text(text_of(result)) if structured is None else structured)


def text_of(result: Json) -> str:
    return "\n".join(block["text"] for block in result["content"] if block["type"] == "text")


def _block(block: Any) -> Json:
    fields: Json = block if isinstance(block, dict) and ("type" in block or "text" in block) else {"text": block}
    if fields.get("type") not in (None, "text", "error"):
        return fields
    return fields | {"type": "text", "text": without_half_characters(as_text(fields.get("text")))}
