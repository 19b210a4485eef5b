"""Foreign text with expressions in it, as native templates. What was plain text stays plain text."""

import re
from collections.abc import Callable
from typing import Any

from chainstay import limits
from chainstay.formats.foreign.code import Code, constant, listed
from chainstay.formats.foreign.parts import Part, UnsupportedError, read_json
from chainstay.json_values import digest
from chainstay.templates.render import literal

Pieces = list[str | Code]


def delimited(text: str, opening: str, closing: str, read: Callable[[str, int], tuple[Code, int]]) -> Pieces:
    """`read` takes the text and the start of an expression, and gives its code and where it ends."""
    pieces: Pieces = []
    position = 0
    while (start := text.find(opening, position)) >= 0:
        # In `{{{x}}}` the outer braces are the text's own.
        while text.startswith(opening, start + 1):
            start += 1
        if text.find(closing, start) < 0:
            raise UnsupportedError(f"a `{opening}` is never closed. Add the `{closing}`.")
        code, end = read(text, start + len(opening))
        pieces += [text[position:start], code]
        position = end
    return [piece for piece in (*pieces, text[position:]) if piece != ""]


def text_template(pieces: Pieces) -> str:
    """A template that always gives text."""
    match pieces:
        case [Code(variable=False) as only]:
            return only.pipe("string").template()
    return joined(pieces)


def joined(pieces: Pieces) -> str:
    """A template in which one expression alone keeps its type."""
    parts = [piece.template() if isinstance(piece, Code) else literal(piece) for piece in pieces]
    if len(parts) > 1 or parts != pieces:
        # Jinja would join a last brace to the next piece, and would rewrite line ends.
        for index, piece in enumerate(pieces):
            if isinstance(piece, str):
                parts[index] = re.sub(r"\r|\{(?=\r|\Z)", lambda found: constant(found[0]).template(), parts[index])
    template = "".join(parts)
    if template.count("{{") > limits.TEXT_EXPRESSIONS:
        raise UnsupportedError(
            f"this text has more than the limit of {limits.TEXT_EXPRESSIONS:,} expressions and braces. Shorten it."
        )
    return template


def spliced(pieces: Pieces) -> Code:
    """The text as one expression."""
    codes = [constant(piece) if isinstance(piece, str) else piece for piece in pieces]
    return codes[0] if len(codes) == 1 and isinstance(pieces[0], str) else listed(codes).pipe("join")


def plain(text: str) -> str:
    return joined([text])


def each_text(value: Any, translate: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {key: each_text(item, translate) for key, item in value.items()}
    if isinstance(value, list):
        return [each_text(item, translate) for item in value]
    return translate(value) if isinstance(value, str) else value


def translated(part: Part, translate: Callable[[str], Any]) -> Any:
    """A field with each text in it translated. A problem is reported at the field, and gives None."""
    try:
        return each_text(part.value, translate)
    except UnsupportedError as error:
        part.reject(error.message)
        return None


def json_template(pieces: Pieces, quoted: Callable[[Pieces], Any], unquoted: Callable[[Code], Any]) -> Any:
    """JSON text is parsed before any value goes in, so that data can neither break it nor add to it.

    `quoted` translates each string, and `unquoted` each expression that stands outside one.
    Raises ValueError if the text is not JSON.
    """
    mark = digest(repr(pieces).encode())
    source, inside = [], False
    for index, piece in enumerate(pieces):
        if isinstance(piece, Code):
            source.append(f"{mark}{index};" if inside else f'"{mark}{index}!"')
        else:
            source.append(piece)
            inside ^= re.sub(r"\\.", "", piece, flags=re.S).count('"') % 2 == 1

    def fill(text: str) -> Any:
        found: list[Any] = re.split(rf"{mark}(\d+)[;!]", text)
        found[1::2] = [pieces[int(index)] for index in found[1::2]]
        is_bare = re.fullmatch(rf"{mark}\d+!", text)
        return unquoted(found[1]) if is_bare else quoted([piece for piece in found if piece != ""])

    filled = each_text(read_json("".join(source)), fill)
    if mark in repr(filled):
        raise UnsupportedError("an expression stands in a key, where data could add an argument. Write the key out.")
    return filled
