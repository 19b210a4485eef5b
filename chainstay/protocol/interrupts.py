"""The reasons for which a batch ends early, with its call unsent. Each tells the workflow what to do about it."""

from chainstay.protocol.batch import BatchResult, Paused
from chainstay.protocol.record import Wait


def look_again_in(age: float) -> float:
    """For a wait on a message batch, which may end in seconds or in a day."""
    return min(max(age / 5, 0.5), 120)


class BatchInterruptError(Exception):
    """No call is blamed for it, and no attempt is used up."""

    def __init__(self, result: BatchResult) -> None:
        self.result = result


class BatchOverError(BatchInterruptError):
    """The batch has had its time, or its worker is stopping. Another batch carries on."""

    def __init__(self) -> None:
        super().__init__(BatchResult())


class NeedsRegularActivityError(BatchInterruptError):
    """A local activity must wait or check with Temporal, which only a regular one can do."""

    def __init__(self) -> None:
        super().__init__(BatchResult(quick=False))


class NeedsMoreTimeError(BatchInterruptError):
    """Temporal would time the activity out before the call's own timeout."""

    def __init__(self, seconds: float) -> None:
        super().__init__(BatchResult(needs_seconds=seconds))


class NeedsMoneyError(BatchInterruptError):
    """`max_cost` has no room until a message batch ends."""

    def __init__(self, age: float) -> None:
        super().__init__(BatchResult(wake_in=look_again_in(age)))


class NeedsLoginError(BatchInterruptError):
    """A person must log in first."""

    def __init__(self, wait: Wait) -> None:
        super().__init__(BatchResult(waits=[wait]))


class ConnectionPausedError(BatchInterruptError):
    """The workflow waits for `unpause`, so that no worker is held meanwhile."""

    def __init__(self, connection: str, *, write: bool) -> None:
        super().__init__(BatchResult(paused=Paused(connection=connection, write=write)))


class SessionElsewhereError(BatchInterruptError):
    """Another worker holds the run's sessions, so the call must be made there."""

    def __init__(self, worker: str) -> None:
        super().__init__(BatchResult(session_worker=worker, quick=False))
