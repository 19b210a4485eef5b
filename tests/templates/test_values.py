from decimal import Decimal

import pytest

from chainstay.errors import ChainstayError
from chainstay.templates.render import render

LONG = Decimal("12345678901234567.89")
SCOPE = {
    "row": {"qty": "2", "ten": "10", "price": "12,50", "zip": "00501", "paid": "TRUE", "cost": "$5", "none": None},
    "rows": [{"n": "9"}, {"n": "10"}, {"n": "2"}],
    "long": LONG,
}


def value(expression):
    return render(f"{{{{ {expression} }}}}", SCOPE)


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("[row.qty * 2, 2 * row.qty, row.qty + 1, row.ten - row.qty, row.ten / 4, -row.qty]", [4, 4, 3, 8, 2.5, -2]),
        ("[row.qty * row.price, row.ten % 3, row.ten // 3, row.qty ** 2]", [25.0, 1, 3, 4]),
        ("[row.ten == 10, row.ten != 10, row.ten > 9, row.ten > row.qty]", [True, False, True, True]),
        ("[1 < row.qty < 3, row.qty in [1, 2], 2 not in ['2'], row.paid == true]", [True, True, False, True]),
        ("[row.zip == '501', row.cost == 5, row.none == 0, 'a' < 'b']", [False, False, False, True]),
        ("[row.qty is even, row.qty is odd, row.ten is divisibleby 5]", [True, False, True]),
        ("rows | selectattr('n', 'gt', 5) | map(attribute='n')", ["9", "10"]),
        ("rows | sort(attribute='n', reverse=true) | map(attribute='n')", ["10", "9", "2"]),
        (
            "[rows | sum(attribute='n'), rows | map(attribute='n') | max, (rows | min(attribute='n')).n]",
            [21, "10", "2"],
        ),
        ("rows | groupby('n') | map(attribute='grouper')", ["2", "9", "10"]),
        ("{'a': '10', 'b': '9'} | dictsort(by='value') | map('first')", ["b", "a"]),
        ("{'9': 1, '10': 2} | dictsort(reverse=true) | map('first')", ["10", "9"]),
        ("[['b', 'A'] | sort, ['b', 'A'] | max, [[1], [2]] | sum(start=[])]", [["A", "b"], "b", [1, 2]]),
        ("[row.price | float, row.price | int, row.price | round(1), '-3' | abs]", [12.5, 12, 12.5, 3]),
        ("['x' | int(7), row.none | int, true | int, true | float, 2 | float]", [7, None, 1, 1.0, 2.0]),
        ("[('%s' ~ '!') % row.zip, row.qty in ['3', 4], row.paid in [true]]", ["00501!", False, True]),
        ("[10 in rows | map(attribute='n'), [row.ten] == [10], [row.ten] == [10, 1]]", [True, True, False]),
        ("['31.01.2027' < '2027-02-01', '1 Feb 2027' > '31 Jan 2027', 'b 2027' > 'a 2028']", [True, True, True]),
        ("['13/02/2027', '31/01/2027', '2027-02-01'] | sort", ["31/01/2027", "2027-02-01", "13/02/2027"]),
        ("'+' + row.qty + row.ten", "+210"),
        ("['0' * 3, '00' + row.qty, row.qty ~ row.ten, '%s!' % row.qty]", ["000", "002", "210", "2!"]),
        ("[long, long | float, long + 0.01, long * 100]", [LONG, LONG, Decimal("12345678901234567.90"), LONG * 100]),
        ("[long | round(1), long | int, long - long]", [Decimal("12345678901234567.9"), 12345678901234567, 0.0]),
        ("[long ~ '', [long] | tojson, long | string | fromjson]", [str(LONG), f"[{LONG}]", LONG]),
        (
            "['31 Jan 2027' | date, '2027-01-31' | date('%d.%m.%Y'), 0 | date]",
            ["2027-01-31", "31.01.2027", "1970-01-01"],
        ),
        ("'2027-01-31T23:30:00Z' | date('%d %H:%M', 'Europe/Berlin')", "01 00:30"),
        ("'2/1/27' | parse_date('%m/%d/%y') | add_time(days=row.qty)", "2027-02-03"),
        ("['2027-01-31' | add_time(hours=-1), '1970-01-02' | timestamp]", ["2027-01-30T23:00:00", 86400]),
        (
            "['a1b22' | regex_findall('[0-9]+'), 'a1' | regex_search('a(.)'), 'a' | regex_search('b')]",
            [["1", "22"], "1", None],
        ),
        (r"'Doe, Jo' | regex_replace('(\\w+), (\\w+)', '\\2 \1')", "Jo Doe"),
        ("['Ab' | regex_test('(?i)^a'), row.none | regex_test('a')]", [True, False]),
        ("['é?>' | b64encode, 'w6k_Pg' | b64decode]", ["w6k/Pg==", "é?>"]),
        ("[1234.565 | number_format, -0.001 | number_format]", ["1,234.57", "0.00"]),
        ("long | number_format(1, ',', '.')", "12.345.678.901.234.567,9"),
        ("[row.none | date, row.none | number_format, row.none | b64encode]", [None, None, None]),
    ],
)
def test_values(expression, expected):
    assert repr(value(expression)) == repr(expected)


