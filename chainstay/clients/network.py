"""How MCP calls and `http` steps alike reach a server: by which proxy, with what TLS, and on how old a connection."""

from contextlib import suppress
from functools import cache
from ipaddress import ip_address, ip_network
from ssl import SSLContext
from urllib.request import getproxies

import httpx2

# A request sent just as the server closes an idle connection is lost, and looks the same as one that ran. So a write
# takes only a connection that was in use a moment ago, as it is in a table, and otherwise opens a new one.
WRITE_IDLE_SECONDS = 0.2
READ_IDLE_SECONDS = 4.0


@cache
def tls_context() -> SSLContext:
    return httpx2.create_ssl_context()


class Proxies:
    """The environment's HTTP_PROXY, HTTPS_PROXY, ALL_PROXY and NO_PROXY."""

    def __init__(self) -> None:
        self._settings = getproxies()
        self._exempt = self._settings.get("no", "").lower().replace(",", " ").split()

    def for_url(self, url: httpx2.URL) -> str | None:
        proxy = self._settings.get(url.scheme) or self._settings.get("all")
        if not proxy or any(_covers(entry, url) for entry in self._exempt):
            return None
        return proxy if "://" in proxy else f"http://{proxy}"


def _covers(entry: str, url: httpx2.URL) -> bool:
    """An entry is `*`, an address, a CIDR range or a domain, perhaps with a scheme or a port."""
    scheme, _, entry = entry.rpartition("://")
    if scheme not in ("", "all", url.scheme):
        return False
    port = url.port or (443 if url.scheme == "https" else 80)
    entry = entry.rstrip("/")
    if entry.count(":") == 1 or "]:" in entry:  # Any other colon belongs to an IPv6 address.
        entry = entry.removesuffix(f":{port}")
    with suppress(ValueError):
        return ip_address(url.host) in ip_network(entry.replace("[", "").replace("]", ""), strict=False)
    domain = entry.removeprefix("*")
    hosts = (url.host, url.raw_host.decode())
    if domain.startswith("."):
        return any(host.endswith(domain) for host in hosts)
    return entry == "*" or any(f".{host}".endswith(f".{domain}") for host in hosts)
