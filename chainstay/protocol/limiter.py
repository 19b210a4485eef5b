"""What a worker and a connection's limiter say to each other. Times are on Temporal's clock, which all workers share.

A slot is the right to send one call. Slots open one interval apart, and each stays open for the time that the burst
takes to refill. However the calls fall inside their slots, they then keep to the rate and the burst.
"""

from chainstay.protocol.record import Message

LIMITER = "chainstay.limiter"
"""The workflow's type, and the task queue that it runs on."""
RUN_SECONDS = 600.0
"""A limiter that no worker is left to end times out this long after its budget has refilled."""


class Schedule(Message):
    """All that a limiter remembers."""

    last: float = 0
    """When the last slot that was granted opens."""
    held_until: float = 0
    full_at: float = 0
    """When the burst has refilled, so that there is nothing left to remember."""


class Request(Message):
    """It carries the limit, so an edit applies from the next request."""

    interval: float
    burst: int
    count: int
    lead: float
    """How long the worker needs before it can use a slot."""
    unused: float | None = None
    """A slot that passed with no call."""


class Grant(Message):
    """Slots in a row, the first of which opens at `first`."""

    now: float
    first: float
    count: int
    """0 if the first free slot is too far off to promise."""
    run_id: str
