"""Files as people save them reach a typed tool as the clean one does, by way of the blob store and a template."""

from datetime import date
from decimal import Decimal

import pytest
import xlsxwriter
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from chainstay.clients.tables import read_rows
from chainstay.errors import ChainstayError
from chainstay.json_schema.schema import Schema
from chainstay.settings import Settings
from chainstay.storage.blobs import Blobs
from chainstay.storage.values import Table, Values
from chainstay.templates.render import render

seeded = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
TEXT, NUMBER, INTEGER = ({"type": name} for name in ("string", "number", "integer"))
DATE = {"type": "string", "format": "date"}
PAYMENT = {"properties": {"name": TEXT, "amount": NUMBER, "count": INTEGER, "due": DATE, "zip": TEXT}}
PAYMENTS = [
    {"name": "Zoë Müller", "amount": 1250, "count": 1200, "due": "2027-02-01", "zip": "00501"},
    {"name": "José Muñoz", "amount": 12.5, "count": 3, "due": "2027-01-31", "zip": "10115"},
]
HEADER = "name,amount,count,due,zip\n"
CLEAN = HEADER + "Zoë Müller,1250,1200,2027-02-01,00501\nJosé Muñoz,12.5,3,2027-01-31,10115\n"
GERMAN = "name;amount;count;due;zip\nZoë Müller;1.250;1.200;01.02.2027;00501\nJosé Muñoz;12,50;3;31.01.2027;10115\n"
AMERICAN = HEADER + 'Zoë Müller,"1,250","1,200",2/1/2027,00501\nJosé Muñoz,12.50,3,1/31/2027,10115\n'
FRENCH = GERMAN.replace(";1.2", ";1\u00a02").replace(".", "/")


@pytest.fixture
def read(tmp_path):
    def read(content, extension="csv", **options):
        path = tmp_path / f"in.{extension}"
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        values = Values(Blobs.of(Settings(home=tmp_path)), "runs/test")
        table = values.join([values.write_pages(read_rows(path, note=read.notes.append, **options))])
        return list(Table(values.blobs, table.key, len(table)))

    read.notes = []
    return read


def refusal(function, *arguments, **options):
    with pytest.raises(ChainstayError) as caught:
        function(*arguments, **options)
    return caught.value


def sent(rows, schema, template="{{ row.x }}"):
    return [Schema(schema).convert(render(template, {"row": row})) for row in rows]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "content",
    [
        *(CLEAN, GERMAN, AMERICAN, FRENCH),
        "Zahlungen\n\n" + GERMAN + "Summe;1.262,50;1.203;;\n\nStand: Januar\n",
        AMERICAN + '\nTotal:,"$1,262.50",,,\n',
        f"```\n{AMERICAN}```",
    ],
)
def test_a_saved_table_reaches_a_typed_tool_as_the_clean_one_does(read, content, encoding):
    assert sent(read(content.encode(encoding)), PAYMENT, "{{ row }}") == PAYMENTS


