"""A flow as a Mermaid flowchart."""

import re
from collections.abc import Iterator

from chainstay.flow import graph
from chainstay.flow.model import Flow
from chainstay.flow.step import CallStep, Step
from chainstay.nodes.mcp_call import McpCall
from chainstay.nodes.sub_flow import SubFlow


def flowchart(flow: Flow) -> Iterator[str]:
    # Numbered, since an id such as `end` or `a--b` means something to Mermaid.
    nodes = {step.id: f"s{index}" for index, step in enumerate(flow.steps)}
    needs = graph.needs(flow)
    yield "flowchart TD"
    for step in flow.steps:
        label = "<br>".join(map(_escaped, _label(step)))
        yield f'    {nodes[step.id]}[["{label}"]]' if step.is_table else f'    {nodes[step.id]}["{label}"]'
    for step in flow.steps:
        for parent in needs[step.id]:
            yield f"    {nodes[parent]} --> {nodes[step.id]}"
        for parent, labels in step.after.items():
            text = _escaped(labels if isinstance(labels, str) else ", ".join(labels))
            yield f'    {nodes[parent]} -->|"{text or " "}"| {nodes[step.id]}'
        for parent in step.catches:
            yield f'    {nodes[parent]} -.->|"{", ".join(step.codes) or "error"}"| {nodes[step.id]}'


def _label(step: Step) -> Iterator[str]:
    yield f"{step.id}: {step.name}" if step.name else step.id
    target = (
        step.tool if isinstance(step, McpCall) else (step.flow or step.target()) if isinstance(step, SubFlow) else ""
    )
    yield f"{step.type} {target}".strip()
    if step.is_table:
        yield "for each row"
    if isinstance(step, CallStep) and step.repeat:
        yield f"until {_expression(step.repeat.until)}"
    if step.when is not True:
        yield f"when {_expression(step.when)}"


def _expression(condition: str | bool) -> str:
    return str(condition).strip().removeprefix("{{").removesuffix("}}").strip()


def _escaped(text: str) -> str:
    return re.sub(r"[^\w .,:=!()'/+*?-]", lambda found: f"#{ord(found[0])};", " ".join(text.split()))
