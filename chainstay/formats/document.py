"""A YAML or JSON file as plain data, with the line of each part."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.reader import ReaderError

from chainstay import limits
from chainstay.errors import ChainstayError
from chainstay.exact_json import fraction
from chainstay.flow.checks import Keys, Problem

_WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
_WORDS |= {spelling: value for word, value in _WORDS.items() for spelling in (word.title(), word.upper())}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,3})?")
_JSON_TOKEN = re.compile(r'("[^"\\]*(?:\\.[^"\\]*)*")(\s*:)?|[^\s,\[\]{}]+|[\[\]{}]')
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_INDENT = "Indent with spaces, line up the keys of one mapping, and quote text that holds `: ` or ` #`."
_QUOTE = 'Put quotes round a value that starts with {{, or that has ${...} inside [ ] or { }: key: "{{ x }}".'


@dataclass
class Document:
    path: Path
    data: Any = None
    lines: dict[Keys, int] = field(default_factory=dict)

    def line(self, at: Keys) -> int:
        """The line of a place, or of the nearest part around it."""
        return next((self.lines[at[:end]] for end in range(len(at), 0, -1) if at[:end] in self.lines), 1)

    def refuse(self, problems: list[Problem]) -> ChainstayError:
        found = sorted({(self.line(at), _label(at), message) for at, message in problems})
        return ChainstayError("invalid_flow", "\n".join(f"{self.path}:{n}: {at}{text}" for n, at, text in found))


def _label(at: Keys) -> str:
    path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in at)
    return f"{path.removeprefix('.')}: " if path else ""


class _MalformedError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(f"{line}: {message}")


def read_document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise ChainstayError("invalid_flow", f"{path}: cannot be read: {error.strerror}.") from None
    if len(content) > limits.FILE_BYTES:
        raise ChainstayError(
            "invalid_flow", f"{path}: larger than the limit of {limits.FILE_BYTES:,} bytes. Move data to a table."
        )
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ChainstayError("invalid_flow", f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from None
    return parse_document(text, path)


def parse_document(text: str, path: Path) -> Document:
    document = Document(path)
    try:
        if text.startswith("```"):
            raise _MalformedError(1, "this starts with a Markdown fence. Remove the ``` lines.")
        if path.suffix.lower() == ".json" and text.strip():
            _parse_json(text, document)
        else:
            _parse_yaml(text, document)
    except _MalformedError as error:
        raise ChainstayError("invalid_flow", f"{path}:{error}") from None
    return document


def _parse_json(text: str, document: Document) -> None:
    try:
        document.data = json.loads(text, parse_constant=str, parse_float=_fraction_or_text)
    except json.JSONDecodeError as error:
        message = (
            f"not valid JSON: {error.msg} at column {error.colno}. Check the commas and quotes; JSON has no comments."
        )
        raise _MalformedError(error.lineno, message) from None
    except RecursionError:
        pass  # The pass below finds the line.
    except ValueError:
        raise _MalformedError(1, "a number is too long. Put quotes round it.") from None
    _locate_json(text, document.lines)


def _fraction_or_text(text: str) -> Any:
    try:
        return fraction(text)
    except ValueError:
        return text


def _locate_json(text: str, lines: dict[Keys, int]) -> None:
    """Adds the lines, and refuses what JSON's parser lets by. The text is known to be JSON."""
    at: list[Any] = []
    line, position = 1, 0
    for token in _JSON_TOKEN.finditer(text):
        line += text.count("\n", position, token.start())
        position = token.start()
        string = token[1] and _whole_characters(json.loads(token[1]), line)
        if token[0] in ("]", "}"):
            at.pop()
        elif token[2]:
            at[-1] = string
            if tuple(at) in lines:
                raise _twice(string, line)
            lines[tuple(at)] = line
        else:
            if at and isinstance(at[-1], int):
                at[-1] += 1
            lines.setdefault(tuple(at), line)
            _check_limits(len(lines), len(at), line)
            if token[0] in ("[", "{"):
                at.append(-1 if token[0] == "[" else "")


