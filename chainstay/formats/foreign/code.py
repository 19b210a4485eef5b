"""Pieces of native template code, put together without changing what they mean."""

import re
from dataclasses import dataclass
from decimal import Decimal
from enum import IntEnum

from chainstay import limits
from chainstay.formats.foreign.parts import UnsupportedError


class Binds(IntEnum):
    """How tightly a piece holds together, and so where it needs brackets."""

    LOOSELY = 0
    FILTER = 1
    ATOM = 2


@dataclass(frozen=True)
class Code:
    source: str
    binds: Binds = Binds.ATOM
    optional: bool = False
    """It looks up a key that may be missing, which must then read as null."""
    constant: bool = False
    whole: "Code | None" = None
    """The object that this is a selection from, in which keys are looked up directly."""
    variable: bool = False
    """It is a `${NAME}`, which can stand only in text."""

    def __post_init__(self) -> None:
        if len(self.source) > limits.EXPRESSION_LENGTH:
            raise UnsupportedError(
                f"an expression grows past the limit of {limits.EXPRESSION_LENGTH:,} characters. Split it up."
            )

    def __str__(self) -> str:
        """Its value, where no operator stands beside it."""
        if self.variable:
            raise UnsupportedError(
                "a global or credential can only stand alone or in text. Take it out of this expression."
            )
        return f"{self.source} | default(none)" if self.optional else self.source

    def __format__(self, spec: str) -> str:
        """`{:o}` is an operand or a filter's input, and `{:a}` is what a dot or bracket may follow."""
        binds = Binds.FILTER if self.optional else self.binds
        needed = {"o": Binds.FILTER, "a": Binds.ATOM, "": Binds.LOOSELY}[spec]
        return f"({self})" if binds < needed else str(self)

    def key(self, name: str, *, optional: bool = False) -> "Code":
        plain = re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
        return self.reach(f".{name}" if plain else f"[{name!r}]", optional=optional)

    def reach(self, suffix: str, *, optional: bool = False) -> "Code":
        base = self.whole or self
        return Code((base.source if base.optional else f"{base:a}") + suffix, optional=optional or base.optional)

    def pipe(self, filters: str) -> "Code":
        return Code(f"{self:o} | {filters}", Binds.FILTER)

    def otherwise(self, other: "Code") -> "Code":
        return Code(f"{self.source if self.optional else format(self, 'o')} | default({other})", Binds.FILTER)

    def template(self) -> str:
        return self.source if self.variable else f"{{{{ {self} }}}}"


def constant(value: object) -> Code:
    source = str(value).lower() if value is None or isinstance(value, bool | Decimal) else repr(value)
    return Code(source, Binds.LOOSELY if source.startswith("-") else Binds.ATOM, constant=True)


def loose(source: str) -> Code:
    return Code(source, Binds.LOOSELY)


def listed(items: list[Code]) -> Code:
    return Code(f"[{', '.join(map(str, items))}]")


def keyed(items: dict[str, Code]) -> Code:
    return Code(f"{{{', '.join(f'{key!r}: {item}' for key, item in items.items())}}}")


def output_of(step: str) -> Code:
    return Code("steps").key(step)


def variable(kind: str, name: str) -> Code:
    """A value that the product keeps outside the file. The prefix keeps the rest of the environment out of reach."""
    return Code(f"${{CHAINSTAY_{kind}_{re.sub('[^A-Z0-9]', '_', name.upper())}}}", variable=True)


INPUT = Code("input")
CAUSE = Code("error.message.split(': ', 1)[-1]")
"""A caught error's message without its file and line, which a converted file would not share."""
