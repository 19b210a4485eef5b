"""Flows against the servers that people install."""

import json
import sqlite3
import subprocess
from contextlib import closing

import pytest

from tests.support import npm, pypi
from tests.support.flows import call, flow


def started(command, **fields):
    return {"command": command[0], "args": command[1:], **fields}


@pytest.mark.parametrize("client", ["claude code", "claude desktop"])
async def test_server_memory_from_another_clients_file(idle_project, monkeypatch, client):
    graph = idle_project.directory / "graph.jsonl"
    monkeypatch.setenv("GRAPH", str(graph))
    memory = started(npm.memory_command(), env={"MEMORY_FILE_PATH": "${GRAPH}"})
    if client == "claude code":
        unused = {"type": "http", "url": "${UNSET_URL}", "headers": {"Authorization": "Bearer ${UNSET}"}}
        file, written = ".mcp.json", {"mcpServers": {"acme": {"type": "stdio", **memory}, "unused": unused}}
    else:
        file = "claude_desktop_config.json"
        written = {"globalShortcut": "", "mcpServers": {"acme": memory}, "preferences": {"sidebarMode": "chat"}}
    (idle_project.directory / file).write_text(json.dumps(written, indent="\t"))
    entity = {"name": "{{ row.name }}", "entityType": "person", "observations": ["born {{ row.born }}"]}
    remember = call("remember", "create_entities", entities=[entity]) | {"for_each": "{{ rows }}"}
    chain = flow(None, remember, call("recall", "search_nodes", query="1815"))
    async with idle_project.worker(connections=idle_project.directory / file):
        asked = await idle_project.run(chain, rows=[{"name": "Ada", "born": 1815}, {"name": "Alan", "born": 1912}])
        record = await idle_project.decide(asked.id, "approve")
    assert [each["name"] for each in record.output["result"]["entities"]] == ["Ada"]
    assert "Alan" in graph.read_text()


@pytest.mark.timeout(600)  # The first run installs them.
async def test_the_python_servers_for_time_and_git(project):
    repository = project.directory / "repository"
    subprocess.run(["git", "init", "--quiet", repository], check=True)
    (repository / "note.txt").write_text("hello")
    who = {f"GIT_{role}_{key}": "test@example.com" for role in ("AUTHOR", "COMMITTER") for key in ("NAME", "EMAIL")}
    project.connections(
        {
            "time": started([pypi.program("mcp-server-time"), "--local-timezone", "UTC"]),
            "acme": started([pypi.program("mcp-server-git")], env=who, writes="allow", session="run"),
        }
    )
    convert = call("tokyo", "convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo")
    message = "Tokyo is {{ steps.tokyo.result.time_difference }}"
    record = await project.run(
        flow(
            None,
            convert | {"connection": "time"},
            call("add", "git_add", repo_path=str(repository), files=["note.txt"]) | {"needs": []},
            call("commit", "git_commit", repo_path=str(repository), message=message) | {"needs": ["tokyo", "add"]},
            call("log", "git_log", repo_path=str(repository), max_count="1"),
        )
    )
    assert "Tokyo is +9.0h" in str(record.output["result"]), record.error


@pytest.mark.timeout(600)
async def test_the_errors_that_the_sqlite_server_does_not_flag(project):
    database = project.directory / "people.db"
    with closing(sqlite3.connect(database)) as db:
        db.execute("create table people (name text unique)")
    sqlite = started([pypi.program("mcp-server-sqlite", "sqlite"), "--db-path", str(database)], writes="allow")
    insert = call("add", "write_query", query="insert into people values ('Ada')")
    project.connections({"acme": sqlite})
    assert (await project.run(flow(None, insert))).status == "completed"
    error = (await project.run(None)).error
    assert (error.code, "UNIQUE" in error.message, "`fail_when`" in error.message) == ("outcome_unknown", True, True)

    project.connections({"acme": sqlite | {"fail_when": "{{ text.startswith(('Error', 'Database error')) }}"}})
    error = (await project.run(None)).error
    assert (error.code, "UNIQUE" in error.message) == ("tool_error", True)
    other = call("add", "write_query", query="insert into people values ('Alan')")
    assert (await project.run(flow(None, other))).status == "completed"
    with closing(sqlite3.connect(database)) as db:
        assert db.execute("select name from people order by name").fetchall() == [("Ada",), ("Alan",)]


async def test_resources_prompts_and_listings_of_server_everything(project):
    def step(name, kind, **fields):
        return {"id": name, "type": kind, "connection": "acme", **fields}

    project.connections({"acme": started(npm.everything_command(), tools=["echo", "get-s*"])})
    uri = "demo://resource/dynamic/{{ row.kind }}/1"
    record = await project.run(
        flow(
            None,
            step("tools", "discover_tools", filter="get-*"),
            step("read", "mcp_resource", uri=uri, for_each=[{"kind": "text"}, {"kind": "blob"}], into="got"),
            step("prompt", "mcp_prompt", prompt="args-prompt", arguments={"city": 10115, "state": None}),
            step("lost", "mcp_resource", uri="demo://nothing", continue_on_error=True),
            step("bare", "mcp_prompt", prompt="args-prompt", continue_on_error=True),
            output={name: f"{{{{ steps.{name} }}}}" for name in ("tools", "read", "prompt", "lost", "bare")},
        )
    )
    output = record.output
    assert sorted(tool["name"] for tool in output["tools"]["tools"]) == ["get-structured-content", "get-sum"]
    text, blob = (row["got"] for row in output["read"]["rows"])
    assert (text.startswith("Resource 1"), "blob" in blob[0]) == (True, True)
    assert output["prompt"]["text"] == "What's weather in 10115?"
    assert "demo://nothing" in output["lost"]["error"]["message"]
    assert (output["bare"]["error"]["code"], "city" in output["bare"]["error"]["message"]) == (
        "invalid_arguments",
        True,
    )


@pytest.mark.parametrize("transport", ["streamable_http", "sse"])
async def test_server_everything_restarts_in_the_middle_of_a_run(project, transport):
    with npm.everything(transport) as server:
        project.connections({"acme": {"url": server.url, "transport": transport, "writes": "allow"}})
        toggle = call("first", "toggle-subscriber-updates")
        pause = {"id": "pause", "type": "approval", "message": "Go on?"}
        once = {"retry": {"attempts": 1}}
        asked = await project.run(flow(None, toggle, pause, toggle | {"id": "second"} | once))
        server.restart()
        record = await project.decide(asked.id, "approve")
    assert record.output["result"].startswith("Started"), record.error  # The old session would have said "Stopped".
    assert "was lost" in record.steps["second"].notes[0]
