"""Walks a workflow. A node runs once, after all its parents, as a native step with `after` does."""

import re
from dataclasses import dataclass, field

from chainstay.formats.foreign.code import CAUSE, Code, keyed, loose, output_of
from chainstay.formats.foreign.draft import CANVAS, Draft, Edges, by_id, ends_of, parents_first, unsupported_type
from chainstay.formats.foreign.heym.node import Node
from chainstay.formats.foreign.heym.nodes import NODES, pass_on
from chainstay.formats.foreign.heym.references import References
from chainstay.formats.foreign.parts import Part

_HANDLES = {"condition": "true|false", "switch": r"case-\d+|default"}
_CALLING = ("mcpCall", "http", "execute", "agent", "llm")
# `status` is the canvas's mark of the last run.
_COMMON = "label active retryEnabled retryMaxAttempts retryWaitSeconds onErrorEnabled status"


@dataclass
class _Read:
    """A node, as those after it see it."""

    label: str
    kind: str = ""
    step: str = ""
    catcher: str | None = None
    output: Code = field(default_factory=lambda: Code("none"))
    upstream: dict[str, Code] = field(default_factory=dict)


def read(root: Part, draft: Draft) -> None:
    alone = "nodes" not in root.fields()
    nodes = {"node": root} if alone else by_id(root["nodes"])
    nodes = {name: node for name, node in nodes.items() if node["type"].value != "sticky"}
    draft.header = {"description": root["description"].text() or root["name"].text()}
    if not alone:
        draft.note_unused(root, "id name description nodes edges viewport")
    incoming: dict[str, list[Part]] = {name: [] for name in nodes}
    handles: dict[str, set[str]] = {name: set() for name in nodes}
    for edge in root["edges"].items():
        draft.note_edge(edge)
        if edge["targetHandle"].value in ("loop", "tool-input"):
            edge["targetHandle"].reject(
                "loops and nodes used as tools are not supported. Remove the edge and `convert` the file: a native "
                "step has `for_each`, and an agent has `connections`."
            )
        elif ends := ends_of(edge, ("source", "target"), nodes):
            incoming[ends[1]].append(edge)
            handles[ends[0]].add(edge["sourceHandle"].text())
    order = parents_first(nodes, [(edge["source"].text(), name) for name in nodes for edge in incoming[name]])
    acted_on: set[str] = set()
    for name in reversed(order):
        if name in acted_on or nodes[name]["type"].value in _CALLING:
            acted_on.update(edge["source"].text() for edge in incoming[name])
    variables: dict[str, list[str]] = {}
    done: dict[str, _Read] = {}
    labels: set[str] = set()
    shown: dict[str, Code] = {}
    for name in order:
        node = nodes[name]
        edges = [edge for edge in incoming[name] if edge["source"].text() in done]  # All, but for a cycle.
        this = done[name] = _Read(node["data"]["label"].text(name))
        parents = [done[edge["source"].text()] for edge in edges]
        for parent in parents:
            this.upstream |= parent.upstream | {parent.label: parent.output}
        with draft.reading(node, this.label):
            if this.label in labels:
                node["data"]["label"].reject("this label is used twice. Give each node its own.")
            labels.add(this.label)
            before = list(dict.fromkeys(each.label for each in parents))
            references = References(this.upstream, before, alone, variables)
            after = _edges(edges, done)
            _translate(this, node, Node(draft, this.label, node["data"], after, references, name in acted_on))
            shown |= _shown(this, node, handles[name])
    if not nodes:
        raise root["nodes"].refuse("there are only notes. Add a node.")
    draft.output = _output(shown, done, draft)


def _translate(this: _Read, written: Part, node: Node) -> None:
    with node.draft.reading(written, this.label):
        if not node.data["active"].flag(default=True):
            this.output = pass_on(node)
        elif written["type"].required() in NODES:
            this.kind = written["type"].text()
            translate, settings = NODES[this.kind]
            this.output = translate(node)
            node.draft.note_unused(node.data, f"{settings} {_COMMON}")
            node.draft.note_unused(written, f"{CANVAS} data")
        else:
            raise unsupported_type(written["type"], NODES)
    if not node.steps:  # It could not be read. Those after it are still checked.
        this.output = pass_on(node)
    this.step = node.steps[-1]
    if node.data["onErrorEnabled"].flag():
        # A catcher leaves alone a write in doubt and a refused call.
        values = {"error": CAUSE.template(), "_errorBranch": True}
        this.catcher = node.draft.add(f"{this.label}_error", "set", catches=node.steps, values=values)
        this.output = this.output.otherwise(output_of(this.catcher))


def _edges(edges: list[Part], done: dict[str, _Read]) -> Edges:
    after: Edges = {}
    for edge in edges:
        parent, handle = done[edge["source"].text()], edge["sourceHandle"].text()
        step, label = parent.step, "success"
        if handle == "error":
            step, label = (parent.catcher, label) if parent.catcher else (step, "failure")
        elif handle in ("review", "batchStatus"):
            edge["sourceHandle"].reject(
                f"a `{handle}` branch is not supported. Remove it and `convert` the file: a native approval or "
                "connection has `notify`."
            )
        elif parent.kind in _HANDLES and not re.fullmatch(_HANDLES[parent.kind], label := handle):
            edge["sourceHandle"].reject(
                f"this edge does not say which branch of {parent.label!r} it follows. Set `sourceHandle` to "
                "true or false for a condition, or to case-0, case-1 and so on or default for a switch."
            )
        after.setdefault(step, []).append(label)
    return after


def _shown(this: _Read, node: Part, handles: set[str]) -> dict[str, Code]:
    """What the node adds to the workflow's output. An error that no edge takes is always there."""
    if this.kind == "output" and handles and not node["data"]["allowDownstream"].flag():
        node["type"].reject("nodes follow this output node. Remove their edges, or set `allowDownstream`.")
    if this.kind == "output" or (this.kind and not handles):
        return {this.label: this.output}
    if handles == {"error"} and this.catcher:
        return {this.label: loose(f"none if {output_of(this.catcher)} else {this.output:o}")}
    return {this.label: output_of(this.catcher)} if this.catcher and "error" not in handles else {}


def _output(shown: dict[str, Code], done: dict[str, _Read], draft: Draft) -> str | dict[str, str]:
    if len(shown) == 1 and any(each.kind == "jsonOutputMapper" and each.label in shown for each in done.values()):
        return next(iter(shown.values())).template()
    if shown and not any(
        "route" in step or "catches" in step or "failure" in str(step.get("after")) for step in draft.steps
    ):
        return {label: code.template() for label, code in shown.items()}
    return keyed(shown).pipe("compact").template()
