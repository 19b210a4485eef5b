"""The `http` node, whose request is written as a curl command.

The command is split before any value goes in, so that data can add no option, header or field.
"""

import re
import shlex
from base64 import b64encode
from getopt import GetoptError, gnu_getopt
from typing import Any
from urllib.parse import quote

from chainstay.formats.foreign import methods
from chainstay.formats.foreign.code import Code
from chainstay.formats.foreign.heym.node import Node
from chainstay.formats.foreign.heym.references import shown
from chainstay.formats.foreign.parts import UnsupportedError
from chainstay.formats.foreign.texts import Pieces, joined, json_template, text_template, translated
from chainstay.json_values import digest

# Each option's long name, with `=` if it takes a value, and its letter.
_OPTIONS = {
    **{"request=": "X", "header=": "H", "data=": "d", "user=": "u", "user-agent=": "A", "cookie=": "b"},
    **{"referer=": "e", "max-time=": "m", "get": "G", "head": "I", "fail": "f", "insecure": "k", "location": "L"},
    **{"silent": "s", "show-error": "S", "verbose": "v", "include": "i", "globoff": "g"},
}
_ONLY_LONG = ("url=", "json=", "data-raw=", "data-binary=", "data-ascii=", "data-urlencode=", "compressed")
_NAMES = {f"-{letter}": f"--{name.rstrip('=')}" for name, letter in _OPTIONS.items()}
_HEADERS = {"--user-agent": "User-Agent", "--cookie": "Cookie", "--referer": "Referer"}
_FORM = "application/x-www-form-urlencoded"


def http(node: Node) -> Code:
    written = node.data["curl"]
    fields = translated(written.holding(written.required()), lambda text: _Command(text, node).fields())
    return node.add("http", **fields or {}, retry=node.retry())


class _Command:
    def __init__(self, text: str, node: Node) -> None:
        self._draft = node.draft
        self._mark = f"_{digest(text.encode())}_"
        self._references = node.references.pieces(text)
        marked = "".join(
            f"{self._mark}{index}_" if code else source for index, (source, code) in enumerate(self._references)
        )
        try:
            words = shlex.split(re.sub(r"\\[ \t]*\r?\n", " ", marked))
        except ValueError:
            raise UnsupportedError("the command has a quote that is never closed. Close it.") from None
        letters = "".join(letter + ":" * name.endswith("=") for name, letter in _OPTIONS.items())
        try:
            options, addresses = gnu_getopt(words[words[:1] == ["curl"] :], letters, [*_OPTIONS, *_ONLY_LONG])
        except GetoptError as error:
            problem = "needs a value" if "requires" in error.msg else "is not supported"
            raise UnsupportedError(f"curl's option `{error.opt[:30]}` {problem}. Correct or remove it.") from None
        self._options = [(_NAMES.get(name, name), value) for name, value in options]
        self._last = dict(self._options)
        self._addresses = [*addresses, *(value for name, value in self._options if name == "--url")]

    def fields(self) -> dict[str, Any]:
        if len(self._addresses) != 1:
            raise UnsupportedError(f"the command has {len(self._addresses)} URLs. Give one, and quote it.")
        if "--insecure" in self._last:
            self._draft.note("curl's `-k` has no effect: certificates are always checked.")
        url, headers, body = self._addresses[0], self._headers(), None
        data = [(name, value) for name, value in self._options if name.startswith(("--data", "--json"))]
        if any(name != "--data-raw" and value.startswith("@") for name, value in data):
            raise UnsupportedError("data cannot come from a file. Write it in the command.")
        if not re.match(rf"\w+://|{self._mark}", url):
            url = f"http://{url}"
        text = "&".join(self._encoded(value) if name == "--data-urlencode" else value for name, value in data)
        if data and "--get" in self._last:
            url += "?&"["?" in url] + text
        elif data:
            body = self._body(text, headers)
        method = "HEAD" if "--head" in self._last else "GET" if body is None else "POST"
        seconds = self._last.get("--max-time")
        return {
            "method": text_template(self._shown(self._last.get("--request", method))),
            "url": joined([_unescaped(piece) for piece in self._pieces(url)]),
            "headers": {name: text_template(self._shown(value)) for name, value in headers.items()} or None,
            "body": body,
            "timeout": seconds and f"{seconds}s",
            "accept_errors": "--fail" not in self._last,
        }

    def _headers(self) -> dict[str, str]:
        implied = {header: self._last[option] for option, header in _HEADERS.items() if option in self._last}
        if "--json" in self._last:
            implied |= {"Content-Type": "application/json", "Accept": "application/json"}
        if self._mark in (user := self._last.get("--user", "")):
            raise UnsupportedError('`-u` takes no expression. Send the header: -H "Authorization: $credentials.NAME".')
        if user:
            implied["Authorization"] = f"Basic {b64encode(user.encode()).decode()}"
        given = {}
        for line in (value for name, value in self._options if name == "--header"):
            name, colon, value = line.partition(":")
            if not colon or self._mark in name:
                raise UnsupportedError('a header\'s name must be written out, as in -H "X-Key: $credentials.NAME".')
            given[name.strip()] = value.strip()
        return {name: value for name, value in implied.items() if name.lower() not in map(str.lower, given)} | given

    def _body(self, text: str, headers: dict[str, str]) -> Any:
        kind = next((value.lower() for name, value in headers.items() if name.lower() == "content-type"), "")
        pieces = self._pieces(text)
        if text.lstrip().startswith(("{", "[")) and (not kind or "json" in kind):
            try:
                return json_template(pieces, text_template, Code.template)
            except ValueError as error:
                raise UnsupportedError(f"the data starts like JSON but is not: {error}. Correct it.") from None
        if not kind:
            headers["Content-Type"] = kind = _FORM
        if _FORM in kind and "=" in text:
            return text_template([_form_value(piece) for piece in pieces])
        return text_template(self._shown(text))

    def _encoded(self, field: str) -> str:
        """What `--data-urlencode` makes of the written text. The values are escaped later, as in any form or URL."""
        name, equals, value = field.partition("=") if "=" in field else ("", "", field)
        return name + equals * bool(name) + quote(value, safe="")

    def _pieces(self, word: str) -> Pieces:
        return [code or source for source, code in self._split(word)]

    def _shown(self, word: str) -> Pieces:
        return shown(self._split(word))

    def _split(self, word: str) -> list[tuple[str, Code | None]]:
        found = enumerate(re.split(rf"{self._mark}(\d+)_", word))
        return [self._references[int(part)] if index % 2 else (part, None) for index, part in found if part]


def _unescaped(piece: str | Code) -> str | Code:
    """Data in a URL is always escaped, so a `urlEncode()` would do it twice."""
    return methods.without_url_encoding(piece) if isinstance(piece, Code) else piece


def _form_value(piece: str | Code) -> str | Code:
    if isinstance(piece, str) or piece.variable:
        return piece
    return methods.call("urlEncode", [methods.without_url_encoding(piece)])
