import copy
import socket
from contextlib import suppress
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.errors import ChainstayError
from chainstay.json_schema.schema import Schema

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

INTEGER, NUMBER, TEXT, BOOLEAN, NULL = ({"type": name} for name in ("integer", "number", "string", "boolean", "null"))
DATE, MOMENT = ({"type": "string", "format": name} for name in ("date", "date-time"))
DRAFT_7 = "http://json-schema.org/draft-07/schema#"


def record(**properties):
    return {"type": "object", "properties": properties}


def refusal(schema, value):
    with pytest.raises(ChainstayError) as caught:
        Schema(schema).convert(value)
    assert caught.value.code == "invalid_arguments"
    return caught.value.message


@pytest.mark.parametrize(
    ("schema", "given_value", "expected"),
    [
        (INTEGER, "10", 10),
        (INTEGER, " 5 ", 5),
        (INTEGER, "5.0", 5),
        (INTEGER, "1 234", 1234),
        (INTEGER, "1.234.567", 1234567),
        (INTEGER, "1,234.00", 1234),
        (INTEGER, "9007199254740993.0", 9007199254740993),
        (NUMBER, "123456789012345678901234567890", 123456789012345678901234567890),
        (NUMBER, "1,234.5", 1234.5),
        (NUMBER, "1.234,5", 1234.5),
        (NUMBER, "1\u202f234,5", 1234.5),
        (NUMBER, "12,34,567.5", 1234567.5),
        (NUMBER, "\u22123,5", -3.5),
        (NUMBER, "0,125", 0.125),
        (NUMBER, "1.234", 1.234),
        (NUMBER, "0.10000000000000001", Decimal("0.10000000000000001")),
        (NUMBER, "9.007.199.254.740.993,5", Decimal("9007199254740993.5")),
        (TEXT, Decimal("9007199254740993.5"), "9007199254740993.5"),
        (INTEGER, "1,200", 1200),
        (TEXT, "00501", "00501"),
        (TEXT, 501, "501"),
        (TEXT, 501.0, "501"),
        (BOOLEAN, "FALSE", False),
        (BOOLEAN, "yes", True),
        ({"type": "array", "items": INTEGER}, '["1", 2]', [1, 2]),
        (record(n=INTEGER), '{"n": "1", "other": "2"}', {"n": 1, "other": "2"}),
        ({"type": "object"}, {"a": {"b": "1"}}, {"a": {"b": "1"}}),
        ({}, "10", "10"),
        ({"type": ["integer", "string"]}, "10", "10"),
        ({"type": ["integer", "null"]}, "10", 10),
        ({"anyOf": [INTEGER, TEXT]}, "10", "10"),
        ({"anyOf": [BOOLEAN, INTEGER]}, "1", 1),
        ({"oneOf": [NULL, NUMBER]}, "3,5", 3.5),
        ({"allOf": [INTEGER, {"minimum": 1}]}, "3", 3),
        ({"enum": [1, 2]}, "2", 2),
        ({"additionalProperties": INTEGER, "patternProperties": {"^s": TEXT}}, {"a": "1", "s": 1}, {"a": 1, "s": "1"}),
        ({"prefixItems": [TEXT], "items": INTEGER}, [1, "1"], ["1", 1]),
        ({"$schema": DRAFT_7, "items": [TEXT], "additionalItems": INTEGER}, [1, "1"], ["1", 1]),
        ({"type": "string", "format": "email"}, "none", "none"),
        (DATE, "2024-01-02", "2024-01-02"),
        (DATE, "today", "today"),
        *[
            (DATE, text, "2024-01-31")
            for text in ("31/01/2024", "1/31/2024", "31.01.2024", "2024/01/31", "Jan 31, 2024", "31-Jan-2024 00:00")
        ],
        (DATE, "02/02/2024", "2024-02-02"),
        (MOMENT, "2024-01-02T03:04:05.6+01:00", "2024-01-02T03:04:05.6+01:00"),
        (MOMENT, "1/31/2024 12:05 AM", "2024-01-31T00:05:00"),
        (MOMENT, "2024-01-02 15:04:05Z", "2024-01-02T15:04:05Z"),
        ({"anyOf": [DATE, NULL]}, "31/01/2024", "2024-01-31"),
        ({"anyOf": [DATE, TEXT]}, "01/02/2024", "01/02/2024"),
    ],
)
def test_converts_only_what_the_schema_does_not_accept(schema, given_value, expected):
    whole = {**record(**{"x y/%": schema}), "$schema": schema.get("$schema", "unknown")}
    value = {"x y/%": given_value}
    before = copy.deepcopy(value)
    assert repr(Schema(whole).convert(value)) == repr({"x y/%": expected})
    assert value == before


