"""No shape of query makes a good row of a failed one."""

import pytest

pytestmark = pytest.mark.asyncio(loop_scope="module")


def error(code):
    return {"_success": False, "_error": f"It was {code}", "_error_code": code, "_error_step": "lookup"}


SHEET = [{"id": number, "region": region} for number, region in enumerate("NNSSW")]
FOUND = [
    SHEET[0] | {"crm": 70, "_success": True},
    SHEET[1] | error("tool_error"),
    SHEET[2] | {"crm": None, "_success": True},
    SHEET[3] | {"crm": 73, "_success": True},
    SHEET[4] | error("outcome_unknown"),
]
REGIONS = [{"region": region, "boss": f"boss of {region}"} for region in "NSW"]
EACH_ROW = {0: None, 1: "tool_error", 2: None, 3: None, 4: "outcome_unknown"}
NEW = {1: "tool_error", 2: None, 4: "outcome_unknown"}
BY_REGION = {"N": "tool_error", "S": None, "W": "outcome_unknown"}


@pytest.mark.parametrize(
    ("query", "codes"),
    [
        ("FROM found", EACH_ROW),
        ("SELECT id FROM found", EACH_ROW),
        ("SELECT id, true AS _success, NULL AS _error_code FROM found", EACH_ROW),
        ("SELECT DISTINCT id, upper(region) FROM found", EACH_ROW),
        ("SELECT id, boss FROM regions JOIN found USING (region)", EACH_ROW),
        ("SELECT * FROM found a JOIN found b ON a.id = b.id", EACH_ROW),
        ("SELECT id FROM found UNION SELECT id FROM sheet", EACH_ROW),
        ("SELECT id, now(), current_date FROM found", EACH_ROW),
        ("SELECT id FROM found WHERE crm IS NULL", NEW),
        ("SELECT s.id FROM sheet s LEFT JOIN found f USING (id) WHERE crm IS NULL", NEW),
        ("FROM sheet WHERE id NOT IN (SELECT id FROM found WHERE crm IS NOT NULL)", NEW),
        ("FROM sheet ANTI JOIN (FROM found WHERE _success AND crm > 0) USING (id)", NEW),
        ("SELECT id FROM sheet EXCEPT SELECT id FROM found WHERE crm > 0", NEW),
        ("SELECT region, count(*) FROM found GROUP BY region", BY_REGION),
        ("SELECT region, sum(crm) FROM found GROUP BY region", BY_REGION),
        ("SELECT region, (SELECT list(id) FROM found f WHERE f.region = r.region) FROM regions r", BY_REGION),
        ("SELECT 'all', sum(crm) FROM found", {"all": "outcome_unknown"}),
        ("SELECT id FROM found WHERE _success", {0: None, 2: None, 3: None}),
        ("SELECT region, sum(crm) FROM found WHERE _success GROUP BY region", {"N": None, "S": None}),
        (
            "SELECT id FROM found QUALIFY row_number() OVER (PARTITION BY region ORDER BY id) = 1",
            {0: None, 2: None, 4: "outcome_unknown"},
        ),
    ],
)
async def test_what_a_failed_row_goes_into_is_marked(select, query, codes):
    rows = await select(query, found=FOUND, sheet=SHEET, regions=REGIONS)
    assert {next(iter(row.values())): row.get("_error_code") for row in rows} == codes
    for row in rows:
        markers = {name: value for name, value in row.items() if name.startswith("_")}
        assert markers == (error(row["_error_code"]) if "_error_code" in row else {"_success": True})


async def test_a_join_keeps_the_write_that_is_in_doubt(select):
    for query in ("FROM a, b", "FROM b, a", "SELECT 1 AS n FROM a, b"):
        [row] = await select(query, a=[error("outcome_unknown")], b=[error("timeout")])
        assert row["_error_code"] == "outcome_unknown"


async def test_any_spelling_of_a_failure_counts(select):
    rows = [{"id": at, "_success": mark} for at, mark in enumerate(["true", "FALSE", 0, "no", None, True, 1])]
    assert [row["id"] for row in await select("SELECT id FROM t WHERE _success", t=rows)] == [0, 4, 5, 6]
    assert [row["id"] for row in await select("SELECT id FROM t", t=rows) if not row["_success"]] == [1, 2, 3]


async def test_the_markers_can_be_read_on_the_day_that_nothing_fails(select):
    assert await select("SELECT id, _error FROM t WHERE NOT _success", t=SHEET) == []
    assert await select("SELECT id FROM t WHERE t._success AND _error_code IS NULL", t=SHEET[:1]) == [{"id": 0}]


async def test_a_query_can_fail_rows_itself(select):
    rows = await select("SELECT id, id > 0 AS _success, if(id > 0, NULL, 'No id') AS _error FROM t", t=SHEET[:2])
    assert rows == [{"id": 0, "_success": False, "_error": "No id"}, {"id": 1, "_success": True}]


async def test_good_rows_of_a_long_table_stay_good(select):
    rows = [
        {"id": n, "key": n % 700, "x": n / 7} | (error("timeout") if n % 700 == 13 else {"_success": True})
        for n in range(5000)
    ]
    for query in (
        "SELECT DISTINCT ON (key) key, id FROM t",
        "SELECT key, id FROM t QUALIFY row_number() OVER (PARTITION BY key) = 1",
        "SELECT key, id FROM t QUALIFY row_number() OVER (PARTITION BY key ORDER BY id % 2) = 1",
        "SELECT key, sum(x), list(id) FROM t JOIN (SELECT DISTINCT key FROM t) USING (key) GROUP BY key",
    ):
        assert [row["key"] for row in await select(query, t=rows) if not row["_success"]] == [13], query
