"""The nodes that prompt Claude, in every format that has one."""

import itertools
import json

import pytest

from tests.support.claude_script import by_turn, mcp_use, reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.foreign import TOOLS_EDGE, agent_flow, chain, node, rule, workflow

REMOTE = "https://tools.example/mcp"
SERVERS = [{"url": REMOTE, "name": "crm", "tool_configuration": {"enabled": True, "allowed_tools": ["get"]}}]
MESSAGE = {"type": "MCP Message", "Prompt": "Find {{ it }}", "MCP Servers": json.dumps(SERVERS)}
SERVER = {"url": REMOTE}


@pytest.fixture
def claude(ledger, monkeypatch):
    """It makes one call, with the connector if the request has one, and then answers."""

    def answer(request):
        if request.get("mcp_servers"):
            return reply(mcp_use("crm", "get", {"id": 1}), "Found.")
        name = next(tool["name"] for tool in request["tools"] if tool["name"].endswith("create"))
        return by_turn(reply(tool_use(name, {"id": 1})), "Saved.")(request)

    with FakeClaude(answer, routes={REMOTE: ledger.url}) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        yield server


def said(request):
    return json.dumps([request.get("system"), request["messages"]])


async def test_a_rulego_agent_uses_the_tools_that_a_client_node_provides(both, ledger, claude):
    tools = [{"type": "mcp", "config": {"server": "self", "tools": ["create", "echo"]}}]
    nodes = [
        rule("helper", "ai/agent", systemPrompt="Serve ${site}.", tools=tools, messages=[{"content": "Save ${data}"}]),
        rule("provider", "ai/mcpClient", server=ledger.url, toolFilter=["create", "get"]),
    ]
    run = both(chain(nodes))
    record = await run({"msg": "this", "metadata": {"site": "north"}})
    assert [(each["node"], each["data"]) for each in record.output] == [("helper", "Saved.")]
    assert len(claude.requests[0]["tools"]) == 1
    assert "Serve north." in said(claude.requests[0]) and "Save this" in said(claude.requests[0])
    await run({"msg": {"messages": [{"role": "user", "content": "From the chat"}]}})
    assert "From the chat" in said(claude.requests[-1]) and "Save {" not in said(claude.requests[-1])


async def test_another_vendors_model_is_replaced_only_on_request(idle_project, ledger, claude):
    tools = [{"type": "mcp", "config": {"server": ledger.url}}]
    agent = rule("helper", "ai/agent", model="gpt-4o", url="http://127.0.0.1:9/v1", key="their-key", tools=tools)
    async with idle_project.worker(model="claude-haiku-5-5"):
        record = await idle_project.run(agent, {"msg": "Save one"})
    assert (record.output[0]["data"], claude.requests[0]["model"]) == ("Saved.", "claude-haiku-5-5")
    assert "their-key" not in str(claude.headers)


async def test_a_heym_agent_gives_text(both, ledger, claude):
    servers = [{"transport": "streamable_http", "url": ledger.url, "label": "crm"}]
    nodes = [
        node("ask", "textInput"),
        node("helper", "agent", mcpConnections=servers),
        node("out", "output", message="$helper.text"),
    ]
    record = await both(workflow(nodes, "ask helper", "helper out"))({"text": "Save one"})
    assert record.output == {"out": {"result": "Saved."}}
    assert "Save one" in said(claude.requests[0]) and len(ledger.calls("create")) == 2


async def test_a_vibeflow_agent_follows_its_trigger(project, both, ledger, claude):
    edges = [TOOLS_EDGE, {"source": "hook", "target": "helper"}]
    server, hook = {"url": ledger.url, "authType": "none"}, {"id": "hook", "nodeType": "webhook"}
    record = await both(agent_flow(server, hook, edges=edges, instructions="Be brief."))({"topic": "tides"})
    assert record.output == {"content": "Saved."}
    assert "tides" in said(claude.requests[0]) and "Be brief." in said(claude.requests[0])
    limited = agent_flow(server, toolConfig={"maxSteps": 1}, inputMode="Expression", inputValue="On {{topic}}")
    assert (await project.run(limited, {"topic": "tides"})).status == "failed"
    assert "On tides" in said(claude.requests[-1])


async def test_a_lone_vibeflow_mcp_node_lists_its_tools(project, ledger):
    record = await project.run({"nodeType": "mcp", "label": "Private MCP", "url": ledger.url})
    assert "create" in [tool["name"] for tool in record.output["tools"]]


async def test_a_robomotion_node_is_read_by_its_labels(project, ledger, claude):
    options = {
        "MCP Servers": [{"url": REMOTE, "name": "crm"}],
        "max_tokens": "2000",
        "Stream Response": False,
        "Delay Before (sec)": 0.01,
        "MODEL": "Claude Opus 4.6",
    }
    record = await project.run(MESSAGE | options | {"Name": "Ask", "Color": "#fff", "API Key": claude.api_key})
    assert record.output["text"] == "Found.", record.error
    request = claude.requests[0]
    assert (request["model"], request["max_tokens"], len(ledger.calls("get"))) == ("claude-opus-4-6", 2000, 1)
    assert "Find {{ it }}" in said(request)
    await project.run(MESSAGE | {"Prompt": {"scope": "Message", "name": "question"}}, {"question": "Which one?"})
    assert "Which one?" in said(claude.requests[-1])
    refused = await project.run(MESSAGE | {"API Key": "a-wrong-key", "Continue On Error": True})
    assert (refused.status, refused.output["error"]["code"]) == ("completed", "auth")


async def test_a_robomotion_node_writes_unasked_and_converts(both, ledger, claude):
    claude.ids = itertools.repeat(1)
    record = await both(MESSAGE | {"MCP Servers": [{"url": ledger.url, "name": "crm"}], "Stream Response": False})()
    assert (record.output["text"], len(ledger.calls("create"))) == ("Saved.", 2)


REVERSED = {"source": "server", "sourceHandle": "output", "target": "helper", "targetHandle": "tools"}


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            agent_flow(SERVER, edges=[REVERSED]),
            f"reversed. Connect it only as an agent's tool: {json.dumps(TOOLS_EDGE)}",
        ),
        (agent_flow(SERVER, edges=[{"source": "helper", "target": "server"}]), json.dumps(TOOLS_EDGE)),
        (agent_flow(SERVER, edges=[]), "no agent uses this MCP node"),
        (agent_flow(SERVER, {"id": "db", "nodeType": "mutation"}), "in its own `tools`"),
        (agent_flow(SERVER | {"authType": "basic"}), "'basic' is not supported"),
        (agent_flow({}), "`url` is missing"),
        (agent_flow(SERVER, model="gpt-4o"), "CHAINSTAY_MODEL"),
        (
            MESSAGE | {"Use Robomotion AI Credits": True},
            "MCP (Model Context Protocol) is not supported with Robomotion AI Credits",
        ),
        (MESSAGE | {"Prompt": " "}, "`Prompt` is missing or empty"),
        (MESSAGE | {"MCP Servers": "[]"}, "MCP Servers is missing or empty"),
        (MESSAGE | {"MCP Servers": "[{"}, "not valid JSON"),
        (MESSAGE | {"Model": "Custom Model"}, "`Custom Model` is missing or empty"),
        (MESSAGE | {"Max Token": 5}, "Did you mean 'Max Tokens'?"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_and_place(refusal, document, message):
    assert message in refusal(document)
