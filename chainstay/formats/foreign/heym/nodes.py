"""Each of Heym's node types as native steps."""

import shlex
from collections.abc import Callable
from typing import Any

from chainstay.formats.foreign.code import Code, constant, keyed, listed
from chainstay.formats.foreign.heym import agent
from chainstay.formats.foreign.heym.curl import http
from chainstay.formats.foreign.heym.node import Node, selection
from chainstay.formats.foreign.heym.references import BODY, WEBHOOK_INPUT, request
from chainstay.formats.foreign.texts import plain, translated

# What each `variableType` makes of the value V.
_CONVERSIONS = {
    "auto": "V",
    "string": "V | string",
    "number": "V | parsed if V | parsed is number else V",
    "boolean": "V | lower in ['true', '1', 'yes'] if V is string else (true if V else false)",
    "array": "[V] | flatten",
    "object": "V if V is mapping else {'value': V}",
}
_TYPE_OF = (
    "'boolean' if V is boolean else 'number' if V is number else 'object' if V is mapping "
    "else 'string' if V is string or V is none else 'array'"
)


def _mcp_call(node: Node) -> Code:
    arguments = node.data["toolArguments"].decoded().fields()
    output = node.add(
        "mcp_call",
        connection=node.connection(node.data["connection"], node.label),
        tool=plain(node.data["selectedTool"].required()),
        arguments={name: translated(value, node.references.argument) for name, value in arguments.items()},
        omit_empty=True,
        timeout=node.data["timeoutSeconds"].number() or None,
        retry=node.retry(tool_errors=True),
    )
    return selection(output, "result")


def _text_input(node: Node) -> Code:
    fields = node.data["inputFields"].items()
    for each in fields:
        node.draft.note_unused(each, "id key defaultValue")
    defaults = {
        each["key"].required(): constant(each["defaultValue"].text()) for each in fields if each["defaultValue"]
    }
    if node.data["value"]:
        defaults.setdefault("text", constant(node.data["value"].text()))
    body = keyed(defaults).pipe(f"merge({BODY})") if defaults else BODY
    node.draft.webhook(input=WEBHOOK_INPUT)
    return node.add("set", values=request(body).template())


def _output(node: Node) -> Code:
    result = node.pairs(node.data["outputSchema"]) or node.value(node.data["message"])
    return node.add("set", values=node.parents() if result in (None, "") else {"result": result})


def _set(node: Node) -> Code:
    return node.add("set", values=node.pairs(node.data["mappings"]))


def _condition(node: Node) -> Code:
    written = node.data["condition"]
    code = translated(written.holding(written.required()), node.references.condition) or constant(False)
    branch = f"{{{{ 'true' if {code:o} else 'false' }}}}"
    return node.add("set", values={"branch": branch}, route="{{ result.branch }}")


def _switch(node: Node) -> Code:
    node.data["expression"].required()
    value = node.add("set", "_value", values={"value": node.value(node.data["expression"])}).key("value")
    cases = listed([constant(case.text()) for case in node.data["cases"].items()])
    text = value.pipe("string")
    branch = f"{{{{ 'case-' ~ {cases}.index({text}) if {text} in {cases} else 'default' }}}}"
    return node.add("set", values={"branch": branch, "value": value.template()}, route="{{ result.branch }}")


def _merge(node: Node) -> Code:
    return node.add("set", values={"merged": node.parents()})


def pass_on(node: Node) -> Code:
    return node.add("set", values=node.references.first_input.template())


def _wait(node: Node) -> Code:
    duration = node.data["duration"]
    if "$" not in duration.text():
        duration.number()
    node.add("wait", "_wait", duration=f"{node.text(duration, '1000')}ms")
    return pass_on(node)


def _console_log(node: Node) -> Code:
    node.add("log", "_log", message=node.text(node.data["logMessage"], "$input"))
    return pass_on(node)


def _throw_error(node: Node) -> Code:
    return node.add("fail", message=node.text(node.data["errorMessage"], "The workflow threw an error."))


def _cron(node: Node) -> Code:
    cron = " ".join(node.data["cronExpression"].text().split())
    if cron:
        command = f"chainstay schedule add NAME --cron {shlex.quote(cron)}"
        node.draft.note(f"A file sets up no schedule. For the node {node.label!r}, run `{command}`.")
    time = Code("run").key("scheduled_at", optional=True).otherwise(Code("run.started_at"))
    return node.add("set", values={"cron": plain(cron), "triggered_at": time.template()})


def _execute(node: Node) -> Code:
    data = node.data
    data.reject_any("executeDoNotWait", "Turn it off: a run accounts for the flows that it starts.")
    target = data["executeWorkflowId"].required().strip()
    given: dict[str, Any] | str = node.pairs(data["executeInputMappings"])
    if not given:
        written = node.value(data["executeInput"]) if data["executeInput"] else node.references.first_input.template()
        value = node.add("set", "_input", values={"value": written}).key("value")
        given = _about("V if V is mapping else {'text': V} if V is string else {'value': V}", value)
    outputs = node.add("flow", "_flow", flow=target, input=given, retry=node.retry()).key("result")
    return node.add("set", values={"workflow_id": plain(target), "status": "success", "outputs": outputs.template()})


def _variable(node: Node) -> Code:
    data = node.data
    data.reject_any("isGlobal", "Turn it off: a variable lasts for one run.")
    name, kind = data["variableName"].text("variable"), data["variableType"].choice(*_CONVERSIONS)
    written = data["variableValue"]
    value = node.add("set", "_value", values={"value": node.value(written) if written else written.value}).key("value")
    named = _about(_TYPE_OF, value) if kind == "auto" else kind
    node.references.variables.setdefault(name, []).append(node.label)
    return node.add("set", values={"name": plain(name), "value": _about(_CONVERSIONS[kind], value), "type": named})


def _about(expression: str, value: Code) -> str:
    """A template, from an expression in which V stands for the value."""
    return Code(expression.replace("V", str(value))).template()


# Each type's translation, which adds its steps and gives the code for its output, and the settings that it uses.
NODES: dict[str, tuple[Callable[[Node], Code], str]] = {
    "mcpCall": (_mcp_call, "connection selectedTool toolArguments timeoutSeconds"),
    **dict.fromkeys(("agent", "llm"), (agent.agent, agent.SETTINGS)),
    "http": (http, "curl"),
    "execute": (_execute, "executeWorkflowId executeInput executeInputMappings"),
    "textInput": (_text_input, "inputFields value"),
    "cron": (_cron, "cronExpression"),
    "output": (_output, "message outputSchema allowDownstream"),
    **dict.fromkeys(("set", "jsonOutputMapper"), (_set, "mappings")),
    "variable": (_variable, "variableName variableValue variableType"),
    "condition": (_condition, "condition"),
    "switch": (_switch, "expression cases"),
    "merge": (_merge, "inputCount"),
    "wait": (_wait, "duration"),
    "consoleLog": (_console_log, "logMessage"),
    "throwError": (_throw_error, "errorMessage"),
}
