"""The native document that a reader builds, with the place in the original file of each of its parts."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise
from typing import Any

from chainstay import limits
from chainstay.errors import suggest
from chainstay.flow.checks import Keys, Problem
from chainstay.formats.foreign.parts import Part, UnsupportedError
from chainstay.formats.foreign.texts import plain
from chainstay.json_values import shorten

Edges = dict[str, list[str]]
"""A step's `after`."""
CANVAS = (
    "id type label position positionAbsolute computedPosition measured dimensions width height selected dragging "
    "style class className animated markerEnd zIndex initialized"
)
"""What an editor saves about how a node or an edge is drawn."""
WEBHOOK_TOKEN = "CHAINSTAY_WEBHOOK_TOKEN"
_MOST_CYCLES = 20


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
        self.broken: set[Keys] = set()
        """The places of the nodes that have a problem, whose steps are therefore not what was meant."""
        self.notes: dict[str, None] = {}
        """What has no native form, or works differently. Each is said once."""
        self._connections: dict[str, dict[str, Any]] = {}
        self._model = model
        self._names: dict[tuple[str, str], int] = {}
        self._node: Keys = ()
        self._name: str | None = None
        self._reported: set[Keys] = set()

    def document(self) -> dict[str, Any]:
        sections = {**self.header, "connections": self._connections, "steps": self.steps, "output": self.output}
        return {name: section for name, section in sections.items() if section}

    @contextmanager
    def reading(self, node: Part, name: str) -> Iterator[None]:
        """What is added inside belongs to this node. A refusal is kept, so that all are reported together."""
        outer = self._node, self._name
        self._node, self._name = node.at, name
        try:
            yield
        except TooManyStepsError:
            raise
        except UnsupportedError as error:
            self.report(error)
        finally:
            self._node, self._name = outer

    def report(self, error: UnsupportedError) -> None:
        """Keeps the first problem of a field. Any more, there or inside it, only follow from that one."""
        at = self._node if error.at is None else error.at
        if self._name is not None:
            self.broken.add(self._node)
        if any(at[:length] in self._reported for length in range(len(at) + 1)):
            return
        if at:
            self._reported.add(at)
        self.problems.append(
            Problem(at, error.message if self._name is None else f"node {self._name!r}: {error.message}")
        )

    def add(self, name: str, kind: str, after: Edges | None = None, /, **fields: Any) -> str:
        """Adds a step and gives its id. With no `after` it follows the step above; with an empty one, nothing."""
        if len(self.steps) >= limits.STEPS:
            raise TooManyStepsError
        step: dict[str, Any] = {"id": self._free_name("step", name), "type": kind}
        if after:
            step["after"] = {parent: labels[0] if len(labels) == 1 else labels for parent, labels in after.items()}
        elif after is not None and self.steps:
            step["needs"] = []
        self.places["steps", len(self.steps)] = self._node
        self.steps.append(step | _given(fields))
        return str(step["id"])

    def connection(self, name: str, at: Keys, /, **fields: Any) -> str:
        """Declares a server once, however many nodes use it. Unless a file asks for it, no write waits."""
        fields = {key: value for key, value in fields.items() if value} | {"writes": fields.get("writes", "allow")}
        known = next((each for each, other in self._connections.items() if other == fields), None)
        if known is None:
            self._connections[known := self._free_name("connection", name)] = fields
            self.places["connections", known] = at
        return known

    def claude_model(self, written: Part) -> str | None:
        """The model for an agent node. Another vendor's is replaced only when the user has said by what."""
        name = written.text().strip()
        if claude := re.fullmatch(r"(?:anthropic/)?(claude[\w .-]*)", name, re.IGNORECASE):
            return re.sub(r"(?<=\d)\.(?=\d)", "-", claude[1]) if "-" in name else claude[1]
        if name and not self._model:
            written.reject(
                f"{name!r} is not a Claude model. Name one here, or set CHAINSTAY_MODEL to the Claude model to use."
            )
        elif name:
            self.note(f"{self._model} runs in place of {name}; that vendor's URL and key are not used.")
        return self._model and plain(self._model)

    def webhook(self, **fields: Any) -> None:
        """The file does not say who may start it, so nobody may until its owner sets a token."""
        self.header["webhook"] = {"verify": "token", "secret": f"${{{WEBHOOK_TOKEN}:-}}", **fields}

    def note(self, text: str) -> None:
        self.notes[text] = None

    def note_unused(self, settings: Part, used: str, owner: str | None = None) -> None:
        """Names each setting that is filled in and is not among `used`, which has spaces between its names."""
        unused = [key for key, part in settings.others(used.split()).items() if part.is_on]
        if names := ", ".join(f"`{shorten(key, 60)}`" for key in unused if (*settings.at, key) not in self._reported):
            owner = owner or ("The file" if self._name is None else f"The node {self._name!r}")
            self.note(f"{owner} sets {names}, which {'have' if len(unused) > 1 else 'has'} no effect here.")

    def note_edge(self, edge: Part) -> None:
        self.note_unused(edge, f"{CANVAS} source target sourceHandle targetHandle", "An edge")

    def _free_name(self, kind: str, name: str) -> str:
        stem = name = re.sub(r"[^\w-]+", "_", name).strip("-")[:80] or kind
        while (kind, name) in self._names:
            self._names[kind, stem] += 1
            name = f"{stem}_{self._names[kind, stem]}"
        self._names[kind, name] = 1
        return name


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def by_id(nodes: Part, prefix: str | None = None) -> dict[str, Part]:
    """With a `prefix`, a node without an id is named by that and its index."""
    if not nodes.items():
        raise nodes.refuse("there are no nodes. Add one.")
    if len(nodes.items()) > limits.STEPS:
        raise TooManyStepsError
    found: dict[str, Part] = {}
    for index, node in enumerate(nodes.items()):
        name = node["id"].text(f"{prefix}{index}") if prefix else node["id"].required()
        if name in found:
            node["id"].reject(f"the id {name!r} is used twice. Give each node its own.")
        found[name if name and name not in found else f"{name} ({index + 1})"] = node
    return found


def ends_of(edge: Part, keys: tuple[str, str], nodes: Collection[str]) -> tuple[str, str] | None:
    """The nodes that an edge joins, if both exist."""
    source, target = (edge[key].required() for key in keys)
    for key, name in zip(keys, (source, target), strict=True):
        if name not in nodes:
            edge[key].reject(f"there is no node {name!r}. {suggest(name, nodes, 'nodes')}")
    return (source, target) if source in nodes and target in nodes else None


def parents_first(nodes: dict[str, Part], edges: list[tuple[str, str]]) -> list[str]:
    """A cycle is reported, and the order then leaves one of its edges out."""
    position = {name: index for index, name in enumerate(nodes)}
    for _ in range(_MOST_CYCLES):
        sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(nodes, ()))
        for source, target in edges:
            sorter.add(target, source)
        try:
            return list(sorter.static_order())
        except CycleError as error:
            cycle = error.args[1]
        first = nodes[cycle[0]]
        first["id"].reject(f"nodes form a cycle: {' → '.join(cycle)}. Remove one of its edges.")
        back = min(pairwise(cycle), key=lambda edge: position[edge[1]])
        edges = [edge for edge in edges if edge != back]
    raise UnsupportedError("there are more cycles than are listed. Remove these first.")


def unsupported_type(written: Part, supported: Any) -> UnsupportedError:
    kind = written.required()
    return written.refuse(
        f"the node type {kind!r} is not supported. Remove the node, `convert` the file and add a native step. "
        + suggest(kind, supported, "types")
    )
