"""What a query may do, and its limits."""

import asyncio

import pytest

from chainstay import limits
from chainstay.clients.sql.client import DuckDB
from chainstay.errors import ChainstayError
from tests.support import sql

pytestmark = pytest.mark.asyncio(loop_scope="module")
ENDLESS = "SELECT sum(hash(a.range + b.range)) FROM range(10000000) a, range(10000000) b"


@pytest.mark.parametrize(
    ("query", "said"),
    [
        ("SELECT 1\nFROM t WHER a b", 'Line 2 of the query: Parser Error: syntax error at or near "a"'),
        ("SELECT * FROM t WHERE a = {{ input.a }}", "never a template"),
        ("", "one SELECT"),
        ("SELECT 1; SELECT 2", "one SELECT"),
        ("DELETE FROM t", "one SELECT"),
        ("WITH gone AS (DELETE FROM t RETURNING *) FROM gone", "one SELECT"),
        ("COPY t TO 'out.csv'", "one SELECT"),
        ("SET threads = 2", "one SELECT"),
        ("PIVOT t ON a USING count(*)", "must list its values"),
        ("FROM tt", "`tables` has no 'tt'"),
        ("SELECT $limt", "Did you mean 'limit'?"),
        ("SELECT uuid()", "md5"),
    ],
)
async def test_what_is_wrong_whatever_the_data(database, select, query, said):
    assert said in await database.problem(query, ["t"], ["limit"])
    with pytest.raises(ChainstayError) as raised:
        await select(query, {"limit": 1}, t=[{"a": 1}])
    assert (raised.value.code, said in raised.value.message) == ("sql_error", True)


async def test_checking_runs_nothing(database):
    assert await database.problem(f"WITH u AS ({ENDLESS}) FROM u, T LIMIT $Limit; -- done", ["t"], ["limit"]) is None


async def test_it_reaches_no_file_extension_or_server(select, tmp_path, web):
    (path := tmp_path / "own.csv").write_text("a\nprivate\n")
    for query in (
        f"FROM '{path}'",
        f"FROM read_csv('{path}')",
        f"FROM read_text('{path}')",
        f"FROM glob('{tmp_path}/*')",
        f"FROM query('FROM read_text(''{path}'')')",
        f"FROM read_csv('{web.url}/own.csv')",
        f"FROM sqlite_scan('{path}', 't')",
        f"FROM enable_logging(storage = 'file', storage_path = '{tmp_path}/log')",
        "SELECT getenv('HOME')",
    ):
        with pytest.raises(ChainstayError) as raised:
            await select(query)
        assert (raised.value.code, "private" in raised.value.message) == ("sql_error", False), query
    assert (web.seen, list(tmp_path.iterdir())) == ([], [path])


async def test_a_parameter_is_only_ever_a_value(select):
    rows = [{"name": "x' OR 1=1 --"}, {"name": "y"}]
    assert await select("FROM t WHERE name = $name", rows[0], t=rows) == rows[:1]
    assert await select("FROM t WHERE name IN $names LIMIT $n", {"names": ["y", "z"], "n": 1}, t=rows) == rows[1:]
    assert await select("FROM t WHERE $name IS NULL OR name = $name", {"name": None}, t=rows) == rows


async def test_an_empty_table_has_whatever_columns_the_query_reads(select):
    query = """SELECT name, coalesce(sum(o.amount), 0) AS total, max(lower(note)) AS note
               FROM people LEFT JOIN orders o USING (id) GROUP BY name"""
    assert await select(query, people=[{"id": 1, "name": "a"}], orders=[]) == [{"name": "a", "total": 0, "note": None}]
    assert await select(query, people=[], orders=[]) == []
    with pytest.raises(ChainstayError, match='"nme" not found'):
        await select("SELECT nme FROM people", people=[{"name": "a"}], orders=[])


async def test_the_order_is_the_same_in_another_process(select):
    rows = [{"key": f"k{n * 7919 % 30011}", "x": n / 7} for n in range(60_000)]
    query = "SELECT key, sum(a.x), random() FROM t a JOIN t b USING (key) GROUP BY key"
    other = DuckDB()
    try:
        assert await select(query, t=rows) == await sql.select(other, query, t=rows)
    finally:
        await other.close()
    assert await select("SELECT random()", seed="a") != await select("SELECT random()", seed="b")


async def test_a_query_is_stopped_in_time_and_holds_up_no_other(select):
    endless = asyncio.ensure_future(select(ENDLESS, seconds=3))
    assert (await select("SELECT 1 AS a"), endless.done()) == ([{"a": 1}], False)
    with pytest.raises(ChainstayError, match="stopped after 3 s"):
        await endless


@pytest.mark.parametrize("query", ["FROM range(1000000000000)", "SELECT repeat('x', 400000000)"])
async def test_the_memory_limit(monkeypatch, query):
    monkeypatch.setattr(limits, "SQL_MEMORY", 200 * limits.MB)
    small = DuckDB()
    try:
        with pytest.raises(ChainstayError, match="more than 200 MB") as raised:
            await sql.select(small, query)
        assert (raised.value.code, await sql.select(small, "SELECT 1 AS a")) == ("too_large", [{"a": 1}])
    finally:
        await small.close()
