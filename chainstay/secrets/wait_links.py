"""Recognises the links that settle waits. An agent or an MCP client that held one could approve its own write."""

import re
from typing import Any

from chainstay.json_values import dumps

PREFIX = "cswait-"
"""Starts a link's token. Escaping for a URL, JSON or HTML leaves both as they are."""
WITHHELD = "[link withheld]"
_TOKEN = re.compile(rf"{PREFIX}[A-Za-z0-9_-]{{16,}}(?:\.[0-9a-f]+)?")


def holds_link(content: bytes) -> bool:
    return PREFIX.encode() in content


def without_links(value: Any) -> Any:
    """The value itself if it holds none."""
    return _hidden(value) if (PREFIX in value if isinstance(value, str) else holds_link(dumps(value))) else value


def _hidden(value: Any) -> Any:
    if isinstance(value, dict):
        return {_hidden(key): _hidden(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_hidden(item) for item in value]
    return _TOKEN.sub(WITHHELD, value) if isinstance(value, str) else value
