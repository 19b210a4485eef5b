"""Walks a chain. A node runs once for each message that reaches it, so it gets a copy for each path."""

from collections.abc import Callable
from dataclasses import replace

from chainstay import limits
from chainstay.formats.foreign.code import CAUSE, Code, constant, keyed, listed, output_of
from chainstay.formats.foreign.draft import Draft, TooManyStepsError, by_id, ends_of, parents_first, unsupported_type
from chainstay.formats.foreign.parts import Part
from chainstay.formats.foreign.rulego import agent, calls, expressions, scripts
from chainstay.formats.foreign.rulego.message import FIRST, INPUTS, Branch, Message, stored
from chainstay.formats.foreign.rulego.visit import Chain, Visit
from chainstay.formats.foreign.texts import plain

_ANY = "id name debugMode configuration additionalInfo"
"""What a chain and a node both have. `debugMode` and `additionalInfo` serve only RuleGo's editor."""
_JOIN = """\
const failed = arrivals.find((each) => each.relation === "Failure");
if (failed) throw `${failed.node} failed: ${failed.metadata.errorMsg}`;
const fields = (each) => {
  try {
    const value = JSON.parse(each.data);
    if (value?.constructor === Object) return value;
  } catch {}
  return {[each.node]: each.data};
};
const entry = (each) => ({msg: {type: each.type, data: each.data, metadata: {}}, err: "", nodeId: each.node});
return {
  data: JSON.stringify(mergeToMap ? Object.assign({}, ...arrivals.map(fields)) : arrivals.map(entry)),
  metadata: Object.assign({}, metadata, ...arrivals.map((each) => each.metadata)),
};
"""
_FORWARD = """\
const next = Object.create(null);
for (const each of endings.filter((each) => connected.includes(each.relation))) {
  if (next[each.relation]) throw `The sub-chain ended twice with ${each.relation}. Join its branches.`;
  next[each.relation] = each;
}
return {next, ended: endings.filter((each) => !next[each.relation]).map((each) => ({...each, node}))};
"""


def read(root: Part, draft: Draft) -> None:
    about, graph = root["ruleChain"], root["metadata"]
    draft.header = {"name": about["id"].text(), "description": about["name"].text(), "inputs": INPUTS}
    draft.places["name",] = about["id"].at
    if about["disabled"].flag():
        about["disabled"].reject("this chain is disabled. Set `disabled` to false to run it.")
    graph.reject_any("ruleChainConnections", "Use a `flow` node.")
    graph.reject_any("endpoints", "Remove it, and start the chain with `chainstay serve` or `schedule`.")
    draft.note_unused(about["configuration"], "vars")
    draft.note_unused(about, f"{_ANY} root disabled")
    draft.note_unused(graph, "firstNodeIndex nodes connections")
    if "type" not in root.fields():
        draft.note_unused(root, "ruleChain metadata")
    nodes = by_id(graph["nodes"], "node") if "type" not in root.fields() else {root["id"].text("node"): root}
    variables = {name: value.text() for name, value in about["configuration"]["vars"].fields().items()}
    chain = Chain(draft, nodes, variables, {name: {} for name in nodes})
    edges = []
    for edge in graph["connections"].items():
        relation = edge["type"].required()
        draft.note_unused(edge, "id fromId toId type label", "A connection")
        if ends := ends_of(edge, ("fromId", "toId"), nodes):
            chain.targets[ends[0]].setdefault(relation, []).append(ends[1])
            edges.append(ends)
    first = int(graph["firstNodeIndex"].number() or 0)
    if first >= len(nodes):
        graph["firstNodeIndex"].reject(f"there are only {len(nodes)} nodes. Count from 0.")
        first = 0
    _Walk(chain).run(list(nodes)[first], parents_first(nodes, edges))


