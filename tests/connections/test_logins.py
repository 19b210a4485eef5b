"""Runs on servers that need OAuth."""

import asyncio

from chainstay.clients.mcp.endpoint import Endpoint, OAuthSettings
from chainstay.clients.mcp.oauth import login
from tests.support.flows import each, flow, ids
from tests.support.oauth_server import CLIENT_ID, CLIENT_SECRET, OAuthServer, visit
from tests.support.project import until


async def log_in(project, server, **oauth):
    project.connections({"acme": {"url": server.url, "oauth": True, "writes": "allow", **oauth}})
    endpoint = Endpoint("acme", "streamable_http", server.url, oauth=OAuthSettings())
    await login(endpoint, project.settings.private_folder(""), visit)


def created(server):
    return sorted(call["arguments"]["id"] for call in server.calls)


async def test_a_lapsed_login_holds_a_table_until_the_command_is_run(project):
    with OAuthServer(lapse_after=20) as server:
        await log_in(project, server)
        asked = await project.run(flow(None, each("save", "create")), rows=ids(50))
        assert (asked.waiting[0].kind, len(server.calls)) == ("login", 20)
        assert "chainstay login acme" in asked.waiting[0].message
        await log_in(project, server)
        record = await project.wait(asked.id, for_people=True)
    assert (record.output["succeeded"], created(server)) == (50, list(range(50)))


async def test_tokens_are_refreshed_across_a_restart_and_never_twice(idle_project):
    project = idle_project
    with OAuthServer(lifetime=1) as server:
        await log_in(project, server, rate_limit={"per_second": 30, "burst": 10})
        async with project.worker():
            run = await project.start(flow(None, each("save", "create", concurrency=10)), rows=ids(100))
            await until(lambda: server.refreshes and server.calls)
        before = len(server.refreshes)
        async with project.worker():
            record = await project.wait(run.id)
    assert (record.output["succeeded"], created(server)) == (100, list(range(100)))
    assert len(set(server.refreshes)) == len(server.refreshes) > before


async def test_a_server_without_registration_needs_a_client_id(project):
    with OAuthServer(registration=False) as server:
        project.connections({"acme": {"url": server.url, "oauth": True}})
        refused = await asyncio.to_thread(project.cli, "login", "acme", "--no-browser")
        assert (refused.returncode, "client_id" in refused.stderr) == (1, True)
        project.connections(
            {"acme": {"url": server.url, "oauth": {"client_id": CLIENT_ID, "client_secret": CLIENT_SECRET}}}
        )
        process = project.spawn("login", "acme", "--no-browser")
        visit(next(line for line in process.stderr if line.startswith("http")).strip())
        assert process.wait(30) == 0
        assert (await project.run(flow(None, each("read", "get")), rows=ids(2))).output["succeeded"] == 2
