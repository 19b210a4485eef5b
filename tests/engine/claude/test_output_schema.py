"""Every `output_schema` becomes a request that the API takes, without ruling out an answer that it allows."""

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.clients.claude.output_schema import with_schema
from tests.support.claude_rules import check_strict_schema

LEAVES = [
    ({"type": "integer", "minimum": 1}, 3),
    ({"type": ["string", "null"], "maxLength": 4, "description": "A code."}, None),
    ({"enum": ["a", "b"]}, "b"),
    ({"$ref": "#/$defs/name"}, "Ada"),
    ({"type": "object"}, {"free": 1}),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, {"free": 1}),
    ({}, [1]),
    ({"enum": [{"a": 1}, 2]}, {"a": 1}),
    ({"const": [1]}, [1]),
    ({"type": ["string", "null"], "enum": ["a", None]}, None),
    ({"type": "string", "oneOf": [{"const": "a"}, {"const": "b"}]}, "a"),
    ({"properties": {"a": {"type": "null"}}, "anyOf": [{"properties": {"b": {"type": "null"}}}]}, {"a": None}),
    ({"$ref": "#/$defs/name", "description": "Whose."}, "Ada"),
    ({"properties": {f"p{n}": {"type": "string"} for n in range(13)}}, {}),
    ({"properties": {f"p{n}": {"type": ["string", "null"]} for n in range(9)}}, {}),
]


def nested(inner):
    """Pairs of a schema and a value that fits it."""
    return st.one_of(
        inner.map(lambda one: ({"type": "array", "items": one[0], "minItems": 2}, [one[1]] * 2)),
        inner.map(lambda one: ({"properties": {"minimum": one[0]}, "required": ["minimum"]}, {"minimum": one[1]})),
        st.tuples(inner, inner).map(lambda two: ({"anyOf": [two[0][0], two[1][0]]}, two[1][1])),
    )


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.recursive(st.sampled_from(LEAVES), nested, max_leaves=4))
def test_a_schema_is_made_strict_or_else_put_in_words(pair):
    schema, value = pair
    body = with_schema({}, schema | {"$defs": {"name": {"type": "string", "minLength": 1}}})

    if "output_config" in body:
        strict = body["output_config"]["format"]["schema"]
        check_strict_schema(strict)
        assert jsonschema_rs.is_valid(strict, value)
    else:
        assert "JSON Schema" in body["system"]


@pytest.mark.parametrize(("kind", "required", "most"), [("string", False, 24), (["string", "null"], True, 16)])
def test_optional_fields_and_unions_are_strict_up_to_the_apis_limits(kind, required, most):
    def is_strict(count):
        properties = {f"p{n}": {"type": kind} for n in range(count)}
        return "output_config" in with_schema({}, {"properties": properties, "required": list(properties) * required})

    assert (is_strict(most), is_strict(most + 1)) == (True, False)


@pytest.mark.parametrize("reference", ["#", "#/$defs/missing"])
def test_a_recursive_or_dangling_schema_is_put_in_words(reference):
    schema = {"type": "object", "properties": {"left": {"$ref": reference}, "right": {"$ref": reference}}}
    assert with_schema({"system": "Be brief."}, schema)["system"].startswith("Be brief.\n\nYour final answer")
