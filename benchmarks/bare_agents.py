"""The agents of `agents`, on the Anthropic and MCP SDKs alone, with nothing durable and nothing checked.

Each line of standard input is a number of rows. It answers with how many succeeded.
"""

import sys
from functools import partial

import uvloop
from anthropic import AsyncAnthropic, DefaultAioHttpClient
from mcp import Client

from benchmarks.jobs import Job, in_lanes
from chainstay.clients.claude.models import resolve_model


async def agent(claude, server, tools, _, message):
    messages = [{"role": "user", "content": f"Look up {message}."}]
    while True:
        request = {"model": resolve_model(None)[0], "max_tokens": 4096, "tools": tools, "messages": messages}
        async with claude.messages.stream(**request) as stream:
            reply = await stream.get_final_message()
        if reply.stop_reason != "tool_use":
            return reply.content[-1].text
        call = reply.content[-1]
        said = (await server.call_tool(call.name, call.input)).content[0].text
        result = {"type": "tool_result", "tool_use_id": call.id, "content": said}
        messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


async def main(url):
    async with AsyncAnthropic(http_client=DefaultAioHttpClient()) as claude, Client(url) as server:
        tools = [{"name": each.name, "input_schema": each.input_schema} for each in (await server.list_tools()).tools]
        for line in sys.stdin:
            answers = await in_lanes(partial(agent, claude, server, tools), Job(["agent"], int(line)))
            print(answers.count("Found."), flush=True)


uvloop.run(main(sys.argv[1]))
