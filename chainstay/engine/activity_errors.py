"""The one place where what goes wrong in an activity becomes a failure that the workflow understands."""

from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, TypeVar

from temporalio import activity
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError

from chainstay.clients.memory import Holder
from chainstay.engine.runtime import current_runtime
from chainstay.errors import ChainstayError
from chainstay.protocol.names import TAKEN_OVER, UNAVAILABLE
from chainstay.storage.blobs import STORE_ERRORS, LostBlobError
from chainstay.storage.journal import FencedError, LostEntriesError, SealedError

T = TypeVar("T")
M = TypeVar("M")
NOT_THE_CALLS_FAULT = (*STORE_ERRORS, RPCError, FencedError, SealedError)
_SUPERSEDED = "A later retry has taken over this run's calls, so this execution sends none. Use `chainstay retry`."


def describe_outage(error: Exception) -> str:
    return f"Temporal does not answer: {error.message}" if isinstance(error, RPCError) else str(error)


def translates_errors(body: Callable[[M], Awaitable[T]]) -> Callable[[M], Awaitable[T]]:
    """Goes under `activity.defn`."""

    @wraps(body)
    async def run(message: M) -> T:
        redact = current_runtime.get().secrets.redact
        try:
            with Holder(current_runtime.get().memory):
                return await body(message)
        except ApplicationError:
            raise
        except ChainstayError as error:
            raise expected_failure(error.code, redact(error.message)) from None
        except LostBlobError as error:
            missing = [error.key] if isinstance(error, LostEntriesError) else []
            raise ApplicationError(str(error), *missing, type="storage", non_retryable=True) from None
        except (*STORE_ERRORS, RPCError) as error:
            # The workflow tries again, and not Temporal, so that the run's record can say why it is held.
            raise ApplicationError(redact(describe_outage(error)), type=UNAVAILABLE, non_retryable=True) from None
        except FencedError:
            raise ApplicationError("Another attempt has written to the journal.", type=TAKEN_OVER) from None
        except SealedError:
            raise expected_failure("blocked", _SUPERSEDED) from None
        except Exception as error:  # A fault in the code does not pass, so the run should not wait for it to.
            said = redact(f"{type(error).__name__}: {error}")
            raise ApplicationError(said, type="internal", non_retryable=activity.info().attempt > 2) from error

    return run


def expected_failure(code: str, message: str, *details: Any, **how: Any) -> ApplicationError:
    """A failure that is the flow's or the server's, which the worker has no need to log."""
    how = {"non_retryable": True, "category": ApplicationErrorCategory.BENIGN} | how
    return ApplicationError(message, *details, type=code, **how)
