import re
import subprocess
import sys
from datetime import date

import jsonschema_rs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.clients.claude.models import resolve_model
from chainstay.clients.claude.retirements import retirement_dates
from chainstay.clients.claude.tools import (
    ConnectorServer,
    api_names,
    api_schema,
    connector_fields,
    original_arguments,
    tool_result,
)
from chainstay.errors import ChainstayError
from tests.support.claude_rules import check_input_schema

seeded = settings(derandomize=True, max_examples=200, deadline=None, database=None)
TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("name", "model", "retired"),
    [
        (None, "claude-sonnet-5-6", False),
        ("Claude Opus 4.6", "claude-opus-4-6", False),
        ("Claude Opus 4", "claude-opus-5-6", True),
        (" claude  SONNET 4.5", "claude-sonnet-5-6", True),
        ("ClaudeSonnet4", "claude-sonnet-5-6", True),
        ("Claude 3.7 Sonnet", "claude-sonnet-5-6", True),
        ("Claude 3.5 Sonnet", "claude-sonnet-5-6", True),
        ("Claude 3.5 Haiku", "claude-haiku-5-5", True),
        ("claude-sonnet-4-20250514", "claude-sonnet-5-6", True),
        ("claude-opus-4-0", "claude-opus-5-6", True),
        ("claude-3-5-haiku-latest", "claude-haiku-5-5", True),
        ("claude-haiku-4-5-20251001", "claude-haiku-4-5-20251001", False),
        ("claude-sonnet-4-6", "claude-sonnet-4-6", False),
        ("Gateway/Claude-Sonnet-4", "Gateway/Claude-Sonnet-4", False),
        ("sonnet", "sonnet", False),
        ("claude-4-6-sonnet", "claude-4-6-sonnet", False),
    ],
)
def test_models(name, model, retired):
    resolved, note = resolve_model(name)
    assert (resolved, note is not None) == (model, retired)


@pytest.mark.parametrize("name", ["Claude Opus 4.5", "claude-opus-4-5", "claude-opus-4-5-20251101"])
def test_a_model_is_replaced_from_the_day_that_it_retires(name):
    model, note = resolve_model(name, date(2027, 1, 21))
    assert (model.startswith("claude-opus-4-5"), "retires on 2027-01-22" in note) == (True, True)
    model, note = resolve_model(name, date(2027, 1, 22))
    assert (model, "is retired" in note) == ("claude-opus-5-6", True)


def test_the_dates_are_the_sdks_and_are_read_without_importing_it():
    from anthropic.resources.messages.messages import DEPRECATED_MODELS

    assert retirement_dates().keys() == DEPRECATED_MODELS.keys()
    code = "import sys, chainstay.clients.claude.models as m; m.resolve_model(None); print('anthropic' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"


@pytest.mark.parametrize("name", [" ", "Custom Model"])
def test_a_custom_model_needs_a_name(name):
    with pytest.raises(ChainstayError, match="custom model name is empty"):
        resolve_model(name)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"allowed_tools": []}, {}),
        ({"allowed_tools": ["*"]}, {}),
        ({"allowed_tools": ["a"]}, {"default_config": {"enabled": False}, "configs": {"a": {"enabled": True}}}),
        ({"allowed_tools": ["a"], "enabled": False}, {"default_config": {"enabled": False}}),
    ],
)
def test_toolsets(fields, expected):
    [toolset] = connector_fields([ConnectorServer("crm", "https://crm.example", **fields)])["tools"]
    assert toolset == {"type": "mcp_toolset", "mcp_server_name": "crm", **expected}


def test_names_change_only_as_far_as_they_must():
    names = api_names([("a", "get"), ("b", "get"), ("a", "files.read"), ("a", "x_y"), ("a", "x.y")])
    assert list(names) == ["files_read", "a__get", "a__x_y", "x_y", "b__get"]


NAMES = st.text("ab._ é\n", max_size=4) | st.text("ab", max_size=2).map(lambda end: "x" * 63 + end)


