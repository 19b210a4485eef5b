"""The nodes that prompt a model."""

import re
from dataclasses import replace
from typing import Any

from chainstay.formats.foreign import claude
from chainstay.formats.foreign.code import Code, constant, keyed, listed, loose, output_of
from chainstay.formats.foreign.parts import Part
from chainstay.formats.foreign.rulego.calls import MCP_CLIENTS, connection
from chainstay.formats.foreign.rulego.message import JSON, Branch
from chainstay.formats.foreign.rulego.visit import Visit
from chainstay.formats.foreign.texts import spliced, translated

SETTINGS = "model systemPrompt messages images params tools maxStep maxToolOutputLength maxRetries"


def agent(visit: Visit) -> list[Branch]:
    draft, parameters = visit.chain.draft, visit.setting("params")
    extra = parameters.labelled("extraFields")
    visit.configuration.reject_any("skills skillsDir", "Put the skills' text in `systemPrompt`.")
    parameters.reject_any("stop", "Remove it, and cut the answer in a `jsTransform` node.")
    draft.note_unused(parameters, "maxTokens responseFormat jsonSchema extraFields")
    draft.note_unused(extra, "reasoning_effort")
    schema = _schema(parameters)
    retries = visit.setting("maxRetries").number()
    step = visit.add(
        "agent",
        model=draft.claude_model(visit.setting("model")),
        system=visit.template(visit.setting("systemPrompt")) or None,
        prompt=_prompt(visit).template(),
        connections=[used for tool in visit.setting("tools").items() for used in _provided(visit, tool)] or None,
        output_schema=schema,
        effort=claude.effort(extra.labelled("reasoning_effort")),
        max_steps=visit.setting("maxStep").number() or 50,
        max_tokens=parameters.labelled("maxTokens").number() or None,
        max_tool_result=visit.setting("maxToolOutputLength").number() or None,
        retry={"attempts": retries + 1} if retries else None,
    )
    if schema is None:
        return visit.success(replace(visit.message, data=output_of(step).key("text"), data_type=constant("TEXT")))
    return visit.success(replace(visit.message, data=output_of(step).key("data").pipe("tojson"), data_type=JSON))


def _schema(parameters: Part) -> Any:
    kind = parameters.labelled("responseFormat").choice("text", "json_object", "json_schema")
    if kind != "json_schema":
        return None if kind == "text" else {"type": "object"}
    schema = parameters.labelled("jsonSchema")
    if not schema:
        schema.required()
    return schema.decoded().value


def _prompt(visit: Visit) -> Code:
    def text(written: Part) -> Code:
        return translated(written.as_text(), lambda text: spliced(visit.names.split(text))) or constant("")

    configured = []
    for each in visit.setting("messages").items():
        visit.chain.draft.note_unused(each, "role content")
        configured.append(keyed({"role": constant(each["role"].text("user")), "content": text(each["content"])}))
    images = visit.setting("images").items()
    for image in images:
        if not re.match(r"\s*(https?://|data:|\$\{|$)", image.text()):
            image.reject("an image is given by a URL or a `data:` URL. A file's path is not supported.")
    given, data = visit.message.msg.key("messages", optional=True), visit.message.data
    if not images:
        return given.otherwise(listed(configured) if configured else data)
    chat = given.otherwise(listed(configured or [claude.user_message(data)]))
    shown = claude.user_message(claude.image_blocks([text(image) for image in images]))
    return loose(f"{chat:o} + [{shown}]")


def _provided(visit: Visit, tool: Part) -> list[Any]:
    """The agent's `connections` that one entry of its `tools` stands for."""
    if tool["type"].required() != "mcp":
        tool["type"].reject(
            f"the tool type {tool['type'].text()!r} is not supported, only `mcp`. Remove it, `convert` the file and "
            "add it to the agent's own `tools`."
        )
        return []
    visit.chain.draft.note_unused(tool, "type name description config timeout")
    visit.chain.draft.note_unused(tool["config"], "server tools")
    server, wanted = tool["config"]["server"], _names(tool["config"]["tools"])
    timeout = (tool["timeout"].number() or 0) / 1000
    offers = [(f"{visit.name}_tools", server, list[str]())]
    if server.required() == "self":
        clients = {name: node for name, node in visit.chain.nodes.items() if node["type"].value in MCP_CLIENTS}
        settings = {name: visit.chain.configuration(node) for name, node in clients.items()}
        offers = [
            (name, each.labelled("server"), _names(each.labelled("toolFilter"))) for name, each in settings.items()
        ]
    used: dict[str, list[str]] = {}
    for name, address, offered in offers:
        tools = [each for each in offered if each in wanted] if offered and wanted else offered or wanted
        if tools or not offered:
            used.setdefault(connection(visit, name, address, timeout), []).extend(tools or ["*"])
    if not used:
        server.reject(
            "no ai/mcpClient node in this chain provides these tools. Add one, or add them to its `toolFilter`."
        )
    return [name if "*" in tools else {"connection": name, "tools": sorted(set(tools))} for name, tools in used.items()]


def _names(written: Part) -> list[str]:
    """Tool names; none means all."""
    names = [each.required() for each in written.items()]
    return [] if "*" in names else names