class _Walk:
    def __init__(self, chain: Chain) -> None:
        self._chain = chain
        self._draft = chain.draft
        self._arriving: dict[str, list[Branch]] = {name: [] for name in chain.nodes}
        self._endings: list[Branch] = []
        self._has_end = any(node["type"].value == "end" for node in chain.nodes.values())
        self._paths = 0

    def run(self, first: str, order: list[str]) -> None:
        self._arriving[first].append(Branch(first, "Success", {}, FIRST, {}))
        for name in order:
            with self._draft.reading(self._chain.nodes[name], name):
                self._node(name, self._chain.nodes[name]["type"])
        if self._draft.problems:
            return
        if len(self._endings) == 1 and self._draft.steps and not self._has_end and not self._chain.forwarded:
            self._draft.output = [_report(self._endings[0])]  # Every run that completes ends here.
        else:
            endings = [self._record(branch) for branch in self._endings]
            reached = listed([*map(output_of, endings), *([] if self._has_end else self._chain.forwarded)])
            self._draft.output = reached.pipe("flatten | select | list").template()

    def _node(self, name: str, kind: Part) -> None:
        arriving = self._arriving[name]
        if kind.required() not in (*_NODES, "join", "end"):
            self._draft.report(unsupported_type(kind, (*_NODES, "join", "end")))
        if not arriving and kind.value not in (*calls.MCP_CLIENTS, "comment"):
            self._draft.note(f"No connection leads to the node {name!r}, so it never runs and has no step.")
        self._draft.note_unused(self._chain.nodes[name], f"{_ANY} type")
        if kind.value == "end" or (not arriving and kind.value in calls.MCP_CLIENTS):
            self._draft.note_unused(self._chain.nodes[name]["configuration"], _MCP_CLIENT[1])
        if kind.value == "end":
            self._endings += [replace(branch, node=name) for branch in arriving]
        elif kind.value == "join" and arriving:
            self._join(name, arriving)
        else:
            for branch in list(arriving):  # A cycle adds to it.
                self._visit(Visit(self._chain, name, branch), kind.text())

    def _visit(self, visit: Visit, kind: str) -> None:
        node, branches = self._chain.nodes[visit.name], []
        if kind in _NODES:
            translate, settings = _NODES[kind]
            with self._draft.reading(node, visit.name):
                branches = translate(visit)
                self._draft.note_unused(visit.configuration, settings)
        if node.at in self._draft.broken:  # The message goes every way, so that the nodes after it are checked too.
            visit.steps.clear()
            branches = [visit.leaving(relation, "success") for relation in visit.connected]
        self._leave(visit, branches)

    def _join(self, name: str, arriving: list[Branch]) -> None:
        steps = [self._record(branch) for branch in arriving]
        arrivals = listed([output_of(step) for step in steps]).pipe("select | list")
        common = arriving[0].earlier
        for branch in arriving:
            common = {node: message for node, message in common.items() if branch.earlier.get(node) == message}
        first = stored(arrivals.pipe("first"))
        visit = Visit(self._chain, name, Branch(name, "", {step: ["success"] for step in steps}, first, common))
        self._draft.note_unused(visit.configuration, "mergeToMap")
        self._leave(visit, _gather(visit, arrivals, merge=visit.setting("mergeToMap").flag()))

    def _leave(self, visit: Visit, branches: list[Branch]) -> None:
        if "Failure" in visit.connected and visit.steps:
            branches.append(_failure(visit))
        for branch in branches:
            targets = visit.connected.get(branch.relation, [])
            self._paths += len(targets)
            if self._paths > 2 * limits.STEPS:
                raise TooManyStepsError
            for target in targets:
                self._arriving[target].append(branch)
            if not targets and not self._has_end:
                self._endings.append(branch)

    def _record(self, branch: Branch) -> str:
        """A step that runs only if the branch is taken, and holds what it carries."""
        with self._draft.reading(self._chain.nodes[branch.node], branch.node):
            return self._draft.add(f"{branch.node}_{branch.relation}", "set", branch.after, values=_report(branch))


