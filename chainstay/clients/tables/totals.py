"""Tells the totals and notes under a table from its data."""

import re
from collections import Counter, deque
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal

from chainstay.clients.tables.columns import AMOUNT
from chainstay.clients.tables.files import FileRow, RowReader, invalid, option, places, unit_of
from chainstay.json_schema import spellings
from chainstay.notation import made_from

_WORDS = (
    r"(?:grand|sub)?[ -]?totals?|sum|(?:gesamt|zwischen|end)?summe|(?:ins)?gesamt(?:betrag|ergebnis)?|totaal|totale"
    r"|totalt|sous-total|somme|summa|suma|soma|razem|celkem|spolu|ukupno|összesen|yhteensä|i alt|(?:genel )?toplam"
    r"|итого?|всего|разом|σύνολο|合计|总计|小计|合計|總計|総計|小計|합계|average|durchschnitt|moyenne"
)
_LABEL = re.compile(rf"[\s*]*(?:{_WORDS})[\s:*]*", re.IGNORECASE).fullmatch
_LABEL_WITH_MORE = re.compile(rf"[\s*]*(?:{_WORDS})\b.{{0,40}}|.{{1,40}} total:?", re.IGNORECASE).fullmatch
_FOOT_ROWS = 10

Sums = Literal["all", "some"]
"""How many of a row's numbers are the sum of those above."""
Verdict = Literal["data", "unsure", "total"]


def data_records(path: Path, source: RowReader, choice: str | None, note: Callable[[str], None]) -> Iterator[FileRow]:
    """The rows without those that are surely totals. `choice` settles the others, which are otherwise refused."""
    if choice == "keep":
        yield from source()
        return
    sums = cache(partial(_rows_that_sum, source))
    left_out: list[int] = []

    def is_data(record: FileRow, verdict: Verdict) -> bool:
        if verdict == "unsure" and choice is None:
            message = (
                f"{', '.join(map(str, _filled(record[1])))[:80]!r} may be a total or a note, and not a row of the "
                f"table. Give {option('totals', 'drop')} to leave it out, or `keep` to read it as a row."
            )
            raise invalid(path, message, record[0])
        if verdict != "data":
            left_out.append(record[0])
        return verdict == "data"

    def inner_verdict(record: FileRow) -> Verdict:
        return "unsure" if record[0] in sums() else "data"

    last: deque[FileRow] = deque()
    for record in source():
        last.append(record)
        if len(last) > _FOOT_ROWS:
            record = last.popleft()
            if not _starts_with_label(record[1]) or is_data(record, inner_verdict(record)):
                yield record
    foot = _judge_foot(list(last), sums)
    for record in last:
        verdict = foot.get(record[0]) or (inner_verdict(record) if _starts_with_label(record[1]) else "data")
        if is_data(record, verdict):
            yield record
    if left_out:
        note(
            f"{path.name}: left out as a total or a note: {places(unit_of(path), left_out)}. "
            f"To read every row, give {option('totals', 'keep')}."
        )


def _judge_foot(last: list[FileRow], sums: Callable[[], dict[int, Sums]]) -> dict[int, Verdict]:
    """A verdict on each of the rows at the very end that look unlike data."""
    start = len(last)
    while start and len(last[start - 1][1]) > 1 and _may_be_foot(last[start - 1][1]):
        start -= 1
    spaced = start > 1 and all(after_gap for _, _, after_gap in last[1:start])
    verdicts: dict[int, Verdict] = {}
    above: Verdict = "data"
    for line, row, after_gap in last[start:]:
        cells = _filled(row)
        set_apart = after_gap and not spaced and line != last[0][0]
        if len(cells) == 1 and _amount(cells[0]) is None and not _starts_with_label(row):
            verdict: Verdict = "unsure" if above == "data" and set_apart else above
        else:
            verdict = _judge_total(row, sums().get(line))
        verdicts[line] = above = verdict
    return verdicts


def _judge_total(row: dict[str, Any], sums: Sums | None) -> Verdict:
    cells = _filled(row)
    words = [str(cell) for cell in cells if _amount(cell) is None]
    if not words:
        return "unsure" if sums == "all" else "data"
    if sums:
        return "total" if sums == "all" and len(words) == 1 else "unsure"
    has_gaps = len(cells) < len(row)
    if _starts_with_label(row):
        return "unsure" if has_gaps or len(words) < len(cells) else "data"
    return "unsure" if has_gaps and len(words) == 1 and _LABEL_WITH_MORE(str(cells[0])) else "data"


def _may_be_foot(row: dict[str, Any]) -> bool:
    return len(_filled(row)) == 1 or _is_labelled(row) or _is_only_numbers(row)


def _starts_with_label(row: dict[str, Any]) -> bool:
    for cell in row.values():
        if cell is not None:
            return isinstance(cell, str) and not cell[-1:].isdigit() and _LABEL(cell) is not None
    return False


def _is_labelled(row: dict[str, Any]) -> bool:
    return any(isinstance(cell, str) and _LABEL_WITH_MORE(cell) for cell in row.values())


def _is_only_numbers(row: dict[str, Any]) -> bool:
    """As a total is whose label was left out."""
    return next(iter(row.values())) is None and all(_amount(cell) is not None for cell in _filled(row))


def _rows_that_sum(source: RowReader) -> dict[int, Sums]:
    """The lines that could be totals, and hold the sum of all the rows above or of those since the last total."""
    found: dict[int, Sums] = {}
    whole, section = _Sum(), _Sum()
    for line, row, _ in source():
        amounts = {name: amount for name, cell in row.items() if (amount := _amount(cell)) is not None}
        labelled = _is_labelled(row)
        if labelled or _is_only_numbers(row):
            fewest = 1 if _starts_with_label(row) else 2  # One row above with the same amount is no great chance.
            fits = {each.fit(amounts) for each in (whole, section) if each.rows >= fewest}
            if fits - {None}:
                found[line] = "all" if "all" in fits else "some"
                if labelled:
                    section = _Sum()
                    continue
        whole.add(amounts)
        section.add(amounts)
    return found


class _Sum:
    def __init__(self) -> None:
        self.rows = 0
        self._columns: Counter[str] = Counter()

    def add(self, amounts: dict[str, Any]) -> None:
        self.rows += 1
        for name, amount in amounts.items():
            self._columns[name] += amount

    def fit(self, amounts: dict[str, Decimal]) -> Sums | None:
        # A spreadsheet adds up the amounts before it rounds them for show.
        slack = Decimal("0.005") * min(self.rows, 100)
        sums = {name for name, amount in amounts.items() if amount and abs(amount - self._columns[name]) <= slack}
        others = [amount for name, amount in amounts.items() if name not in sums]
        return None if not sums else "all" if all(each in (0, self.rows) for each in others) else "some"


def _amount(cell: Any) -> Decimal | None:
    if type(cell) in (int, float):
        return Decimal(str(cell))
    found = AMOUNT.fullmatch(cell) if isinstance(cell, str) else None
    if not found or _LABEL_WITH_MORE(cell):
        return None
    try:
        number = spellings.number(made_from(found["number"], cell))
    except spellings.UnclearError:
        number = spellings.number(found["number"].replace(",", "."))  # Either reading adds up alike.
    return None if isinstance(number, str) else Decimal(str(number))


def _filled(row: dict[str, Any]) -> list[Any]:
    return [cell for cell in row.values() if cell is not None and str(cell).strip()]