def test_a_workbook_does_too(read, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row("C3", list(PAYMENTS[0]))
        for at, each in enumerate(PAYMENTS, 3):
            cells = [*list(each.values())[:3], date.fromisoformat(each["due"]), int(each["zip"])]
            for column, code in enumerate(["@", "#,##0.00 €", "#,##0", "dd.mm.yyyy", "00000"]):
                sheet.write(at, column + 2, cells[column], book.add_format({"num_format": code}))
        sheet.write("C6", "Total")
        sheet.write_formula("D6", "=SUM(D4:D5)", None, 1262.5)
    assert sent(read(None, "xlsx"), PAYMENT, "{{ row }}") == PAYMENTS
    assert "row 6" in read.notes[0]


@pytest.mark.parametrize(
    ("code", "number", "shown"),
    [
        ("00000", 123456, "123456"),
        ("00000\\-0000", 5011234, "00501-1234"),
        ('"INV-"0000', 7, "INV-0007"),
        ("[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", 2125551234, "(212) 555-1234"),
        ("[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", 5551234, "555-1234"),
        *[(code, 1234, 1234) for code in ('0 "kg"', "0.00", "# ##0", "0%", "#,##0", "0_);(0)", "[$€-407]0", "0\\ \\€")],
    ],
)
def test_a_format_that_makes_a_code_is_applied(read, tmp_path, code, number, shown):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        book.add_worksheet("Empty")
        sheet = book.add_worksheet()
        sheet.write("A1", "x")
        sheet.write("A2", number, book.add_format({"num_format": code}))
    assert read(None, "xlsx") == [{"x": shown}]


def test_text_reaches_a_string_argument_as_written(read):
    rows = read(GERMAN)
    assert sent(rows, TEXT, "{{ row.amount }}") == ["1.250", "12,50"]
    assert sent(rows, {"anyOf": [TEXT, NUMBER]}, "{{ row.due }}") == ["01.02.2027", "31.01.2027"]


@pytest.mark.parametrize(
    ("content", "options", "schema", "first"),
    [
        ("x;y\n1.250;a\n" + "7;a\n" * 2000 + "1.250.000;a\n", {}, NUMBER, 1250),
        ("x;y\n1.250;12,50\n", {}, NUMBER, 1250),
        ("x;y\n1.250;12,50\n0.5;1\n", {"decimal": ","}, NUMBER, 1.25),
        ("x;y\n1,250;a\n0,125;a\n", {}, NUMBER, 1.25),
        ("x;y\n1.250;a\n", {"decimal": ","}, NUMBER, 1250),
        ("x;y\n1.250;12,50\n", {"decimal": "."}, NUMBER, 1.25),
        ("x;y\n1,000;a\n1,200;a\n", {}, INTEGER, 1000),
        ("x;y\n2/1/2027;31/12/2026\n", {}, DATE, "2027-01-02"),
        ("x;y\n2/1/2027;a\n", {"dates": "mdy"}, DATE, "2027-02-01"),
    ],
)
def test_a_cell_is_read_by_its_column_then_the_option_then_the_file(read, content, options, schema, first):
    assert sent(read(content, **options), schema)[0] == first


@pytest.mark.parametrize(
    ("content", "schema", "option"),
    [
        ("x;y\n1.250;a\n2.375;b\n", NUMBER, "--decimal"),
        ("x;y\n1.250;1,2\n2.375;see above\n", NUMBER, "--decimal"),
        ("x;y\n1.250;a\n2.375;b\n1,5;c\n1.5;d\n", NUMBER, "--decimal"),
        ("x;y\n1.250;v1.2\n2.375;v1.3\n", NUMBER, "--decimal"),
        ("x;y\n1.000;a\n2.000;b\n", INTEGER, "--decimal"),
        ("x;y\n1/2/2027;a\n3/4/2027;b\n", DATE, "--dates"),
    ],
)
def test_a_column_that_stays_open_is_refused_in_one_message(read, content, schema, option):
    errors = [refusal(sent, [row], schema) for row in read(content)[:2]]
    assert errors[0].message == errors[1].message
    assert option in errors[0].message and errors[0].details == {"column": "x"}


@pytest.mark.parametrize(
    "template",
    [
        "{{ row.x | replace(' €', '') }}",
        "{{ row.x.split()[0] | trim | default(0) | float }}",
        "{{ row.x | regex_search('[0-9.,]+') * 1 }}",
        "+{{ row.x.rstrip(' €') }}",
    ],
)
def test_a_cell_keeps_its_reading_through_a_template(read, template):
    assert sent(read("x;y\n1.250 €;a\n12,50 €;b\n"), NUMBER, template) == [1250, 12.5]


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 2_000_000), st.integers(0, 3), st.dates(date(2000, 1, 1))), min_size=1),
    st.sampled_from([",.", ".,", " ,"]),
    st.sampled_from(["{0.day}/{0.month}/{0.year}", "{0:%m/%d/%Y}", "{0:%d.%m.%Y}"]),
)
def test_any_column_is_read_rightly_or_refused(read, cells, marks, layout):
    amounts = [Decimal(digits).scaleb(-places) for digits, places, _ in cells]
    texts = [f"{amount:,f}".translate(str.maketrans(",.", marks)) for amount in amounts]
    rows = read(
        "x;y\n" + "".join(f"{text};{layout.format(each[2])}\n" for text, each in zip(texts, cells, strict=True))
    )
    days = [each[2].isoformat() for each in cells]
    for schema, column, meant in ((NUMBER, "x", list(map(float, amounts))), (DATE, "y", days)):
        try:
            assert sent(rows, schema, f"{{{{ row.{column} }}}}") == meant
        except ChainstayError as error:
            assert error.details == {"column": column}


