"""A workbook gives what a person sees in it, and text gives the letters that were typed."""

from zipfile import ZipFile

import pytest
import xlsxwriter

from chainstay.clients.tables import read_rows
from chainstay.errors import ChainstayError


def saved(tmp_path, *rows, merged=(), result=0):
    """Each formula is saved with `result`."""
    with xlsxwriter.Workbook(path := tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for cells in merged:
            sheet.merge_range(cells, None)
        for row, cells in enumerate(rows):
            for column, cell in enumerate(cells, 1):
                extra = (None, result) if str(cell).startswith("=") else ()
                sheet.write(row, column, cell, *extra)
    return path


def edited(path, *changes):
    with ZipFile(path) as book:
        files = {name: book.read(name) for name in book.namelist()}
    with ZipFile(path, "w") as book:
        for name, content in files.items():
            for old, new in changes:
                content = content.replace(old, new)
            book.writestr(name, content)
    return path


BY_A_PERSON = (b' fullCalcOnLoad="1"', b"")


def test_a_formula_gives_the_digits_that_a_spreadsheet_shows(tmp_path):
    path = saved(tmp_path, ["typed", "computed"], [0.1234567890123456, "=1.1*3"], result=1.1 * 3)
    assert list(read_rows(edited(path, BY_A_PERSON))) == [{"typed": 0.1234567890123456, "computed": 3.3}]


@pytest.mark.parametrize(
    "changes", [(), [(b"</f><v>0</v>", b"</f><v></v>")], [(b"</f><v>0</v>", b"</f>"), BY_A_PERSON]]
)
def test_a_formula_that_was_never_computed_is_refused(tmp_path, changes):
    path = edited(saved(tmp_path, ["count", "amount"], [2, "=B2*100"]), *changes)
    with pytest.raises(ChainstayError, match="row 2: a formula has no saved result"):
        list(read_rows(path))


@pytest.mark.parametrize(
    ("change", "result"), [((b"", b""), 0), ((b'C2"><f>B2*0</f><v>0', b'C2" t="str"><f>B2</f><v>'), None)]
)
def test_a_formula_may_give_zero_or_nothing(tmp_path, change, result):
    path = edited(saved(tmp_path, ["count", "amount"], [2, "=B2*0"]), BY_A_PERSON, change)
    assert list(read_rows(path)) == [{"count": 2, "amount": result}]


def test_merged_text_belongs_to_each_of_its_rows(tmp_path):
    rows = [["Orders"], [], [], ["name", "amount"], ["Ada", 1], [None, 2], [None, 3], ["Bo", 4], []]
    found = read_rows(saved(tmp_path, *rows, merged=["B1:C2", "B5:B6", "B8:B9", "C8:C9"]))
    assert [tuple(row.values()) for row in found] == [("Ada", 1), ("Ada", 2), (None, 3), ("Bo", 4)]


def test_a_number_that_is_merged_over_rows_is_refused(tmp_path):
    path = saved(tmp_path, ["name", "amount"], ["Ada", 10], ["Bo"], merged=["C2:C3"])
    with pytest.raises(ChainstayError, match="row 2: the merged cell 10 could count once"):
        list(read_rows(path))


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        *[(each, "Zoë Müller,José Muñoz,François Lefèvre,Søren Kjær") for each in ("mac_roman", "cp850")],
        *[(each, "Łukasz Wiśniewski,Małgorzata Dąbrowska,Paweł Zając") for each in ("iso8859_2", "cp852")],
        *[(each, "Иван Петров,Мария Иванова") for each in ("koi8_r", "cp866")],
        ("cp874", "สมชาย ใจดี,สุดา รักไทย"),
        ("euc_jp", "山田太郎,高橋さくら"),
    ],
)
def test_the_code_pages_of_mac_dos_and_unix_exports_are_found(tmp_path, encoding, names):
    (path := tmp_path / "in.csv").write_text("name\n" + names.replace(",", "\n"), encoding)
    assert [row["name"] for row in read_rows(path)] == names.split(",")
