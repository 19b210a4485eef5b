"""Values and their types come out of a query as they went in."""

import random
from decimal import Decimal

import pytest

from chainstay.errors import ChainstayError
from chainstay.json_values import dumps, loads
from chainstay.notation import Notation, cell, notation_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEXTS = ["00501", "1", "1.50", "true", "null", "", " ", "2027-01-02", "a'b\"c\\", "é😀\0\n", "[1]", "#mixed 0", "NaN"]
KEYS = ["a", "A", "b", "", "a b", 'q"', "é", "rowid", "key", "value", "#keys", "select", "row", "c0", "failed", "x\0"]
SCALARS = [
    lambda rng: rng.choice(TEXTS),
    lambda rng: rng.random() < 0.5,
    lambda rng: rng.randint(-3, 3),
    lambda rng: rng.choice([1, -1]) * (2 ** rng.choice([53, 63, 64, 126, 127, 200]) + rng.randint(-1, 1)),
    lambda rng: rng.randint(-(10**6), 10**6) + rng.randint(1, 99) / 100,
    lambda rng: round(rng.uniform(0.1, 0.9), rng.randint(1, 12)),
    lambda rng: rng.uniform(0.1, 0.9) * 10 ** rng.choice([-300, -40, -7, 0, 5]),
    lambda rng: Decimal(f"{rng.randint(-99, 99)}.{rng.randrange(10 ** rng.choice([20, 30, 45]))}1"),
]


def maker(rng, depth=0):
    """Makes the values of one column: alike or mixed, flat or nested."""
    shape = rng.choice(["scalar"] * 4 + ["mixed", "mixed", "list", "object"] * (depth < 3))
    if shape == "scalar":
        make = rng.choice(SCALARS)
    elif shape == "mixed":
        parts = [maker(rng, depth + 1) for _ in range(2)]
        make = lambda rng: rng.choice(parts)(rng)  # noqa: E731
    elif shape == "list":
        item = maker(rng, depth + 1)
        make = lambda rng: [item(rng) for _ in range(rng.randrange(3))]  # noqa: E731
    else:
        fields, share = {key: maker(rng, depth + 1) for key in rng.sample(KEYS, rng.randrange(4))}, rng.choice([1, 0.6])
        make = lambda rng: {key: each(rng) for key, each in fields.items() if rng.random() < share}  # noqa: E731
    return lambda rng: None if rng.random() < 0.1 else make(rng)


@pytest.mark.parametrize("seed", range(4))
async def test_any_table_comes_back_byte_for_byte(select, seed):
    rng = random.Random(seed)
    for _ in range(20):
        columns = {name: maker(rng) for name in rng.sample(KEYS, 5)}
        rows = loads(
            dumps([{name: make(rng) for name, make in columns.items()} for _ in range(rng.choice([1, 9, 600]))])
        )
        query = rng.choice(["SELECT * FROM t", "WITH u AS (FROM t) SELECT u.* FROM u JOIN (SELECT 1) ON true"])
        assert [dumps(row) for row in await select(query, t=rows)] == [dumps(row) for row in rows]


async def test_any_parameter_comes_back(select):
    rng = random.Random(0)
    for _ in range(5):
        params = loads(dumps({f"p{number}": maker(rng)(rng) for number in range(20)}))
        [row] = await select(f"SELECT {', '.join(f'${name} AS {name}' for name in params)}", params)
        assert dumps(row) == dumps(params)


async def test_whole_numbers_keep_their_form(select):
    rows = [
        {"count": 1, "price": 2.0, "weight": 3, "huge": 1e300},
        {"count": 2, "price": 2.5, "weight": 0.5, "huge": 1.0},
    ]
    assert dumps(await select("FROM t", t=rows)) == dumps(rows)


async def test_money_and_long_numbers_add_up_exactly(select):
    long = Decimal("0.12345678901234567890123")
    rows = [{"a": 0.1, "b": long, "c": 2**63 - 1}, {"a": 0.2, "b": 1, "c": 2**63 - 1}]
    query = "SELECT sum(a) a, sum(b) b, sum(c) c, sum(a * $rate) tax FROM t"
    assert await select(query, {"rate": 0.19}, t=rows) == [{"a": 0.3, "b": long + 1, "c": 2**64 - 2, "tax": 0.057}]


async def test_ids_that_a_double_would_merge_stay_apart(select):
    for base in (2**53, 2**64, 10**45):
        left, right = [{"id": base}, {"id": base + 1}], [{"id": base + 1, "hit": True}]
        assert await select("FROM l JOIN r USING (id)", l=left, r=right) == right


