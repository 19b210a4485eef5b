"""`retry --reload` and `--from`."""

import pytest

from chainstay.errors import ChainstayError
from tests.support.flows import call, called, create, each, flow, ids, sub_flow, value

PROMPTS = {"id": "think", "type": "agent", "prompt": "About {{ row.id }}", "for_each": "{{ rows }}"}
TYPO = value("end", first="{{ steps.think.rows[0].thinc }}")
FIXED = value("end", first="{{ steps.think.rows[0].think }}")


async def test_a_fixed_last_step_costs_no_prompt_and_no_write_and_from_asks_again(project, ledger, claude):
    stand_in = claude(lambda request: "Fine.")
    record = await project.run(flow(ledger, each("add", "create"), PROMPTS, TYPO), rows=ids(3))
    project.write(flow(ledger, each("add", "create"), PROMPTS, FIXED))
    assert (await project.runs.plan_retry(record.id)).file_changed
    assert (await project.retry(record.id)).error.code == "template"
    plan = await project.runs.plan_retry(record.id, reload=True)
    assert (plan.kept, plan.redone) == (["add", "think"], {"end": "edited"})
    assert ((await project.retry(record.id, reload=True)).output, len(stand_in.requests)) == ({"first": "Fine."}, 3)
    assert not (await project.runs.plan_retry(record.id)).file_changed
    assert ((await project.retry(record.id, from_step="add")).status, len(stand_in.requests)) == ("completed", 6)
    project.write(flow(ledger, each("add", "create"), PROMPTS | {"prompt": "Reworded"}, FIXED))
    assert "--from" in (await project.retry(record.id, reload=True)).steps["think"].notes[0]
    assert (len(stand_in.requests), called(ledger, "create")) == (6, [0, 1, 2])


async def test_steps_may_be_added_removed_moved_and_edited(project, ledger):
    script = {"id": "sum", "type": "script", "javascript": "return 1"}
    first, second, read = create("first", 1), create("second", 2), call("read", "get", id=5)
    record = await project.run(
        flow(ledger, first, second, script, read, call("gone", "put", id=1), call("bad", "fail", message="x"))
    )
    edited = [second | {"arguments": {"id": 20}}, create("new", 3), first, read, script | {"javascript": "return 2"}]
    project.write(flow(ledger, *edited, output="{{ [steps.sum.result, steps.second.result.id] }}"))
    record = await project.retry(record.id, reload=True)
    assert (record.output, list(record.steps)) == ([2, 2], ["second", "new", "first", "read", "sum"])
    assert (called(ledger, "create"), called(ledger, "get"), "would now differ" in record.steps["second"].notes[0]) == (
        [1, 2, 3],
        [5],
        True,
    )


@pytest.mark.parametrize("change", ["renamed", "into a sub-flow", "inside a sub-flow", "in two reloads"])
async def test_a_write_step_that_has_another_id_or_place_is_refused(project, ledger, change):
    bad = call("bad", "fail", message="x")
    project.write(flow(ledger, create("write", 1)), "inner")
    record = await project.run(
        flow(ledger, sub_flow("sub", "inner") if change == "inside a sub-flow" else create("write", 1), bad)
    )
    if change == "in two reloads":
        project.write(flow(ledger, bad))
        await project.retry(record.id, reload=True)
    project.write(flow(ledger, create("other" if change == "inside a sub-flow" else "write", 1)), "inner")
    project.write(flow(ledger, sub_flow("sub", "inner") if "sub-flow" in change else create("save", 1)))
    with pytest.raises(ChainstayError, match="write has written"):
        await project.retry(record.id, reload=True)
    assert called(ledger, "create") == [1]


async def test_a_renamed_step_that_never_wrote_is_run(project, ledger):
    ledger.fault(refuse="no", times=1)
    record = await project.run(flow(ledger, create("write", 1)))
    project.write(flow(ledger, create("save", 1)))
    assert ((await project.retry(record.id, reload=True)).status, called(ledger, "create")) == ("completed", [1])


async def test_a_changed_table_file_is_read_again(project, ledger):
    path = project.directory / "in.csv"
    path.write_text("id\n1\n2\nthree\n")
    add = each("add", "create", over="steps.read.rows", continue_on_error=True)
    record = await project.run(flow(ledger, {"id": "read", "type": "read_table", "path": "in.csv"}, add))
    path.write_text("id\n4\n3\n2\n1\n")
    assert ((await project.retry(record.id, reload=True)).output["succeeded"], called(ledger, "create")) == (
        4,
        [1, 2, 3, 4],
    )


@pytest.mark.parametrize("select", ["nope", None])
async def test_a_changed_select_reads_the_stored_answers_of_writes(project, ledger, select):
    record = await project.run(
        flow(ledger, each("add", "create", select=select, into="made", continue_on_error=True)), rows=ids(2)
    )
    project.write(flow(ledger, each("add", "create", select="id", into="made")))
    record = await project.retry(record.id, reload=True)
    assert ([row["made"] for row in record.output["rows"]], called(ledger, "create")) == ([0, 1], [0, 1])


async def test_a_single_write_that_becomes_a_table_is_not_repeated(project, ledger):
    record = await project.run(flow(ledger, create("add", 1)), rows=ids(3))
    project.write(flow(ledger, each("add", "create", into="made")))
    record = await project.retry(record.id, reload=True)
    assert ([row["made"] for row in record.output["rows"]], called(ledger, "create")) == (
        [{"id": n} for n in range(3)],
        [0, 1, 2],
    )


async def test_a_fix_inside_a_sub_flow_is_taken(project, ledger):
    project.write(flow(ledger, create("write", "{{ input.id }}"), value("end", x="{{ input.typo }}")), "inner")
    record = await project.run(
        flow(None, sub_flow("sub", "inner", for_each="{{ rows }}", input="{{ row }}", continue_on_error=True)),
        rows=ids(3),
    )
    project.write(flow(ledger, create("write", "{{ input.id }}"), value("end", x="{{ input.id }}")), "inner")
    record = await project.retry(record.id, reload=True)
    assert ([row["x"] for row in record.output["rows"]], called(ledger, "create")) == (["0", "1", "2"], [0, 1, 2])