def _parse_yaml(text: str, document: Document) -> None:
    try:
        _Builder(document).build(text)
    except MarkedYAMLError as error:
        line = error.problem_mark.line
        source = "".join(text.splitlines()[line : line + 1])
        remedy = _QUOTE if "{{" in source or "${" in source else _INDENT
        if "\xa0" in source:
            remedy = "The line has a no-break space, as text from a web page does. Retype its spaces."
        raise _MalformedError(line + 1, f"not valid YAML: {error.problem}. {remedy}") from None
    except ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _MalformedError(
            line, f"not valid YAML: it holds the control character {error.character:#x}. Remove it."
        ) from None
    except (YAMLError, AssertionError, ValueError, OverflowError) as error:
        raise _MalformedError(1, f"not valid YAML: {str(error).splitlines()[0]}. Correct it.") from None


class _Builder:
    """Builds values from the parser's events, so that limits apply before any work and dates and 01234 stay text."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._anchors: dict[str, tuple[Any, int, int]] = {}
        self._size = 0
        self._deepest = 0

    def build(self, text: str) -> None:
        self._events = iter(YAML(typ="safe", pure=True).parse(text))
        starts = (event for event in self._events if isinstance(event, events.DocumentStartEvent))
        for count, start in enumerate(starts):
            value = self._value(next(self._events), ())
            if count and value is not None:
                raise _MalformedError(start.start_mark.line + 1, "a second document starts here. Keep one to a file.")
            self._document.data = self._document.data if count else value

    def _value(self, event: Any, at: Keys) -> Any:
        line = event.start_mark.line + 1
        self._document.lines.setdefault(at, line)
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise _MalformedError(
                    line, f"*{event.anchor} refers to no finished anchor. Quote text that starts with *."
                )
            value, size, height = self._anchors[event.anchor]
            self._grow(size, len(at) + height, line)
            return value
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise _MalformedError(line, "YAML tags are not supported. Quote text that starts with !.")
        size, deepest, self._deepest = self._size, self._deepest, 0
        self._grow(1 + len(getattr(event, "value", "")) // 50, len(at), line)
        if isinstance(event, events.ScalarEvent):
            value = _whole_characters(event.value, line) if event.style or event.tag else _plain(event.value)
        elif isinstance(event, events.SequenceStartEvent):
            value = [self._value(item, (*at, index)) for index, item in enumerate(self._children())]
        else:
            value = self._mapping(at)
        if event.anchor:
            self._anchors[event.anchor] = (value, self._size - size, self._deepest - len(at))
        self._deepest = max(deepest, self._deepest)
        return value

    def _children(self) -> Any:
        while not isinstance(event := next(self._events), events.CollectionEndEvent):
            yield event

    def _mapping(self, at: Keys) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merges = False
        for key in self._children():
            line = key.start_mark.line + 1
            if not isinstance(key, events.ScalarEvent):
                raise _MalformedError(line, f"a key must be plain text. {_QUOTE}")
            name = _whole_characters(key.value, line)
            if name in mapping:
                raise _twice(name, line)
            self._document.lines[(*at, name)] = line
            mapping[name] = self._value(next(self._events), (*at, name))
            merges |= name == "<<" and not key.style
        merged = mapping.pop("<<") if merges else []
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise _MalformedError(
                    self._document.line((*at, "<<")), "`<<` merges mappings only. Give it an alias of one."
                )
            mapping = {**other, **mapping}
        return mapping

    def _grow(self, size: int, depth: int, line: int) -> None:
        self._size += size
        self._deepest = max(self._deepest, depth)
        _check_limits(self._size, depth, line)


def _plain(text: str) -> Any:
    return json.loads(text, parse_float=_fraction_or_text) if _NUMBER.fullmatch(text) else _WORDS.get(text, text)


def _whole_characters(text: str, line: int) -> str:
    """Escapes may spell a character as two halves, which YAML's parser does not join, or as only one."""
    try:
        return text.encode("utf-16", "surrogatepass").decode("utf-16") if _HALF_CHARACTER.search(text) else text
    except UnicodeError:
        raise _MalformedError(line, "a \\u escape gives half a character. Write the character itself.") from None


def _check_limits(values: int, depth: int, line: int) -> None:
    if values > limits.FILE_VALUES:
        message = f"more than the limit of {limits.FILE_VALUES:,} values, aliases expanded. Move data to a table."
        raise _MalformedError(line, message)
    if depth > limits.NESTING:
        raise _MalformedError(line, f"nested more than the limit of {limits.NESTING} deep. Flatten it.")


def _twice(key: str, line: int) -> _MalformedError:
    return _MalformedError(line, f"the key {key!r} appears twice. Remove one.")
