"""Reads and writes xlsx workbooks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import date, time, timedelta
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, BinaryIO
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile, is_zipfile

from chainstay.clients.tables import grid
from chainstay.clients.tables.appearance import COLUMNS, Appearance, appearance
from chainstay.clients.tables.cells import as_text
from chainstay.clients.tables.files import FileRow, RowReader, empty, invalid, option, places
from chainstay.clients.tables.number_formats import shown
from chainstay.errors import suggest

_ROWS = 1_048_576
_CELL_CHARACTERS = 32_767
_EXACT_BELOW = 10**15  # Excel keeps 15 digits


def read(path: Path, sheet: str | None, hidden: str | None, note: Callable[[str], None]) -> RowReader:
    from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

    if not path.stat().st_size:
        raise empty(path)
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            if sheet is not None and sheet not in book.sheet_names:
                raise invalid(path, f"there is no sheet {sheet!r}. {suggest(sheet, book.sheet_names, 'sheets')}")
            visible = [each.name for each in book.sheets_metadata if each.visible == SheetVisibleEnum.Visible]
            names = visible if sheet is None else [sheet]
            filled = (each for name in names if (each := book.get_sheet_by_name(name, load_merged_cells=False)).height)
            if found := next(filled, None):
                if min(found.height, found.width) == 1 and next(filled, None):
                    message = (
                        f"the first sheet, {found.name!r}, may be a cover and not the table. "
                        f"Name the sheet to read, or remove the others. The sheets are: {', '.join(visible)}."
                    )
                    raise invalid(path, message)
                looks = appearance(path, found.name) if is_zipfile(path) else Appearance()
                if hidden == "keep":
                    looks = replace(looks, hidden_rows=set(), hidden_columns=set())
                elif said := _hidden_note(path, found, looks):
                    note(said)
                _check_computed(path, found, looks)
                return partial(_records, path, found, looks)
            raise empty(path) if sheet is None else invalid(path, f"the sheet {sheet!r} is empty. Name another.")
    except (CalamineError, BadZipFile, ParseError, ExpatError, KeyError, ValueError) as error:
        message = f"not a workbook that can be read ({error}). Save it again as .xlsx, with no password."
        raise invalid(path, message) from None


def _hidden_note(path: Path, sheet: Any, looks: Appearance) -> str | None:
    """Names the hidden rows and columns that hold anything."""
    if not (looks.hidden_rows or looks.hidden_columns):
        return None
    rows: list[int] = []
    columns: dict[int, str] = {}
    for number, cells in enumerate(sheet.iter_rows(), 1):
        filled = {at: cell for at, cell in enumerate(cells, _first_column(sheet, cells)) if cell != ""}
        rows += [number] if filled and number in looks.hidden_rows else []
        for at in (filled.keys() & looks.hidden_columns) - columns.keys():
            columns[at] = repr(str(filled[at])[:40])
    parts = [places("row", rows), places("column", [columns[at] for at in sorted(columns)])]
    if not any(parts):
        return None
    return (
        f"{path.name}: left out as hidden or filtered out: {'; '.join(filter(None, parts))}. "
        f"To read those too, give {option('hidden', 'keep')}."
    )


def _check_computed(path: Path, sheet: Any, looks: Appearance) -> None:
    """A program that writes formulas saves no results for them, or a 0 for each."""
    results = []
    for number, cells in enumerate(sheet.iter_rows() if looks.formulas else (), 1):
        start = _first_column(sheet, cells)
        for column in looks.formulas.get(number, ()) if number not in looks.hidden_rows else ():
            if column not in looks.hidden_columns:
                results.append((number, cells[column - start] if 0 <= column - start < len(cells) else ""))
    only_zeros = looks.never_opened and all(result == 0 for _, result in results)
    for number, result in results:
        if result == "" or only_zeros:
            message = "a formula has no saved result. Open the workbook in a spreadsheet program, and save it."
            raise invalid(path, message, number)


def _first_column(sheet: Any, cells: list[Any]) -> int:
    """Empty columns on the left are not given."""
    return int(sheet.end[1] + 1 - len(cells))


def _records(path: Path, sheet: Any, looks: Appearance) -> Iterator[FileRow]:
    return grid.rows(path, grid.filled_lines(_lines(path, sheet, looks)))


def _lines(path: Path, sheet: Any, looks: Appearance) -> Iterator[tuple[int, list[Any]]]:
    unreached = sorted(looks.merged, key=lambda each: -each[0].start)
    spans: dict[int, tuple[range, Any]] = {}
    for number, cells in enumerate(sheet.iter_rows(preserve_errors=True), 1):
        values, start = [_value(cell) for cell in cells], _first_column(sheet, cells)
        for column in looks.formulas.get(number, ()):
            if 0 <= (at := column - start) < len(values) and type(values[at]) is float:
                values[at] = _value(float(f"{values[at]:.15g}"))  # Excel shows 1.1 * 3 as 3.3, and saves 17 digits.
        for column, code in looks.formats[number].items() if number in looks.formats else ():
            if 0 <= (at := column - start) < len(values) and type(values[at]) is int:
                values[at] = shown(values[at], code)
        while unreached and unreached[-1][0].start <= number:
            rows, column = unreached.pop()
            if 0 <= (at := column - start) < len(values) and column not in looks.hidden_columns:
                spans[at] = (rows, values[at])
        if number in looks.hidden_rows:
            continue
        if spans and any(value is not None for value in values):
            _fill_merged(path, number, values, spans)
        if looks.hidden_columns:
            values = [v for at, v in enumerate(values, start) if at not in looks.hidden_columns]
        yield number, values


def _fill_merged(path: Path, number: int, values: list[Any], spans: dict[int, tuple[range, Any]]) -> None:
    """A cell that spans rows stands beside each of them."""
    for at, (rows, value) in spans.items():
        if number in rows[1:]:
            if type(value) in (int, float):
                message = f"the merged cell {value} could count once or for each of its rows. Unmerge it."
                raise invalid(path, message, rows.start)
            values[at] = value


def _value(cell: Any) -> Any:
    if isinstance(cell, str):
        return cell or None
    if isinstance(cell, float):
        if not math.isfinite(cell):
            return str(cell)
        return int(cell) if cell.is_integer() and abs(cell) <= 2**53 else cell
    if isinstance(cell, int):
        return cell
    if isinstance(cell, date | time):
        return cell.isoformat()
    if isinstance(cell, timedelta):
        return f"{'-' if cell.days < 0 else ''}PT{abs(cell).total_seconds():f}".rstrip("0").rstrip(".") + "S"
    return cell.value  # an error such as #N/A, which must not pass for an empty cell


class _Exact(float):
    """XlsxWriter prints 16 digits, and some floats need 17."""

    def __format__(self, spec: str) -> str:
        return repr(self)


def write(path: Path, file: BinaryIO, rows: Iterable[dict[str, Any]], columns: Sequence[str]) -> int:
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import FileCreateError

    if len(columns) > COLUMNS:
        raise invalid(path, f"a sheet holds {COLUMNS:,} columns, not {len(columns):,}. Write .csv or .jsonl instead.")
    with TemporaryDirectory() as scratch:
        book = Workbook(file, {"constant_memory": True, "tmpdir": scratch, "use_zip64": True})
        sheet = book.add_worksheet()

        def write_line(at: int, values: Iterable[Any]) -> None:
            for column, value in enumerate(values):
                if not _write_cell(sheet, at, column, value):
                    message = (
                        f"{columns[column][:60]!r} is longer than the {_CELL_CHARACTERS:,} characters "
                        "that a cell holds. Write .csv or .jsonl instead."
                    )
                    raise invalid(path, message, at + 1)

        count = 0
        try:
            write_line(0, columns)
            for count, row in enumerate(rows, 1):
                if count >= _ROWS:
                    raise invalid(path, f"a sheet holds {_ROWS - 1:,} rows and a header. Write .csv or .jsonl instead.")
                write_line(count, map(row.get, columns))
            book.close()
        except FileCreateError as error:
            raise error.args[0] from None
        finally:
            sheet.row_data_fh.close()
    return count


def _write_cell(sheet: Any, row: int, column: int, value: Any) -> bool:
    """False if the value is too long for a cell."""
    if isinstance(value, bool):
        sheet.write_boolean(row, column, value)
    elif isinstance(value, int) and abs(value) < _EXACT_BELOW:
        sheet.write_number(row, column, value)
    elif isinstance(value, float) and math.isfinite(value):
        sheet.write_number(row, column, _Exact(value))
    elif text := as_text(value):
        if len(text.encode("utf-16-le")) // 2 > _CELL_CHARACTERS:
            return False
        if text.startswith("<r>") and text.endswith("</r>"):
            # XlsxWriter would copy such text into the sheet as XML. In pieces, it is escaped.
            sheet.write_rich_string(row, column, text[0], text[1], text[2:])
        else:
            sheet.write_string(row, column, text)
    return True
