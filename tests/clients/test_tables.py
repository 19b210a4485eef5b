import csv
import tracemalloc
import zipfile
from datetime import date, datetime, time, timedelta

import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chainstay.clients.tables import check_format, read_rows, write_rows
from chainstay.errors import ChainstayError

seeded = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)

CLEAN = "id,name,city\n007,Zoë,Köln\n2,Renée €,\n"
ROWS = [{"id": "007", "name": "Zoë", "city": "Köln"}, {"id": "2", "name": "Renée €", "city": None}]


@pytest.fixture
def read(tmp_path):
    def read(content, extension="csv"):
        path = tmp_path / f"in.{extension}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(path))

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        *[CLEAN.replace(",", separator) for separator in ";\t|"],
        *[CLEAN.replace("\n", ending) for ending in ("\r\n", "\r", "\r\r\n", ",,\n", "\n,,\n", "\n \n")],
        *[CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")],
        *[top + CLEAN for top in ("\n\n", "Customers\n", "Customers,,\n", "Report\nMade:,today\n\n", "All, 2024\n\n")],
        "Customers, by city\n" + CLEAN.replace(",", ";"),
        "\ufeffsep=;\r\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("id,name", " id , name\u00a0"),
        CLEAN.replace(",", ", ").replace("Zoë", '"Zoë"'),
        CLEAN.replace("€,\n", "€"),
        CLEAN.replace("Köln\n", "Köln\nid,name,city\n"),
        "| id  | name | city |\n|-----|:---|---|\n| 007 | Zoë | Köln |\n| 2   | Renée € | |\n",
        f"```csv\n{CLEAN}```\n",
        CLEAN.replace("city\n", "city\n---,---,---\n"),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(read, content):
    assert read(content) == ROWS


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("a,b\n", []),
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("a,b\nx;y;z,1\n", [{"a": "x;y;z", "b": "1"}]),
        ('a,b\n"x\r\n""y""",5" disk\n', [{"a": 'x\r\n"y"', "b": '5" disk'}]),
        ("name\nAda\nBo\n", [{"name": "Ada"}, {"name": "Bo"}]),
        ("price\n3,5\n4,25\n", [{"price": "3,5"}, {"price": "4,25"}]),
        ("full name\nSmith, Jo\nDoe, Al\n", [{"full name": "Smith, Jo"}, {"full name": "Doe, Al"}]),
        ("name\nSmith, Jo\nDoe, 2\n", [{"name": "Smith, Jo"}, {"name": "Doe, 2"}]),
        (",name\nx,Ada\n", [{"column_1": "x", "name": "Ada"}]),
        ("name,,\nAda,1,\n", [{"name": "Ada", "column_2": "1"}]),
        ("Name,name,2024\nx,y,z\n", [{"Name": "x", "name": "y", "2024": "z"}]),
    ],
)
def test_awkward_shapes_lose_nothing(read, content, rows):
    assert read(content) == rows


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(read, encoding):
    assert read(("a,b\n" + "x,y\n" * 40_000 + "é,ü\n").encode(encoding))[-1] == {"a": "é", "b": "ü"}