async def test_a_mixed_column_reads_as_text_and_keeps_its_types(select):
    sheet = [{"zip": 10115}, {"zip": "01067"}, {"zip": 9}]
    towns = [{"zip": "10115", "town": "Berlin"}, {"zip": "01067", "town": "Dresden"}]
    query = "SELECT s.zip AS code, trim(s.zip) AS text, town FROM s LEFT JOIN towns USING (zip) ORDER BY s.zip"
    assert await select(query, s=sheet, towns=towns) == [
        {"code": 9, "text": "9", "town": None},
        {"code": 10115, "text": "10115", "town": "Berlin"},
        {"code": "01067", "text": "01067", "town": "Dresden"},
    ]
    with pytest.raises(ChainstayError, match=r"'sum\(mixed\)'.*several types"):
        await select("SELECT sum(zip) FROM s", s=sheet)


async def test_values_that_read_alike_are_compared_only_after_a_cast(select):
    rows = [{"id": 1}, {"id": "1"}]
    assert await select("FROM t WHERE id::TEXT = '1'", t=rows) == rows
    with pytest.raises(ChainstayError, match="read alike"):
        await select("FROM t WHERE id = '1'", t=rows)


async def test_nested_values_can_be_read_whatever_keys_they_lack(select):
    rows = [
        {"at": {"city": "Paris"}, "items": [{"price": 2.5, "n": 2}, {"price": 0.1}]},
        {"at": {"zip": "1"}, "items": []},
    ]
    query = (
        """SELECT lower("at".city) city, sum(i.price * coalesce(i.n, 1)) total FROM t, unnest(items) u(i) GROUP BY 1"""
    )
    assert await select(query, t=rows) == [{"city": "paris", "total": 5.1}]
    assert await select('SELECT to_json("at") AS j FROM t', t=rows) == [{"j": row["at"]} for row in rows]
    for nothing in ([], [{"at": None, "items": None}]):
        assert await select(query, t=nothing) == []
    assert await select('SELECT "at".* FROM t', t=rows) == [{"city": "Paris", "zip": None}, {"city": None, "zip": "1"}]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("DATE '2027-01-02' + 1", "2027-01-03"),
        ("TIMESTAMP '2027-01-02 03:04:05'", "2027-01-02T03:04:05"),
        ("[now(), current_timestamp]", ["2027-01-15T08:00:00+00:00"] * 2),
        ("INTERVAL 14 MONTH", "1 year 2 months"),
        ("0.1::FLOAT", 0.1),
        ("MAP {1: 1.50}", {"1": 1.5}),
        ("(1, 'a')", [1, "a"]),
        ("""'{"a": [1]}'::JSON -> 'a'""", [1]),
        ("'hi'::BLOB", {"$bytes": "aGk="}),
        ("repeat('9', 50)::BIGNUM", 10**50 - 1),
    ],
)
async def test_sqls_other_types_become_json(select, written, value):
    assert await select(f"SELECT {written} AS x") == [{"x": value}]


@pytest.mark.parametrize("written", ["1 / 0", "'nan'::DOUBLE", "['inf'::DOUBLE]", "'{\"a\": NaN}'::JSON"])
async def test_what_json_cannot_carry_is_an_error(select, written):
    with pytest.raises(ChainstayError, match=r"by zero|cannot carry"):
        await select(f"SELECT {written} AS x")


async def test_no_column_is_lost_to_a_repeated_name(select):
    rows = [{"Name": "a", "name": "b"}]
    assert await select('SELECT "name#2" AS n FROM t', t=rows) == [{"n": "b"}]
    with pytest.raises(ChainstayError, match="name#2"):
        await select("SELECT name FROM t", t=rows)
    assert await select("FROM l, r", l=[{"id": 1}], r=[{"id": 2}]) == [{"id": 1, "id_1": 2}]
    assert await select("FROM l, l AS r", l=rows) == [{"Name": "a", "name": "b", "Name#1_1": "a", "name#2_1": "b"}]


async def test_items_that_are_no_rows_and_rows_that_lack_cells(select):
    assert await select("FROM t", t=["a", {"b": 1}]) == [{"value": "a", "b": None}, {"value": None, "b": 1}]
    assert await select("FROM t", t=[{}, {}]) == [{}, {}]


async def test_a_cell_with_two_readings_keeps_its_notation_and_is_not_cast(select):
    german = Notation("Betrag", "1.250", ",", None, False)
    rows = [{"Betrag": cell("1.250", german), "other": "1.250"}]
    [row] = await select("SELECT *, betrag AS amount FROM t", t=rows)
    assert [notation_of(value) for value in row.values()] == [german, None, german]
    with pytest.raises(ChainstayError, match=r"columns: {Betrag: number}"):
        await select("SELECT sum(try_cast(trim(t.betrag) AS DOUBLE)) FROM t", t=rows)
    assert await select("SELECT replace(betrag, '.', '')::INT AS n FROM t", t=rows) == [{"n": 1250}]
