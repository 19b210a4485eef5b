"""Each of Heym's node types as native steps."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from chainstay.formats.foreign.code import INPUT, Code, constant, keyed, listed, output_of
from chainstay.formats.foreign.draft import Draft, Edges
from chainstay.formats.foreign.heym.references import References, request
from chainstay.formats.foreign.parts import Part
from chainstay.formats.foreign.texts import plain, translated


@dataclass
class Node:
    """A node being translated. Each function below adds its steps and gives the code for its output."""

    draft: Draft
    label: str
    data: Part
    after: Edges
    references: References
    steps: list[str] = field(default_factory=list)

    def add(self, kind: str, suffix: str = "", /, **fields: Any) -> Code:
        after = {self.steps[-1]: ["success"]} if self.steps else self.after
        self.steps.append(self.draft.add(self.label + suffix, kind, after, **fields))
        return output_of(self.steps[-1])

    def text(self, part: Part, default: str = "") -> str:
        return str(translated(Part(part.text(default), part.at), self.references.text))

    def value(self, part: Part) -> Any:
        return translated(part, self.references.value)

    def pairs(self, part: Part) -> dict[str, Any]:
        return {
            pair["key"].required(): self.value(pair["value"]) for pair in part.items() if pair["key"] or pair["value"]
        }

    def parents(self) -> str:
        """The outputs of the parents that ran, by label."""
        references = self.references
        return keyed({label: references.upstream[label] for label in references.parents}).pipe("compact").template()

    def retry(self, **more: bool) -> dict[str, Any] | None:
        if not self.data["retryEnabled"].flag():
            return {"attempts": 1} if self.data["retryEnabled"] else None
        wait = self.data["retryWaitSeconds"].number()
        wait = 5 if wait is None else wait
        attempts = self.data["retryMaxAttempts"].number() or 3
        return {"attempts": attempts, "initial_interval": wait, "backoff": 1, "max_interval": wait, **more}

    def connection(self, written: Part, name: str) -> str:
        default = ("streamable_http", "stdio") if written["url"] and not written["command"] else ("stdio",)
        transport = written["transport"].choice(*dict.fromkeys((*default, "sse", "streamable_http")))
        fields: dict[str, Any]
        if transport == "stdio":
            fields = {
                "command": plain(written["command"].required()),
                "args": [self.text(each) for each in written["args"].decoded().items()],
                "env": self._texts(written["env"]),
            }
        else:
            written["url"].required()
            fields = {
                "transport": transport,
                "url": self.text(written["url"]),
                "headers": self._texts(written["headers"]),
            }
        return self.draft.connection(name, written.at, **fields, timeout=written["timeoutSeconds"].number())

    def _texts(self, part: Part) -> dict[str, str]:
        return {name: self.text(value) for name, value in part.decoded().fields().items()}


def _selection(output: Code, *keys: str) -> Code:
    return replace(output.pipe(f"only({', '.join(map(repr, keys))})"), whole=output)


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
    return _selection(output, "result")


def _agent(node: Node) -> Code:
    data = node.data
    for name in ("tools", "skills", "subAgentLabels", "subWorkflowIds", "hitlEnabled", "imageInputEnabled"):
        if data[name] and data[name].value is not False:
            raise data[name].refuse(
                f"`{name}` is not supported. Remove it and `convert` the file: a native agent has its own `tools`, "
                "and a connection can ask for approval."
            )
    if data["temperature"]:
        node.draft.note("`temperature` has no native form: Claude's own sampling is used.")
    schema = None
    if data["jsonOutputEnabled"].flag():
        schema = data["jsonOutputSchema"].decoded().value or {"type": "object"}
    servers = data["mcpConnections"].items()
    output = node.add(
        "agent",
        model=node.draft.claude_model(data["model"]),
        system=node.text(data["systemInstruction"]) or None,
        prompt=node.text(data["userMessage"], "$input.text"),
        connections=[node.connection(each, each["label"].text(f"{node.label}_tools")) for each in servers] or None,
        output_schema=schema,
        max_steps=data["maxToolIterations"].number() or 30,
        max_tokens=data["maxTokens"].number() or None,
        retry=node.retry(),
    )
    return _selection(output, "text", "model") if schema is None else output.key("data", optional=True)


def _text_input(node: Node) -> Code:
    fields = node.data["inputFields"].items()
    defaults = {
        each["key"].required(): constant(each["defaultValue"].text()) for each in fields if each["defaultValue"]
    }
    if node.data["value"]:
        defaults.setdefault("text", constant(node.data["value"].text()))
    body = keyed(defaults).pipe("merge(input)") if defaults else INPUT
    return node.add("set", values=request(body).template())


def _output(node: Node) -> Code:
    result = node.pairs(node.data["outputSchema"]) or node.value(node.data["message"])
    return node.add("set", values=node.parents() if result in (None, "") else {"result": result})


def _set(node: Node) -> Code:
    return node.add("set", values=node.pairs(node.data["mappings"]))


def _condition(node: Node) -> Code:
    written = node.data["condition"]
    code = translated(Part(written.required(), written.at), node.references.condition)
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
    if node.data["httpStatusCode"]:
        node.draft.note("`httpStatusCode` has no native form: the run fails with the code `failed`.")
    return node.add("fail", message=node.text(node.data["errorMessage"], "The workflow threw an error."))


NODES: dict[str, Callable[[Node], Code]] = {
    "mcpCall": _mcp_call,
    "agent": _agent,
    "llm": _agent,
    "textInput": _text_input,
    "output": _output,
    "set": _set,
    "jsonOutputMapper": _set,
    "condition": _condition,
    "switch": _switch,
    "merge": _merge,
    "wait": _wait,
    "consoleLog": _console_log,
    "throwError": _throw_error,
}
