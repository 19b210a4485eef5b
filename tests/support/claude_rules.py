"""The documented rules of the Messages API, which the stand-in in claude_server.py holds every request to."""

import base64
import hashlib
import json
import re
from io import BytesIO

import jsonschema_rs
from PIL import Image

VERSION = "2026-10-21"
CONNECTOR_BETAS = {"mcp-client-2025-11-20", "mcp-client-2026-09-15", "mcp-client-2026-11-21"}
VERSIONS = {
    "opus": ["5-6", "5-5", "5", "4-8", "4-7", "4-6", "4-5"],
    "sonnet": ["5-6", "5-5", "5", "4-6"],
    "haiku": ["5-5", "4-5"],
    "fable": ["5-2", "5-1", "5"],
    "mythos": ["5-2", "5-1", "5"],
}
MODELS = {f"claude-{family}-{version}" for family, versions in VERSIONS.items() for version in versions}
FIELDS = {"model", "max_tokens", "messages", "system", "stream", "tools", "tool_choice", "mcp_servers", "thinking"}
FIELDS |= {"output_config", "cache_control", "stop_sequences", "metadata", "service_tier"}
BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "minLength", "maxLength"}
BOUNDS |= {"maxItems", "uniqueItems", "minProperties", "maxProperties", "oneOf", "not"}
IMAGE_TYPES = {"image/jpeg", "image/png", "image/gif", "image/webp"}
EFFORTS = {"low", "medium", "high", "xhigh", "max"}


class Rejected(Exception):
    def __init__(self, message, status=400):
        super().__init__(message)
        self.status = status


def need(condition, message, status=400):
    if not condition:
        raise Rejected(message, status)


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def transcript(messages):
    """(role, block) pairs. Like the API, this ignores how one role's blocks are split into messages."""
    return [(message["role"], block) for message in messages for block in blocks_of(message["content"])]


def signature(body, before, thinking):
    """Binds a thought to the system prompt, the tools and every block before it. Cache marks may move."""

    def bare(block):
        return {key: value for key, value in block.items() if key != "cache_control"}

    bound = [[bare(each) for each in blocks_of(body.get(part) or [])] for part in ("system", "tools")]
    bound += [[(role, bare(block)) for role, block in before], thinking]
    return hashlib.sha256(json.dumps(bound, sort_keys=True, default=str).encode()).hexdigest()


def check_request(headers, body, *, api_key, models, paused, thought_before, window=None):
    need(headers.get("authorization") == f"Bearer {api_key}", "invalid bearer token", 401)
    need(headers.get("anthropic-version") == VERSION, f"anthropic-version: must be {VERSION}")
    for name in body:
        need(name in FIELDS, f"{name}: Extra inputs are not permitted")
    need(body.get("model") in MODELS | set(models), f"model: {body.get('model')}", 404)
    need(type(body.get("max_tokens")) is int and body["max_tokens"] > 0, "max_tokens: must be a positive integer")
    need(body.get("thinking", {}).get("type", "adaptive") == "adaptive", "thinking.type: not supported by this model")
    forced = body.get("tool_choice", {}).get("type") in ("any", "tool")
    need(not forced, "tool_choice: forced tool use is not supported by this model")
    need(isinstance(body.get("system", ""), str | list), "system: must be text or a list of blocks")
    _check_messages(body, paused, thought_before)
    check_size(body, window)
    need(body.get("output_config", {}).keys() <= {"format", "effort"}, "output_config: Extra inputs are not permitted")
    need(body.get("output_config", {}).get("effort", "high") in EFFORTS, "output_config.effort: not a known level")
    marked = [body, *body.get("tools", []), *blocks_of(body.get("system", []))]
    marked += [block for _, block in transcript(body["messages"])]
    need(sum("cache_control" in each for each in marked) <= 4, "A maximum of 4 blocks may have cache_control")
    _check_tools([tool for tool in body.get("tools", []) if tool.get("type") != "mcp_toolset"])
    _check_connector(headers, body)
    if output := body.get("output_config", {}).get("format"):
        need(output.get("type") == "json_schema", "output_config.format.type: must be json_schema")
        check_strict_schema(output.get("schema"))


def leaves(body):
    for _, block in transcript(body["messages"]):
        yield from blocks_of(block.get("content") or []) if block.get("type") == "tool_result" else [block]