@pytest.mark.parametrize(
    ("expression", "said"),
    [
        *[(each, "`columns`") for each in ("row.qty + row.ten", "row.cost * 2", "row.cost > 1", "row.cost + 1")],
        ("'1,250' | float(0)", "could be 1250 or 1.250"),
        ("'nan' | float", "not a number"),
        ("row.nope * 2", "no key 'nope'"),
        ("row.nope == 2", "no key 'nope'"),
        ("row.nope | date", "no key 'nope'"),
        ("'1/2/2027' | date", "could be 2027-01-02 or 2027-02-01"),
        ("'soon' | date", "not a date"),
        ("0 | date(zone='Mars')", "no time zone"),
        ("0 | add_time(months=1)", "not months"),
        ("'a' | regex_test('(')", "not a regular expression"),
        ("'a' | regex_test('((a{999}){999}){999}')", "limit"),
        ("('a' * 99 ~ 'b') | regex_test('^(a|aa)+$')", "ran for over"),
        ("'a!' | b64decode", "not base64"),
        ("'/w==' | b64decode", "not UTF-8"),
    ],
)
def test_refusals(expression, said, monkeypatch):
    monkeypatch.setattr("chainstay.limits.TEMPLATE_SECONDS", 0.3)
    with pytest.raises(ChainstayError) as caught:
        value(expression)
    assert said in caught.value.message


CONDITIONS = [
    "{{ 'y' if row.c }}",
    "{{ not row['c'] }}",
    "{{ row.c and true }}",
    "{% if false %}{% elif none or row.c %}y{% endif %}",
]


@pytest.mark.parametrize("written", CONDITIONS)
@pytest.mark.parametrize("cell", ["FALSE", "no", "0"])
def test_a_cell_that_says_no_never_passes_for_true(written, cell):
    with pytest.raises(ChainstayError, match=f"'c' holds the text '{cell}'.*`== true`"):
        render(written, {"row": {"c": cell}})


def test_any_other_cell_is_a_condition_and_any_cell_a_default():
    for cell in ("yes", "Ada", 1, True):
        assert [render(each, {"row": {"c": cell}}) for each in CONDITIONS] == ["y", False, True, "y"]
    for cell in (None, False, 0, ""):
        assert [render(each, {"row": {"c": cell}}) for each in CONDITIONS] == [None, True, cell, ""]
    assert render("{{ [row.c or 'none', row.c == true, row.c is not none] }}", {"row": {"c": "NO"}}) == [
        "NO",
        False,
        True,
    ]
