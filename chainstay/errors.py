"""Expected failures. The class says whether a call may have run; the code is what users see."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, Literal

Code = Literal[
    "invalid_flow",
    "invalid_input",
    "template",
    "unknown_tool",
    "invalid_arguments",
    "tool_error",
    "connection",
    "auth",
    "rate_limited",
    "timeout",
    "outcome_unknown",
    "denied",
    "blocked",
    "too_large",
    "model_error",
    "script_error",
    "failed",
    "cancelled",
    "internal",
]


class ChainstayError(Exception):
    """A definite failure, which trying again would not change. The message gives the cause and what to do."""

    def __init__(self, code: Code, message: str, *, details: dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.code: Code = code
        self.message = message
        self.details = details


class TransientError(ChainstayError):
    """A failure that may pass. `retry_after` is the wait that the other side asked for, in seconds."""

    def __init__(
        self, code: Code, message: str, *, retry_after: float | None = None, details: dict[str, Any] | None = None
    ) -> None:
        super().__init__(code, message, details=details)
        self.retry_after = retry_after


class NotRunError(TransientError):
    """The call provably had no effect, so even a write may be sent again."""


class NoAnswerError(TransientError):
    """The call was sent and may have run, so only a repeatable call may be sent again."""


class UnprovenError(ChainstayError):
    """The call failed, and nothing proves that it had no effect. A write is in doubt; a read is not tried again."""


class LoginNeededError(ChainstayError):
    """The call did not run, and will not until a person logs in."""

    def __init__(self, message: str) -> None:
        super().__init__("auth", message)


class QuestionError(Exception):
    """The server wants an answer from a person before it finishes the call.

    `state` is JSON that resumes the call. When `live`, the call is still open in this process and resumes only here.
    """

    def __init__(self, message: str, schema: dict[str, Any], state: dict[str, Any], *, live: bool = False) -> None:
        super().__init__(message)
        self.message = message
        self.schema = schema
        self.state = state
        self.live = live


def suggest(name: object, known: Iterable[object], noun: str) -> str:
    """A sentence that offers the nearest of the `known` names, and lists them."""
    names = [str(each) for each in known]
    if not names:
        return f"There are no {noun}."
    near = get_close_matches(str(name), names, n=3, cutoff=0.6)
    guess = f"Did you mean {' or '.join(map(repr, near))}? " if near else ""
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return f"{guess}Known {noun}: {', '.join(names[:30])}{more}."
