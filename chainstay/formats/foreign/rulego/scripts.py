"""The nodes that run JavaScript, and those that only choose a relation."""

import re
from dataclasses import replace
from typing import Any

from chainstay.formats.foreign.code import Code, constant, listed, output_of, variable
from chainstay.formats.foreign.expressions import translate
from chainstay.formats.foreign.parts import Part
from chainstay.formats.foreign.rulego.message import Branch, stored
from chainstay.formats.foreign.rulego.visit import Visit
from chainstay.formats.foreign.texts import plain, translated

# The script starts on the first line, so that an error names the author's own line number.
_TRANSFORM = """\
const $new = (function (msg, metadata, msgType, dataType) { SCRIPT
})(msg, {...metadata}, msgType, dataType);
if ($new?.constructor !== Object) throw "The script must return an object such as {msg, metadata, msgType}.";
const $text = (value) => (typeof value === "string" ? value : JSON.stringify(value ?? undefined) ?? "");
return {
  data: $new.msg === undefined ? $data : $text($new.msg),
  metadata: Object.fromEntries(Object.entries($new.metadata ?? metadata).map(([key, value]) => [key, $text(value)])),
  type: $text($new.msgType ?? msgType),
  dataType: $new.dataType ?? dataType,
};
"""
# RuleGo's documentation logs a tool's result as `msg.data`.
_DATA = 'if (msg?.data === undefined) msg = Object.defineProperty(Object(msg), "data", {value: $data}); '


def js_transform(visit: Visit) -> list[Branch]:
    script = visit.setting("jsScript").text()
    if not script.strip():
        return visit.success()
    result = output_of(_add(visit, _TRANSFORM.replace("SCRIPT", script))).key("result")
    return visit.success(stored(result, result.key("dataType") if "dataType" in script else visit.message.data_type))


def js_filter(visit: Visit) -> list[Branch]:
    _add(visit, visit.setting("jsScript").required(), route="{{ 'True' if result is true else 'False' }}")
    return visit.routed("True", "False")


def js_switch(visit: Visit) -> list[Branch]:
    known = _relations(visit)
    relations = "[result] | flatten"
    route = f"({relations} | select('in', {known}) | list) + ['Default'] * ({relations} | reject('in', {known}) | list"
    _add(visit, visit.setting("jsScript").required(), route=f"{{{{ {route} != [] or not result) }}}}")
    return visit.routed(*_connected(visit), "Default")


def log(visit: Visit) -> list[Branch]:
    if script := visit.setting("jsScript").text().strip():
        said = output_of(_add(visit, (_DATA if "msg.data" in script else "") + script, "_text")).key("result")
    else:
        said = visit.message.data
    visit.add("log", message=said.template())
    return visit.success()


def switch(visit: Visit) -> list[Branch]:
    cases = [(case["then"].required(), _condition(visit, case["case"])) for case in visit.setting("cases").items()]
    choice = "".join(f"{constant(relation)} if {condition:o} else " for relation, condition in cases)
    return _choose(visit, Code(f"{choice}'Default'"), *(relation for relation, _ in cases), "Default")


def type_switch(visit: Visit) -> list[Branch]:
    kind = visit.message.type
    return _choose(
        visit, Code(f"{kind} if {kind} in {_relations(visit)} else 'Default'"), *_connected(visit), "Default"
    )


def expression_filter(visit: Visit) -> list[Branch]:
    return _choose(visit, Code(f"'True' if {_condition(visit, visit.setting('expr')):o} else 'False'"), "True", "False")


def _condition(visit: Visit, written: Part) -> Code:
    code: Code = translated(
        replace(written, value=written.required()), lambda text: translate(text, visit.names.language)
    )
    return code


def _choose(visit: Visit, choice: Code, *relations: str) -> list[Branch]:
    visit.add("set", values={"relation": choice.template()}, route="{{ result.relation }}")
    return visit.routed(*relations)


def _connected(visit: Visit) -> list[str]:
    return [relation for relation in visit.connected if relation not in ("Failure", "Default")]


def _relations(visit: Visit) -> Code:
    return listed([constant(relation) for relation in _connected(visit)])


def _add(visit: Visit, script: str, suffix: str = "", **fields: Any) -> str:
    if "$ctx" in script:
        raise visit.setting("jsScript").refuse("`$ctx` is not supported. Keep what the script needs in `metadata`.")
    message = visit.message
    given = {"msg": message.msg, "metadata": message.metadata, "msgType": message.type, "dataType": message.data_type}
    named = set(re.findall(r"[\w$]+", script))
    variables: dict[str, Any] = {
        name: code.source.strip("'") if code.constant else code.template()
        for name, code in (given | {"$data": message.data}).items()
        if name in named
    }
    if "vars" in named:
        # Only those that it names, since the others may be credentials.
        wanted = {name: plain(text) for name, text in visit.chain.variables.items() if name in script}
        variables["vars"] = wanted
    if names := re.findall(r"(?<![\w$.])global(?:\.|\[['\"])(\w+)", script):
        variables["global"] = {name: variable("GLOBAL", name).template() for name in names}
    return visit.add("script", suffix, javascript=script, **{"with": variables or None}, **fields)
