"""That conversions give their originals' results is checked wherever the `both` fixture is used."""

import json

import pytest
from click.testing import CliRunner

from chainstay.cli.commands.convert import convert
from chainstay.errors import ChainstayError
from tests.support.foreign import TOOLS_EDGE, agent_flow, node, rule
from tests.support.servers import Ledger

TOKEN = "canary-7f3a9c"
SERVERS = [{"url": "https://a.example", "name": "crm", "authorization_token": TOKEN}]


def converted(tmp_path, document, *options):
    (tmp_path / "old.json").write_text(json.dumps(document))
    return CliRunner().invoke(convert, [str(tmp_path / "old.json"), *map(str, options)], catch_exceptions=False)


@pytest.mark.parametrize(
    ("document", "name"),
    [
        (rule("s1", "ai/mcpClient", server=f"https://a.example/mcp?api_key={TOKEN}"), "S1_TOKEN"),
        (rule("s1", "ai/mcpClient", server=f"serve --token {TOKEN}"), "S1_TOKEN"),
        (node("a", "mcpCall", selectedTool="t", connection={"command": "x", "env": {"API_KEY": TOKEN}}), "A_API_KEY"),
        (agent_flow({"url": "https://a.example", "authType": "bearer", "bearerToken": TOKEN}), "SERVER_TOKEN"),
        ({"type": "MCP Message", "Prompt": "Hi", "MCP Servers": json.dumps(SERVERS)}, "CRM_TOKEN"),
    ],
)
def test_a_token_becomes_a_variable(tmp_path, document, name):
    result = converted(tmp_path, document)
    assert f"${{{name}}}" in result.stdout and f"Set {name} " in result.stderr
    assert TOKEN not in result.output


def test_it_says_what_has_no_native_form_and_overwrites_nothing(tmp_path):
    edges = [TOOLS_EDGE, {"source": "daily", "target": "helper"}]
    document = agent_flow({"url": "https://a.example"}, {"id": "daily", "nodeType": "cron"}, edges=edges)
    assert "cron trigger has no native form" in converted(tmp_path, document, "--out", tmp_path / "new.yaml").stderr
    assert (tmp_path / "new.yaml").read_text().startswith("# A cron trigger")
    with pytest.raises(ChainstayError, match="unused"):
        converted(tmp_path, document, "--out", tmp_path / "new.yaml")


async def test_a_written_token_is_sent_and_stays_out_of_history(project, both, tmp_path, monkeypatch):
    monkeypatch.setenv("SAVE_TOKEN", TOKEN)
    with Ledger(tmp_path, token=TOKEN) as server:
        connection = {
            "transport": "streamable_http",
            "url": server.url,
            "headers": {"Authorization": f"Bearer {TOKEN}"},
        }
        record = await both(
            node("save", "mcpCall", connection=connection, selectedTool="create", toolArguments={"id": 1})
        )()
    assert record.output == {"save": {"result": {"id": 1}}}
    history = await project.runs.client.get_workflow_handle(record.id).fetch_history()
    assert not any(TOKEN.encode() in event.SerializeToString() for event in history.events)
    blobs = [path for path in (project.settings.home / "blobs").rglob("*") if path.is_file()]
    assert blobs and not any(TOKEN.encode() in path.read_bytes() for path in blobs)
