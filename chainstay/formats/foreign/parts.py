"""Typed reading of a foreign document, in which every value knows its place."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from chainstay import limits
from chainstay.errors import suggest
from chainstay.exact_json import decoder, encode
from chainstay.flow.checks import Keys
from chainstay.json_values import as_text, kind_of


class UnsupportedError(Exception):
    """Part of a file that cannot be translated. With no `at`, the place is the node or field that was being read."""

    def __init__(self, message: str, at: Keys | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.at = at


@lru_cache(maxsize=1024)
def bare(label: str) -> str:
    """A label without its case, spacing and unit, so that `Delay Before (sec)` is `delayBefore`."""
    return re.sub(r"sec(ond)?s?$", "", re.sub(r"[\W_]", "", label.lower()))


def read_json(text: str) -> Any:
    """JSON inside a text. Raises ValueError, whose message never quotes the text, since it may hold a token."""
    reader = decoder()
    reader.strict = False  # People press Enter inside such strings.
    try:
        value = reader.decode(text)
        encode(value).encode()
        level = [value]
        for _ in range(limits.NESTING // 2):
            level = [item for each in level for item in _inside(each)]
    except json.JSONDecodeError as error:
        raise ValueError(error.msg) from None
    except (RecursionError, UnicodeError):
        raise ValueError("it is nested too deeply, or holds half a character") from None
    if level:
        raise ValueError("it is nested too deeply")
    return value


def _inside(value: Any) -> Any:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


@dataclass(frozen=True)
class Part:
    """A value in the file. An absent, null or empty one is false, and reads as the default.

    A value of the wrong kind is reported and reads as the default too, so that the rest of the file is still checked.
    """

    value: Any
    at: Keys
    report: Callable[[UnsupportedError], None]

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    def __getitem__(self, key: str) -> "Part":
        return self._inner(key, self._mapping().get(key))

    def labelled(self, *labels: str) -> "Part":
        """The first of these fields that is filled in, in any case or spacing."""
        fields = {bare(key): part for key, part in self.fields().items() if part}
        return next((fields[bare(each)] for each in labels if bare(each) in fields), self._inner(labels[0], None))

    def fields(self) -> dict[str, "Part"]:
        return {key: self._inner(key, item) for key, item in self._mapping().items()}

    def items(self) -> list["Part"]:
        if self and not isinstance(self.value, list):
            self._expect("a list")
            return []
        return [self._inner(index, item) for index, item in enumerate(self.value or [])]

    def holding(self, value: Any) -> "Part":
        """Another value, from the same place."""
        return replace(self, value=value)

    def as_text(self, default: str = "") -> "Part":
        return self.holding(self.text(default))

    def decoded(self) -> "Part":
        """An object or list that may have been saved as JSON text."""
        if not isinstance(self.value, str):
            return self
        try:
            return self.holding(read_json(self.value.strip() or "null"))
        except ValueError as error:
            self.reject(f"this text is not valid JSON: {error}. Correct it.")
            return self.holding(None)

    def text(self, default: str = "") -> str:
        if self and isinstance(self.value, dict | list):
            self._expect("text")
            return default
        return as_text(self.value) if self else default

    def required(self) -> str:
        if not self.text().strip():
            self.reject(f"`{self.at[-1]}` is missing or empty. Fill it in.")
        return self.text()

    def choice(self, *choices: str) -> str:
        """One of the choices, in any case or spacing; by default the first."""
        written = self.text(choices[0])
        for each in choices:
            if bare(each) == bare(written):
                return each
        self.reject(f"{written!r} is not supported. {suggest(written, choices, 'values')}")
        return choices[0]

    def number(self) -> float | None:
        text = self.text().strip()
        if text and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
            self._expect("a number, 0 or more")
            return None
        return None if not text else float(text) if float(text) % 1 else int(float(text))

    def flag(self, default: bool = False) -> bool:
        return self.choice("false", "true") == "true" if self else default

    @property
    def is_on(self) -> bool:
        """Editors save every setting, and write one that is not in use as false, 0 or empty."""
        return bool(self) and self.value not in (False, "false", "{}", "[]")

    def others(self, known: Collection[str]) -> dict[str, "Part"]:
        spellings = set(map(bare, known))
        return {key: part for key, part in self.fields().items() if bare(key) not in spellings}

    def only(self, known: Collection[str]) -> None:
        for key, part in self.others(known).items():
            part.reject(f"there is no field {key!r}. {suggest(key, known, 'fields')}")

    def reject_any(self, names: str, advice: str) -> None:
        """For settings without which the node would do something else. `names` has spaces between them."""
        for name in names.split():
            if (part := self.labelled(name)).is_on:
                part.reject(f"`{name}` is not supported. {advice}")

    def reject(self, message: str) -> None:
        """Reports a problem here. Reading goes on."""
        self.report(self.refuse(message))

    def refuse(self, message: str) -> UnsupportedError:
        """A problem to raise, where the rest of the node cannot be read."""
        return UnsupportedError(message, self.at)

    def _mapping(self) -> dict[str, Any]:
        if self and not isinstance(self.value, dict):
            self._expect("an object")
            return {}
        return self.value or {}

    def _inner(self, key: str | int, value: Any) -> "Part":
        return Part(value, (*self.at, key), self.report)

    def _expect(self, kind: str) -> None:
        self.reject(f"this should be {kind}, not {kind_of(self.value)}. Correct it.")
