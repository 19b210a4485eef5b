"""Node types that users add."""

from datetime import date
from typing import Literal

import pytest

from chainstay import Call, CallStep, NodeType, NotRunError, node
from tests.support.flows import QUICK_RETRY, flow


async def test_a_function_is_a_write_with_checked_fields(idle_project):
    booked = []

    @node()
    async def book(day: date, seats: int = 1):
        booked.append(seats)
        if booked == [2]:
            raise NotRunError("rate_limited", "Busy.")
        if seats == 3:
            raise KeyError("lost")
        return {"weekday": day.weekday(), "day": day}

    fields = {"day": "2030-01-01", "seats": "{{ row.n }}", "concurrency": 1, "continue_on_error": True}
    chain = flow(None, {"id": "b", "type": "book", "for_each": "{{ rows }}", "retry": QUICK_RETRY, **fields})
    rows = [{"n": "2"}, {"n": "3"}, {"n": "many"}]
    async with idle_project.worker(nodes=[book]):
        await idle_project.run(chain, rows=rows, dry_run=True)
        assert booked == []
        first, second, third = (await idle_project.run(chain, rows=rows)).output["rows"]
        misspelt = await idle_project.run(flow(None, {"id": "b", "type": "book", "day": "x", "seat": 1}))
    assert first == {"n": "2", "weekday": 1, "day": "2030-01-01", "_success": True}
    assert (second["_error_code"], third["_error_code"]) == ("outcome_unknown", "invalid_arguments")
    assert sorted(booked) == [2, 2, 3]
    assert (misspelt.error.code, "seats" in misspelt.error.message) == ("invalid_flow", True)


async def test_a_spec_and_a_prepare_function(idle_project):
    class Reverse(CallStep):
        activity = "reverse"
        type: Literal["reverse"] = "reverse"
        text: str

    async def prepare(step, context):
        text = await context.text(step.text)

        async def send():
            return {"result": text[::-1]}

        return Call(send, {"text": text}, write=False)

    async with idle_project.worker(nodes=[NodeType(Reverse, prepare)]):
        record = await idle_project.run(
            flow(None, {"id": "r", "type": "reverse", "text": "{{ input.a }}"}), {"a": "ab"}
        )
    assert record.output == {"result": "ba"}


def blocking(text): ...
async def http(text): ...
async def clashing(timeout): ...
async def spread(*texts): ...


@pytest.mark.parametrize(
    ("function", "said"),
    [(blocking, "async def"), (http, "own node types"), (clashing, "`timeout`"), (spread, "by name")],
)
def test_a_function_that_cannot_be_a_node_says_why(function, said):
    with pytest.raises(TypeError, match=said):
        node()(function)