@pytest.mark.parametrize(
    ("schema", "value", "words"),
    [
        (INTEGER, "abc", 'x: expected an integer, got "abc"'),
        (INTEGER, "5.5", "expected an integer"),
        (INTEGER, "", "expected an integer"),
        (INTEGER, "1_000", "expected an integer"),
        (INTEGER, "1.000", "could be 1 or 1000"),
        (INTEGER, "1.23457E+15", "rounded"),
        (NUMBER, "1,234", 'x: "1,234" could be 1234 or 1.234'),
        (NUMBER, "1,2,3", "expected a number"),
        (NUMBER, "NaN", "expected a number"),
        (NUMBER, "1e999", "without changing it"),
        (INTEGER, "1.250", "expected an integer"),
        ({"type": "array"}, "[NaN]", "expected a list"),
        (TEXT, True, "expected text, got true"),
        (TEXT, 1.5, "expected text"),
        (TEXT, {"a set"}, "cannot be sent as JSON"),
        ({"anyOf": [NUMBER, NULL]}, "x", "expected a number or null"),
        ({"anyOf": [NULL, NUMBER]}, "1,234", "could be 1234 or 1.234"),
        ({"anyOf": [{**INTEGER, "maximum": 3}, NULL]}, "4", "maximum of 3"),
        ({"anyOf": [DATE, NULL]}, "01/02/2024", "could be 2024-01-02 or 2024-02-01"),
        (DATE, "31/02/2024", "not a day"),
        (DATE, 45322, "Format the cell as a date"),
        (DATE, "1/31/24", "four-digit year"),
        (DATE, "31/01/2024 10:00", "only a date"),
        ({"enum": ["a", "b"]}, "c", 'expected one of "a", "b", got "c"'),
        ({"items": record(n=NUMBER)}, [{}, {"n": "1,234"}], 'x[1].n: "1,234" could be'),
    ],
)
def test_refusals_name_the_place_and_the_cause(schema, value, words):
    assert words in refusal(record(x=schema), {"x": value})


def test_a_renamed_argument_shows_both_names():
    loose = {**record(full_name=TEXT, age=INTEGER), "required": ["full_name"]}
    both = '(given: "name"; the schema takes: "full_name", "age")'
    assert refusal(loose, {"name": "A"}) == f'"full_name" is missing {both}.'
    strict = {"$defs": {"P": {**loose, "additionalProperties": False}}, **record(p={"$ref": "#/$defs/P"})}
    assert f'p: unexpected "name" {both}' in refusal(strict, {"p": {"name": "A"}})
    assert 'given: "name"' in refusal({"type": "object", "additionalProperties": False}, {"name": "A"})


def test_messages_stay_short():
    assert len(refusal({"maxLength": 3}, "x" * 100_000)) < 200
    assert len(refusal({"items": INTEGER}, ["x" * 1000] * 1000)) < 3000


def test_problems_does_not_convert():
    schema = Schema(record(a=INTEGER, b=INTEGER))
    assert schema.problems({"a": "1", "b": 1}) == ['a: expected an integer, got "1".']
    assert schema.problems({"a": 1}) == []


def test_follows_references_that_recur():
    node = {**record(n=INTEGER, next={"anyOf": [{"$ref": "#/$defs/Node"}, NULL]}), "required": ["n"]}
    schema = Schema({"$defs": {"Node": node}, "$ref": "#/$defs/Node", "allOf": [{"required": ["next"]}]})
    assert schema.convert({"n": "1", "next": {"n": "2", "next": None}}) == {"n": 1, "next": {"n": 2, "next": None}}
    assert schema.required == {"n", "next"}


