"""An MCP server on the SDK that writes each call to a ledger, and fails on request. `Ledger` in servers.py runs it."""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import mcp_types as types
from mcp.server.lowlevel import Server
from mcp.server.runner import serve_loop
from mcp.server.sse import SseServerTransport
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

READ, WRITE, IDEMPOTENT = {"readOnlyHint": True}, {"readOnlyHint": False}, {"idempotentHint": True}
# Name: hints, and arguments by type, optional if they end in "?". Unless `run` says otherwise, a tool returns its
# arguments as structured content.
TOOLS = {
    "echo": (READ, {"text": "string"}),
    "get": (READ, {"id": "integer"}),
    "inspect": (READ, {"tags?": "array", "n?": "integer", "zip?": "string", "q?": "object", "note?": "string"}),
    "slow": (READ, {"seconds": "number", "id?": "integer"}),
    "big": (READ, {"size": "integer"}),
    "list_items": (READ, {"cursor?": "string"}),
    "fail": (READ, {"message": "string"}),
    "progress": (READ, {"steps": "integer", "seconds?": "number"}),
    "blocks": (READ, {}),
    "environment": (READ, {}),
    "create": (WRITE, {"id": "integer", "note?": "string"}),
    "slow_create": (WRITE, {"id": "integer", "seconds": "number"}),
    "put": (IDEMPOTENT, {"id": "integer", "value?": "string"}),
    "governed": (READ | {"cesteral": {"kind": "write"}}, {"id": "integer"}),
    "count": (WRITE, {}),
    "ask": (WRITE, {"id?": "integer"}),
    "spawn": (WRITE, {}),
    "was_created": (READ, {"id": "integer"}),
    "create_many": (WRITE, {"ids": "array", "answer?": "object"}),
}
PAGE = 10
QUESTION = {
    "type": "object",
    "properties": {"region": {"type": "string", "enum": ["eu", "us"]}, "tier": {"type": "string", "default": "basic"}},
    "required": ["region"],
}

parser = argparse.ArgumentParser()
parser.add_argument("directory", type=Path)
parser.add_argument("transport", choices=["stdio", "streamable_http", "sse"])
parser.add_argument("--handshake", action="store_true")
parser.add_argument("--json", action="store_true")
parser.add_argument("--token")
options = parser.parse_args()
ledger = os.open(options.directory / "ledger.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
real_stdout = os.dup(1) if options.transport == "stdio" else None
counts = Counter()
running = set()


def record(event, **fields):
    os.write(ledger, json.dumps({"event": event, "pid": os.getpid(), "time": time.time(), **fields}).encode() + b"\n")


def was_created(number):
    """By the ledger, which outlasts this process and is shared with others."""
    lines = (options.directory / "ledger.jsonl").read_bytes().splitlines()
    calls = (json.loads(line) for line in lines if b"%d" % number in line and b"create" in line)
    made = (each["arguments"] for each in calls if each["event"] == "call" and each["tool"] != "was_created")
    return any(number in each.get("ids", [each.get("id")]) for each in made)


def faults(kind):
    path = options.directory / "faults.json"
    return [each for each in json.loads(path.read_text()) if kind in each] if path.exists() else []


def take_fault(kind, name, arguments):
    for fault in faults(kind):
        if fault.get("tool", name) == name and fault.get("where", {}).items() <= arguments.items():
            if "times" not in fault:
                return fault
            for use in range(fault["times"]):  # Counted in files, which outlast a process.
                if not (used := options.directory / f"used-{fault['key']}-{use}").exists():
                    used.touch()
                    return fault
    return None


def listing():
    tools = TOOLS | {fault["add_tool"]: (READ, {"text?": "string"}) for fault in faults("add_tool")}
    renames = {fault["tool"]: fault["rename"] for fault in faults("rename")}
    for name, (hints, arguments) in tools.items():
        named = {key: renames.get(name, {}).get(key.rstrip("?"), key.rstrip("?")) for key in arguments}
        schema = {
            "type": "object",
            "properties": {named[key]: {"type": kind} for key, kind in arguments.items()},
            "required": [named[key] for key in arguments if not key.endswith("?")],
            "additionalProperties": False,
        }
        yield {"name": name, "description": f"The {name} tool.", "inputSchema": schema, "annotations": hints}


async def list_tools(ctx, params):
    start, tools = int(params.cursor or 0) if params else 0, list(listing())
    record("list", start=start)
    more = {"nextCursor": str(start + PAGE)} if start + PAGE < len(tools) else {}
    return types.ListToolsResult.model_validate({"tools": tools[start : start + PAGE], **more})


async def keep_annotations(ctx, call_next):
    """The SDK's types drop annotations that they do not know."""
    result = await call_next(ctx)
    for tool in result["tools"] if ctx.method == "tools/list" else ():
        tool["annotations"] = TOOLS.get(tool["name"], (READ,))[0]
    return result


def text(value, **fields):
    return types.CallToolResult(content=[types.TextContent(text=value)], **fields)


def data(value):
    return text(json.dumps(value), structured_content=value)


async def ask(ctx, params, arguments):
    message = f"Which region for {arguments['id']}?" if "id" in arguments else "Which region?"
    if ctx.protocol_version < "2026":
        try:
            answer = await ctx.session.elicit_form(message, QUESTION, related_request_id=ctx.request_id)
        except MCPError:
            record("cancelled", tool="ask", arguments=arguments)
            raise
    elif params.request_state != "asked":
        request = types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=QUESTION))
        return types.InputRequiredResult(input_requests={"where": request}, request_state="asked")
    else:
        answer = params.input_responses["where"]
    return data({"action": answer.action, **arguments, **(answer.content or {})})


