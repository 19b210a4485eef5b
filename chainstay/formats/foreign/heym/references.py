"""Heym's `$label.path` references, in text and as values."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

from chainstay.errors import suggest
from chainstay.formats.foreign.code import INPUT, Binds, Code, constant, keyed, listed, loose, variable
from chainstay.formats.foreign.expressions import Language, Parser, SyntaxProblemError, translate
from chainstay.formats.foreign.parts import UnsupportedError, read_json
from chainstay.formats.foreign.texts import Pieces, each_text, joined, json_template, plain, spliced

_REFERENCE = re.compile(r"\$([^\W\d_]\w*)(\.\w|[\[(])?")
_OUTSIDE = {"global": "GLOBAL", "credentials": "CREDENTIAL"}
_UNSUPPORTED = ("UUID", "Date")
_WORD = re.compile(r"\b(?:and|or|in|not|if|contains)\b")

WEBHOOK_INPUT = {"_request": {name: f"{{{{ {name} }}}}" for name in ("headers", "query", "body")}}
"""Any other input is the body alone, whose own fields may have those names."""
_SENT = INPUT.key("_request", optional=True)
BODY = _SENT.key("body").otherwise(INPUT)


def request(body: Code = BODY) -> Code:
    """What a textInput node gives: the request, with the body's fields also at the top."""
    parts = {name: _SENT.key(name).otherwise(Code("{}")) for name in ("headers", "query")}
    return body.pipe(f"merge({keyed(parts | {'body': body})})")


@dataclass
class References:
    upstream: dict[str, Code]
    """By label."""
    parents: list[str]
    alone: bool
    """The node is printed without its workflow, so any label stands for the request."""
    variables: dict[str, list[str]] = field(default_factory=dict)
    """By name, the labels of the nodes that have set it so far, in order."""

    @property
    def first_input(self) -> Code:
        """The output of the first parent that ran."""
        return reduce(Code.otherwise, [self.upstream[label] for label in self.parents] or [request()])

    @property
    def _language(self) -> Language:
        return Language(self._resolve, quoted=lambda text: spliced(shown(self.pieces(text)) or [""]))

    def expression(self, text: str) -> Code:
        """Text as one expression, in which a reference that gives null is empty."""
        return spliced([code or source for source, code in self.pieces(text)])

    def condition(self, text: str) -> Code:
        return translate(text, self._language)

    def text(self, text: str) -> str:
        """A template that gives text."""
        pieces = self.pieces(text)
        if len(pieces) == 1 and isinstance(only := pieces[0][1], Code) and not only.variable:
            return only.pipe("string").template()
        return joined(shown(pieces))

    def value(self, text: str) -> Any:
        """A template that keeps the type of a lone expression."""
        pieces = self.pieces(text)
        codes = [code for _, code in pieces if code]
        between = "".join(source for source, code in pieces if not code)
        if len(codes) == 1 and not between.strip():
            return codes[0].template()
        is_code = re.search(r"[=<>?]|\w\(" if _WORD.search(between) else r"[-+*/%<>=?&|!]|\w\(", between)
        if codes and is_code and not any(code.variable for code in codes):
            with suppress(SyntaxProblemError):
                code = self.condition(text)
                if re.fullmatch(r"[-/\d. ]*", between):  # A date, a path or a dash, unless the values are numbers.
                    code = loose(f"{spliced(shown(pieces))} if {listed(codes)} | reject('number') | list else {code:o}")
                return code.template()
        return joined(shown(pieces))

    def argument(self, text: str) -> Any:
        """Text that looks like JSON is parsed first, so that data stays inside its own value."""
        if text.lstrip().startswith(("{", "[")) and _REFERENCE.search(text):
            with suppress(ValueError):
                return each_text(read_json(text), self.value)
            with suppress(ValueError):
                return json_template([code or source for source, code in self.pieces(text)], joined, Code.template)
        return self.value(text) if "$" in text else plain(text)

    def pieces(self, text: str) -> list[tuple[str, Code | None]]:
        """Each stretch of the text, with its code if it is a reference."""
        pieces: list[tuple[str, Code | None]] = []
        position = 0
        for found in _REFERENCE.finditer(text):
            known = found[1] in (*self.upstream, "input", "now", "vars", *_UNSUPPORTED)
            if found.start() >= position and (known or found[2]):
                parser = Parser(text, found.start(), self._language)
                code = parser.operand()
                pieces += [(text[position : found.start()], None), (text[found.start() : parser.position], code)]
                position = parser.position
        return [piece for piece in (*pieces, (text[position:], None)) if piece[0]]

    def _resolve(self, name: str, keys: list[str]) -> Code | None:
        if not name.startswith("$"):
            return None
        label = name[1:]
        if label in self.upstream:
            return self.upstream[label]
        if label == "input" and keys and len(self.parents) > 1:
            outputs = ", ".join(str(self.upstream[parent]) for parent in self.parents)
            return Code(f"{{}} | merge({outputs})", Binds.FILTER)
        if label == "input":
            return self.first_input
        if label in _OUTSIDE and keys:
            return variable(_OUTSIDE[label], keys.pop(0))
        if label == "vars":
            return self._variable(keys.pop(0) if keys else "")
        if label == "now" and not keys:
            return Code("run.started_at")
        if label in (*_UNSUPPORTED, "now"):
            raise UnsupportedError(f"`{'.'.join([name, *keys[:1]])}` is not supported. Pass the value in the request.")
        if self.alone and keys[:1] == ["body"]:
            del keys[0]
            return BODY
        if self.alone:
            return request()
        raise UnsupportedError(
            f"no node before this one has the label {label!r}. {suggest(label, self.upstream, 'labels')}"
        )

    def _variable(self, name: str) -> Code:
        """Its value from the last node on the way here that ran and set it."""
        setters = [self.upstream[label] for label in self.variables.get(name, ()) if label in self.upstream]
        if not setters:
            known = suggest(name, self.variables, "variables")
            raise UnsupportedError(f"no `variable` node before this one sets {name!r}. Write `$vars.NAME`. {known}")
        return reduce(Code.otherwise, reversed(setters)).key("value", optional=True)


def shown(pieces: list[tuple[str, Code | None]]) -> Pieces:
    """In text, Heym leaves a reference that gives null as it was written."""
    return [
        source if not code else code if code.variable else code.otherwise(constant(source)) for source, code in pieces
    ]
