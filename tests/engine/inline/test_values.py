"""What a row's values look like inside its steps, also after the row was parked or its first run was pruned."""

import pytest

from tests.secrets.test_redaction import OWN, STRONG
from tests.support.claude_script import reply, status, tool_use
from tests.support.flows import call, called, create, each, flow, ids, loop, sub_flow, value
from tests.support.history import reset
from tests.support.project import until
from tests.support.prompts import agent

ASK = {"id": "ask", "type": "approval", "message": "Go on?"}
READ = {"id": "read", "type": "read_table", "path": "in.csv"}
OVER = "steps.read.rows"


def group(*steps, **fields):
    return {"id": "group", "type": "flow", "steps": list(steps), **fields}


@pytest.mark.parametrize("shape", ["in place", "child", "named", "group", "after"])
async def test_cells_keep_their_notation_and_numbers_their_digits(project, ledger, shape):
    (project.directory / "in.csv").write_text("Price;Big;Zip\n1.250;12345678901234567890123;00501\n2,5;1;00502\n")
    own = value("own", n="{{ row.price }}", big="{{ row.big * 1 }}", zip="{{ row.zip }}")

    def send(source):
        asked = {"n": f"{{{{ {source}.n * 1 }}}}", "big": f"{{{{ {source}.big }}}}", "zip": f"{{{{ {source}.zip }}}}"}
        return call("send", "inspect", q=asked)

    project.write(flow(ledger, ASK, send("input")), "named")
    steps = {
        "in place": [loop(own, ASK, send("steps.own"), over=OVER)],
        "child": [loop(own, ASK, send("steps.own"), over=OVER, repeat={"until": True})],
        "named": [sub_flow("each", "named", for_each=f"{{{{ {OVER} }}}}", input=own["values"])],
        "group": [loop(group(own), ASK, send("steps.group.result"), over=OVER)],
        "after": [loop(own, over=OVER), send("row") | {"for_each": "{{ steps.each.rows }}"}],
    }[shape]
    record = await project.run(flow(ledger, READ, *steps))
    while record.waiting:
        record = await project.decide(record.id, "approve", id=record.waiting[0].id)
    assert record.error is None
    assert sorted((each["arguments"]["q"] for each in ledger.calls()), key=lambda each: each["zip"]) == [
        {"n": 1250, "big": 12345678901234567890123, "zip": "00501"},
        {"n": 2.5, "big": 1, "zip": "00502"},
    ]


@pytest.mark.parametrize("by", ["step", "parked", "table", "outer", "output", "group"])
async def test_a_redacted_result_is_not_sent_onward(project, ledger, by):
    leak, got = call("a", "inspect", q={"k": "{{ input }}"}), "{{ steps.a.result.q.k | upper }}"
    send = call("b", "create", id=1, note=got)
    steps = {
        "step": [loop(leak, send)],
        "parked": [loop(leak, ASK, send)],
        "table": [loop(leak, send | {"for_each": [1]})],
        "outer": [leak, loop(send)],
        "group": [leak, group(send)],
        "output": [
            loop(leak, output={"k": got}),
            call("b", "create", id=1, note="{{ row.k }}") | {"for_each": "{{ steps.each.rows }}"},
        ],
    }[by]
    record = await project.run(flow(ledger, *steps, connection=OWN), STRONG, rows=ids(1))
    record = await project.decide(record.id, "approve") if record.waiting else record
    assert (record.error.code, ledger.calls("create")) == ("blocked", [])


async def test_a_row_may_hold_the_mark_as_ordinary_text(project, ledger):
    steps = [call("a", "inspect", q={"k": "{{ input }}"}), call("b", "echo", text="{{ row.text }}")]
    record = await project.run(flow(ledger, loop(*steps), connection=OWN), STRONG, rows=[{"text": "Dear [redacted]"}])
    assert (record.error, ledger.calls("echo")[0]["arguments"]) == (None, {"text": "Dear [redacted]"})


@pytest.mark.parametrize("around", [loop, group])
async def test_steps_in_place_see_state_and_the_callback_address(idle_project, ledger, around):
    project = idle_project
    say = call("say", "echo", text="{{ state.n or 0 }} {{ run.callback_url }}")
    project.write(flow(ledger, around(say), remember={"n": "{{ (state.n or 0) + 1 }}"}))
    async with project.worker(web_url="http://127.0.0.1:9"):
        for _ in range(2):
            assert (await project.run(None, rows=ids(1))).error is None
    assert [each["arguments"]["text"][:6] for each in ledger.calls()] == ["0 http", "1 http"]


async def test_a_keys_journal_outlasts_the_run_that_began_it(project, ledger, claude):
    answers = [status(400), "Done."]
    first = reply(tool_use("create", {"id": 9}))
    claude(lambda request: answers.pop(0) if len(request["messages"]) > 1 else first)
    think = agent(prompt="{{ row.id }} " + "long " * 40_000)
    steps = [call("big", "big", size=200_000), each("lines", "create"), think]
    for name, step in (("loop", loop(*steps)), ("agent", think | {"for_each": "{{ rows }}"})):
        answers[:] = [status(400), "Done."]
        record = await project.run(flow(ledger, step | {"once": "{{ row.id }}"}), name=name, rows=ids(1))
        await project.runs.runtime.blobs.delete_folder(
            (await project.runs.get(record.id).view()).run.root, last="owner"
        )
        assert (record.status, (await project.run(None, name=name, rows=ids(1))).error) == ("failed", None)
    assert called(ledger, "create") == [0, 9, 9]


@pytest.mark.parametrize("keyed", [{}, {"once": "{{ row.id }}"}])
@pytest.mark.parametrize("how", ["reset", "cancel", "terminate"])
async def test_parked_rows_go_on_after_the_run_was_disturbed(project, ledger, how, keyed):
    inner = loop(
        create("line", "{{ steps.save.result.id + 50 }}"),
        ASK,
        name="lines",
        over="[1]",
        once="{{ steps.save.result.id }}",
    )
    steps = [create("save", "{{ row.id }}"), inner, create("tell", "{{ row.id + 100 }}")]
    record = await project.run(flow(ledger, loop(*steps, **keyed)), rows=ids(2))
    if how == "reset":
        await reset(project.runs.client, record.id)
    else:
        await getattr(project.runs.client.get_workflow_handle(record.id), how)()
        await project.wait(record.id, for_people=True)
        await project.runs.retry(record.id)

    async def shown():
        return (await project.runs.get(record.id).view()).record.waiting

    await until(shown)
    while (record := await project.wait(record.id)).waiting:
        await project.decide(record.id, "approve", id=record.waiting[0].id)
    assert (record.error, called(ledger, "create")) == (None, [0, 1, 50, 51, 100, 101])


async def test_the_audit_gives_an_inner_tables_rows_under_their_outer_row(project, ledger):
    record = await project.run(flow(ledger, loop(each("lines", "create", over="[row, row]"))), rows=ids(2))
    lines = await project.audit(record.id)
    assert sorted((*line["outer_rows"], line["row"]) for line in lines) == [(1, 1), (1, 2), (2, 1), (2, 2)]
    assert "lines row 2.1" in project.cli("audit", record.id).stdout
