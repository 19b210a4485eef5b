"""VibeFlow's agents and the MCP nodes that give them tools."""

import json
from typing import Any

from chainstay.formats.foreign.code import INPUT, Code, output_of
from chainstay.formats.foreign.draft import (
    CANVAS,
    WEBHOOK_TOKEN,
    Draft,
    Edges,
    by_id,
    ends_of,
    parents_first,
    unsupported_type,
)
from chainstay.formats.foreign.expressions import Language, Parser
from chainstay.formats.foreign.parts import Part, bare
from chainstay.formats.foreign.texts import delimited, plain, text_template, translated

_TRIGGERS = ("start", "webhook", "cron")
_WHOLE = "__full_result__"
_CANVAS = f"{CANVAS} nodeType data description"
_AGENT = (
    "agentName instructions systemPrompt instructionsMode inputValue prompt inputMode operation outputSchema "
    "chatModel model toolConfig"
)


def read(root: Part, draft: Draft) -> None:
    if "nodes" not in root.fields():
        nodes = {root["id"].text() or _settings(root)["label"].text("node"): root}
    else:
        nodes = by_id(root["nodes"])
        draft.note_unused(root, "id name description nodes edges viewport")
        for edge in root["edges"].items():
            draft.note_edge(edge)
    kinds = {
        name: bare(_kind(node).text()).removesuffix("node").removesuffix("trigger") for name, node in nodes.items()
    }
    for name, node in nodes.items():
        with draft.reading(node, name):
            _check_kind(_kind(node), kinds[name], draft)
            if kinds[name] in _TRIGGERS:
                draft.note_unused(_settings(node), _CANVAS)
            if kinds[name] == "webhook":
                draft.webhook()
                draft.note(f"Its webhook is `POST /hooks/FLOW`, for senders with the bearer token in {WEBHOOK_TOKEN}.")
                draft.note_unused(_settings(node), _CANVAS)
            if node is root and kinds[name] == "mcp":  # With no agent to serve, it shows what it would give one.
                draft.add(name, "discover_tools", connection=_connection(node, name, draft))
    if draft.steps:
        return
    unread = {name for name, kind in kinds.items() if kind not in ("agent", "mcp", *_TRIGGERS)}
    tools, parents = _edges(root["edges"], nodes, kinds, unread)
    steps: dict[str, str] = {}
    answers: dict[str, Code] = {}
    for name in parents_first(nodes, [(parent, child) for child in nodes for parent in parents[child]]):
        with draft.reading(nodes[name], name):
            if kinds[name] == "mcp" and not any(name in each for each in tools.values()):
                nodes[name]["id"].reject(f"no agent uses this MCP node. {_right_edge(kinds, None, name)}")
            if kinds[name] == "agent":
                before = [parent for parent in parents[name] if parent in steps]
                if len(before) > 1:
                    nodes[name]["id"].reject("an agent can follow only one other. Remove an edge.")
                connections = []
                for server in tools[name]:
                    with draft.reading(nodes[server], server):
                        connections.append(_connection(nodes[server], server, draft))
                after = {steps[parent]: ["success"] for parent in before}
                upstream = answers[before[0]] if before else None
                steps[name], answers[name] = _agent(name, _settings(nodes[name]), after, upstream, connections, draft)
    last = [name for name in answers if not any(name in each for each in parents.values())]
    if len(last) == 1:
        draft.output = {"content": answers[last[0]].template()}
    elif not draft.problems:
        raise root.refuse(f"the flow must end in one agent, and it ends in {len(last)}. Connect its agents in a line.")


def _settings(node: Part) -> Part:
    inner = {name: part.value for name, part in node["data"].fields().items()}
    return node["data"].holding(node.value | inner) if inner else node


def _kind(node: Part) -> Part:
    return node["data"]["nodeType"] or node["nodeType"] or node["type"]


def _check_kind(written: Part, kind: str, draft: Draft) -> None:
    if kind in ("query", "mutation"):
        raise written.refuse(
            f"the database tool `{kind}` is not supported. Remove it, `convert` the file, and give the agent an "
            "`http`, `script` or `flow` entry in its own `tools`."
        )
    if kind not in ("agent", "mcp", *_TRIGGERS):
        raise unsupported_type(written, ("agent", "mcp", *_TRIGGERS))
    if kind == "cron":
        draft.note("A cron trigger has no native form in a file: use `chainstay schedule add`.")


