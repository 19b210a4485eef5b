"""The nodes that call something outside the chain."""

import shlex
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from chainstay.formats.foreign.code import Code, keyed, loose, output_of
from chainstay.formats.foreign.parts import Part, UnsupportedError
from chainstay.formats.foreign.rulego.message import Branch
from chainstay.formats.foreign.rulego.visit import Visit
from chainstay.formats.foreign.texts import Pieces, joined, json_template, plain, text_template, translated

MCP_CLIENTS = ("ai/mcpClient", "x/mcpClient")


def mcp_client(visit: Visit) -> list[Branch]:
    name, args = visit.setting("toolName"), visit.setting("args")
    if isinstance(args.value, dict):
        arguments = translated(args, lambda text: joined(visit.names.split(text)))
    else:
        arguments = translated(args.as_text(), lambda text: _arguments(visit, text))
    step = visit.add(
        "mcp_call",
        connection=connection(visit, visit.name, visit.setting("server")),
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


def connection(visit: Visit, name: str, server: Part, timeout: float = 0) -> str:
    address = server.required().strip()
    pieces = translated(server.holding(address), visit.names.split) or []
    if any(isinstance(piece, Code) and not piece.variable for piece in pieces):
        server.reject("a server is fixed when the chain loads. Use only ${vars.NAME} and ${global.NAME} here.")
    declare = partial(visit.chain.draft.connection, name, server.at, timeout=timeout)
    if address.lower().startswith(("http://", "https://")) or (address.startswith("${") and " " not in address):
        return declare(url=visit.template(server.holding(address)))
    splitter = shlex.shlex(address, posix=True)
    splitter.whitespace_split, splitter.escape, splitter.commenters = True, "", ""
    try:
        words = [visit.template(server.holding(word)) for word in splitter]
    except ValueError:
        server.reject("the command line has a quote that is never closed. Close it.")
        words = []
    return declare(command=words and words[0], args=words[1:])


def rest_call(visit: Visit) -> list[Branch]:
    visit.configuration.reject_any("enableProxy", "Set HTTPS_PROXY on the worker.")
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
