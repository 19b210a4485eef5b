"""What a sheet's values do not tell: what is hidden, merged or computed, and the formats that make codes."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from string import ascii_letters
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

from chainstay.clients.tables.number_formats import is_code_format

_SIGNS = tuple(
    re.compile(each)
    for each in (rb"""hidden=["'][1t]""", rb"mergeCell ", rb"[/:]f>(?!<v>[^<]{1,16}<)", rb"/><v>[^<]{17}")
)
"""Of something hidden, of merged cells, and of a formula whose result is missing or long."""
_FORMULA = re.compile(rb"f>")
_OVERLAP = 64
_RECALCULATES = re.compile(rb"""fullCalcOnLoad=["'][1t]""")
_BLOCK_BYTES = 1024 * 1024
COLUMNS = 16_384


@dataclass
class Appearance:
    """Rows go by their number, and columns by their index."""

    formats: dict[int, dict[int, str]] = field(default_factory=lambda: defaultdict(dict))
    hidden_rows: set[int] = field(default_factory=set)
    hidden_columns: set[int] = field(default_factory=set)
    formulas: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    """The columns, in each row, of the formulas that give a number."""
    merged: list[tuple[range, int]] = field(default_factory=list)
    """The rows and the first column of each merged cell that spans rows."""
    never_opened: bool = False
    """A program wrote the workbook, and left its formulas for a spreadsheet to compute."""


def appearance(path: Path, sheet: str) -> Appearance:
    found = Appearance()
    with ZipFile(path) as book:
        styles, name = _code_styles(book), _sheet_file(book, sheet)
        found.never_opened = bool(_RECALCULATES.search(book.read("xl/workbook.xml")))
        if not styles and not _shows(book, name, (*_SIGNS, _FORMULA) if found.never_opened else _SIGNS):
            return found
        row = column = 0
        is_number = False

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal row, column, is_number
            tag = tag.rpartition(":")[2]
            if tag == "c":
                is_number = attributes.get("t", "n") == "n"
                column = _column_index(attributes["r"]) if "r" in attributes else column + 1
                if code := styles.get(attributes.get("s", "0")):
                    found.formats[row][column] = code
            elif tag == "f" and is_number:
                found.formulas[row].append(column)
            elif tag == "mergeCell":
                first, _, last = attributes["ref"].partition(":")
                if len(rows := range(_row_number(first), _row_number(last or first) + 1)) > 1:
                    found.merged.append((rows, _column_index(first)))
            elif tag == "row":
                row, column = int(attributes.get("r", row + 1)), -1
                if _is_hidden(attributes):
                    found.hidden_rows.add(row)
            elif tag == "col" and _is_hidden(attributes):
                found.hidden_columns.update(
                    range(max(int(attributes["min"]) - 1, 0), min(int(attributes["max"]), COLUMNS))
                )

        parser = expat.ParserCreate()
        parser.StartElementHandler = start
        with book.open(name) as file:
            parser.ParseFile(file)
    return found


def _is_hidden(attributes: dict[str, str]) -> bool:
    return attributes.get("hidden") in ("1", "true")


def _shows(book: ZipFile, name: str, signs: "tuple[re.Pattern[bytes], ...]") -> bool:
    """A quick test, which spares most sheets a second parsing."""
    with book.open(name) as file:
        end = b""
        while block := file.read(_BLOCK_BYTES):
            if any(sign.search(end + block) for sign in signs):
                return True
            end = block[-_OVERLAP:]
    return False


def _code_styles(book: ZipFile) -> dict[str, str]:
    if "xl/styles.xml" not in book.namelist():
        return {}
    root = ElementTree.fromstring(book.read("xl/styles.xml"))
    codes = {each.get("numFmtId"): each.get("formatCode", "") for each in root.iterfind("{*}numFmts/{*}numFmt")}
    styles = (codes.get(each.get("numFmtId"), "") for each in root.iterfind("{*}cellXfs/{*}xf"))
    return {str(at): code for at, code in enumerate(styles) if is_code_format(code)}


def _sheet_file(book: ZipFile, name: str) -> str:
    sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    link = {sheet.get("name"): value for sheet in sheets for key, value in sheet.items() if key.endswith("}id")}[name]
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = {each.get("Id"): each.get("Target", "") for each in links}[link]
    return target[1:] if target.startswith("/") else f"xl/{target}"


def _row_number(reference: str) -> int:
    return int(reference.lstrip(ascii_letters))


def _column_index(reference: str) -> int:
    index = 0
    for letter in reference.rstrip("0123456789").upper():
        index = index * 26 + ord(letter) - ord("A") + 1
    return index - 1