@seeded
@given(st.lists(st.tuples(NAMES, NAMES), unique=True))
def test_any_tools_get_valid_distinct_names_in_any_order(tools):
    names = api_names(tools)
    assert sorted(names.values()) == sorted(tools)
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) for name in names)
    assert names == api_names(reversed(tools))


def test_an_ordinary_schema_is_left_alone():
    schema = {"type": "object", "properties": {"id": TEXT, "a.b": {"$ref": "#/$defs/B"}}, "$defs": {"B": TEXT}}
    assert api_schema(schema) == schema
    assert original_arguments(schema, {"id": "1"}) == {"id": "1"}


def test_root_combinators_become_one_object():
    forms = [
        {"properties": {"by": {"const": name}, name: TEXT}, "required": ["by", name]} for name in ("mail", "phone")
    ]
    schema = api_schema({"allOf": [{"$ref": "#/definitions/who"}], "definitions": {"who": {"oneOf": forms}}})
    check_input_schema(schema)
    assert (list(schema["properties"]), schema["required"]) == (["by", "mail", "phone"], ["by"])
    assert '(by = "phone", phone)' in schema["description"]
    assert jsonschema_rs.is_valid(schema, {"by": "phone", "phone": "1"})


def test_bad_keys_are_renamed_at_any_depth_and_restored():
    inner = {"type": "array", "items": {"properties": {"$top": {"$ref": "#/properties/a b"}}}}
    source = {"type": "object", "properties": {"a b": TEXT, "a_b": inner}, "required": ["a b"]}
    schema = api_schema(source)
    check_input_schema(schema)
    [outer], [top] = schema["required"], schema["properties"]["a_b"]["items"]["properties"]
    written = {outer: "x", "a_b": [{top: "y", "top": 1}]}
    assert jsonschema_rs.is_valid(schema, written)
    assert original_arguments(source, written) == {"a b": "x", "a_b": [{"$top": "y", "top": 1}]}


def test_a_root_that_is_no_object_is_wrapped():
    source = {"type": "array", "items": [TEXT]}
    assert api_schema(source)["properties"] == {"value": {"type": "array", "prefixItems": [TEXT]}}
    assert original_arguments(source, {"value": ["a"]}) == ["a"]


KEYWORDS = "type properties required items allOf anyOf oneOf not $ref $defs $schema description const minimum a é"
WORDS = st.sampled_from([*KEYWORDS.split(), "object", "string", "#", "#/$defs/a", "#/anyOf/0", "#/properties"])
SCHEMAS = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=5),
)


@seeded
@given(st.dictionaries(WORDS, SCHEMAS, max_size=6) | SCHEMAS)
def test_anything_becomes_a_schema_that_the_api_accepts(source):
    check_input_schema(api_schema(source))
    assert original_arguments(source, {"a": 1}) == {"a": 1}


def test_no_block_of_a_result_is_lost():
    image = {"type": "image", "mimeType": "image/png", "data": "aGk="}
    content = [
        image,
        {"type": "text", "text": " "},
        {"type": "resource", "resource": {"uri": "a.pdf", "blob": "aGk=", "mimeType": "application/pdf"}},
        {"type": "audio", "mimeType": "audio/wav", "data": "aGk="},
        {"type": "resource", "resource": {"uri": "note://a", "text": "Inside"}},
        {"type": "resource_link", "uri": "note://b", "name": "b"},
        {"type": "novelty", "size": 3},
    ]
    shown, *described = tool_result("id", content, structured={"n": 1})["content"]
    assert shown["source"] == {"type": "base64", "media_type": "image/png", "data": "aGk="}
    expected = ["a.pdf", "application/pdf", "audio/wav, 2 bytes", "Inside", "note://b", "novelty", '{"n": 1}']
    assert all(words in block["text"] for words, block in zip(expected, described, strict=True))
    assert [block["type"] for block in tool_result("id", [image], is_error=True)["content"]] == ["text"]


@pytest.mark.parametrize(("text", "structured"), [('{ "n":1 }', {"n": 1}), ("Hi", {"result": "Hi"})])
def test_structured_content_is_not_said_twice(text, structured):
    content = [{"type": "text", "text": text}]
    assert tool_result("id", content, structured=structured)["content"] == content
