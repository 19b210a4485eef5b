"""Reads a flow file of any format."""

from dataclasses import dataclass
from pathlib import Path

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

    def checked(self) -> Flow:
        if self.problems or self.flow is None:
            raise self.document.refuse([Problem(self.written_at(at), message) for at, message in self.problems])
        return self.flow

    def written_at(self, at: Keys) -> Keys:
        """A place in the flow as a place in the file."""
        return at


def read_flow(path: Path, specs: Specs) -> FlowFile:
    document = read_document(path)
    file = FlowFile(document, *build_flow(document.data, path.stem, specs))
    if file.flow:
        lines = {step.id: document.line(file.written_at(("steps", n))) for n, step in enumerate(file.flow.steps)}
        file.flow = file.flow.model_copy(update={"origin": Origin(path=str(path.resolve()), lines=lines)})
    return file
