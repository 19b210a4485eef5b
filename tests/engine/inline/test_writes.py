"""The ways in which a row's job might repeat a write, hide one that is in doubt, or keep a `once` key for ever."""

import asyncio

import pytest

from chainstay.protocol.batch import JournalMark
from chainstay.storage.journal import PAGE, Journal
from tests.support.flows import call, called, create, each, flow, ids, loop, sub_flow, value
from tests.support.history import activities
from tests.support.project import until

STOP = {"id": "stop", "type": "fail", "message": "no"}
ASK = {"id": "ask", "type": "approval", "message": "Go on?"}


def nap(duration, **fields):
    return {"id": "nap", "type": "wait", "duration": duration, **fields}


def group(*steps, **fields):
    return {"id": "group", "type": "flow", "steps": list(steps), **fields}


async def test_an_inner_row_that_wrote_and_was_parked_counts_when_its_table_fails(project, ledger):
    steps = [STOP | {"when": "row == 1 and input.nap > 0"}, create("save", 7, when="row == 0"), nap("{{ input.nap }}")]
    project.write(flow(ledger, loop(loop(*steps, name="line", over="[0, 1]", concurrency=1), once="{{ row.id }}")))
    assert (await project.run(None, {"nap": 3600}, rows=ids(1))).status == "failed"
    assert (await project.run(None, {"nap": 0}, rows=ids(1))).error is None
    assert called(ledger, "create") == [7]


async def test_an_inner_call_that_wrote_cannot_become_a_table(project, ledger):
    record = await project.run(flow(ledger, loop(create("save", 0), STOP)), rows=ids(1))
    project.write(flow(ledger, loop(each("save", "create", over="[{'id': 0}]"))))
    assert (await project.retry(record.id, reload=True)).error.code == "blocked"
    project.write(flow(ledger, loop(create("save", 0))))
    assert ((await project.retry(record.id, reload=True)).status, called(ledger, "create")) == ("completed", [0])


@pytest.mark.parametrize(
    "moved", [[group(create("save", 0))], [STOP, create("save", 0, catches="stop")]], ids=["group", "catcher"]
)
async def test_a_step_that_wrote_under_a_key_cannot_move_between_runs(project, ledger, moved):
    await project.run(flow(ledger, loop(create("save", 0), STOP, once="x")), rows=ids(1))
    record = await project.run(flow(ledger, loop(*moved, once="x")), rows=ids(1))
    assert (called(ledger, "create"), record.error.code) == ([0], "invalid_flow")
    assert (await project.run(flow(ledger, loop(create("save", 0), once="x")), rows=ids(1))).error is None
    assert called(ledger, "create") == [0]


async def test_a_write_in_doubt_in_an_inner_table_is_the_rows_error(project, ledger):
    ledger.fault(garble=True, where={"id": 1})
    lines = each("lines", "create", over="[{'id': 0}, {'id': 1}]", continue_on_error=True)
    record = await project.run(flow(ledger, loop(lines, STOP), create("instead", 1, catches="each")), rows=ids(1))
    assert (record.error.code, called(ledger, "create")) == ("outcome_unknown", [0, 1])


async def test_a_damaged_segment_leaves_a_rows_writes_in_doubt_on_a_retry(project, ledger):
    record = await project.run(flow(ledger, loop(create("save", 0), STOP)), rows=ids(1))
    blobs = project.runs.runtime.blobs
    for key in await blobs.keys("runs"):
        if PAGE in key:
            await blobs.put(key, b"")
    assert (await project.retry(record.id)).status in ("waiting", "failed")
    assert called(ledger, "create") == [0]


async def test_a_replaced_attempt_reports_only_the_writes_inside_a_job(idle_project):
    blobs = idle_project.runs.runtime.blobs
    stale, fresh = (Journal(blobs, "runs/x/calls", {}, JournalMark(), None) for _ in range(2))
    await stale.open(0), await fresh.open(0)
    fresh.add(0, {"i": 1, "state": "new"})
    await fresh.commit()
    stale.add(0, {"i": 0, "state": "ok", "unit": "write", "write": True, "unsafe": True})
    stale.add(0, {"i": 0, "state": "ok", "unit": "read", "write": False})
    stale.add(0, {"i": 0, "state": "ok", "unit": "#turn"})
    stale.add(0, {"i": 0, "state": "ok", "inline": True, "job": True, "write": True})
    await stale.flush()
    page = await fresh.open(0)
    assert (list(page.entries), list(page.inner[0])) == ([1], ["write"])


