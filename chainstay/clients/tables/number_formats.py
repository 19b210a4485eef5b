"""Finds the cells of a workbook whose format makes a code of a number, as `00000` shows 501 as the postcode 00501.

Calamine, which reads the values, does not give formats. Those that only round or group an amount are not applied.
"""

import re
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

_TOKEN = re.compile(r'"[^"]*"|\\.|[_*].|\[[^\]]*\]|.', re.DOTALL)
_AT_MOST = re.compile(r"\[<=(\d+)\]([^;]*);([^;]*)")  # Excel's own formats for telephone numbers and postcodes.


def code_formats(path: Path, sheet: str) -> dict[int, dict[int, str]]:
    """The format of each such cell, by its row's number and its column's index."""
    with ZipFile(path) as book:
        styles = _code_styles(book)
        if not styles:
            return {}
        found: dict[int, dict[int, str]] = defaultdict(dict)
        row = column = 0

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row, column
            tag = tag.rpartition(":")[2]
            if tag == "row":
                row, column = int(attributes.get("r", row + 1)), -1
            elif tag == "c":
                column = _column_index(attributes["r"]) if "r" in attributes else column + 1
                if code := styles.get(attributes.get("s", "0")):
                    found[row][column] = code

        parser = expat.ParserCreate()
        parser.StartElementHandler = start
        with book.open(_sheet_file(book, sheet)) as file:
            parser.ParseFile(file)
        return found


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


def _code_styles(book: ZipFile) -> dict[str, str]:
    if "xl/styles.xml" not in book.namelist():
        return {}
    root = ElementTree.fromstring(book.read("xl/styles.xml"))
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in root.iterfind("{*}numFmts/{*}numFmt")}
    styles = (codes.get(each.get("numFmtId"), "") for each in root.iterfind("{*}cellXfs/{*}xf"))
    return {str(at): code for at, code in enumerate(styles) if _makes_code(_tokens(code))}


def _sheet_file(book: ZipFile, name: str) -> str:
    sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    link = {sheet.get("name"): value for sheet in sheets for key, value in sheet.items() if key.endswith("}id")}[name]
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.get("Target", "") for each in links}[link]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _column_index(reference: str) -> int:
    index = 0
    for letter in reference.rstrip("0123456789").upper():
        index = index * 26 + ord(letter) - ord("A") + 1
    return index - 1
