"""The native document that a reader builds, with the place in the original file of each of its parts."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from typing import Any

from chainstay import limits
from chainstay.errors import suggest
from chainstay.flow.checks import Keys, Problem
from chainstay.formats.foreign.parts import Part, UnsupportedError
from chainstay.formats.foreign.texts import plain

Edges = dict[str, list[str]]
"""A step's `after`."""


class TooManyStepsError(UnsupportedError):
    def __init__(self) -> None:
        super().__init__(
            f"this makes more than the limit of {limits.STEPS:,} steps, counting a node once for each time that it "
            "can run. Join its branches, or move part of it to a file of its own."
        )


class Draft:
    def __init__(self, model: str | None) -> None:
        self.header: dict[str, Any] = {}
        self.steps: list[dict[str, Any]] = []
        self.output: Any = None
        self.places: dict[Keys, Keys] = {}
        self.problems: list[Problem] = []
        self.notes: dict[str, None] = {}
        """What has no native form, or works differently. Each is said once."""
        self._connections: dict[str, dict[str, Any]] = {}
        self._model = model
        self._names: dict[tuple[str, str], int] = {}
        self._node = Part(None)

    def document(self) -> dict[str, Any]:
        sections = {**self.header, "connections": self._connections, "steps": self.steps, "output": self.output}
        return {name: section for name, section in sections.items() if section}

    @contextmanager
    def reading(self, node: Part, name: str) -> Iterator[None]:
        """What is added inside belongs to this node. A refusal is kept, so that all are reported together."""
        outer, self._node = self._node, node
        try:
            yield
        except TooManyStepsError:
            raise
        except UnsupportedError as error:
            self.problems.append(Problem(node.at if error.at is None else error.at, f"node {name!r}: {error.message}"))
        finally:
            self._node = outer

    def add(self, name: str, kind: str, after: Edges | None = None, /, **fields: Any) -> str:
        """Adds a step and gives its id. With no `after` it follows the step above; with an empty one, nothing."""
        if len(self.steps) >= limits.STEPS:
            raise TooManyStepsError
        step: dict[str, Any] = {"id": self._unused("step", name), "type": kind}
        if after:
            step["after"] = {parent: labels[0] if len(labels) == 1 else labels for parent, labels in after.items()}
        elif after is not None and self.steps:
            step["needs"] = []
        self.places["steps", len(self.steps)] = self._node.at
        self.steps.append(step | _given(fields))
        return str(step["id"])

    def connection(self, name: str, at: Keys, /, **fields: Any) -> str:
        """Declares a server once, however many nodes use it. These products ask nobody before a write."""
        fields = {key: value for key, value in fields.items() if value} | {"writes": "allow"}
        known = next((each for each, other in self._connections.items() if other == fields), None)
        if known is None:
            self._connections[known := self._unused("connection", name)] = fields
            self.places["connections", known] = at
        return known

    def claude_model(self, written: Part) -> str | None:
        """The model for an agent node. Another vendor's is replaced only when the user has said by what."""
        name = written.text().strip()
        if claude := re.fullmatch(r"(?:anthropic/)?(claude[\w .-]*)", name, re.IGNORECASE):
            return re.sub(r"(?<=\d)\.(?=\d)", "-", claude[1]) if "-" in name else claude[1]
        if name and not self._model:
            raise written.refuse(
                f"{name!r} is not a Claude model. Name one here, or set CHAINSTAY_MODEL to the Claude model to use."
            )
        if name:
            self.note(f"{self._model} runs in place of {name}; that vendor's URL and key are not used.")
        return self._model and plain(self._model)

    def note(self, text: str) -> None:
        self.notes[text] = None

    def _unused(self, kind: str, name: str) -> str:
        stem = name = re.sub(r"[^\w-]+", "_", name).strip("-")[:80] or kind
        while (kind, name) in self._names:
            self._names[kind, stem] += 1
            name = f"{stem}_{self._names[kind, stem]}"
        self._names[kind, name] = 1
        return name


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def by_id(nodes: Part) -> dict[str, Part]:
    if not nodes:
        raise nodes.refuse("there are no nodes. Add one.")
    if len(nodes.items()) > limits.STEPS:
        raise TooManyStepsError
    found: dict[str, Part] = {}
    for node in nodes.items():
        if found.setdefault(name := node["id"].required(), node) is not node:
            raise node["id"].refuse(f"the id {name!r} is used twice. Give each node its own.")
    return found


def known_node(end: Part, nodes: dict[str, Part]) -> str:
    """The node at one end of an edge."""
    if (name := end.required()) not in nodes:
        raise end.refuse(f"there is no node {name!r}. {suggest(name, nodes, 'nodes')}")
    return name


def parents_first(nodes: dict[str, Part], edges: list[tuple[str, str]]) -> list[str]:
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(nodes, ()))
    for source, target in edges:
        sorter.add(target, source)
    try:
        return list(sorter.static_order())
    except CycleError as error:
        cycle = error.args[1]
        raise nodes[cycle[0]].refuse(f"nodes form a cycle: {' → '.join(cycle)}. Remove one of its edges.") from None


def unsupported_type(written: Part, supported: Any) -> UnsupportedError:
    kind = written.required()
    return written.refuse(
        f"the node type {kind!r} is not supported. Remove the node, `convert` the file and add a native step. "
        + suggest(kind, supported, "types")
    )
