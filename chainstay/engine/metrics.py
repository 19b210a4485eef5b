"""What the call pipeline counts. Nothing is counted until a meter is given."""

from functools import lru_cache

from temporalio.common import MetricCounter, MetricHistogramFloat, MetricMeter

CALL_SECONDS = "chainstay_call_seconds"
_meter: MetricMeter | None = None


def count_with(meter: MetricMeter) -> None:
    """Sends this process's counts to a Temporal runtime's `metric_meter`."""
    global _meter
    _meter = meter


def record_call(connection: str, tool: str, seconds: float, code: str | None) -> None:
    """One attempt at one call. `code` is its error code, or None if it succeeded."""
    if _meter is None:
        return
    calls, errors, latency = _instruments(_meter, connection, tool)
    calls.add(1)
    latency.record(max(seconds, 0.0))
    if code:
        errors.add(1, {"code": code})


def record_tokens(flow: str, usage: dict[str, int]) -> None:
    if _meter is None:
        return
    tokens = _meter.create_counter("chainstay_tokens", "Tokens that Claude used")
    for name, count in usage.items():
        if name.endswith("_tokens"):
            tokens.add(count, {"flow": flow, "kind": name.removesuffix("_tokens")})


@lru_cache(maxsize=1024)
def _instruments(
    meter: MetricMeter, connection: str, tool: str
) -> tuple[MetricCounter, MetricCounter, MetricHistogramFloat]:
    labelled = meter.with_additional_attributes({"connection": connection, "tool": tool})
    return (
        labelled.create_counter("chainstay_calls", "Attempts at calls"),
        labelled.create_counter("chainstay_call_errors", "Attempts that failed"),
        labelled.create_histogram_float(CALL_SECONDS, "How long an attempt took"),
    )
