"""Presents MCP servers, tools and results in the forms that Claude's API accepts."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from chainstay.clients.claude.names import fingerprinted, is_plain, readable
from chainstay.clients.claude.reply import Json
from chainstay.clients.claude.tool_schemas import api_schema, original_arguments
from chainstay.exact_json import encode, parsed_or_text
from chainstay.json_values import as_text

__all__ = [
    "ConnectorServer",
    "api_names",
    "api_schema",
    "connector_fields",
    "error_result",
    "original_arguments",
    "output_result",
    "tool_result",
]

_HALF_CHARACTER = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ConnectorServer:
    name: str
    url: str
    token: str | None = field(default=None, repr=False)
    enabled: bool = True
    allowed_tools: Sequence[str] = ()


def connector_fields(servers: Sequence[ConnectorServer]) -> Json:
    """The `mcp_servers` and `tools` of a request in which Anthropic calls the servers. No allow-list means all."""
    entries, toolsets = [], []
    for server in servers:
        token = {"authorization_token": server.token} if server.token else {}
        entries.append({"type": "url", "name": server.name, "url": server.url, **token})
        toolset: Json = {"type": "mcp_toolset", "mcp_server_name": server.name}
        if not server.enabled:
            toolset["default_config"] = {"enabled": False}
        elif server.allowed_tools and "*" not in server.allowed_tools:
            toolset["default_config"] = {"enabled": False}
            toolset["configs"] = {tool: {"enabled": True} for tool in server.allowed_tools}
        toolsets.append(toolset)
    return {"mcp_servers": entries, "tools": toolsets}


def api_names(tools: Iterable[tuple[str, str]]) -> dict[str, tuple[str, str]]:
    """Each (server, tool) under a name of its own that the API accepts, whatever order they come in.

    A tool keeps its name where it can, and gains its server's where two servers have one like it.
    """
    left = sorted(set(tools))
    named: dict[str, tuple[str, str]] = {}
    servers_with = Counter(tool for _, tool in left)
    proposals: tuple[Callable[[str, str], str], ...] = (
        lambda server, tool: tool,
        lambda server, tool: readable(tool) if servers_with[tool] == 1 else "",
        lambda server, tool: f"{readable(server)}__{readable(tool)}",
    )
    for propose in proposals:
        names = {pair: propose(*pair) for pair in left}
        uses = Counter([*named, *names.values()])
        named |= {name: pair for pair, name in names.items() if uses[name] == 1 and is_plain(name)}
        left = [pair for pair in left if named.get(names[pair]) != pair]
    for pair in left:
        name = fingerprinted(pair[1], pair)
        while name in named:
            name = fingerprinted(pair[1], (pair, name))
        named[name] = pair
    return dict(sorted(named.items(), key=lambda item: item[1]))


def output_result(call_id: str, output: Json) -> Json:
    """The `tool_result` block for the output of an MCP call, or of an agent's own tool."""
    value = output["body"] if "body" in output else output["result"]
    if "content" not in output:
        return tool_result(call_id, [{"type": "text", "text": as_text(value)}])
    return tool_result(call_id, output["content"], structured=None if isinstance(value, str) else value)


def error_result(call_id: str, message: str) -> Json:
    return tool_result(call_id, [{"type": "text", "text": message}], is_error=True)


def tool_result(tool_use_id: str, content: Iterable[Json], *, structured: Any = None, is_error: bool = False) -> Json:
    """The whole `tool_result` block for an MCP result, given its `content` blocks as they are written on the wire.

    `fit_results` makes it one that can be sent.
    """
    content = list(content)
    # The API takes only text in an error, and refuses text that is blank.
    blocks = [block for each in content for block in _blocks(each, images=not is_error)]
    blocks = [block for block in blocks if block["type"] != "text" or block["text"].strip()]
    if structured is not None and not any(_repeats(each, structured) for each in content):
        blocks.append(_text(encode(structured)))
    blocks = blocks or [_text("[The tool returned nothing.]")]
    return {"type": "tool_result", "tool_use_id": tool_use_id, "content": blocks, "is_error": is_error}


def _repeats(block: Json, structured: Any) -> bool:
    """Whether a text block says what the structured content says, as servers usually arrange."""
    text = block.get("text")
    if not isinstance(text, str):
        return False
    said = (text, parsed_or_text(text))
    wrapped = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    return any(value in said for value in (structured, *wrapped))


def _blocks(block: Json, *, images: bool) -> list[Json]:
    match block:
        case {"type": "text", "text": str(text)}:
            return [_text(text)]
        case {"type": "image" | "audio" as kind, "data": str(data)}:
            return [_binary(kind, block.get("mimeType"), data, images=images)]
        case {"type": "resource", "resource": {"text": str(text)} as resource}:
            return [_text(f"[Resource {resource.get('uri')}]\n{text}")]
        case {"type": "resource", "resource": {"blob": str(data)} as resource}:
            shown = _binary("file", resource.get("mimeType"), data, images=images)
            return [_text(f"[Resource {resource.get('uri')}]"), shown]
    rest = encode({key: value for key, value in block.items() if key != "type" and value})
    kind = "Link to a resource" if block.get("type") == "resource_link" else f"Content of type {block.get('type')}"
    return [_text(f"[{kind}: {rest}]")]


def _binary(kind: str, media_type: object, data: str, *, images: bool) -> Json:
    media_type = str(media_type or "of unknown type").lower()
    if images and (kind == "image" or media_type.startswith("image/")):
        return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}
    size = len(data.rstrip("=")) * 3 // 4
    return _text(f"[The tool returned {kind} content ({media_type}, {size} bytes) that cannot be shown here.]")


def _text(text: str) -> Json:
    return {"type": "text", "text": _HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)}
