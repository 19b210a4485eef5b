"""The nodes that call something outside the chain."""

import shlex
from contextlib import suppress
from dataclasses import replace
from typing import Any

from chainstay.formats.foreign.code import Code, constant, keyed, listed, loose, output_of
from chainstay.formats.foreign.parts import Part, UnsupportedError
from chainstay.formats.foreign.rulego.message import Branch
from chainstay.formats.foreign.rulego.visit import Visit
from chainstay.formats.foreign.texts import Pieces, joined, json_template, plain, spliced, text_template, translated

MCP_CLIENTS = ("ai/mcpClient", "x/mcpClient")


def mcp_client(visit: Visit) -> list[Branch]:
    name, args = visit.setting("toolName"), visit.setting("args")
    if isinstance(args.value, dict):
        arguments = translated(args, lambda text: joined(visit.names.split(text)))
    else:
        arguments = translated(Part(args.text(), args.at), lambda text: _arguments(visit, text))
    step = visit.add(
        "mcp_call",
        connection=_connection(visit, visit.name, visit.setting("server")),
        tool=visit.template(name) if name else visit.message.metadata.key("mcpToolName").template(),
        arguments=arguments,
    )
    return visit.success(replace(visit.message, data=output_of(step).pipe("tool_text")))


def _arguments(visit: Visit, text: str) -> Any:
    pieces = visit.names.split(text.strip())
    match pieces:
        case []:
            return _object_in(visit.message.data)
        case [Code(variable=False) as only]:
            return _object_in(only.pipe("string"))
        case [str(start), *_] if start.startswith("{"):
            try:
                return _json(pieces)
            except ValueError as error:
                raise UnsupportedError(f"this starts like a JSON object but is not one: {error}. Correct it.") from None
    return {"message": text_template(pieces)}


def _json(pieces: Pieces) -> Any:
    return json_template(
        pieces, text_template, lambda code: (code if code.variable else code.pipe("parsed")).template()
    )


def _object_in(text: Code) -> str:
    parsed = text.pipe("parsed")
    return loose(f"{parsed} if {parsed} is mapping else {keyed({'message': text})} if {text:o} else {{}}").template()


def _connection(visit: Visit, name: str, server: Part) -> str:
    address = server.required().strip()
    if any(isinstance(piece, Code) and not piece.variable for piece in visit.names.split(address)):
        raise server.refuse("a server is fixed when the chain loads. Use only ${vars.NAME} and ${global.NAME} here.")
    if address.lower().startswith(("http://", "https://")) or (address.startswith("${") and " " not in address):
        return visit.chain.draft.connection(name, server.at, url=visit.template(Part(address, server.at)))
    words = shlex.shlex(address, posix=True)
    words.whitespace_split, words.escape, words.commenters = True, "", ""
    try:
        command, *args = (visit.template(Part(word, server.at)) for word in words)
    except ValueError:
        raise server.refuse("the command line has a quote that is never closed. Close it.") from None
    return visit.chain.draft.connection(name, server.at, command=command, args=args)


def agent(visit: Visit) -> list[Branch]:
    draft, message = visit.chain.draft, visit.message
    connections = [used for tool in visit.setting("tools").items() for used in _provided(visit, tool)]
    configured = [
        keyed(
            {"role": constant(each["role"].text("user")), "content": spliced(visit.names.split(each["content"].text()))}
        )
        for each in visit.setting("messages").items()
    ]
    prompt = message.msg.key("messages", optional=True).otherwise(listed(configured) if configured else message.data)
    parameters = visit.setting("params")
    if parameters.labelled("temperature", "topP"):
        draft.note("`temperature` and `topP` have no native form: Claude's own sampling is used.")
    step = visit.add(
        "agent",
        model=draft.claude_model(visit.setting("model")),
        system=visit.template(visit.setting("systemPrompt")) or None,
        prompt=prompt.template(),
        connections=connections or None,
        max_steps=visit.setting("maxStep").number() or 50,
        max_tokens=parameters["maxTokens"].number() or None,
    )
    return visit.success(replace(message, data=output_of(step).key("text"), data_type=constant("TEXT")))


def _provided(visit: Visit, tool: Part) -> list[Any]:
    """The agent's `connections` that one entry of its `tools` stands for."""
    if tool["type"].required() != "mcp":
        raise tool["type"].refuse(
            f"the tool type {tool['type'].text()!r} is not supported, only `mcp`. Remove it, `convert` the file and "
            "add it to the agent's own `tools`."
        )
    server, wanted = tool["config"]["server"], _names(tool["config"]["tools"])
    offers = [(f"{visit.name}_tools", server, list[str]())]
    if server.required() == "self":
        clients = {name: node for name, node in visit.chain.nodes.items() if node["type"].value in MCP_CLIENTS}
        settings = {name: visit.chain.configuration(node) for name, node in clients.items()}
        offers = [
            (name, each.labelled("server"), _names(each.labelled("toolFilter"))) for name, each in settings.items()
        ]
    used: dict[str, list[str]] = {}
    for name, address, offered in offers:
        tools = [each for each in offered if each in wanted] if offered and wanted else offered or wanted
        if tools or not offered:
            used.setdefault(_connection(visit, name, address), []).extend(tools or ["*"])
    if not used:
        raise server.refuse(
            "no ai/mcpClient node in this chain provides these tools. Add one, or add them to its `toolFilter`."
        )
    return [name if "*" in tools else {"connection": name, "tools": sorted(set(tools))} for name, tools in used.items()]


def _names(written: Part) -> list[str]:
    """Tool names; none means all."""
    names = [each.required() for each in written.items()]
    return [] if "*" in names else names


def rest_call(visit: Visit) -> list[Branch]:
    if visit.setting("enableProxy").flag():
        raise visit.setting("enableProxy").refuse("a node's own proxy is not supported. Set HTTPS_PROXY on the worker.")
    if visit.setting("insecureSkipVerify").flag():
        visit.chain.draft.note("`insecureSkipVerify` has no native form: certificates are always checked.")
    url, body = visit.setting("restEndpointUrlPattern"), visit.setting("body")
    url.required()
    method = visit.setting("requestMethod").text("POST").upper()
    headers = {name: visit.template(value) for name, value in visit.setting("headers").fields().items()}
    content = None
    if not visit.setting("withoutRequestBody").flag() and (body or method not in ("GET", "HEAD")):
        content = translated(body, lambda text: _body(visit, text)) if body else visit.message.data.template()
        if "content-type" not in map(str.lower, headers):
            headers["Content-Type"] = "application/json"
    timeout = visit.setting("readTimeoutMs").number()
    step = visit.add(
        "http",
        method=plain(method),
        url=visit.template(url),
        headers=headers or None,
        body=content,
        timeout=2 if timeout is None else timeout / 1000 or None,
    )
    status = output_of(step).key("status").pipe("string")
    message = visit.message.with_metadata(keyed({"status": status, "statusCode": status}))
    return visit.success(replace(message, data=output_of(step).key("body").pipe("string")))


def _body(visit: Visit, text: str) -> Any:
    pieces = visit.names.split(text)
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError):
            return _json(pieces)
    return text_template(pieces)


def delay(visit: Visit) -> list[Branch]:
    milliseconds = visit.setting("delayMs")
    written = milliseconds or visit.setting("periodInSecondsPattern", "periodInSeconds") or milliseconds
    if "${" not in written.required():
        written.number()
    visit.add("wait", duration=visit.template(written).strip() + ("ms" if milliseconds else "s"))
    return visit.success()