def test_columns_are_converted_when_the_file_is_read(read):
    columns = {"Amount": "number", "count": "integer", "due": "date", "zip": "string"}
    assert repr(read(GERMAN, columns=columns)) == repr(PAYMENTS)
    ragged = read('{"a": 501}\n{"a": null, "b": "Yes"}\n', "jsonl", columns={"a": "string", "b": "boolean"})
    assert ragged == [{"a": "501"}, {"a": None, "b": True}]


@pytest.mark.parametrize(
    ("content", "columns", "said"),
    [
        (CLEAN, {"amont": "number"}, "Did you mean 'amount'?"),
        (CLEAN, {"amount": "integer"}, "line 3: '12.5' in the column 'amount' is not an integer"),
        (CLEAN, {"name": "date"}, "is not a date"),
        ("x\n1.250\n", {"x": "number"}, "--decimal"),
        ("x\n30/02/2027\n", {"x": "date"}, "not a day"),
    ],
)
def test_a_cell_that_does_not_fit_its_column_is_named(read, content, columns, said):
    assert said in refusal(read, content, columns=columns).message


ITEMS = "name,amount\nA,10\nB,20\n"


@pytest.mark.parametrize("foot", ["Total,30", "\nGRAND TOTAL:,30.00", "Итого,30", "Total 2026,30", "Sum,30\nBy Ada"])
def test_a_total_is_left_out_and_named(read, foot):
    assert [row["name"] for row in read(ITEMS + foot)] == ["A", "B"]
    assert "left out as a total" in read.notes[0]


@pytest.mark.parametrize(
    "foot", ["Total,31", "Total,", ",30", "\nExported on Monday", "Subtotal,30\nC,5\nTotal,35", "Total,30\nAverage,15"]
)
def test_an_unsure_total_is_refused_until_the_option_settles_it(read, foot):
    assert "--totals drop" in refusal(read, ITEMS + foot).message
    assert {row["name"] for row in read(ITEMS + foot, totals="drop")} - {"C"} == {"A", "B"}
    assert len(read(ITEMS + foot, totals="keep")) == 2 + len(foot.strip().splitlines())


@pytest.mark.parametrize("content", ["name,amount\nTotal,0\n", ITEMS + "```\nAnything else?\n"])
def test_a_total_of_nothing_and_words_after_a_fence_are_refused(read, content):
    assert "--totals" in refusal(read, content).message


def test_a_subtotal_far_from_the_end_is_found(read):
    with pytest.raises(ChainstayError, match="line 4"):
        read(ITEMS + "Subtotal,30\n" + "C,5\n" * 50)


@pytest.mark.parametrize("foot", ["C,30", "Total Wine,7", "Total,7\nC,1", "C", ",7", "Summer,30"])
def test_rows_that_only_resemble_a_total_are_data(read, foot):
    assert len(read(ITEMS + foot)) == 2 + len(foot.splitlines())
    assert read.notes == []


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["Иван"]),
        ("cp1251", ["Иван Петров", "Ольга"]),
        ("cp1250", ["Łukasz Wałęsa", "Jiří Dvořák"]),
        ("gbk", ["张伟", "王芳"]),
        ("gbk", ["李娜", "北京"]),
        ("cp932", ["山田太郎"]),
        ("cp949", ["김민수", "이서연", "박지훈"]),
        ("cp1253", ["Γιώργος", "Μαρία"]),
        ("cp1257", ["Jānis Bērziņš", "Līga Kalniņa"]),
        ("cp1252", ["Hélène", "Søren", "Muñoz", "João"]),
        *[("cp1252", [name]) for name in ("Hélène", "£5", "5 €", "20°", "O\u2019Brien", "Größe", "à")],
        *[("cp1252", [name]) for name in ("Ibáñez", "20°C", "¿Qué?", "São Paulo", "sœur", "Guðrún")],
    ],
)
def test_a_code_page_is_found_and_named(read, encoding, names):
    content = ("name,n\n" + "".join(f"{name},1\n" for name in names)).encode(encoding)
    assert [row["name"] for row in read(content)] == names
    assert "--encoding" in read.notes[0]