@pytest.mark.parametrize(
    ("extension", "content", "words"),
    [
        ("csv", 'a,b\n1,2\n3,"x\n4,5\n', "line 3: a quoted cell is not closed"),
        ("csv", 'a,b\n1,"x\n2,"y"\n', "line 2: a quoted cell is not closed"),
        ("csv", 'a,b\n"x\ny",2\n1,2,3\n', "line 4: there are 3 cells"),
        ("csv", "a, a\n1,2\n", "line 1: 2 columns are named 'a'"),
        ("csv", "ada@example.com\nbo@example.com\n", "line 1: 'ada@example.com' looks like data"),
        ("csv", "Who,,Sums\nid,name,total\n1,Ada,2\n", "line 1: the header seems to take two lines"),
        ("csv", "1,Ada\n2,Bo\n", "Add a header"),
        ("csv", "tags\nred;big\nblue;small\n", "line 1: this could be a title"),
        ("csv", "a\né\n".encode() + b"x\n" * 40_000 + b"\xe9\n", "line 40003: the text is damaged"),
        ("csv", "a\nZoë\n".encode() + b"Ren\xe9e\n", "line 3: the text is damaged"),
        ("csv", b"PK\x03\x04\x14\x00\x00\x00\x08\x00\xff", "workbook"),
        *[(extension, "", "the file is empty") for extension in ("csv", "xlsx", "json", "jsonl")],
        ("csv", "\ufeff\r\n,,\r\n", "the file is empty"),
        ("csv", "<!DOCTYPE html>\n<p>Please log in</p>\n", "a web page"),
        ("xlsx", "a,b\n", "not a workbook"),
        ("json", '{"rows": []}', "expected a list"),
        ("json", '[{"a": 1},\n{"a": NaN}]', "line 2: not valid JSON (NaN"),
        ("json", '[{"a": 1},\n{"a": 2}', "line 2: not valid JSON"),
        ("json", "[1] [2]", "not valid JSON"),
        ("jsonl", '{"a": 1}\n\n{"a": 1e999}\n', "line 3: not valid JSON (1e999"),
        ("jsonl", '{"a": 1, "a": 2}', "'a' appears twice"),
        ("jsonl", '{"a": 1}{"a": 2}', "line 1: not valid JSON"),
        ("jsonl", '"\\ud800"', "half of a character"),
        ("jsonl", "[" * 5000, "line 1"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_faults_name_the_file_and_line(read, extension, content, words):
    with pytest.raises(ChainstayError) as caught:
        read(content, extension)
    assert caught.value.code == "invalid_input"
    assert f"in.{extension}" in caught.value.message
    assert words in caught.value.message


def test_bad_paths(tmp_path):
    with pytest.raises(ChainstayError, match=r"\.csv, \.tsv"):
        check_format(tmp_path / "a.txt")
    for name in ("a.CSV", "a.xlsx"):
        with pytest.raises(ChainstayError, match="No such file"):
            list(read_rows(tmp_path / name))
    (tmp_path / "file").touch()
    with pytest.raises(ChainstayError, match="cannot be written"):
        write_rows(tmp_path / "file" / "a.csv", [], ["a"])


def test_json_items_keep_their_values(read):
    rows = [{"id": 2**80 + 1}, {"value": "x"}, {"value": None}]
    assert read(f'\ufeff [{{"id": {2**80 + 1}}}, "x", null]\n', "json") == rows
    assert read(f'{{"id": {2**80 + 1}}}\r\n"x"\r\n\r\nnull', "ndjson") == rows


def test_a_workbook_gives_json_types(tmp_path):
    path = tmp_path / "in.xlsx"
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet("Data")
        sheet.write("B2", "Title")
        sheet.write_row("B4", ["n", "x", "zip", "ok", "error", "day", "moment", "clock", "span", "none"])
        sheet.write_row("B5", [7, 1.5, "00501", True])
        sheet.write_formula("F5", "=NA()", None, "#N/A")
        sheet.write("G5", date(2024, 1, 31), book.add_format({"num_format": "dd/mm/yyyy"}))
        sheet.write("H5", datetime(2024, 1, 31, 9, 30), book.add_format({"num_format": "dd/mm/yyyy hh:mm"}))
        sheet.write("I5", time(9, 30), book.add_format({"num_format": "hh:mm"}))
        sheet.write("J5", timedelta(hours=36), book.add_format({"num_format": "[h]:mm"}))
        book.add_worksheet("Twice").write_row("C3", ["a", "a"])
    [row] = read_rows(path)
    assert repr(list(row.values())) == repr(
        [7, 1.5, "00501", True, "#N/A", "2024-01-31", "2024-01-31T09:30:00", "09:30:00", "PT129600S", None]
    )
    with pytest.raises(ChainstayError, match="Did you mean 'Data'"):
        list(read_rows(path, "data"))
    with pytest.raises(ChainstayError, match="row 3: 2 columns"):
        list(read_rows(path, "Twice"))


def test_a_cover_sheet_is_not_taken_for_the_table(tmp_path):
    path = tmp_path / "in.xlsx"
    with xlsxwriter.Workbook(path) as book:
        book.add_worksheet("Cover").write_column("A1", ["Report", "Made today"])
        book.add_worksheet("Data").write_column("A1", ["id", 1])
    with pytest.raises(ChainstayError, match="Cover, Data"):
        list(read_rows(path))
    assert list(read_rows(path, "Data")) == [{"id": 1}]


def test_csv_cells_and_formulas(tmp_path):
    path = tmp_path / "new" / "out.csv"
    values = ["=1+1", " @x", "-2+3", "\tx", "x;=1", "-5.5", -5, True, None, {"a": ["é"]}]
    assert write_rows(path, ({"=h": value, "n": 1} for value in values), ["=h", "n"]) == len(values)
    assert path.read_bytes().startswith(b"\xef\xbb\xbf'=h,n\r\n")
    assert b'"x;=1"' in path.read_bytes()
    with path.open(encoding="utf-8-sig", newline="") as file:
        cells = [line[0] for line in csv.reader(file)]
    assert cells[1:] == ["'=1+1", "' @x", "'-2+3", "'\tx", "x;=1", "-5.5", "-5", "true", "", '{"a": ["é"]}']
    write_rows(path, [{"a": 1}], ["a"])
    assert path.read_bytes() == b"a\r\n1\r\n"


def test_xlsx_text_stays_text_and_numbers_stay_exact(tmp_path):
    path = tmp_path / "out.xlsx"
    texts = ["=1+1", "{=A1}", "<r></r></is><f>1</f><is><r></r>", "http://example.com", "_x0041_", " a\x01\r\n", "007"]
    write_rows(path, [{"=h": value} for value in [*texts, 0.1 + 0.2, 2**60, [1]]], ["=h"])
    assert [row["=h"] for row in read_rows(path)] == [*texts, 0.1 + 0.2, str(2**60), "[1]"]
    with zipfile.ZipFile(path) as book:
        assert b"<f>" not in book.read("xl/worksheets/sheet1.xml")


def test_what_excel_cannot_hold_is_refused(tmp_path):
    path = tmp_path / "out.xlsx"
    with pytest.raises(ChainstayError, match=r"row 2: 'a' is longer"):
        write_rows(path, [{"a": "x" * 32_768}], ["a"])
    with pytest.raises(ChainstayError, match="16,384 columns"):
        write_rows(path, [], [f"c{at}" for at in range(16_385)])
    with pytest.raises(ChainstayError, match="1,048,575 rows"):
        write_rows(path, ({} for _ in range(1_048_576)), ["a"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("extension", ["csv", "xlsx", "json", "jsonl"])
def test_a_failed_write_leaves_the_old_file(tmp_path, extension):
    path = tmp_path / f"out.{extension}"
    write_rows(path, [{"a": "old"}], ["a"])
    path.chmod(0o600)
    with pytest.raises(ChainstayError, match="a value cannot be written"):
        write_rows(path, [{"a": "new"}, {"a": float("nan")}], ["a"])
    assert list(read_rows(path)) == [{"a": "old"}]
    assert list(tmp_path.iterdir()) == [path]
    write_rows(path, [], ["a"])
    assert list(read_rows(path)) == []
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("extension", ["csv", "jsonl"])
def test_rows_are_streamed(tmp_path, extension):
    path = tmp_path / f"big.{extension}"
    tracemalloc.start()
    try:
        write_rows(path, ({"a": "x" * 2000, "b": at} for at in range(10_000)), ["a", "b"])
        assert sum(1 for _ in read_rows(path)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


CELLS = st.text(st.sampled_from("ab1 ,;|\t\r\n\"'=+-@é€😀") | st.characters(codec="utf-8"), min_size=1, max_size=8)


@pytest.mark.parametrize("extension", ["csv", "tsv", "xlsx", "json", "jsonl"])
@seeded
@given(
    st.lists(st.sampled_from(["id", "full name", "a;b", "x,y", "=é", 'q"']), min_size=1, unique=True),
    st.lists(st.lists(CELLS | st.none(), min_size=7, max_size=7), max_size=4),
)
def test_what_is_written_reads_back(tmp_path, extension, columns, lines):
    rows = [dict(zip(columns, line, strict=False)) for line in lines]
    rows = [row for row in rows if any(cell and cell.strip() for cell in row.values())]
    path = tmp_path / f"out.{extension}"
    assert write_rows(path, rows, columns) == len(rows)
    assert list(read_rows(path)) == rows


@pytest.mark.parametrize("extension", ["csv", "json", "jsonl"])
@seeded
@given(st.binary(max_size=30) | st.text('ab1,;"\n\r []{}:\0', max_size=30))
def test_any_file_gives_rows_or_a_message(read, extension, content):
    try:
        assert all(isinstance(row, dict) for row in read(content, extension))
    except ChainstayError as error:
        assert error.code == "invalid_input"