async def run(ctx, params, arguments, session):
    match params.name:
        case "echo":
            return text(arguments["text"])
        case "get":
            return data({"name": f"item {arguments.get('id')}", **arguments})
        case "slow" | "slow_create":
            await asyncio.sleep(arguments["seconds"])
        case "big":
            return text("x" * arguments["size"])
        case "list_items":
            start = int(arguments.get("cursor") or 0)
            items = [{"id": number} for number in range(start, start + 3)]
            return data({"items": items, "next_cursor": str(start + 3) if start < 6 else None})
        case "fail":
            return text(arguments["message"], is_error=True)
        case "progress":
            for step in range(1, arguments["steps"] + 1):
                await ctx.session.report_progress(step, arguments["steps"], f"step {step}")
                await asyncio.sleep(arguments.get("seconds", 0.02))
        case "blocks":
            image = types.ImageContent(data="aGk=", mime_type="image/png")
            link = types.ResourceLink(name="note", uri="ledger://note")
            return types.CallToolResult(content=[types.TextContent(text="hi"), image, link])
        case "environment":
            return data(dict(os.environ))
        case "count":
            counts[session] += 1
            return data({"count": counts[session]})
        case "was_created":
            return data({"exists": was_created(arguments["id"])})
        case "create_many":
            return data(arguments.get("answer") or {"made": [{"record": f"r{each}"} for each in arguments["ids"]]})
        case "ask":
            return await ask(ctx, params, arguments)
        case "spawn":  # Two grandchildren that ignore SIGTERM, one of them outside the process group.
            stubborn = ["sh", "-c", "trap '' TERM; exec sleep 60"]
            return data({"pids": [subprocess.Popen(stubborn, start_new_session=away).pid for away in (False, True)]})
        case name if name not in (tool["name"] for tool in listing()):
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {name}")
    return data(arguments)


