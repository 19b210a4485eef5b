"""Turns what a user calls a model into the id that the API takes."""

import re
from datetime import UTC, date, datetime

from chainstay.clients.claude.retirements import retirement_dates
from chainstay.errors import ChainstayError

CURRENT = {
    "opus": "claude-opus-5-6",
    "sonnet": "claude-sonnet-5-6",
    "haiku": "claude-haiku-5-5",
    "fable": "claude-fable-5-2",
    "mythos": "claude-mythos-5-2",
}
DEFAULT_MODEL = CURRENT["sonnet"]

# The SDK gives a date only until a model has gone.
_RETIRED = {
    "opus": {"3", "4", "4-1"},
    "sonnet": {"3", "3-5", "3-7", "4", "4-5"},
    "haiku": {"3", "3-5"},
}
# The version follows the family in newer names, and precedes it in older ones.
_VERSION = r"\d(?:[ ._-]\d)?"
_NAME = re.compile(
    rf"(?:claude)?[ _-]?(?P<before>{_VERSION})?[ _-]?(?P<family>{'|'.join(CURRENT)})[ _-]?(?P<after>{_VERSION})?"
    r"(?:-\d{8}|-latest)?"
)


def resolve_model(name: str | None, today: date | None = None) -> tuple[str, str | None]:
    """The id for a label such as "Claude Sonnet 4" or for an id, and a note if the model is or will be retired."""
    name = DEFAULT_MODEL if name is None else name.strip()
    plain = " ".join(name.lower().split())
    if plain.replace(" ", "") in ("", "custommodel"):
        raise ChainstayError(
            "invalid_input",
            f"The custom model name is empty. Set `model` to the model's id, or leave it out to use {DEFAULT_MODEL}.",
        )
    match = _NAME.fullmatch(plain)
    if not match or (match["before"] and match["after"]):
        return name, None
    family = match["family"]
    version = re.sub(r"\D", "-", match["before"] or match["after"] or "").removesuffix("-0")
    is_label = version and not re.search("[_-]", plain)
    model = f"claude-{family}-{version}" if is_label else name
    retires = retirement_dates().get(model) or retirement_dates().get(f"claude-{family}-{version}")
    if version in _RETIRED.get(family, ()) or (retires and retires <= (today or datetime.now(UTC).date())):
        return CURRENT[family], f"{name} is retired, so {CURRENT[family]} runs in its place."
    return model, f"{name} retires on {retires}. From then {CURRENT[family]} runs in its place." if retires else None


def context_window(model: str) -> int:
    """In tokens, for a request and its reply together."""
    return 200_000 if re.search(r"(haiku|opus)-4-5", model) else 1_000_000
