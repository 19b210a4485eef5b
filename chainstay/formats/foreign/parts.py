"""Typed reading of a foreign document, in which every value knows its place."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from chainstay import limits
from chainstay.errors import suggest
from chainstay.exact_json import decoder
from chainstay.flow.checks import Keys
from chainstay.json_values import as_text, kind_of


class UnsupportedError(Exception):
    """Part of a file that cannot be translated. With no `at`, the place is the node or field that was being read."""

    def __init__(self, message: str, at: Keys | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.at = at


def bare(label: str) -> str:
    """A label without its case, spacing and unit, so that `Delay Before (sec)` is `delayBefore`."""
    return re.sub(r"sec(ond)?s?$", "", re.sub(r"[\W_]", "", label.lower()))


def read_json(text: str) -> Any:
    """JSON inside a text. Raises ValueError, whose message never quotes the text, since it may hold a token."""
    reader = decoder()
    reader.strict = False  # People press Enter inside such strings.
    try:
        value = reader.decode(text)
        json.dumps(value, ensure_ascii=False).encode()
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
    """A value in the file. An absent, null or empty one is false, and reads as the default."""

    value: Any
    at: Keys = ()

    def __bool__(self) -> bool:
        return self.value not in (None, "", [], {})

    def __getitem__(self, key: str) -> "Part":
        return Part(self._mapping().get(key), (*self.at, key))

    def labelled(self, *labels: str) -> "Part":
        """The first of these fields that is filled in, in any case or spacing."""
        fields = {bare(key): part for key, part in self.fields().items() if part}
        return next((fields[bare(each)] for each in labels if bare(each) in fields), Part(None, (*self.at, labels[0])))

    def fields(self) -> dict[str, "Part"]:
        return {key: Part(item, (*self.at, key)) for key, item in self._mapping().items()}

    def items(self) -> list["Part"]:
        if self and not isinstance(self.value, list):
            raise self._expected("a list")
        return [Part(item, (*self.at, index)) for index, item in enumerate(self.value or [])]

    def decoded(self) -> "Part":
        """An object or list that may have been saved as JSON text."""
        if not isinstance(self.value, str):
            return self
        try:
            return Part(read_json(self.value.strip() or "null"), self.at)
        except ValueError as error:
            raise self.refuse(f"this text is not valid JSON: {error}. Correct it.") from None

    def text(self, default: str = "") -> str:
        if self and isinstance(self.value, dict | list):
            raise self._expected("text")
        return as_text(self.value) if self else default

    def required(self) -> str:
        if not self.text().strip():
            raise self.refuse(f"`{self.at[-1]}` is missing or empty. Fill it in.")
        return self.text()

    def choice(self, *choices: str) -> str:
        """One of the choices, in any case or spacing; by default the first."""
        written = self.text(choices[0])
        for each in choices:
            if bare(each) == bare(written):
                return each
        raise self.refuse(f"{written!r} is not supported. {suggest(written, choices, 'values')}")

    def number(self) -> float | None:
        text = self.text().strip()
        if text and not re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", text):
            raise self._expected("a number, 0 or more")
        return None if not text else float(text) if float(text) % 1 else int(float(text))

    def flag(self, default: bool = False) -> bool:
        return self.choice("false", "true") == "true" if self else default

    def only(self, known: Collection[str]) -> None:
        spellings = set(map(bare, known))
        for key, part in self.fields().items():
            if bare(key) not in spellings:
                raise part.refuse(f"there is no field {key!r}. {suggest(key, known, 'fields')}")

    def refuse(self, message: str) -> UnsupportedError:
        return UnsupportedError(message, self.at)

    def _mapping(self) -> dict[str, Any]:
        if self and not isinstance(self.value, dict):
            raise self._expected("an object")
        return self.value or {}

    def _expected(self, kind: str) -> UnsupportedError:
        return self.refuse(f"this should be {kind}, not {kind_of(self.value)}. Correct it.")