async def call_tool(ctx, params):
    name, arguments, request = params.name, ctx.params.get("arguments") or {}, ctx.request
    session = request and (request.headers.get("mcp-session-id") or request.query_params.get("session_id"))
    call = {"tool": name, "arguments": arguments, "meta": ctx.params.get("_meta"), "session": session}
    if fault := take_fault("refuse", name, arguments):
        record("refused", **call)
        return text(fault["refuse"], is_error=fault.get("flagged", True))
    running.add(mark := object())
    record("call", **call, in_flight=len(running), port=request and request.client.port)
    try:
        if take_fault("exit", name, arguments):
            os._exit(1)
        if hold := take_fault("hold", name, arguments):
            while hold in faults("hold"):
                await asyncio.sleep(0.02)
        if real_stdout and take_fault("garble", name, arguments):
            os.write(real_stdout, b'{"jsonrpc": "2.0", "id": %d, "result": {"content\n' % ctx.request_id)
            await asyncio.sleep(60)
        if fault := take_fault("rpc_error", name, arguments):
            raise MCPError(fault["rpc_error"], fault.get("message", "refused"))
        if fault := take_fault("error", name, arguments):
            return text(fault["error"], is_error=True)
        return await run(ctx, params, arguments, session)
    except asyncio.CancelledError:
        record("cancelled", **call)
        raise
    finally:
        running.discard(mark)


async def read_resource(ctx, params):
    return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text=f"text of {params.uri}")])


async def get_prompt(ctx, params):
    content = types.TextContent(text=f"{params.name} {json.dumps(params.arguments)}")
    return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=content)])


server = Server(
    "ledger",
    on_list_tools=list_tools,
    on_call_tool=call_tool,
    on_read_resource=read_resource,
    on_get_prompt=get_prompt,
    get_tool_input_schema=lambda name: None,
)
server.middleware.append(keep_annotations)


async def serve(streams):
    if options.handshake:
        await serve_loop(server, *streams, lifespan_state={})
    else:
        await server.run(*streams, server.create_initialization_options())


async def serve_stdio():
    async with stdio_server() as streams:
        await serve(streams)


def sse_app():
    transport = SseServerTransport("/messages/")

    async def app(scope, receive, send):
        if scope.get("method") == "GET":
            async with transport.connect_sse(scope, receive, send) as streams:
                await serve(streams)
        elif scope["type"] == "http":
            await transport.handle_post_message(scope, receive, send)

    return app


def with_faults(app):
    from starlette.requests import Request
    from starlette.responses import Response

    def refusal(request, call):
        if options.token and request.headers.get("authorization") != f"Bearer {options.token}":
            return Response("bad token", 401)
        if options.handshake and request.headers.get("mcp-protocol-version", "") >= "2026":
            return Response("unsupported protocol version", 400)
        if call and (fault := take_fault("status", *call)):
            record("call" if fault.get("ran") else "refused", tool=call[0], arguments=call[1])
            headers = {"Retry-After": str(fault["retry_after"])} if "retry_after" in fault else {}
            return Response(fault.get("body", ""), fault["status"], headers)
        if call and take_fault("garble", *call):
            record("call", tool=call[0], arguments=call[1])
            return Response('{"jsonrpc": "2.0", "resu', media_type="application/json")
        return None

    async def faulty(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        request = Request(scope, receive)
        body = await request.body()
        message = json.loads(body or "{}")
        params = message.get("params")
        call = message.get("method") == "tools/call" and (params["name"], params.get("arguments") or {})
        if response := refusal(request, call):
            return await response(scope, receive, send)
        unread = [{"type": "http.request", "body": body}]
        linger = call and take_fault("linger", *call)

        async def replay():
            return unread.pop() if unread else await receive()

        async def keep_open(event):
            await send(event | {"more_body": True})

        await app(scope, replay, keep_open if linger else send)
        return await asyncio.sleep(300) if linger else None

    return faulty


record("start")
print("ledger server starting", file=sys.stderr)
if options.transport == "stdio":
    asyncio.run(serve_stdio())
else:
    import uvicorn

    if options.transport == "sse":
        inner = sse_app()
    else:
        inner = server.streamable_http_app(json_response=options.json, max_request_body_size=2**27)
    uvicorn.run(with_faults(inner), host="127.0.0.1", port=int(os.environ["PORT"]), log_level="warning")
