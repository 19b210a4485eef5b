"""Recognises the credentials in what an author wrote, by where they stand and what they are called."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any
from urllib.parse import urlsplit

from chainstay.templates.render import texts, uses_data
from chainstay.templates.sandbox import VARIABLE

Keys = tuple[Any, ...]

_WORDS = (
    "auth|authorization|bearer|cookie|credentials?|jwt|key|pass|passphrase|passwd|pat|pwd|sig|signature|webhook|"
    "[a-z]*(?:apikey|password|secret|token)"
)
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})(?:_|$)")
_HARMLESS_NAME = re.compile(
    r"(?:idempotency|sort|project|issue|partition|cache|public|primary|page|next|continuation|sync)_(?:key|token)$"
    r"|_(?:file|path|dir|type|mode|method|name|user|username|count|limit|endpoint)$"
    r"|_(?:enabled|required|provider|source|format|algorithm|prefix|field|column|region|scopes?|ttl|timeout)$"
    r"|(?:auth|authorization|jwt|token)_(?:url|uri|host|server|domain|issuer|audience)$"
)
# A tool's arguments and a request's body are mostly data, so there only the plainest names count.
_SECRET_ARGUMENT = re.compile(
    r"(?:(?:access|auth|authorization|api|bearer|refresh)_?)?token|(?:\w+_)?(?:password|secret|api_?key)"
    r"|authorization"
)
_PLAIN_TOKEN = re.compile(r".{,11}|0x[0-9a-fA-F]{40}")
"""An argument called just `token` is as often a word, a ticker or a coin's address."""
_IDENTIFIER = re.compile(r"(?<!session)(?:^|_)(?:id|uuid|tenant|org|organization|workspace|project|version|model|sha)$")
_COLLECTION = re.compile(r"(?:account|org|organization|project|team|tenant|workspace)s?")
_SERVER_FIELDS = {"api_key", "connections", "accounts", "connection", "servers", "headers", "url"}
_DATA_FIELDS = {"arguments", "body"}
_NOT_SENT = {"values", "with", "output", "inputs", "output_schema", "origin"}

_VALUE = re.compile(r"(?:(?:Bearer|Basic|Token) +)?(?P<secret>(?:\$\{[^}]*\}|[^\s&#\"'{}])+)")
_SCHEME = re.compile(r"^(?:Bearer|Basic|Token|Bot|ApiKey) +", re.IGNORECASE)
_USERINFO = re.compile(r"://(?:[^\s/:@]*:|(?=\$|[^\s/@]{16}))(?P<secret>[^\s/@]+)@")
_ISSUED = re.compile(r"(?<![\w./-])(?:sk-|[sr]k_(?:live|test)_|gh[pousr]_|github_pat_|glpat-|xox[a-z]-)[\w-]{16,}")
_LABEL = re.compile(r'(?<![\w-])(?<!\$\{)(?P<name>[\w-]{1,64})(?P<by>=|"? ?: *"?(?!//|\d{1,5}(?:/|$)))')
_RANDOM = re.compile(r"(?=[\w.:=+-]*\d)(?=[\w.:=+-]*[A-Za-z])(?=.*[A-Za-z0-9]{12})[\w.:=+-]{20,}")


def is_secret_name(name: str) -> bool:
    words = _snake(name)
    return bool(_SECRET_NAME.search(words)) and not _HARMLESS_NAME.search(words)


def find_credentials(data: Any) -> Iterator[tuple[Keys, str]]:
    """Each credential in part of a file, as written, with the keys that lead to the text that holds it."""
    flag = ""
    for keys, text in texts(data):
        fields = set(keys[2:] if keys[:1] == ("steps",) else keys[:1])
        outermost = keys[2:3] if keys[:1] == ("steps",) else keys[:1]
        if keys == ("webhook", "secret"):
            yield keys, text
        elif _NOT_SENT.isdisjoint(outermost) and fields & (_SERVER_FIELDS | _DATA_FIELDS):
            name = flag if keys[-2:-1] == ("args",) else str(keys[-1])
            found = _in_text(text, name, keys, strict=bool(fields & _DATA_FIELDS))
            yield from ((keys, secret) for secret in dict.fromkeys(found) if secret and not uses_data(secret))
        flag = text if re.fullmatch(r"--[\w-]+", text) else ""


def replace_credential(text: str, secret: str, name: str) -> str:
    """The text with `${name}` in the credential's place."""
    # A short one only where it is whole, or the password `a` would be cut out of the host's name.
    whole = re.escape(secret) if len(secret) > 12 else rf"(?<![\w.]){re.escape(secret)}(?![\w.]|://)"
    return re.sub(whole, f"${{{name}}}", text)


def carries_credentials(request: dict[str, Any]) -> bool:
    """Whether a connection's address, or an HTTP request, holds anything that must stay with one server."""
    variables = (name for _, text in texts(request) for name, _ in VARIABLE.findall(text))
    return bool(
        request.get("token")
        or request.get("oauth")
        or any(is_secret_name(name) or "${" in value for name, value in request.get("headers", {}).items())
        or any(name.startswith("secret:") or is_secret_name(name) for name in variables)
        or any(find_credentials(request))
        or any(find_credentials({"connection": {key: request.get(key) for key in ("args", "env")}}))
    )


def _in_text(text: str, name: str, keys: Keys, *, strict: bool) -> Iterator[str]:
    def named(name: str) -> bool:
        return bool(_SECRET_ARGUMENT.fullmatch(_snake(name))) if strict else is_secret_name(name)

    def plain(name: str, value: str) -> bool:
        return strict and name.lower() == "token" and "${" not in value and bool(_PLAIN_TOKEN.fullmatch(value))

    setting = keys[-2:-1] in (("headers",), ("env",)) and not _IDENTIFIER.search(_snake(name))
    if (named(name) and not plain(name, text)) or (setting and _RANDOM.fullmatch(_SCHEME.sub("", text))):
        yield _SCHEME.sub("", text)
    yield from (match["secret"] for match in _USERINFO.finditer(text))
    yield from _ISSUED.findall(text)
    yield from (match[0] for match in VARIABLE.finditer(text) if match[2] and is_secret_name(match[1]))
    done = 0
    for label in _LABEL.finditer(text):
        prose = strict and label["by"].strip() == ":"  # "Reset your password: follow the link"
        if label.start() >= done and named(label["name"]) and not prose and (value := _VALUE.match(text, label.end())):
            done = value.end()
            if not plain(label["name"], value["secret"]):
                yield value["secret"]
    # An ordinary request's path names a document; an MCP server's or a webhook's is often the key itself.
    step_url = keys[-1] == "url" and not _SERVER_FIELDS.intersection(keys[:-1])
    if re.match("https?://", text) and not strict and (not step_url or re.search(r"hook|/bot\d", text)):
        for before, part in pairwise(text.partition("?")[0].split("/")[2:]):
            if _RANDOM.fullmatch(part) and not _COLLECTION.fullmatch(before):
                yield part


def server_of(data: Any, keys: Keys) -> str:
    """The server that the text at these keys was written for."""
    server = ""
    for key in keys:
        if isinstance(data, dict) and isinstance(address := data.get("url") or data.get("base_url"), str):
            server = urlsplit(re.sub(r"[][]", "", address)).netloc.rpartition("@")[2] or address.partition("/")[0]
        elif isinstance(data, dict) and isinstance(data.get("command"), str):
            server = data["command"]
        data = data[key]
    return server


def _snake(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()
