"""Anthropic's list prices, from the table in genai-prices. Money is in whole nanodollars, so that sums are exact."""

import math
from datetime import UTC, date, datetime
from functools import lru_cache

from chainstay.protocol.record import COST, NANO, PRICED, Usage, total_tokens


def price(model: str, usage: Usage, *, batch: bool = False) -> int | None:
    """Of one request, since a long prompt may have higher rates. None if the model has no known price."""
    counts = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens", "output_tokens")
    return _price(model, datetime.now(UTC).date(), batch, *(usage.get(name, 0) for name in counts))


def cost_counts(model: str, usage: Usage, *, batch: bool = False) -> Usage:
    """What one request's cost adds to a run's usage. A model with no known price adds nothing, and so stands out."""
    cost = price(model, usage, batch=batch)
    return {} if cost is None or not total_tokens(usage) else {COST: cost, PRICED: total_tokens(usage)}


@lru_cache(4096)
def _price(model: str, day: date, batch: bool, plain: int, written: int, read: int, output: int) -> int | None:
    """`day` keeps a price that changes from being remembered."""
    import genai_prices

    # Unlike Anthropic, the library counts cached tokens among the input tokens.
    usage = genai_prices.Usage(
        input_tokens=plain + written + read, cache_write_tokens=written, cache_read_tokens=read, output_tokens=output
    )
    context = {"processing": "batch"} if batch else None
    try:
        found = genai_prices.calc_price(usage, model, provider_id="anthropic", price_context=context)
    except LookupError:
        return None
    return math.ceil(found.total_price * NANO)
