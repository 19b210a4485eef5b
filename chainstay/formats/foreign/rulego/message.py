"""The message that travels along a chain, as the native code that gives each of its parts at one point."""

from dataclasses import dataclass, replace
from typing import Any

from chainstay.formats.foreign.code import INPUT, Code, constant, loose, variable
from chainstay.formats.foreign.draft import Edges
from chainstay.formats.foreign.expressions import Language, Parser
from chainstay.formats.foreign.parts import UnsupportedError
from chainstay.formats.foreign.texts import Pieces, delimited

JSON = constant("JSON")
INPUTS = {
    "msg": {"default": "", "description": "The message's data: any JSON, or text."},
    "metadata": {"type": "object", "default": {}},
    "type": {"type": "string", "default": ""},
}


@dataclass(frozen=True)
class Message:
    data: Code
    """Always text."""
    metadata: Code
    type: Code
    data_type: Code = JSON

    @property
    def msg(self) -> Code:
        if self.data_type == JSON:
            return (INPUT.key("msg") if self.data == FIRST.data else self.data).pipe("parsed")
        if self.data_type.constant:
            return self.data
        return loose(f"{self.data:o} | parsed if {self.data_type:o} == 'JSON' else {self.data:o}")

    def with_metadata(self, more: Code) -> "Message":
        return replace(self, metadata=self.metadata.pipe(f"merge({more})"))

    def report(self, node: str, relation: str) -> dict[str, Any]:
        """A branch's ending. `node` and `relation` are templates."""
        parts = {"data": self.data, "metadata": self.metadata, "type": self.type}
        return {"node": node, "relation": relation} | {name: code.template() for name, code in parts.items()}


def stored(holder: Code, data_type: Code = JSON) -> Message:
    """The message in an object with the keys of an ending."""
    return Message(holder.key("data"), holder.key("metadata"), holder.key("type"), data_type)


FIRST = Message(INPUT.key("msg").pipe("string"), INPUT.key("metadata").pipe("text_values"), INPUT.key("type"))


@dataclass(frozen=True)
class Branch:
    """One way that a message can leave a node."""

    node: str
    relation: str
    after: Edges
    message: Message
    earlier: dict[str, Message]
    """What each node on the way here gave."""


class Names:
    """What the expressions of a node can name."""

    def __init__(self, branch: Branch, variables: dict[str, str]) -> None:
        self._branch = branch
        self._variables = variables
        self.language = Language(self._resolve)

    def split(self, text: str) -> Pieces:
        return delimited(text, "${", "}", lambda text, start: Parser(text, start, self.language).closed_by("}"))

    def _resolve(self, name: str, keys: list[str]) -> Code | None:
        message = self._branch.message
        if name in self._branch.earlier and keys and name not in _parts(message):
            message, name = self._branch.earlier[name], keys.pop(0)
        if name == "msg" and keys[:1] == ["Data"]:  # The Go field, which the documentation also uses.
            name = keys.pop(0).lower()
        if name == "vars" and keys:
            if keys[0] not in self._variables:
                raise UnsupportedError(f"there is no `vars.{keys[0]}`. Add it to `ruleChain.configuration.vars`.")
            return constant(self._variables[keys.pop(0)])
        if name == "global" and keys:
            path, keys[:] = "_".join(keys), []
            return variable("GLOBAL", path)
        if name in ("ts", "secrets", "vars", "global"):
            raise UnsupportedError(f"`{name}` is not supported here. Pass the value in `metadata` or as `global.NAME`.")
        return _parts(message).get(name) or message.metadata.key(name, optional=True)


def _parts(message: Message) -> dict[str, Code]:
    return {
        "msg": message.msg,
        "data": message.data,
        "metadata": message.metadata,
        "msgType": message.type,
        "type": message.type,
        "dataType": message.data_type,
        "id": Code("run.id"),
    }
