"""Keeps a value that redaction has changed from being sent on as if it were the real one.

Ordinary data may hold `[redacted]` too, so the store lists a run's redacted texts, by digest. In a run that has any,
templates are watched: what one makes from such a text is a redacted text as well.
"""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from copy import copy
from typing import Any

from chainstay.clients.memory import compute
from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps, is_list, like
from chainstay.protocol.messages import Run, Value
from chainstay.secrets.redaction import REDACTED, holds_mark
from chainstay.secrets.vault import Secrets
from chainstay.storage.blobs import Blobs
from chainstay.templates.render import WATCHER, Scope

_STAND_IN = "0aZ-9.Qx/7_k3Jw+5Yb"
"""Takes the mark's place in a second rendering. What then comes out differently was made from the credential."""


class RedactedTexts:
    """One activity's view of its run's list."""

    def __init__(self, blobs: Blobs, run: Run, secrets: Secrets, *, by_templates: bool = True) -> None:
        """Unless `by_templates`, a custom node type or Claude handles the data, so each mark in it is suspect."""
        self._blobs = blobs
        self._folder = f"{run.root}/redacted"
        self._secrets = secrets
        self._by_templates = by_templates
        self._never = () if run.options.depth else ("input", "rows")  # A run's own inputs are never redacted.
        self._known: set[str] = set()
        self._unsaved: set[str] = set()
        self._loaded = False
        self._swapped: dict[str, tuple[Any, Any]] = {}

    def inside(self, *, by_templates: bool) -> "RedactedTexts":
        """The same list, for a step inside this one's inline jobs."""
        inner = copy(self)
        inner._by_templates, inner._never, inner._swapped = by_templates, (), {}
        return inner

    async def watch(self, scope: dict[str, Any], stored: dict[str, Value]) -> dict[str, Any]:
        """The scope that was made from `stored`, with a watcher if it may hold a redacted text."""
        results = (value for name, value in stored.items() if name not in self._never)
        if any(value.is_large or holds_mark(dumps(value.data)) for value in results):
            await self.load()
        return self.watched(scope)

    def watched(self, scope: dict[str, Any]) -> dict[str, Any]:
        """For one call."""
        return scope | {WATCHER: _Watcher(self)} if self._known else scope

    def without_credentials(self, value: Any, content: bytes) -> Any:
        """`content` is the value's JSON. The texts that this changes are listed, and `save` stores the list."""
        if (cleaned := self._secrets.clean(value, content)) is not value:
            self.add(set(_marked(cleaned)) - set(_marked(value)))
        return cleaned

    async def clean(self, output: Any, content: bytes, *, by_claude: bool = False) -> Any:
        """A result without credentials. `content` is its JSON."""
        if (by_claude or not self._by_templates) and holds_mark(content) and await self.load():
            self.add(_marked(output))
        cleaned = await compute(self.without_credentials, output, content)
        await self.save()
        return cleaned

    async def is_literal(self, output: Any, content: bytes) -> bool:
        """Whether a result holds the mark, but only as ordinary data."""
        return holds_mark(content) and (not await self.load() or not any(map(self._is_known, _marked(output))))

    async def inherit(self, output: Any, content: bytes) -> None:
        """For a result that another run has redacted."""
        if holds_mark(content):
            self.add(_marked(output))
            await self.save()

    async def check(self, sent: Callable[[], bytes], scope: Scope, act: str = "This call would send") -> None:
        if self._by_templates and not (WATCHER in scope and scope[WATCHER].passed_on):
            return
        if holds_mark(sent()) and (self._by_templates or await self.load()):
            raise _blocked(act)

    def add(self, texts: Iterable[str]) -> None:
        new = {digest(text.encode()) for text in texts} - self._known
        self._known |= new
        self._unsaved |= new

    async def save(self) -> None:
        if names := self._unsaved.copy():
            await asyncio.gather(*(self._blobs.put(f"{self._folder}/{name}", b"true") for name in names))
            self._unsaved -= names

    def with_stand_ins(self, scope: Scope, paths: Iterable[tuple[str, ...]]) -> Scope | None:
        """The scope with the stand-in in each redacted text that these paths may reach. None if there is none."""
        changed: dict[str, Any] = {}
        for name, *keys in paths:
            if name == "steps":  # These are mostly the same for each row, and may be large.
                for step in scope[name].keys() & (keys[:1] or scope[name]):
                    output, known = scope[name][step], self._swapped.get(step)
                    if known is None or known[0] is not output:
                        known = self._swapped[step] = (output, self._swap(output))
                    if known[1] is not output:
                        changed.setdefault(name, dict(scope[name]))[step] = known[1]
            elif name in scope and name not in self._never and (other := self._swap(scope[name])) is not scope[name]:
                changed[name] = other
        return {**scope, **changed} if changed else None

    async def through(self, compute: Callable[[Any, bool], Awaitable[Any]], given: Any) -> Any:
        """What `compute` makes of `given`, with the mark in each text that it made from a redacted one.

        It is told whether it runs twice, and must then not depend on the clock or on chance. The result's order may
        depend on the redacted text, so a text counts as untouched if the second result has it anywhere.
        """
        if not self._known or (swapped := await asyncio.to_thread(self._swap, given)) is given:
            return await compute(given, False)
        result = await compute(given, True)
        try:
            other = await compute(swapped, True)
        except ChainstayError:
            raise _blocked("Whether this step succeeds depends on") from None

        def with_marks(value: Any, untouched: set[str]) -> Any:
            if isinstance(value, str) and value not in untouched:
                value = value if holds_mark(value.encode()) else REDACTED
                self.add([value])
            if isinstance(value, dict):
                return {with_marks(key, untouched): with_marks(item, untouched) for key, item in value.items()}
            return [with_marks(item, untouched) for item in value] if is_list(value) else value

        return await asyncio.to_thread(lambda: with_marks(result, set(_texts(other, tables=True))))

    def _swap(self, value: Any) -> Any:
        """The very same object if it holds no redacted text."""
        if not any(map(self._is_known, _marked(value, tables=True))):
            return value
        if isinstance(value, str):
            return value.replace(REDACTED, _STAND_IN).replace("%5Bredacted%5D", _STAND_IN)
        if not isinstance(value, dict):
            return [self._swap(item) for item in value]
        return like(value, {self._swap(key): self._swap(item) for key, item in value.items()})

    def _is_known(self, text: str) -> bool:
        return digest(text.encode()) in self._known

    async def load(self) -> bool:
        """Whether the run has any redacted text."""
        if not self._loaded:
            self._known.update(await self._blobs.names(self._folder))
            self._loaded = True
        return bool(self._known)


