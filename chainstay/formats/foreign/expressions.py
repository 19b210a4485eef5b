"""One parser for the foreign expression languages, which differ in little but what their names mean.

It evaluates nothing: it writes the native expression that means the same.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from chainstay import limits
from chainstay.formats.foreign import methods
from chainstay.formats.foreign.code import Binds, Code, constant, keyed, listed, loose
from chainstay.formats.foreign.parts import UnsupportedError
from chainstay.json_values import shorten

_NAME = r"[^\W\d]\w*"
_STRING = r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
_NUMBER = r"[0-9]{1,100}(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(rf"\s*(not\s+in\b|\$?{_NAME}|{_STRING}|{_NUMBER}|[=!]==?|[<>]=|&&|\|\||\?\?|\*\*|//|\S|$)", re.S)
_MEMBER = re.compile(r"\??\.(\w+)")
_ITEM = re.compile(r"\s*item((?:\.\w+)*)\s*(?:([=!]=|[<>]=?)=?(.+))?", re.S)
_WORDS = {"true": True, "True": True, "false": False, "False": False, "nil": None, "null": None, "None": None}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", '"': '"', "'": "'", "/": "/"}
_SPELLINGS = {"||": "or", "&&": "and", "===": "==", "!==": "!="}
_ORDERINGS = ("<", "<=", ">", ">=")
_AS_CALLS = ("contains", "startsWith", "endsWith")
_COMPARISONS = ("==", "!=", "in", "not in", *_ORDERINGS, *_AS_CALLS)
_LEVELS = (("or",), ("and",), _COMPARISONS, ("??",), ("+", "-"), ("*", "/", "//", "%"), ("**",))
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators}


class SyntaxProblemError(UnsupportedError):
    """Text that is no expression, which a reader may take as plain text instead."""


@dataclass(frozen=True)
class Language:
    resolve: Callable[[str, list[str]], Code | None]
    """What a name means. It may take the keys that it needs from the front of those that follow the name."""
    lenient: bool = True
    """A missing key is null, not an error."""
    quoted: Callable[[str], Code] = constant
    """What text in quotes means."""


def translate(source: str, language: Language) -> Code:
    parser = Parser(source, 0, language)
    code = parser.expression()
    parser.expect("")
    return code


class Parser:
    def __init__(self, source: str, position: int, language: Language) -> None:
        self.position = position
        self._source = source
        self._start = position
        self._language = language
        self._depth = 0

    def expression(self) -> Code:
        condition = self._binary(0)
        if self._take("?"):
            chosen = self._nested(self.expression)
            self.expect(":")
        elif self._take("if"):
            chosen, condition = condition, self._binary(0)
            self.expect("else")
        else:
            return condition
        return loose(f"{chosen:o} if {condition:o} else {self._nested(self.expression):o}")

    def operand(self) -> Code:
        """A value and the keys, indexes and calls that follow it with no space between."""
        code = self._primary()
        while True:
            if self._source.startswith("[", self.position):
                code = self._index(code)
            elif member := _MEMBER.match(self._source, self.position):
                self.position = member.end()
                code = self._member(code, member[1])
            else:
                return code

    def closed_by(self, closing: str) -> tuple[Code, int]:
        """An expression, and the position after its closing braces."""
        code = self.expression()
        for brace in closing:
            self.expect(brace)
        return code, self.position

    def expect(self, token: str) -> None:
        if not self._take(token):
            raise self._unexpected(repr(token) if token else "an operator")

    def _binary(self, lowest: int) -> Code:
        left = self._nested(self._unary)
        while (level := _PRECEDENCE.get(operator := self._operator(), -1)) >= lowest:
            self._next()
            right = self._nested(lambda: self._binary(level + (operator != "**")))
            left = _combine(left, operator, right)
            if operator in _COMPARISONS and self._operator() in _COMPARISONS:
                raise self._unexpected("`and` between two comparisons")
        return left

    def _operator(self) -> str:
        token = " ".join(self._peek()[1].split())
        return _SPELLINGS.get(token, token)

    def _unary(self) -> Code:
        if self._take("not"):
            return loose(f"not {self._binary(_PRECEDENCE['==']):o}")
        if self._take("!"):
            return loose(f"not {self._nested(self._unary):o}")
        if self._take("-"):
            value = self._binary(_PRECEDENCE["**"])
            return replace(loose(f"-{value:a}"), constant=value.constant)
        return self.operand()

    def _primary(self) -> Code:
        token = self._peek()[1]
        if not re.fullmatch(rf"[(\[{{]|\$?{_NAME}|{_STRING}|{_NUMBER}", token, re.S):
            raise self._unexpected("a value")
        self._next()
        if token == "(":
            code = self.expression()
            self.expect(")")
            return code
        if token == "[":
            return listed([self.expression() for _ in self._until("]")])
        if token == "{":
            return keyed(dict(self._pair() for _ in self._until("}")))
        if token[0] in "'\"":
            return self._language.quoted(_unquote(token))
        if token[0] in "0123456789":
            if not math.isfinite(float(token)):
                raise UnsupportedError(f"{shorten(token, 40)} is too large a number. Write a smaller one.")
            return constant(int(token) if token.isdigit() else float(token))
        return constant(_WORDS[token]) if token in _WORDS else self._name(token)

    def _name(self, name: str) -> Code:
        if self._source.startswith("(", self.position):
            if name[0] != "$" and name not in methods.NAMES and self._language.resolve(name, []) is None:
                raise self._unexpected("an operator")
            return methods.call(name.removeprefix("$"), self._arguments())
        ends = [self.position]
        keys = []
        while (member := _MEMBER.match(self._source, ends[-1])) and not self._source.startswith("(", member.end()):
            keys.append(member[1])
            ends.append(member.end())
        code = self._language.resolve(name, keys)
        if code is None:
            raise SyntaxProblemError(f"there is nothing named {name!r} in {self._shown()}. Put text in quotes.")
        self.position = ends[-1 - len(keys)]
        return code

    def _member(self, code: Code, name: str) -> Code:
        lenient = self._language.lenient
        if not self._source.startswith("(", self.position):
            if name.isascii() and name.isdigit() and len(name) < 10:
                return code.reach(f"[{int(name)}]", optional=lenient)
            return code.pipe("size") if name == "length" else code.key(name, optional=lenient)
        if (
            name in methods.OVER_ITEMS
            and (quoted := _TOKEN.match(self._source, self.position + 1))
            and quoted[1] != ")"
        ):
            return self._over_items(code, name)
        return methods.call(name, [code, *self._arguments()])

    def _over_items(self, code: Code, name: str) -> Code:
        self.expect("(")
        token = self._next()
        item = _ITEM.fullmatch(_unquote(token)) if re.fullmatch(_STRING, token, re.S) else None
        try:
            if not item or not self._take(")"):
                raise SyntaxProblemError("")
            parser = Parser(item[3] or "0", 0, self._language)
            parser._depth = self._depth
            value = parser._binary(_PRECEDENCE["??"])
            parser.expect("")
        except SyntaxProblemError:
            raise UnsupportedError(
                f'{name}() takes only a quoted path such as "item.id", or for filter() one comparison such as '
                '"item.id > 3". Chain two calls, or use a `script` step in a native flow.'
            ) from None
        return methods.over_items(name, code, item[1][1:], (item[2], value) if item[2] else None)

    def _index(self, code: Code) -> Code:
        self.expect("[")
        start = "" if self._peek()[1] == ":" else str(self.expression())
        if self._take(":"):
            stop = "" if self._peek()[1] == "]" else str(self.expression())
            self.expect("]")
            return Code(f"{code:a}[{start}:{stop}]")
        self.expect("]")
        return code.reach(f"[{start}]", optional=self._language.lenient)

    def _arguments(self) -> list[Code]:
        self.expect("(")
        return [self.expression() for _ in self._until(")")]

    def _pair(self) -> tuple[str, Code]:
        if not re.fullmatch(f"{_NAME}|{_STRING}", self._peek()[1], re.S):
            raise self._unexpected("a key")
        key = self._next()
        self.expect(":")
        return _unquote(key) if key[0] in "'\"" else key, self.expression()

    def _until(self, closing: str) -> Iterator[None]:
        """Yields before each item of a comma-separated list."""
        while not self._take(closing):
            yield
            if self._peek()[1] != closing:
                self.expect(",")

    def _nested(self, parse: Callable[[], Code]) -> Code:
        self._depth += 1
        if self._depth > limits.NESTING // 2:
            raise UnsupportedError(f"{self._shown()} is nested too deeply. Split it up.")
        code = parse()
        self._depth -= 1
        return code

    def _peek(self) -> re.Match[str]:
        token = _TOKEN.match(self._source, self.position)
        assert token
        return token

    def _next(self) -> str:
        token = self._peek()
        self.position = token.end()
        return token[1]

    def _take(self, token: str) -> bool:
        found = self._peek()[1] == token
        if found:
            self._next()
        return found

    def _shown(self) -> str:
        """Only as far as it was read, since the text around an expression may hold a token."""
        return repr(shorten(self._source[self._start : self._peek().end()].strip(), 80))

    def _unexpected(self, wanted: str) -> SyntaxProblemError:
        found = repr(shorten(self._peek()[1], 20)) if self._peek()[1] else "the end"
        return SyntaxProblemError(f"the expression {self._shown()} has {found} where {wanted} should be. Correct it.")


def _combine(left: Code, operator: str, right: Code) -> Code:
    if operator == "??":
        return left.otherwise(right)
    if operator in _AS_CALLS:
        return methods.call(operator, [left, right])
    if operator in ("in", "not in"):
        found = right.pipe(f"contains({left})")
        return found if operator == "in" else loose(f"not {found}")
    guards = []
    if operator in _ORDERINGS:  # In these languages what cannot be compared does not match.
        kinds = ["string" if each.source[0] in "'\"" else "number" for each in (left, right) if each.constant]
        for each in (left, right):
            subject = each.source if each.optional and kinds else f"{each:o}"
            guards += [] if each.constant else [f"{subject} is {kinds[0] if kinds else 'not none'} and "]
        if kinds:
            left, right = (replace(each, optional=False) for each in (left, right))
    return Code(f"{''.join(guards)}{left:o} {operator} {right:o}", Binds.LOOSELY)


def _unquote(token: str) -> str:
    def character(match: re.Match[str]) -> str:
        return chr(int(match[1][1:], 16)) if len(match[1]) > 1 else _ESCAPES.get(match[1], match[0])

    text = re.sub(r"\\(u[0-9a-fA-F]{4}|.)", character, token[1:-1], flags=re.S)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
