"""The `sql` step in runs."""

import pytest

from chainstay.testing import FlowTester
from tests.support.flows import call, called, each, flow, ids

KEY = "sk-live-9f8e7d6c5b4a39281706"


def sql(query, step="q", params=None, **tables):
    tables = {name: f"{{{{ {source} }}}}" for name, source in tables.items()}
    return {"id": step, "type": "sql", "query": query, "tables": tables, "params": params or {}}


async def test_the_query_is_no_template_and_its_parameters_are(project):
    query = "SELECT id, '{{ 1 + 1 }} ${HOME}' AS text FROM t WHERE id::INT >= $least ORDER BY id DESC"
    record = await project.run(flow(None, sql(query, params={"least": "{{ input }}"}, t="rows")), 1198, rows=ids(1200))
    assert record.output == {"rows": [{"id": number, "text": "{{ 1 + 1 }} ${HOME}"} for number in ("1199", "1198")]}


async def test_a_failed_row_is_written_only_once_a_retry_has_mended_it(project, ledger):
    ledger.fault(tool="get", where={"id": 1}, error="No such id")
    steps = [
        each("look", "get", continue_on_error=True),
        sql("SELECT id FROM t ORDER BY id DESC", t="steps.look.rows"),
        each("save", "create", over="steps.q.rows"),
    ]
    record = await project.run(flow(ledger, *steps), rows=ids(3))
    assert called(ledger, "create") == [0, 2]
    assert [row.get("_error_step") for row in record.output["rows"]] == [None, "look", None]
    assert "1 row that failed rows went into (1 in t)" in record.steps["q"].notes[0]
    ledger.clear_faults()
    await project.retry(record.id)
    assert called(ledger, "create") == [0, 1, 2]


async def test_a_dry_run_runs_the_query_and_checks_what_follows(project, ledger):
    steps = [sql("SELECT DISTINCT id FROM t", t="rows"), each("save", "create", over="steps.q.rows")]
    record = await project.run(flow(ledger, *steps), rows=ids(2) * 2, dry_run=True)
    assert (record.steps["save"].preview.rows, ledger.calls("create")) == (2, [])


async def test_an_empty_result_keeps_its_columns(project):
    save = {"id": "save", "type": "write_table", "path": "out.csv", "rows": "{{ steps.q.rows }}"}
    await project.run(flow(None, sql("SELECT id, 1 AS n FROM t WHERE false", t="rows"), save), rows=ids(1))
    assert (project.directory / "out.csv").read_text().split() == ["id,n"]


@pytest.mark.parametrize(("column", "sent"), [("k", 0), ("upper(k)", 0), ("k[2:4]", 0), ("upper(said)", 1)])
async def test_what_a_query_makes_of_a_redacted_result_is_not_sent_onward(project, ledger, monkeypatch, column, sent):
    monkeypatch.setenv("ACME_TOKEN", KEY)
    steps = [
        call("leak", "inspect", q={"k": "${ACME_TOKEN}", "said": "Dear [redacted]"}),
        sql(f"SELECT {column} AS note FROM t", t="[steps.leak.result.q]"),
        call("save", "create", id=1, note="{{ row.note }}") | {"for_each": "{{ steps.q.rows }}"},
    ]
    record = await project.run(flow(ledger, *steps))
    assert (record.error and record.error.code, len(ledger.calls("create"))) == (None if sent else "blocked", sent)


async def test_mistakes_fail_the_step_at_once(project, monkeypatch):
    monkeypatch.setenv("ACME_TOKEN", KEY)
    for step, code, said in (
        (sql("SELECT sum(id) FROM t", t="rows"), "sql_error", "`columns`"),
        (sql("FROM t", t="rows[0]"), "template", "`tables.t` gave an object"),
        (sql("SELECT $key", params={"key": "${ACME_TOKEN}"}), "blocked", "credential"),
    ):
        record = await project.run(flow(None, step), rows=ids(1))
        assert (record.error.code, said in record.error.message, record.steps["q"].attempts) == (code, True, 1)
    assert "no name for SQL" in (await project.run(flow(None, sql("SELECT 1", **{"a b": "rows"})))).error.message


async def test_check_finds_a_syntax_error_at_any_depth(idle_project):
    bad = sql("SELECT 1\nFORM t x")
    done = idle_project.cli(
        "check", idle_project.write(flow(None, bad, {"id": "in", "type": "flow", "steps": [bad | {"id": "r"}]}))
    )
    assert done.returncode == 2
    assert (done.stdout + done.stderr).count("].query: Line 2 of the query: Parser Error") == 2


async def test_it_runs_for_real_under_the_flow_tester(idle_project):
    idle_project.write(flow(None, sql("SELECT count(*) AS n FROM t", t="rows")))
    async with FlowTester(idle_project.flows) as tester:
        assert (await tester.run("flow", rows=ids(3))).output == {"rows": [{"n": 3}]}


async def test_inside_a_loop_each_row_has_its_own_query(project):
    inner = sql("SELECT sum(value) AS total, random() AS lot FROM t", t="row.items")
    loop = {"id": "each", "type": "flow", "for_each": "{{ rows }}", "steps": [inner], "output": "{{ steps.q.rows[0] }}"}
    rows = (await project.run(flow(None, loop), rows=[{"items": [0.1, 0.2]}, {"items": []}])).output["rows"]
    assert ([row["total"] for row in rows], rows[0]["lot"] != rows[1]["lot"]) == ([0.3, None], True)