def check_size(body, window=None):
    """The limits on a whole conversation. ASCII counts as a token for three characters, and other text as far more."""
    images = [block["source"] for block in leaves(body) if block["type"] == "image"]
    need(len(images) <= 100, f"too many images and documents: {len(images)} + 0 > 100")
    most = 2000 if len(images) > 20 else 8000
    tokens = 0
    for image in (_picture(source) for source in images if source["type"] == "base64"):
        need(max(image.size) <= most, f"At least one of the image dimensions exceed max allowed size: {most} pixels")
        tokens += min(image.width * image.height // 750, 4784)
    for text in (block["text"] for block in leaves(body) if block["type"] == "text"):
        plain = len(text.encode("ascii", "ignore"))
        tokens += plain // 3 + len(text.encode()) - plain
    window = window or (200_000 if body["model"].endswith("4-5") else 1_000_000)
    need(tokens <= window, f"prompt is too long: {tokens} tokens > {window} maximum")
    return tokens


def _picture(source):
    try:
        image = Image.open(BytesIO(base64.b64decode(source["data"], validate=True)))
        image.load()
    except (OSError, ValueError):
        raise Rejected("Could not process image") from None
    need(image.get_format_mimetype() == source["media_type"], "Image does not match the provided media type")
    return image


def _check_messages(body, paused, thought_before):
    messages = body.get("messages")
    need(messages and messages[0].get("role") == "user", "messages: the first message must be the user's")
    for index, message in enumerate(messages):
        need(message.keys() == {"role", "content"}, f"messages.{index}: takes only role and content")
        need(message["role"] in ("user", "assistant"), f"messages.{index}.role: must be user or assistant")
        need(message["content"], f"messages.{index}: content must not be empty")
    pairs = transcript(messages)
    role, last = pairs[-1]
    need(role == "user" or last in paused, "This model does not support assistant message prefill")
    unanswered, seen, signatures, previous = set(), set(), set(), None
    for index, (role, block) in enumerate(pairs):
        kind = block.get("type")
        check_block(block)
        if kind == "tool_result":
            need(role == "user" and block["tool_use_id"] in unanswered, "tool_result: no matching tool_use before it")
            unanswered.remove(block["tool_use_id"])
        elif role == "user" or previous == "user":
            need(not unanswered, f"tool_use ids were found without tool_result blocks right after: {unanswered}")
        if kind == "tool_use":
            need(role == "assistant" and block["id"] not in seen, "tool_use: ids must be unique, and the assistant's")
            need(isinstance(block.get("input"), dict), "tool_use.input: must be an object")
            thought = thought_before.get(block["id"])
            need(thought is None or thought in signatures, "thinking: the block before a tool_use was left out")
            unanswered.add(block["id"])
            seen.add(block["id"])
        if kind == "thinking":
            valid = block.get("signature") == signature(body, pairs[:index], block.get("thinking"))
            need(valid, "Invalid `signature` in `thinking` block: it, or what precedes it, was changed")
            signatures.add(block["signature"])
        previous = role
    need(not unanswered, f"tool_use ids were found without tool_result blocks right after: {unanswered}")


def check_block(block):
    if block.get("type") == "text":
        need(not re.search("[\ud800-\udfff]", block["text"]), "The request body is not valid JSON: no low surrogate")
        need(block["text"].strip(), "text content blocks must contain non-whitespace text")
        need(block.keys() <= {"type", "text", "citations", "cache_control"}, "text: Extra inputs are not permitted")
    elif block.get("type") == "image" and block["source"]["type"] == "base64":
        need(block["source"]["media_type"] in IMAGE_TYPES, "image.source.media_type: not supported")
        need(0 < len(block["source"]["data"]) <= 5 * 1024 * 1024, "image: must be between 1 byte and 5 MB")
    elif block.get("type") == "tool_result":
        kinds = {"text"} if block.get("is_error") else {"text", "image", "document"}
        for inner in blocks_of(block.get("content") or []):
            need(inner.get("type") in kinds, f"tool_result.content: must be one of {sorted(kinds)}")
            check_block(inner)


def _check_tools(tools):
    need(len({tool.get("name") for tool in tools}) == len(tools), "tools: Tool names must be unique")
    need(sum(bool(tool.get("strict")) for tool in tools) <= 20, "tools: at most 20 may be strict")
    for tool in tools:
        need(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", tool.get("name", "")), "tools.name: does not match the pattern")
        need(isinstance(tool.get("description", ""), str), "tools.description: must be text")
        check_input_schema(tool.get("input_schema"))
        if tool.get("strict"):
            check_strict_schema(tool["input_schema"])


def subschemas(schema):
    if isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in ("properties", "$defs", "definitions"):
                value = list(value.values())
            elif key not in ("items", "prefixItems", "additionalProperties", "anyOf", "allOf", "oneOf", "not"):
                continue
            for each in value if isinstance(value, list) else [value]:
                yield from subschemas(each)


def _target(schema, reference):
    need(reference == "#" or reference.startswith("#/"), f"schema: external $ref {reference}")
    for part in reference.split("/")[1:]:
        need(isinstance(schema, dict) and part in schema, f"schema: unresolved $ref {reference}")
        schema = schema[part]
    return schema


def _check_draft(schema):
    current = isinstance(schema, dict) and {key: value for key, value in schema.items() if key != "$schema"}
    need(current and jsonschema_rs.meta.is_valid(current), "schema: must be valid under JSON Schema draft 2020-12")


def check_input_schema(schema):
    _check_draft(schema)
    need(schema.get("type") == "object", "input_schema.type: must be object")
    need(not schema.keys() & {"oneOf", "anyOf", "allOf"}, "input_schema: no oneOf, allOf or anyOf at the top level")
    for node in subschemas(schema):
        _target(schema, node.get("$ref", "#"))
        for key in node.get("properties", {}):
            need(re.fullmatch(r"[a-zA-Z0-9_.-]{1,64}", key), f"input_schema: property key {key!r} is not allowed")


def check_strict_schema(schema):
    """The rules for structured output and for strict tools."""
    _check_draft(schema)
    counts = {"optional": 0, "unions": 0}

    def visit(start, trail):
        for node in subschemas({key: value for key, value in start.items() if key not in ("$defs", "definitions")}):
            need(not node.keys() & BOUNDS, f"schema: {sorted(node.keys() & BOUNDS)} is not supported")
            need(node.get("minItems", 0) <= 1, "schema: minItems above 1 is not supported")
            need(not {"anyOf", "type"} <= node.keys(), "schema: For 'anyOf', 'type' is not supported")
            need(node.keys() & {"type", "anyOf", "allOf", "enum", "const", "$ref"}, "schema: type is missing")
            need(node.get("enum") != [], "schema: Enum must be a non-empty array")
            literals = [*node.get("enum", ()), node.get("const")]
            need(not any(isinstance(each, dict | list) for each in literals), "schema: Enum has a complex type")
            counts["optional"] += len(node.get("properties", {}).keys() - set(node.get("required", ())))
            counts["unions"] += "anyOf" in node or isinstance(node.get("type"), list)
            if "object" in node.get("type", ""):
                need(node.get("additionalProperties") is False, "schema: additionalProperties must be false")
            if reference := node.get("$ref"):
                need(reference not in trail, "schema: recursion is not supported")
                visit(_target(schema, reference), {*trail, reference})

    visit(schema, {"#"})
    need(counts["optional"] <= 24, "Schemas contains too many optional parameters")
    need(counts["unions"] <= 16, "Schemas contains too many parameters with union types")


def _check_connector(headers, body):
    servers = body.get("mcp_servers", [])
    toolsets = [tool.get("mcp_server_name") for tool in body.get("tools", []) if tool.get("type") == "mcp_toolset"]
    betas = set(headers.get("anthropic-beta", "").split(","))
    need(not ("mcp_servers" in body or toolsets) or betas & CONNECTOR_BETAS, "mcp_servers: needs the beta header")
    for server in servers:
        need(server.keys() <= {"type", "name", "url", "authorization_token"}, "mcp_servers: Extra inputs")
        need(server.get("type") == "url" and server.get("name"), "mcp_servers: each needs type url and a name")
        need(server.get("url", "").startswith("https://"), "mcp_servers.url: must start with https://")
    names = [server["name"] for server in servers]
    need(len(set(names)) == len(names), "mcp_servers: names must be unique")
    need(sorted(toolsets) == sorted(names), "mcp_servers: each must be named by exactly one mcp_toolset")