async def test_rows_with_keys_of_their_own_take_turns_at_an_inner_key(project, ledger):
    inner = group(call("save", "slow_create", id=7, seconds=0.3), create("tell", 8), once="same")
    record = await project.run(flow(ledger, loop(inner, once="{{ row.id }}")), rows=ids(3))
    assert (record.status, called(ledger, "slow_create"), called(ledger, "create")) == ("completed", [7], [8])


async def test_a_row_goes_on_when_its_inner_key_is_free_although_another_waits(project, ledger):
    steps = [ASK | {"when": "row.id == 2"}, group(nap(0.3), once="same"), create("save", "{{ row.id }}")]
    await project.start(flow(ledger, loop(*steps, concurrency=1)), rows=ids(3))
    await until(lambda: called(ledger, "create") == [0, 1], timeout=10)


async def test_two_steps_that_want_one_inner_key_do_not_spin(project, ledger):
    project.write(flow(ledger, group(ASK, create("save", 7), once="same")), "named")
    both = [sub_flow(name, "named", for_each=[1], needs=[]) for name in "ab"]
    run = await project.start(flow(ledger, *both))

    async def shown():
        return (await run.view()).record.waiting

    await until(shown)
    await asyncio.sleep(1)
    assert len(await activities(project.runs.client, run.id)) < 8
    assert ((await project.decide(run.id, "approve")).status, called(ledger, "create")) == ("completed", [7])


async def test_an_inner_key_is_free_once_the_row_that_held_it_has_failed(project, ledger):
    keyed = loop(nap("{{ steps.own.nap }}"), create("save", 7), name="line", over="[1]", once="same")
    stop = STOP | {"needs": [], "when": "row.id == 0", "delay_before": "500ms"}
    steps = [value("own", nap="{{ 0 if row.id == 1 else 3600 }}"), keyed, stop]
    run = await project.start(flow(ledger, loop(*steps, concurrency=1, continue_on_error=True)), rows=ids(2))
    await until(lambda: called(ledger, "create") == [7], timeout=15)
    assert (await project.wait(run.id)).output["succeeded"] == 1


async def test_rows_with_keys_share_a_wait(project, ledger):
    written = flow(ledger, loop(create("save", "{{ row.id }}"), once="{{ row.id }}"), writes="ask")
    record = await project.run(written, rows=ids(5))
    assert [wait.rows for wait in record.waiting] == [[(1, 5)]]
    assert ((await project.decide(record.id, "approve")).status, called(ledger, "create")) == ("completed", [*range(5)])


async def test_overlapping_runs_share_the_rows_between_them(project, ledger):
    steps = [create("save", "{{ row.id }}"), nap(0.2), create("tell", "{{ row.id + 100 }}")]
    project.write(flow(ledger, loop(*steps, once="{{ row.id }}")))
    records = await asyncio.gather(project.run(None, rows=ids(20)), project.run(None, rows=ids(20)[::-1]))
    assert [record.output["succeeded"] for record in records] == [20, 20]
    assert called(ledger, "create") == [*range(20), *range(100, 120)]


async def test_a_write_in_doubt_is_sent_again_or_skipped_only_on_request(project, ledger):
    ledger.fault(garble=True, where={"id": 1})
    steps = [call("get", "get", id=5), create("save", "{{ row.id }}"), create("tell", "{{ row.id + 100 }}")]
    record = await project.run(flow(ledger, loop(*steps, continue_on_error=True)), rows=ids(2))
    for options in ({}, {"redo_from": "each"}, {"reload": True}):
        assert (await project.retry(record.id, **options)).output["failed"] == 1
    assert called(ledger, "create") == [0, 1, 100]
    assert (await project.retry(record.id, unknown="resend")).output["failed"] == 1
    assert (await project.retry(record.id, unknown="skip")).output["failed"] == 0
    assert called(ledger, "create") == [0, 1, 1, 100, 101]


async def test_a_group_has_a_key_a_catcher_and_rounds(project, ledger):
    ledger.fault(refuse="no", where={"id": 2})
    steps = [group(create("a", 1), create("b", 2), once="x"), create("instead", 3, catches="group")]
    await project.run(flow(ledger, *steps))
    ledger.clear_faults()
    await project.run(None), await project.run(None)
    assert called(ledger, "create") == [1, 2, 3]
    rounds = group(create("a", "{{ (previous.id or 10) + 1 }}"), output="{{ steps.a.result }}")
    rounds["repeat"] = {"until": "result.id == 13"}
    assert (await project.run(flow(ledger, rounds))).error is None
    assert (await project.run(flow(ledger, loop(rounds)), rows=ids(1))).error is None
    assert (await project.run(flow(ledger, rounds | {"for_each": [1]}))).error is None
    assert called(ledger, "create")[3:] == [11] * 3 + [12] * 3 + [13] * 3
