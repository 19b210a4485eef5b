"""The published examples of Robomotion's MCP Message node and of an agent with an MCP tool provider."""

import json
from pathlib import Path

import pytest

from tests.support import npm
from tests.support.claude_script import by_turn, mcp_use, reply, tool_use
from tests.support.prompts import agent, message, results
from tests.support.servers import Ledger

FLOWS = Path(__file__).parents[3] / "flows"
TOKEN = "example-access-token"
# Servers with the tools that each allows, whether they take a token, the options, and the model that must run.
EXAMPLES = {
    "filesystem": ({"filesystem": ["read_file", "list_directory"]}, True, {"model": "Claude Sonnet 4"}, "sonnet-5-6"),
    "database": (
        {"postgres-db": ["query", "get_schema"]},
        True,
        {"model": "Claude Sonnet 4", "max_tokens": 2000},
        "sonnet-5-6",
    ),
    "two servers": (
        {"github": ["search_repos", "get_issues", "create_issue"], "jira": ["get_tickets", "create_ticket"]},
        True,
        {"model": "Claude Opus 4.6", "max_tokens": 4000},
        "opus-4-6",
    ),
    "weather": (
        {"weather-api": ["get_current_weather", "get_forecast"]},
        False,
        {"model": "Claude 3.5 Haiku", "stream": False},
        "haiku-5-5",
    ),
    "streaming": ({"kb": ["search", "get_article"]}, False, {"model": "Claude Sonnet 4", "stream": True}, "sonnet-5-6"),
    "custom": ({"company-tools": ["get_employee_info", "check_calendar", "book_meeting_room"]}, True, {}, "sonnet-5-6"),
}


@pytest.fixture(scope="module")
def private(tmp_path_factory):
    with Ledger(tmp_path_factory.mktemp("private"), token=TOKEN) as server:
        yield server


@pytest.mark.parametrize("example", EXAMPLES)
async def test_a_message_gives_the_same_through_the_connector_and_the_worker(project, claude, ledger, private, example):
    allowed, has_token, options, model = EXAMPLES[example]
    server = private if has_token else ledger
    server.clear_faults()
    for tool in (tool for tools in allowed.values() for tool in tools):
        server.fault(add_tool=tool)
    before = len(server.calls())
    wanted = [(name, tools[-1], {"text": name}) for name, tools in allowed.items()]

    def script(request):
        if "mcp_servers" in request:
            return reply("I'll look it up. ", *(mcp_use(*each) for each in wanted), "Here it is.")
        return by_turn(reply("I'll look it up. ", *(tool_use(*each[1:]) for each in wanted)), "Here it is.")(request)

    api = claude(script, routes={f"https://{name}.example.com": server.url for name in allowed})

    def servers(url):
        token = {"authorization_token": TOKEN} if has_token else {}
        listed = [
            {"url": url(name), "name": name, **token, "tool_configuration": {"enabled": True, "allowed_tools": tools}}
            for name, tools in allowed.items()
        ]
        return json.dumps(listed, indent=2)

    steps = [
        message(id="hosted", servers=servers(lambda name: f"https://{name}.example.com"), **options),
        message(id="local", servers=servers(lambda _: server.url), **options),
    ]
    record = await project.run({"steps": steps, "output": "{{ [steps.hosted, steps.local] }}"})

    assert record.error is None
    for output in record.output:
        assert (output["text"], output["model"]) == ("I'll look it up. Here it is.", f"claude-{model}")
        assert (output["stop_reason"], output["raw"]) == ("end_turn", None)
        made = [(each["server"], each["name"], each["arguments"], each["result"]) for each in output["tool_calls"]]
        assert made == [(*each, each[2]) for each in wanted]
        pieces = [each["text"] for each in output["events"] if each["type"].endswith("ContentBlockDeltaEvent")]
        assert "".join(pieces) == (output["text"] if options.get("stream", True) else "")
    assert len(server.calls()) - before == 2 * len(wanted)
    hosted, local, _ = api.requests
    assert (hosted["max_tokens"], hosted["stream"]) == (options.get("max_tokens", 4096), options.get("stream", True))
    assert [list(toolset["configs"]) for toolset in hosted["tools"]] == list(allowed.values())
    assert {tool["name"] for tool in local["tools"]} == {tool for tools in allowed.values() for tool in tools}
    retired = options.get("model") in ("Claude Sonnet 4", "Claude 3.5 Haiku")
    assert [sum("is retired" in note for note in step.notes) for step in record.steps.values()] == [retired] * 2


@pytest.mark.parametrize("bearer", [False, True])
async def test_an_agent_uses_the_tools_of_an_open_or_a_private_server(project, claude, ledger, private, bearer):
    server = private if bearer else ledger
    server.fault(add_tool="web_search_exa")
    api = claude([reply("Searching.", tool_use("web_search_exa", {"text": "temporal"})), "Found it."])

    record = await project.run({"steps": [agent(connections=[server.connection()])]})

    assert record.output["text"] == "Found it."
    assert server.calls("web_search_exa")[-1]["arguments"] == {"text": "temporal"}
    assert results(api.requests[1]) == [(False, '{"text": "temporal"}')]


async def test_the_example_flows_run(project, claude, ledger, tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("one two three")
    ledger.fault(add_tool="ask_question")
    answer = {"summary": "A count.", "words": 3}
    claude(
        [
            reply(mcp_use("deepwiki", "ask_question", {"text": "?"}), "It replays history."),
            reply(tool_use("read_text_file", {"path": str(tmp_path / "notes.txt")})),
            lambda request: reply(tool_use("count_words", {"text": results(request)[0][1]})),
            lambda request: json.dumps(answer | {"words": int(results(request)[0][1])}),
        ],
        routes={"https://mcp.deepwiki.com/mcp": ledger.url},
    )
    program, *arguments = npm.filesystem_command(tmp_path)
    written = (FLOWS / "agent.yaml").read_text().replace("command: npx", f"command: {program}")
    local = written.replace('[-y, "@modelcontextprotocol/server-filesystem", .]', json.dumps(arguments))

    asked = await project.run((FLOWS / "ask_claude.yaml").read_text(), name="ask_claude")
    summarised = await project.run(local, name="agent_example")

    assert (asked.output, summarised.output) == ("It replays history.", answer)
