"""The nodes that run JavaScript."""

import re
from typing import Any

from chainstay.formats.foreign.code import constant, listed, output_of, variable
from chainstay.formats.foreign.rulego.message import Branch, stored
from chainstay.formats.foreign.rulego.visit import Visit
from chainstay.formats.foreign.texts import joined, plain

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
_GLOBAL = re.compile(r"\$\{ *global\.([\w.]+) *\}")
_EVALUATE = (
    'return eval("(function (msg, metadata, msgType, dataType) { " + $script + "\\n})")'
    "(msg, metadata, msgType, dataType);"
)
# RuleGo's documentation logs a tool's result as `msg.data`.
_DATA = 'if (msg?.data === undefined) msg = Object.defineProperty(Object(msg), "data", {value: $data}); '


def js_transform(visit: Visit) -> list[Branch]:
    script = _script(visit)
    if not script.strip():
        return visit.success()
    result = output_of(_add(visit, _TRANSFORM.replace("SCRIPT", script))).key("result")
    return visit.success(stored(result, result.key("dataType") if "dataType" in script else visit.message.data_type))


def js_filter(visit: Visit) -> list[Branch]:
    _add(visit, _script(visit, required=True), route="{{ 'True' if result is true else 'False' }}")
    return visit.routed("True", "False")


def js_switch(visit: Visit) -> list[Branch]:
    known = listed([constant(relation) for relation in visit.relations])
    relations = "[result] | flatten"
    route = f"({relations} | select('in', {known}) | list) + ['Default'] * ({relations} | reject('in', {known}) | list"
    _add(visit, _script(visit, required=True), route=f"{{{{ {route} != [] or not result) }}}}")
    return visit.routed(*visit.relations, "Default")


def log(visit: Visit) -> list[Branch]:
    if script := _script(visit).strip():
        said = output_of(_add(visit, (_DATA if "msg.data" in script else "") + script, "_text")).key("result")
    else:
        said = visit.message.data
    visit.add("log", message=said.template())
    return visit.success()


def _script(visit: Visit, *, required: bool = False) -> str:
    """RuleGo fills `${global.x}` into a script's text. A native script is never a template, so it evaluates that."""
    written = visit.setting("jsScript")
    script = written.required() if required else written.text()
    return _EVALUATE if _GLOBAL.search(script) else script


def _add(visit: Visit, script: str, suffix: str = "", **fields: Any) -> str:
    written = visit.setting("jsScript").text()
    if "$ctx" in written:
        visit.setting("jsScript").reject("`$ctx` is not supported. Keep what the script needs in `metadata`.")
    message = visit.message
    given = {"msg": message.msg, "metadata": message.metadata, "msgType": message.type, "dataType": message.data_type}
    named = set(re.findall(r"[\w$]+", f"{script} {written}"))
    variables: dict[str, Any] = {
        name: code.source.strip("'") if code.constant else code.template()
        for name, code in (given | {"$data": message.data}).items()
        if name in named
    }
    if "vars" in named:
        # Only those that it names, since the others may be credentials.
        wanted = {name: plain(text) for name, text in visit.chain.variables.items() if name in written}
        variables["vars"] = wanted
    if names := re.findall(r"(?<![\w$.])global(?:\.|\[['\"])(\w+)", _GLOBAL.sub("", written)):
        variables["global"] = {name: variable("GLOBAL", name).template() for name in names}
    if _GLOBAL.search(written):
        pieces = enumerate(_GLOBAL.split(written))
        variables["$script"] = joined([variable("GLOBAL", each) if n % 2 else each for n, each in pieces if each])
    return visit.add("script", suffix, javascript=script, **{"with": variables or None}, **fields)
