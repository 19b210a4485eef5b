import pytest

from chainstay.formats.native import build_flow
from chainstay.nodes import NODES

SCRIPT = {"id": "x", "type": "script", "javascript": "return 1"}


def problems(read, *steps):
    return [each.message for each in build_flow({"steps": list(steps), "output": f"{{{{ {read} }}}}"}, "f", NODES)[1]]


@pytest.mark.parametrize(
    ("read", "step", "said"),
    [
        ("steps.x.reslt.a + steps.x['reslt'].b", SCRIPT, "has no 'reslt'. Did you mean 'result'?"),
        ("steps.x.result", SCRIPT | {"for_each": [1]}, "Known keys: rows, succeeded"),
        ("steps.x.totl", {"id": "x", "type": "set", "values": {"total": 1}}, "Did you mean 'total'?"),
    ],
)
def test_a_key_that_an_output_lacks_is_found(read, step, said):
    [problem] = problems(read, step)
    assert said in problem


@pytest.mark.parametrize(
    ("read", "steps"),
    [
        ("steps.x.result.anything", [SCRIPT]),
        ("steps.x.keys()", [SCRIPT]),
        ("steps.x.error.code", [SCRIPT | {"continue_on_error": True}]),
        ("steps.x.rows", [SCRIPT | {"repeat": {"until": True, "collect": "items"}}]),
        ("steps.x.a", [{"id": "x", "type": "set", "values": "{{ input }}"}]),
        ("steps.x.a", [SCRIPT, {"id": "y", "type": "set", "values": {"a": 1}, "catches": "x", "recover": True}]),
    ],
)
def test_a_key_that_may_be_there_passes(read, steps):
    assert problems(read, *steps) == []
