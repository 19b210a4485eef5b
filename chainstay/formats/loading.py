"""Reads a flow file of any format."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any

from chainstay.flow.checks import Keys, Problem
from chainstay.flow.model import Flow, Origin
from chainstay.formats.document import Document, read_document
from chainstay.formats.native import build_flow
from chainstay.nodes import Specs


@dataclass
class FlowFile:
    """A flow as it was read. Callers that know more, such as which connections exist, add to `problems`."""

    document: Document
    flow: Flow | None
    problems: list[Problem]
    native: Any = None
    """The file's data in the native format."""
    places: dict[Keys, Keys] | None = None
    """For another product's file, where each step and connection came from."""
    notes: list[str] = field(default_factory=list)
    """What in such a file has no effect, or works differently."""
    untranslated: list[Problem] = field(default_factory=list)
    """The problems in such a file that were met while translating it, at their places in the file."""
    broken: set[Keys] = field(default_factory=set)
    """The nodes that have those. What is wrong with their steps only follows from them."""

    def checked(self) -> Flow:
        if self.untranslated or self.problems or self.flow is None:
            placed = [Problem(self.written_at(at), message) for at, message in self.problems]
            raise self.document.refuse([*self.untranslated, *(each for each in placed if not self._follows(each.at))])
        return self.flow

    def written_at(self, at: Keys) -> Keys:
        """A place in the flow as a place in the file."""
        return at if self.places is None else self.places.get(at[:2], ())

    def _follows(self, at: Keys) -> bool:
        within = any(at[:length] in self.broken for length in range(len(at) + 1))
        return within or bool(self.untranslated and not at)


def read_flow(path: Path, specs: Specs, model: str | None = None) -> FlowFile:
    """`model` is the Claude model for agent nodes that name another vendor's."""
    document = read_document(path)
    file = FlowFile(document, None, [], document.data)
    if reader := _reader(document.data):
        _translate(file, reader, model)
    file.flow, file.problems = build_flow(file.native, path.stem, specs)
    if file.flow:
        lines = {flow.path_to(step.id): document.line(file.written_at(at)) for at, flow, step in file.flow.every_step()}
        origin = Origin(path=str(path.resolve()), lines=lines)
        if file.notes:
            origin = origin.model_copy(update={"notes": file.notes})
        file.flow = file.flow.model_copy(update={"origin": origin})
    return file


def _reader(data: Any) -> str | None:
    """The module in `foreign` that reads this, by the keys that only its product uses."""
    first = data[0] if isinstance(data, list) and data else data
    if not isinstance(first, dict) or "steps" in first:
        return None
    if {"connectionId", "toolName"} & {*first, *_object(first, "config")} and "prompt" not in map(str.lower, first):
        return "cesteral"
    if first is not data:
        return None
    kind = next((str(value) for key, value in data.items() if key.strip().lower() == "type"), "")
    if "".join(filter(str.isalpha, kind.lower())).endswith("mcpmessage"):
        return "robomotion"
    if "ruleChain" in data or "nodes" in _object(data, "metadata") or (kind and "configuration" in data):
        return "rulego.chain"
    nodes = (
        [node for node in data["nodes"] if isinstance(node, dict)] if isinstance(data.get("nodes"), list) else [data]
    )
    own = ("mcp", "start")
    if any("nodeType" in (*node, *_object(node, "data")) or node.get("type") in own for node in nodes):
        return "vibeflow"
    return "heym.workflow" if "nodes" in data or (kind and "data" in data) else None


def _object(data: dict[str, Any], key: str) -> dict[str, Any]:
    return found if isinstance(found := data.get(key), dict) else {}


def _translate(file: FlowFile, reader: str, model: str | None) -> None:
    from chainstay.formats.foreign.draft import Draft
    from chainstay.formats.foreign.parts import Part, UnsupportedError

    draft = Draft(model)
    try:
        import_module(f"chainstay.formats.foreign.{reader}").read(Part(file.document.data, (), draft.report), draft)
    except UnsupportedError as error:
        draft.report(error)
        raise file.document.refuse(draft.problems) from None
    file.untranslated, file.broken = draft.problems, draft.broken
    file.native, file.places, file.notes = draft.document(), draft.places, list(draft.notes)