class _Watcher:
    """Renders one call's templates, and notes whether any gave something that was made from a redacted text."""

    def __init__(self, texts: RedactedTexts) -> None:
        self._texts = texts
        self.passed_on = False

    def __call__(self, render: Callable[[Scope], Any], paths: Iterable[tuple[str, ...]], scope: Scope) -> Any:
        value = render(scope)
        if (swapped := self._texts.with_stand_ins(scope, paths)) is None:
            return value
        try:
            other = render(swapped)
        except ChainstayError:
            other = None
        return self._with_marks(value, other)

    def _with_marks(self, value: Any, other: Any) -> Any:
        """The value, with the mark wherever its text differs from the other rendering's."""
        if value is other or value == other or not (isinstance(value, str | dict) or is_list(value)):
            return value
        self.passed_on = True
        if isinstance(value, str):
            value = (
                value
                if holds_mark(value.encode())
                else _mark_difference(value, other if isinstance(other, str) else "")
            )
            self._texts.add([value])
        elif isinstance(value, dict):
            others = other if isinstance(other, dict) else {}
            items = {key: self._with_marks(item, others.get(key)) for key, item in value.items()}
            return like(value, items)
        elif isinstance(value, list):  # A table is passed on as it is.
            alike = isinstance(other, list) and len(other) == len(value)
            return [self._with_marks(item, other[at] if alike else None) for at, item in enumerate(value)]
        return value


def _blocked(act: str) -> ChainstayError:
    return ChainstayError(
        "blocked",
        f"{act} `[redacted]`, which stands for a credential that an earlier result held. "
        "Write the ${NAME} where it is used, or leave that value out.",
    )


def _mark_difference(text: str, other: str) -> str:
    """What both texts start with, and then the mark."""
    pairs = enumerate(zip(text, other, strict=False))
    return text[: next((at for at, (one, two) in pairs if one != two), 0)] + REDACTED


def _marked(value: Any, *, tables: bool = False) -> Iterator[str]:
    return (text for text in _texts(value, tables=tables) if "redacted" in text and holds_mark(text.encode()))


def _texts(value: Any, *, tables: bool) -> Iterator[str]:
    """Each text in a value, keys included. Reading `tables` blocks."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list) or (tables and is_list(value)):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _texts(item, tables=tables)
