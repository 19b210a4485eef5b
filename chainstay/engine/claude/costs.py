"""Counts what a request to Claude has cost."""

from chainstay.clients.claude.prices import cost_counts
from chainstay.engine.call import CallContext
from chainstay.protocol.record import COST, Usage, total_tokens


def unpriced(model: str) -> str:
    return f"No price is known for {model}, so the cost is not known. A newer genai-prices may have it."


def count_cost(context: CallContext, model: str, usage: Usage) -> int:
    """Adds one request's cost to the call's entry, and gives it. The pipeline counts the tokens themselves."""
    if counts := cost_counts(model, usage):
        context.spend(counts)
    elif total_tokens(usage):
        context.note(unpriced(model))
    return counts.get(COST, 0)
