"""Expected failures. The class says whether a call may have run; the code is what users see."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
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
    "sql_error",
    "failed",
    "cancelled",
    "storage",
    "internal",
]
_ALIKE = 0.72
"""One wrong letter in four still counts; two in six do not."""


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


class TaskStartedError(Exception):
    """The server has taken the call as a task, whose outcome must be polled for. `task` is JSON that finds it again."""

    def __init__(self, task: dict[str, Any]) -> None:
        super().__init__(task["id"])
        self.task = task


class NoEventYetError(Exception):
    """The call waits for an event, for `seconds` at most from the first time that it says so."""

    def __init__(self, event: str, seconds: float | None) -> None:
        super().__init__(event)
        self.event = event
        self.seconds = seconds


class NoReplyYetError(Exception):
    """The call's request is in a message batch, or will be in the next. Its entry stays as it is."""


class TaskRequiredError(Exception):
    """The server turned the call away, because it runs that tool only as a task."""


def suggest(name: object, known: Iterable[object], noun: str) -> str:
    """A sentence that offers the nearest of the `known` names, and lists them."""
    names = list(dict.fromkeys(map(str, known)))
    if not names:
        return f"There are no {noun}."
    near = _nearest(str(name), names)
    guess = f"Did you mean {' or '.join(map(repr, near))}?" if near else ""
    if near and len(near) == len(names):
        return guess
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return f"{guess} Known {noun}: {', '.join(names[:30])}{more}.".lstrip()


def _nearest(name: str, names: list[str]) -> list[str]:
    """The likeliest of the names that a slip of the hand or a forgotten word would turn into `name`."""
    typed = name[:200].casefold()
    words = set(re.findall(r"[^\W_]+", typed))

    def likeness(other: str) -> float:
        meant = other[:200].casefold()
        if typed.removesuffix("ies") + "y" == meant:
            return 0.9
        if len(typed) == len(meant) > 1:
            slips = [at for at in range(len(typed)) if typed[at] != meant[at]]
            if len(slips) == 2 and slips[1] == slips[0] + 1 and sorted(typed) == sorted(meant):
                return 0.9
        # A word that both have, such as the `user` of `get_user` and `delete_user`, makes them no more alike.
        others = set(re.findall(r"[^\W_]+", meant))
        if words and others and (words <= others or others <= words):
            return max(_ALIKE, SequenceMatcher(None, typed, meant).ratio())
        rest = ("".join(sorted(words - others)), "".join(sorted(others - words)))
        if words & others and SequenceMatcher(None, *rest).ratio() < 0.6:
            return 0
        return SequenceMatcher(None, typed, meant).ratio()

    scores = {each: likeness(each) for each in names if each != name}
    best = max([_ALIKE, *scores.values()])
    return [each for each, score in scores.items() if score >= best][:3]
