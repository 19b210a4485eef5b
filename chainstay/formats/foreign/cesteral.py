"""Cesteral's MCP node, or a list of them, over a table."""

import re
from typing import Any

from chainstay.formats.foreign.code import Code, output_of
from chainstay.formats.foreign.draft import Draft, unsupported_type
from chainstay.formats.foreign.expressions import Language, Parser
from chainstay.formats.foreign.parts import Part, UnsupportedError
from chainstay.formats.foreign.texts import Pieces, delimited, joined, json_template, plain, translated

_FIELDS = (
    *("connectionId", "toolName", "argumentsMode", "arguments", "argumentsTemplate", "iterationMode"),
    *("responseMapping", "continueOnError", "id", "name", "label", "description", "type"),
)
_ROW = Code("row")
_LANGUAGE = Language(lambda name, keys: _ROW.key(name), lenient=False)
# A column is named as its header is: `Company Name`, `first-name`, `Revenue ($)`.
_COLUMN = re.compile(r"\s*(\w[^{}|'\"\[\]<>=!?*+]*?)\s*\}\}")
_CODE = re.compile(r"\s(?:and|or|in|if|[-/%]|&&)\s|^not\s|\w\(|^[\d.]+$")


def read(root: Part, draft: Draft) -> None:
    rows = Code("rows")
    for position, node in enumerate(root.items() if isinstance(root.value, list) else [root]):
        with draft.reading(node, str(position + 1)):
            rows = output_of(_node(node, rows, draft)).key("rows")
    draft.output = rows.template()


def _node(node: Part, rows: Code, draft: Draft) -> str:
    if node["type"].text("mcp").lower() != "mcp":
        raise unsupported_type(node["type"], ["mcp"])
    settings = node["config"] or node
    settings.only(_FIELDS)
    if settings is not node:
        draft.note_unused(node, "id name label description type config position")
    mapping = settings.labelled("responseMapping")
    mapping.only(("dataPath", "outputMode"))
    template, fixed = settings.labelled("argumentsTemplate"), settings.labelled("arguments").decoded()
    modes = ("dynamic", "static") if template and not fixed else ("static", "dynamic")
    if settings.labelled("argumentsMode").choice(*modes) == "dynamic":
        arguments = _arguments(template)
    else:
        arguments = {name: translated(value, plain) for name, value in fixed.fields().items()}
    single = settings.labelled("iterationMode").choice("single", "per_row") == "single"
    if single and not draft.steps and not re.search(r"\brow[.[]", repr(arguments)):
        # A call that reads no row needs no table.
        rows = output_of(draft.add("table", "set", values={"rows": "{{ rows | default([{}]) }}"})).key("rows")
    tool = settings.labelled("toolName").required()
    return draft.add(
        node["id"].text(tool),
        "mcp_call",
        name=node.labelled("name", "label").text() or None,
        connection=plain(settings.labelled("connectionId").required()),
        tool=plain(tool),
        for_each=rows.template(),
        first_only=single or None,
        arguments=arguments,
        select=re.sub(r"\[(\d+)\]", r".\1", mapping.labelled("dataPath").text()) or None,
        mode=mapping.labelled("outputMode").choice("replace", "merge", "append"),
        continue_on_error=settings.labelled("continueOnError").flag() or None,
    )


def _arguments(template: Part) -> Any:
    def parse(text: str) -> Any:
        try:
            return json_template(_split(text), _quoted, Code.template)
        except ValueError as error:
            raise UnsupportedError(f"this is not a JSON object: {error}. Correct it.") from None

    if isinstance(template.value, dict):
        return translated(template, lambda text: joined(_split(text)))
    return translated(template.holding(template.required()), parse)


def _quoted(pieces: Pieces) -> str:
    """An empty cell stays null, so that it is left out or reported, not sent as empty text."""
    match pieces:
        case [Code() as only]:
            return only.pipe("text").template()
    return joined(pieces)


def _split(text: str) -> Pieces:
    return delimited(text, "{{", "}}", _field)


def _field(text: str, start: int) -> tuple[Code, int]:
    column = _COLUMN.match(text, start, start + 500)
    if column and re.search(r"[^\w.]|^\d", column[1]) and not _CODE.search(column[1]):
        return _ROW.key(column[1]), column.end()
    return Parser(text, start, _LANGUAGE).closed_by("}}")