def _report(branch: Branch) -> dict[str, str]:
    return branch.message.report(plain(branch.node), plain(branch.relation))


def _failure(visit: Visit) -> Branch:
    """A catcher, which leaves alone a write in doubt and a refused call."""
    details = {"errorMsg": CAUSE}
    if visit.chain.nodes[visit.name]["type"].value == "restApiCall":
        answer = Code("error.details", optional=True)
        status, body = (answer.key(key).pipe("text") for key in ("status", "body"))
        details |= {"status": status, "statusCode": status, "errorBody": body}
    metadata = visit.message.with_metadata(keyed(details).pipe("compact") if len(details) > 1 else keyed(details))
    step = visit.chain.draft.add(
        f"{visit.name}_failed", "set", catches=list(visit.steps), values=metadata.metadata.template()
    )
    visit.steps.append(step)
    return visit.leaving("Failure", "success", replace(visit.message, metadata=output_of(step)))


def _gather(visit: Visit, arrivals: Code, suffix: str = "", *, merge: bool = False) -> list[Branch]:
    given = {"arrivals": arrivals.template(), "metadata": visit.message.metadata.template(), "mergeToMap": merge}
    result = output_of(visit.add("script", suffix, javascript=_JOIN, **{"with": given})).key("result")
    return visit.success(Message(result.key("data"), result.key("metadata"), visit.message.type))


def _sub_chain(visit: Visit) -> list[Branch]:
    message = visit.message
    given = {"msg": message.data.template(), "metadata": message.metadata.template(), "type": message.type.template()}
    endings = output_of(visit.add("flow", flow=visit.setting("targetId").required(), input=given)).key("result")
    if not visit.setting("extend").flag():
        return _gather(visit, endings, "_endings")
    relations = list(visit.connected)
    names = listed([constant(relation) for relation in relations]).template()
    variables = {"endings": endings.template(), "connected": names, "node": plain(visit.name)}
    step = visit.add("script", "_endings", javascript=_FORWARD, route="{{ result.next | list }}", **{"with": variables})
    result = output_of(step).key("result")
    visit.chain.forwarded.append(result.key("ended", optional=True))
    return [visit.leaving(each, each, stored(result.key("next").key(each))) for each in relations]


_MCP_CLIENT = (calls.mcp_client, "server toolName args toolFilter")
_REST_CALL = "restEndpointUrlPattern requestMethod headers body withoutRequestBody readTimeoutMs"
# Each type's translation, and the settings that it uses.
_NODES: dict[str, tuple[Callable[[Visit], list[Branch]], str]] = {
    **dict.fromkeys(calls.MCP_CLIENTS, _MCP_CLIENT),
    **dict.fromkeys(("ai/agent", "ai/llm"), (agent.agent, agent.SETTINGS)),
    "restApiCall": (calls.rest_call, _REST_CALL),
    "delay": (calls.delay, "delayMs periodInSeconds periodInSecondsPattern"),
    "log": (scripts.log, "jsScript"),
    "jsTransform": (scripts.js_transform, "jsScript"),
    "jsFilter": (scripts.js_filter, "jsScript"),
    "jsSwitch": (scripts.js_switch, "jsScript"),
    "switch": (expressions.switch, "cases"),
    "inclusive": (expressions.inclusive, "cases"),
    "msgTypeSwitch": (expressions.type_switch, ""),
    "exprFilter": (expressions.expression_filter, "expr"),
    "fieldFilter": (expressions.field_filter, "checkAllKeys dataNames metadataNames"),
    "exprTransform": (expressions.expression_transform, "expr mapping"),
    "metadataTransform": (expressions.metadata_transform, "mapping isNew"),
    **dict.fromkeys(("fork", "comment"), (Visit.success, "")),
    "flow": (_sub_chain, "targetId extend"),
}
