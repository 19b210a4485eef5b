"""What the workflow and the activities of an agent's loop tell each other. The conversation itself is in blobs."""

from typing import Any

from pydantic import Field

from chainstay.protocol.record import Message

PLACE = "conversation"
"""The scope entry that holds a `Place`. The output of the turn's Nth call is the entry `conversation.N`."""


class Heard(Message):
    """How a tool call ended."""

    index: int
    error: str | None = None
    skipped: bool = False
    """Its outcome is unknown, and a person chose to go on."""
    wrote: bool = False


class Place(Message):
    """Where a conversation stands."""

    folder: str
    turn: int = 0
    call: int = 0
    """Which of the turn's calls a tool's activity makes."""
    heard: list[Heard] = Field(default_factory=list)
    """The calls of the turn before."""
    wrote: bool = False
    attempts: int = 1


class Next(Message):
    """What a turn came to. With neither calls nor an answer, Claude is asked again."""

    calls: dict[str, list[int]] = Field(default_factory=dict)
    """For each part of the step, the positions of the calls that it runs."""
    targets: dict[str, str] = Field(default_factory=dict)
    """For each of those parts, its tool and connection, as history shows them."""
    answer: str | None = None
    """The blob that holds the step's output."""
    output: dict[str, Any] | None = None
    """The step's output itself, in place of `answer`, for an inline job, which has no history to keep small."""