def test_a_long_chain_of_definitions():
    definitions = {f"d{at}": record(n=INTEGER, next={"$ref": f"#/$defs/d{(at + 1) % 400}"}) for at in range(400)}
    assert Schema({"$defs": definitions, "$ref": "#/$defs/d0"}).convert({"next": {"n": "1"}}) == {"next": {"n": 1}}


def test_a_tagged_union_converts_by_the_matching_branch():
    schema = {"oneOf": [record(kind={"const": "a"}, v=INTEGER), record(kind={"const": "b"}, v=BOOLEAN)]}
    assert Schema(schema).convert({"kind": "b", "v": "1"})["v"] is True
    assert "v: expected true or false" in refusal(schema, {"kind": "b", "v": "x"})


@pytest.mark.parametrize(
    "broken",
    [
        {"type": "str"},
        {"type": "string", "pattern": "("},
        {"type": "string", "required": True},
        {"$ref": "#/$defs/Missing"},
        {"$ref": "other.json"},
        {"oneOf": [{"type": "str"}, TEXT]},
        {"not": {"pattern": "("}},
        {"anyOf": []},
        {"properties": [[{"$ref": None}]]},
        {"exclusiveMinimum": True, "minimum": 0},
        {"patternProperties": {"(": {}}},
        "string",
        None,
    ],
)
def test_a_broken_part_leaves_the_rest_checked(broken):
    schema = {**record(bad=broken, n=INTEGER), "required": ["n"], "additionalProperties": False}
    assert Schema(schema).convert({"bad": "x", "n": "1"}) == {"bad": "x", "n": 1}
    assert "expected an integer" in refusal(schema, {"n": "x"})


def test_never_fetches_a_reference():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/s.json"
        schema = Schema({"$schema": url, **record(a={"anyOf": [{"$ref": url}, NULL]})})
        assert schema.convert({"a": 1}) == {"a": 1}
        with pytest.raises(BlockingIOError):
            server.accept()


@seeded
@given(st.integers(-(10**12), 10**12), st.integers(1, 99), st.sampled_from([",.", ".,", " ,", " .", "'."]))
def test_grouped_decimals_keep_their_value(whole, cents, marks):
    text = f"{whole:,}.{cents:02}".translate(str.maketrans(",.", marks))
    assert Schema(NUMBER).convert(text) == float(f"{whole}.{cents:02}")


@seeded
@given(st.floats(allow_nan=False, allow_infinity=False) | st.integers())
def test_printed_numbers_come_back(number):
    assert Schema(NUMBER).convert(repr(number)) == number


@seeded
@given(st.dates(), st.booleans())
def test_a_date_is_read_rightly_or_refused(day, day_first):
    text = f"{day.day}/{day.month}/{day.year:04}" if day_first else f"{day.month}/{day.day}/{day.year:04}"
    if day.day > 12 or day.day == day.month:
        assert Schema(DATE).convert(text) == day.isoformat()
    else:
        assert day.isoformat() in refusal(DATE, text)


KEYWORDS = """type properties items prefixItems anyOf oneOf allOf not $ref $defs required enum const format pattern
additionalProperties patternProperties propertyNames $id a 0"""
WORDS = st.sampled_from(["integer", "string", "array", "object", "date", "#", "#/$defs/a", "#/a", "(", "a", "1", "[1]"])
ANYTHING = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=3),
    max_leaves=8,
)


@seeded
@given(st.dictionaries(st.sampled_from(KEYWORDS.split()), ANYTHING, max_size=4), st.booleans(), ANYTHING)
def test_any_schema_gives_a_valid_value_or_a_refusal(raw, old, value):
    schema = Schema({**raw, "$schema": DRAFT_7} if old else raw)
    before = copy.deepcopy(value)
    with suppress(ChainstayError):
        assert schema.problems(schema.convert(value)) == []
    assert value == before
