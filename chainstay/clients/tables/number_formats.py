"""Formats that make a code of a number, as `00000` shows 501 as the postcode 00501.

Those that only round or group an amount are not applied.
"""

import re

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|.', re.DOTALL)
_AT_MOST = re.compile(r"\[<=(\d+)\]([^;]*);([^;]*)")  # Excel's own formats for telephone numbers and postcodes.


def is_code_format(code: str) -> bool:
    return _makes_code(_tokens(code))


def shown(number: int, code: str) -> str | int:
    """A whole number as the format shows it."""
    if choice := _AT_MOST.match(code):
        code = choice[2] if number <= int(choice[1]) else choice[3]
    tokens = _tokens(code)
    if number < 0 or not _makes_code(tokens):
        return number
    digits = list(str(number))
    first = next(at for at, token in enumerate(tokens) if token in "0#")
    pieces = []
    for at, token in reversed(list(enumerate(tokens))):
        if token not in ("0", "#"):
            pieces.append(token[1:] if token[0] == "\\" else token.strip('"'))
        elif digits:
            pieces.append("".join(digits) if at == first else digits.pop())
        else:
            pieces.append(token.strip("#"))
    return "".join(reversed(pieces))


def _tokens(code: str) -> list[str]:
    """Those of the first section, which is for positive numbers, without colours and padding."""
    tokens = [token for token in _TOKEN.findall(code) if token[0] not in "[_*"]
    return tokens[: tokens.index(";")] if ";" in tokens else tokens


def _makes_code(tokens: list[str]) -> bool:
    """It pads with zeros or sets the digits apart, and is no format for amounts, fractions or dates."""
    if any(len(token) == 1 and (token in ".,%/?@" or token.isalpha()) for token in tokens):
        return False
    shape = "".join(token if token in ("0", "#") else " " if token in (" ", "\\ ") else "-" for token in tokens)
    return shape.count("0") > 1 or "-" in shape.strip("- ")
