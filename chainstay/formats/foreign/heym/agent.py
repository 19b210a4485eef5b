"""The `agent` and `llm` nodes."""

from typing import Any

from chainstay.formats.foreign import claude
from chainstay.formats.foreign.code import Code, output_of
from chainstay.formats.foreign.heym.node import Node, selection
from chainstay.formats.foreign.texts import plain, translated

SETTINGS = (
    "model systemInstruction userMessage maxTokens jsonOutputEnabled jsonOutputSchema mcpConnections maxToolIterations "
    "toolTimeoutSeconds requestTimeoutSeconds isReasoningModel reasoningEffort imageInputEnabled imageInput outputType "
    "hitlEnabled hitlSummary isOrchestrator guardrailsCategories guardrailsSeverity extraBody"
)
_REVIEW_DEADLINE = "7d"  # Heym's review links last this long.


def agent(node: Node) -> Code:
    data = node.data
    data.reject_any(
        "tools skills subAgentLabels subWorkflowIds",
        "Remove it and `convert` the file: a native agent has its own `tools`.",
    )
    data.reject_any("guardrailsEnabled persistentMemoryEnabled batchModeEnabled extraBodyEnabled", "Turn it off.")
    data["outputType"].choice("text")
    schema = None
    if data["jsonOutputEnabled"].flag():
        schema = data["jsonOutputSchema"].decoded().value or {"type": "object"}
    reviewed = data["hitlEnabled"].flag()
    if reviewed and schema is not None:
        data["hitlEnabled"].reject("a review needs a text answer. Turn off `hitlEnabled` or `jsonOutputEnabled`.")
    policy = {"writes": "ask", "approval_deadline": _REVIEW_DEADLINE} if reviewed else {}
    tool_timeout = data["toolTimeoutSeconds"].number()
    connections = [
        node.connection(each, each["label"].text(f"{node.label}_tools"), tool_timeout, **policy)
        for each in data["mcpConnections"].items()
    ]
    timeout = data["requestTimeoutSeconds"].number() or None
    if timeout and connections:
        node.draft.note(f"`requestTimeoutSeconds` of {node.label!r} also limits each of its MCP calls.")
    output = node.add(
        "agent",
        model=node.draft.claude_model(data["model"]),
        system=node.text(data["systemInstruction"]) or None,
        prompt=_prompt(node),
        connections=connections or None,
        output_schema=schema,
        effort=claude.effort(data["reasoningEffort"]) if data["isReasoningModel"].flag(default=True) else None,
        max_steps=data["maxToolIterations"].number() or 30,
        max_tokens=data["maxTokens"].number() or None,
        timeout=timeout,
        retry=node.retry(),
    )
    if reviewed:
        return _review(node, output)
    return selection(output, "text", "model") if schema is None else output.key("data", optional=True)


def _prompt(node: Node) -> Any:
    text = node.text(node.data["userMessage"], "$input.text")
    if not node.data["imageInputEnabled"].flag():
        return text
    address = translated(node.data["imageInput"].as_text(), node.references.expression)
    return [
        {"role": "user", "content": text},
        {"role": "user", "content": claude.image_blocks([address] if address else []).template()},
    ]


def _review(node: Node, answer: Code) -> Code:
    """Heym's agent chooses when to ask. Here its writes always wait, and so does an answer that a node acts on."""
    guidelines = node.data["hitlSummary"].text().strip()
    if guidelines:
        node.draft.note(f"`hitlSummary` of {node.label!r} is shown with its answer, but does not choose what waits.")
    text = answer.key("text")
    node.add(
        "approval",
        "_review",
        message=f"{plain(guidelines or f'Accept the answer of {node.label}?')}\n\n{text.template()}",
        when=None if node.acted_on else f"{{{{ not {answer.key('tool_calls')} }}}}",
        deadline=_REVIEW_DEADLINE,
        continue_on_error=True,
    )
    asked, review = node.steps[-2:]
    refused = f"{output_of(review).key('error', optional=True):o}"
    values = {
        "text": f"{{{{ '' if {refused} else {text} }}}}",
        "decision": f"{{{{ 'refused' if {refused} else 'accepted' }}}}",
        "originalDraft": text.template(),
        "model": answer.key("model").template(),
    }
    after = {asked: ["success"], review: ["success", "failure"]}
    node.steps.append(node.draft.add(f"{node.label}_decision", "set", after, values=values))
    return output_of(node.steps[-1])
