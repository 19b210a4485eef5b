"""Logging in, staying logged in, and what is said when that fails."""
# ruff: noqa: F811

import asyncio
import sys
from dataclasses import replace

import pytest
from mcp.client.oauth import _backoff

from chainstay.clients.mcp.endpoint import Endpoint, OAuthSettings
from chainstay.clients.mcp.oauth import login
from chainstay.errors import ChainstayError, LoginNeededError, NotRunError
from tests.support.oauth_server import CLIENT_ID, CLIENT_SECRET, OAuthServer, visit
from tests.support.pools import pool  # noqa: F401

WORKER = """
import asyncio, pathlib, sys, time
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.mcp.pool import Pool

async def main():
    pool = Pool(pathlib.Path(sys.argv[1]), lambda server, secret: None)
    session = await pool.session(Endpoint("acme", "streamable_http", sys.argv[2]))
    end = time.time() + 3
    while time.time() < end:
        await asyncio.gather(*(session.call_tool("get", {"id": id}) for id in range(10)))
    await pool.close()

asyncio.run(main())
"""


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def server():
    with OAuthServer() as server:
        yield server


def endpoint(server, **settings):
    return Endpoint("acme", "streamable_http", server.url, oauth=OAuthSettings(**settings))


async def call(pool, endpoint, tool="create"):
    return (await (await pool.session(endpoint)).call_tool(tool, {"id": 1}))["structuredContent"]


async def test_a_login_is_asked_for_then_used_and_kept_private(pool, server, home):
    with pytest.raises(LoginNeededError, match="chainstay login acme"):
        await call(pool, endpoint(server))
    await login(endpoint(server), home, visit)
    assert await call(pool, endpoint(server)) == {"id": 1}
    assert set(server.issued) <= set(pool.secrets)
    assert [path.stat().st_mode & 0o077 for path in home.rglob("*")] == [0, 0]


async def test_a_stored_login_serves_its_own_url_unless_there_is_a_token(pool, server, home):
    plain = Endpoint("acme", "streamable_http", server.url)
    with pytest.raises(ChainstayError, match=r"HTTP 401.*chainstay login acme") as caught:
        await call(pool, plain)
    assert (type(caught.value), caught.value.code) == (ChainstayError, "auth")
    await login(plain, home, visit)
    assert await call(pool, replace(plain, name="other")) == {"id": 1}
    for other in (replace(plain, url=f"{server.url}?tenant=2"), replace(plain, headers=(("Authorization", "x"),))):
        with pytest.raises(ChainstayError, match="HTTP 401"):
            await call(pool, other)


async def test_a_login_reaches_a_connection_that_is_already_open(pool, server, home):
    plain = Endpoint("acme", "streamable_http", server.url)
    server.open_to_all = True
    await call(pool, plain)
    server.open_to_all = False
    await login(plain, home, visit)
    assert await call(pool, plain) == {"id": 1}
    assert len(server.calls) == 2


async def test_processes_that_share_a_home_never_use_a_refresh_token_twice(pool, server, home):
    server.lifetime = 2
    await login(endpoint(server), home, visit)
    workers = [await asyncio.create_subprocess_exec(sys.executable, "-c", WORKER, home, server.url) for _ in range(2)]
    assert [await worker.wait() for worker in workers] == [0, 0]
    server.access.clear()
    assert await call(pool, endpoint(server)) == {"id": 1}
    assert len(set(server.refreshes)) == len(server.refreshes) > 2


async def test_a_lapsed_login_waits_for_a_new_one(pool, server, home):
    await login(endpoint(server), home, visit)
    await call(pool, endpoint(server))
    server.lapse()
    for _ in range(2):
        with pytest.raises(LoginNeededError, match="chainstay login acme"):
            await call(pool, endpoint(server))
    await login(endpoint(server), home, visit)
    await call(pool, endpoint(server))
    assert (len(server.calls), len(server.refreshes)) == (2, 1)


async def test_a_refresh_is_repeated_after_an_outage_but_not_after_a_lost_answer(pool, server, home, monkeypatch):
    monkeypatch.setattr(_backoff, "_BACKOFF_SECONDS", (0,))
    await login(endpoint(server), home, visit)
    server.access.clear()
    server.token_status = 503
    with pytest.raises(NotRunError, match="503"):
        await call(pool, endpoint(server))
    server.token_status = None
    await call(pool, endpoint(server))

    server.access.clear()
    server.drop_refresh = True
    with pytest.raises(NotRunError):
        await call(pool, endpoint(server))
    with pytest.raises(LoginNeededError, match="lost"):
        await call(pool, endpoint(server))
    assert len(set(server.refreshes)) == len(server.refreshes) == 2


async def test_a_refresh_is_repeated_after_a_refused_connection(pool, server, home, monkeypatch):
    monkeypatch.setattr(_backoff, "_BACKOFF_SECONDS", (0,))
    with OAuthServer(lifetime=1) as issuer:
        server.issuer = issuer.origin
        await login(endpoint(server), home, visit)
    for _ in range(2):
        with pytest.raises(NotRunError):
            await call(pool, endpoint(server))


async def test_the_next_login_asks_for_the_scope_that_was_missing(pool, server, home):
    await login(endpoint(server), home, visit)
    with pytest.raises(LoginNeededError, match="more scopes"):
        await call(pool, endpoint(server), "admin")
    await login(endpoint(server), home, visit)
    assert await call(pool, endpoint(server), "admin") == {"id": 1}


async def test_without_registration_the_setting_is_named_and_then_works(pool, server, home):
    server.registration = False
    with pytest.raises(ChainstayError, match=r"oauth\.client_id"):
        await login(endpoint(server), home, visit)
    known = endpoint(server, client_id=CLIENT_ID, client_secret=CLIENT_SECRET)
    await login(known, home, visit)
    server.access.clear()
    assert await call(pool, known) == {"id": 1}
    assert CLIENT_SECRET.encode() not in (home / "oauth" / "oauth.sqlite3").read_bytes()


async def test_client_credentials_need_no_login_and_stay_with_their_issuer(pool, server):
    service = endpoint(server, client_id=CLIENT_ID, client_secret=CLIENT_SECRET, grant="client_credentials")
    assert await call(pool, service) == {"id": 1}
    assert server.issued[0] in pool.secrets
    with OAuthServer() as other:
        server.issuer = other.origin
        server.lapse()
        with pytest.raises(ChainstayError, match=r"oauth\.issuer"):
            await call(pool, replace(service, name="again"))
        assert not other.issued


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"client_id": CLIENT_ID, "client_secret": "wrong", "grant": "client_credentials"}, "invalid_client"),
        ({"grant": "client_credentials"}, "oauth.client_id"),
        ({"client_id": CLIENT_ID, "private_key": "key.pem", "grant": "client_credentials"}, "PEM"),
        ({"client_metadata_url": "nowhere"}, "client_metadata_url"),
    ],
)
async def test_wrong_settings_fail_with_their_cause(pool, server, settings, said):
    with pytest.raises(ChainstayError, match=said) as caught:
        await call(pool, endpoint(server, **settings))
    assert (type(caught.value), caught.value.code) == (ChainstayError, "auth")