def test_a_close_call_between_code_pages_is_never_a_wrong_name(read):
    names = [
        "Łukasz",
        "Dvořák",
        "Małgorzata",
        "Łódź",
        "Černý",
        "Gdańsk",
        "Jiří",
        "Győr",
        "Wałęsa",
        "Kovač",
        "Růžička",
        "Paweł",
        "Němec",
    ]
    refused = 0
    for some in zip(names, names[1:], names[2:], names[3:], strict=False):
        try:
            assert read(f"name\n{' '.join(some)}\n".encode("cp1250")) == [{"name": " ".join(some)}]
        except ChainstayError as error:
            assert "in cp1250 or" in error.message and "--encoding" in error.message
            refused += 1
    assert 0 < refused < 5


@pytest.mark.parametrize(("encoding", "name"), [("cp1252", "Nicolò"), ("cp949", "김민수")])
def test_too_few_letters_to_tell_are_refused(read, encoding, name):
    content = f"name,n\n{name},1\n".encode(encoding)
    assert "--encoding" in refusal(read, content).message
    assert read(content, encoding=encoding)[0]["name"] == name


def test_the_note_shows_words_as_they_were_read(read):
    read("name,city\nJürgen Müller,Köln\nSøren Holm,Århus\n".encode("cp1252"))
    assert read.notes[0].startswith("in.csv was read as Windows-1252 (Søren, Århus).")


@pytest.mark.parametrize("padding", range(3))
def test_utf_8_is_known_wherever_its_sample_is_cut(read, padding):
    names = [f"{chr(0x4E00 + at)}伟芳" for at in range(8000)]
    assert [row["n" + "x" * padding] for row in read("\n".join(["n" + "x" * padding, *names]))] == names
    assert read.notes == []


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *[("cp1250", name) for name in ("Paweł", "Łukasz", "Dvořák", "Němec", "Kovač", "Petrović", "Győr")],
        *[("cp1254", name) for name in ("Yılmaz", "Şahin", "Erdoğan", "Ayşe")],  # noqa: RUF001
    ],
)
def test_one_eastern_name_does_not_pass_for_western(read, encoding, name):
    try:
        assert read(f"name\n{name}\nMüller\n".encode(encoding))[0] == {"name": name}
    except ChainstayError as error:
        assert "--encoding" in error.message


def test_an_encoding_can_be_given(read):
    assert read("name\nZoë\n".encode("mac_roman"), encoding="macintosh") == [{"name": "Zoë"}]
    assert read.notes == []
    for name, said in (("rot13", "no encoding"), ("utf8", "line 2"), ("utf-16", "is not utf-16")):
        assert said in refusal(read, b"name\nZo\xeb\n", encoding=name).message


@pytest.fixture
def filtered(tmp_path):
    """The table starts in column B. Its column C and its rows 3 and 5 are hidden, and so are some empty ones."""
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for at, cells in enumerate([("name", "cost", "zip"), *[(name, 7, 501) for name in "ABCD"]]):
            sheet.write_row(at, 1, cells, book.add_format({"num_format": "00000"}))
        for row in (2, 4, 9):
            sheet.set_row(row, options={"hidden": True})
        for columns in ("C:C", "H:XFD"):
            sheet.set_column(columns, options={"hidden": True})


def test_hidden_rows_and_columns_are_left_out_and_named(read, filtered):
    assert read(None, "xlsx") == [{"name": "A", "zip": "00501"}, {"name": "C", "zip": "00501"}]
    assert "rows 3, 5; column 'cost'. To read those too, give `--hidden keep`" in read.notes[0]


def test_hidden_rows_and_columns_can_be_kept(read, filtered):
    assert read(None, "xlsx", hidden="keep") == [{"name": name, "cost": "00007", "zip": "00501"} for name in "ABCD"]
    assert read.notes == []
