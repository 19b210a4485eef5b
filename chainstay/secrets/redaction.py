"""Replaces credentials with `[redacted]`: all of them in messages, and in data only those that cannot be data."""

import html
import re
from base64 import b64encode
from bisect import bisect_right, insort
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from chainstay.json_values import dumps, like
from chainstay.secrets.finding import is_secret_name
from chainstay.secrets.spellings import Spellings
from chainstay.secrets.wait_links import holds_link, without_links

REDACTED = "[redacted]"
SHORTEST = 6
"""Anything shorter would make messages unreadable."""
_MARK = re.compile(rb"\[redacted\]|%5Bredacted%5D")
_SHORTENED = re.compile(r"… \([\d,]+ characters in all\)")
_WORD = r"(?:[A-Z]?[a-z]++|[A-Z]++)"
_ORDINARY = re.compile(
    r".{,7}|[\d .:/+-]{,19}|[\w.+-]+@[a-z.-]+\.[a-z]{2,}"
    rf"|(?=.{{,19}}$){_WORD}|(?=.{{,15}}$)\d*{_WORD}(?:[ ._-]?{_WORD})?[ ._@-]?\d*!?"
)
_IN_URL = re.compile(r"(://[^\s/:@]*:)([^\s/@]+)(?=@)|([?&]([\w.-]{1,64})=)([^\s&#\"'<>]+)")


def is_weak(secret: str) -> bool:
    """Whether it could be ordinary data: a word or two, a number, a word with a number, or an email address."""
    return bool(_ORDINARY.fullmatch(secret))


def holds_mark(content: bytes) -> bool:
    return b"redacted" in content and bool(_MARK.search(content))


class Redactor:
    """A set of credentials, each in the spellings that a server is likely to echo."""

    def __init__(self) -> None:
        self._kept: set[str] = set()
        self._in_text = Spellings()
        self._strong = Spellings()
        self._weak = Spellings()
        """`_strong` and `_weak` hold the spellings to look for in JSON."""
        self._sorted: list[str] = []
        self._longest = 0

    def keep(self, secret: str) -> None:
        if len(secret) < SHORTEST or secret in self._kept:
            return
        known = self._weak if is_weak(secret) else self._strong
        for form in _spellings(secret):
            self._longest = max(self._longest, len(form))
            insort(self._sorted, form)
            self._in_text.add(form.encode(), form)
            known.add(dumps(form)[1:-1], form)
        self._kept.add(secret)

    def redact(self, text: str) -> str:
        """For errors, logs and progress."""
        text = without_links(text)
        text = _replace(text, self._in_text.found_in(text.encode(errors="replace")))
        if match := _SHORTENED.search(text):  # A message may have been cut in the middle of one.
            head = text[: match.start()]
            if (cut := self.unfinished(head)) >= SHORTEST:
                return head[:-cut] + REDACTED + text[match.start() :]
        return text

    def redact_all(self, value: Any, content: bytes) -> Any:
        """`redact` throughout a value that is only shown, such as an audited request. `content` is its JSON."""
        found = self._strong.found_in(content) | self._weak.found_in(content)
        return _walk(value, self.redact, found) if found or holds_link(content) else value

    def clean(self, value: Any, content: bytes) -> Any:
        """For data, whose JSON is `content`. A weak password stays, except where a URL has it as its credential."""
        strong, weak = self._strong.found_in(content), self._weak.found_in(content)
        if not (strong or weak):
            return value

        def in_url(match: re.Match[str]) -> str:
            hidden = match[2] in weak or (match[5] in weak and is_secret_name(match[4]))
            return (match[1] or match[3]) + REDACTED if hidden else match[0]

        def change(text: str) -> str:
            return _replace(_IN_URL.sub(in_url, text) if weak and "://" in text else text, strong)

        cleaned = _walk(value, change, strong)
        return value if cleaned == value else cleaned

    def clean_text(self, text: str) -> str:
        return self.clean(text, dumps(text))  # type: ignore[no-any-return]

    def unfinished(self, text: str) -> int:
        """How many characters at the end of streamed text may be the start of a credential."""
        for length in range(min(len(text), self._longest - 1), 0, -1):
            after = bisect_right(self._sorted, end := text[-length:])
            if after < len(self._sorted) and self._sorted[after].startswith(end):
                return length
        return 0


def _replace(text: str, forms: set[str]) -> str:
    for form in sorted((form for form in forms if form in text), key=len, reverse=True):
        text = text.replace(form, REDACTED)
    return text


def _walk(value: Any, change: Callable[[str], str], forms: set[str]) -> Any:
    if isinstance(value, dict):
        return like(value, {change(key): _walk(item, change, forms) for key, item in value.items()})
    if isinstance(value, list):
        return [_walk(item, change, forms) for item in value]
    if isinstance(value, str):
        return value if (changed := change(value)) == value else changed  # An untouched cell keeps its notation.
    return REDACTED if isinstance(value, int) and str(value) in forms else value


def _spellings(secret: str) -> set[str]:
    encoded = b64encode(secret.encode()).decode().rstrip("=")
    escaped = (quote(secret), quote(secret, safe=""), quote_plus(secret), unquote(secret), html.escape(secret))
    in_json = dumps(secret).decode()[1:-1]
    return {secret, encoded, *_inside_base64(secret), *escaped, in_json, in_json.replace("/", "\\/")}


def _inside_base64(secret: str) -> Iterator[str]:
    """What is the same wherever it stands in a longer encoded text, such as a Basic header's `user:password`."""
    content = secret.encode()
    for skipped in range(3):
        whole = content[skipped:][: (len(content) - skipped) // 3 * 3]
        if len(whole) >= SHORTEST:
            yield b64encode(whole).decode()
