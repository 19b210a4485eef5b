"""MCP calls and `http` steps choose a proxy alike."""
# ruff: noqa: F811

import os

import httpx2
import pytest

from chainstay.clients.http import Http
from chainstay.clients.mcp.endpoint import Endpoint
from chainstay.clients.network import Proxies
from tests.support.pools import pool  # noqa: F401
from tests.support.scripted_server import scripted


@pytest.fixture(autouse=True)
def no_inherited_proxy(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("entry", "direct", "proxied"),
    [
        ("crm.example", "http://crm.example https://a.CRM.example:8", "http://mycrm.example"),
        (".crm.example", "http://a.crm.example", "http://crm.example"),
        ("*.crm.example", "http://a.b.crm.example", "http://crm.example http://acrm.example"),
        ("crm.example:443", "https://crm.example", "http://crm.example https://crm.example:4443"),
        ("a.example, 10.0.0.0/8", "http://10.2.3.4:81 http://a.example", "http://11.0.0.1 http://b.example"),
        ("10.0.0.1:81", "http://10.0.0.1:81", "http://10.0.0.1 http://110.0.0.1:81"),
        ("::1,fd00::/8", "http://[::1]:81 http://[fd00::5]", "http://[::2]"),
        ("[::1]:81", "http://[::1]:81", "http://[::1]:82"),
        ("https://crm.example", "https://crm.example", "http://crm.example"),
        ("a.example,*", "http://b.example", ""),
        (",/,[,:,10.0.0.0/99", "", "http://10.0.0.0 http://a.example"),
    ],
)
def test_no_proxy(monkeypatch, entry, direct, proxied):
    monkeypatch.setenv("ALL_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", entry)
    wanted = dict.fromkeys(direct.split()) | dict.fromkeys(proxied.split(), "http://proxy.example:3128")
    assert {url: Proxies().for_url(httpx2.URL(url)) for url in wanted} == wanted


@pytest.mark.parametrize(("entry", "direct"), [("127.0.0.1:{}", True), ("127.0.0.0/8", True), ("127.0.0.1:1", False)])
@pytest.mark.parametrize("stateless", [False, True])
async def test_both_clients_take_the_same_way(pool, monkeypatch, entry, direct, stateless):
    async with scripted(stateless=stateless) as server, scripted(stateless=stateless) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.origin)
        monkeypatch.setenv("NO_PROXY", entry.format(server.port))
        await (await pool.session(Endpoint("odd", "streamable_http", server.url))).call_tool("any", {})
        http = Http()
        await http.request("POST", f"{server.origin}/plain", {}, "x")
        await http.close()
        assert (len(server.calls), len(proxy.calls)) == ((2, 0) if direct else (0, 2))