def _edges(
    edges: Part, nodes: dict[str, Part], kinds: dict[str, str], unread: set[str]
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Each node's MCP nodes, and its parents in the main flow."""
    tools: dict[str, list[str]] = {name: [] for name in nodes}
    parents: dict[str, list[str]] = {name: [] for name in nodes}
    for edge in edges.items():
        joined = ends_of(edge, ("source", "target"), nodes)
        if not joined or unread.intersection(joined):
            continue
        source, target = joined
        handles = (edge["sourceHandle"].text(), edge["targetHandle"].text())
        ends = {kinds[source]: source, kinds[target]: target}
        if (kinds[source], kinds[target], *handles) == ("agent", "mcp", "tools", "input"):
            tools[source].append(target)
        elif "mcp" in ends:
            reversed_edge = kinds[source] == "mcp" and "tools" in handles
            fault = "this tools edge is reversed" if reversed_edge else "an MCP node is not a step of the main flow"
            edge.reject(f"{fault}. {_right_edge(kinds, ends.get('agent'), ends['mcp'])}")
            tools[ends.get("agent", source)].append(ends["mcp"])  # It is then not reported as unused too.
        elif "tools" in handles or kinds[target] != "agent":
            edge.reject("a tools edge leads to an MCP node, and any other to an agent. Remove this one.")
        else:
            parents[target].append(source)
    return tools, parents


def _right_edge(kinds: dict[str, str], agent: str | None, server: str) -> str:
    agent = agent or next((name for name, kind in kinds.items() if kind == "agent"), "AGENT_ID")
    edge = {"source": agent, "sourceHandle": "tools", "target": server, "targetHandle": "input"}
    return f"Connect it only as an agent's tool: {json.dumps(edge, ensure_ascii=False)}"


def _connection(node: Part, name: str, draft: Draft) -> str:
    settings = _settings(node)
    draft.note_unused(settings, f"{_CANVAS} url mcpUrl authType bearerToken")
    bearer = settings.labelled("authType").choice("none", "bearer") == "bearer"
    return draft.connection(
        settings["label"].text(name),
        node.at,
        url=plain(settings.labelled("url", "mcpUrl").required()),
        token=bearer and plain(settings.labelled("bearerToken").text()),
    )


def _agent(
    name: str, settings: Part, after: Edges, upstream: Code | None, connections: list[str], draft: Draft
) -> tuple[str, Code]:
    """The step, and the code for its answer."""
    draft.note_unused(settings, f"{_CANVAS} {_AGENT}")
    draft.note_unused(settings["toolConfig"], "maxSteps")
    schema = None
    if settings.labelled("operation").choice("generateText", "generateObject") == "generateObject":
        schema = settings.labelled("outputSchema").decoded().value or {"type": "object"}
    instructions = settings.labelled("instructions", "systemPrompt")
    prompt = settings.labelled("inputValue", "prompt") or settings.holding(_WHOLE)
    step = draft.add(
        name,
        "agent",
        after,
        name=settings.labelled("label", "agentName").text() or None,
        model=draft.claude_model(settings.labelled("chatModel", "model")),
        system=_text(instructions, settings.labelled("instructionsMode"), upstream) if instructions else None,
        prompt=_text(prompt, settings.labelled("inputMode"), upstream),
        connections=list(dict.fromkeys(connections)) or None,
        output_schema=schema,
        max_steps=settings["toolConfig"]["maxSteps"].number() or 10,
    )
    return step, output_of(step).key("text" if schema is None else "data")


def _text(written: Part, mode: Part, upstream: Code | None) -> Any:
    if written.text() == _WHOLE:
        return text_template([upstream or INPUT])

    def resolve(name: str, keys: list[str]) -> Code:
        if name in ("input", "args"):
            return INPUT
        return INPUT.key(name) if upstream is None else upstream if name == "content" else upstream.key(name)

    def read(text: str, start: int) -> tuple[Code, int]:
        return Parser(text, start, Language(resolve, lenient=False)).closed_by("}}")

    chosen = mode.choice("fixed", "fromArgs", "args", "expression")
    if chosen == "fixed":
        return plain(written.text())
    source = written.text() if chosen == "expression" and "{{" in written.text() else f"{{{{{written.text()}}}}}"
    return translated(written.holding(source), lambda text: text_template(delimited(text, "{{", "}}", read)))
