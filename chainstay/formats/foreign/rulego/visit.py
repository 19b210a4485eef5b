"""One copy of a node: the steps that it adds, and the branches that leave it."""

import re
from dataclasses import dataclass, field
from typing import Any

from chainstay.formats.foreign.code import Code
from chainstay.formats.foreign.draft import Draft
from chainstay.formats.foreign.parts import Part
from chainstay.formats.foreign.rulego.message import Branch, Message, Names
from chainstay.formats.foreign.texts import each_text, text_template, translated


@dataclass
class Chain:
    draft: Draft
    nodes: dict[str, Part]
    variables: dict[str, str]
    targets: dict[str, dict[str, list[str]]]
    """By node and relation."""
    forwarded: list[Code] = field(default_factory=list)
    """Lists of endings that sub-chains add to the output."""

    def configuration(self, node: Part) -> Part:
        """With `${vars.x}` filled in, which RuleGo does as it loads a chain."""

        def fill(text: str) -> str:
            return re.sub(r"\$\{ *vars\.(\w+) *\}", lambda found: self.variables.get(found[1], found[0]), text)

        return node["configuration"].holding(each_text(node["configuration"].value, fill))


class Visit:
    def __init__(self, chain: Chain, name: str, branch: Branch) -> None:
        self.chain = chain
        self.name = name
        self.branch = branch
        self.message = branch.message
        self.configuration = chain.configuration(chain.nodes[name])
        self.names = Names(branch, chain.variables)
        self.connected = chain.targets[name]
        self.steps: list[str] = []

    @property
    def relations(self) -> list[str]:
        """Those that a switch can choose and that lead somewhere."""
        return [relation for relation in self.connected if relation not in ("Failure", "Default")]

    def setting(self, *names: str) -> Part:
        return self.configuration.labelled(*names)

    def template(self, part: Part) -> str:
        return translated(part.as_text(), lambda text: text_template(self.names.split(text))) or ""

    def add(self, kind: str, suffix: str = "", /, **fields: Any) -> str:
        after = {self.steps[-1]: ["success"]} if self.steps else self.branch.after
        title = None if suffix else self.chain.nodes[self.name]["name"].text() or None
        self.steps.append(self.chain.draft.add(self.name + suffix, kind, after, name=title, **fields))
        return self.steps[-1]

    def success(self, message: Message | None = None) -> list[Branch]:
        return [self.leaving("Success", "success", message)]

    def routed(self, *relations: str) -> list[Branch]:
        return [self.leaving(relation, relation) for relation in dict.fromkeys(relations)]

    def leaving(self, relation: str, label: str, message: Message | None = None) -> Branch:
        """The branch that follows when the last step added gives this label."""
        after = {self.steps[-1]: [label]} if self.steps else self.branch.after
        message = message or self.message
        return Branch(self.name, relation, after, message, self.branch.earlier | {self.name: message})
