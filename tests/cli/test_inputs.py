import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.cli.inputs import read_input, read_json, with_pairs
from chainstay.errors import ChainstayError
from chainstay.json_values import dumps

quick = settings(derandomize=True, max_examples=150, deadline=None, database=None)


def test_pairs_nest_and_lie_over_the_json(tmp_path):
    file = tmp_path / "input.json"
    file.write_text('{"filter": {"city": "Tromsø"}, "n": 1}', encoding="utf-8-sig")
    given = read_input(f"@{file}", ["filter.zip=00501", "n=2", "query=a=b", "version=1.10"], None)
    assert given == {"filter": {"city": "Tromsø", "zip": "00501"}, "n": 2, "query": "a=b", "version": "1.10"}


@pytest.mark.parametrize(
    ("written", "pairs", "cause"),
    [
        ("{a: 1}", [], "not valid JSON"),
        ('{"a": NaN}', [], "not valid JSON"),
        ('"\\ud800"', [], "not UTF-8"),
        ("[" * 100 + "]" * 100, [], "nested"),
        ("@absent.json", [], "cannot be read"),
        (None, ["depth"], "KEY=VALUE"),
        (None, ["a..b=1"], "KEY=VALUE"),
        (None, ["a=1", "a.b=2"], "not an object"),
        ("[1]", ["a=1"], "not an object"),
    ],
)
def test_bad_input_names_its_cause(written, pairs, cause):
    with pytest.raises(ChainstayError, match=cause):
        read_input(written, pairs, None)


@quick
@given(st.lists(st.text("abé-", min_size=1), min_size=1, max_size=5), st.text())
def test_a_pair_puts_its_text_at_its_path(path, text):
    found = with_pairs(None, [f"{'.'.join(path)}={text}"], str)
    for key in path:
        found = found[key]
    assert found == text


@quick
@given(st.lists(st.text('ab.=[]{}"1\udc80', max_size=8), max_size=4))
def test_any_pairs_give_json_or_a_message(pairs):
    try:
        value = read_input(None, pairs, None)
    except ChainstayError as error:
        assert error.code == "invalid_input"
    else:
        assert json.loads(dumps(value)) == value


@quick
@given(st.recursive(st.none() | st.integers() | st.text(), lambda s: st.lists(s) | st.dictionaries(st.text(), s)))
def test_json_arrives_as_written(value):
    assert read_json(json.dumps(value), "--input") == value
