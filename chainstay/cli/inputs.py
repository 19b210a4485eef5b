"""A run's input from the command line: `--input JSON`, `--input @file` and `-i key=value`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from chainstay import exact_json, limits
from chainstay.errors import ChainstayError

if TYPE_CHECKING:
    from chainstay.flow.model import Flow

F = TypeVar("F", bound=Callable[..., Any])


def input_options(command: F) -> F:
    """Adds the parameters `input_json` and `pairs`, which `read_input` takes."""
    pairs = click.option("-i", "pairs", multiple=True, metavar="KEY=VALUE", help="One input. Dots in KEY nest.")
    whole = click.option("--input", "input_json", metavar="JSON", help="The input as JSON, or @FILE.")
    return whole(pairs(command))


def read_input(input_json: str | None, pairs: Sequence[str], flow: "Flow | None") -> Any:
    """The input, with `pairs` laid over it. `flow` is None when only the workers have it."""
    given = None if input_json is None else read_json(input_json, "--input")
    if flow is None:
        return with_pairs(given, pairs, _parsed_if_lossless)
    return with_pairs(given, pairs, exact_json.parsed_or_text if flow.inputs is None else str)


def read_json(written: str, option: str) -> Any:
    """An option's JSON, or that of the file named after an `@`."""
    place = f"{option} {written}" if written.startswith("@") else option
    try:
        text = Path(written[1:]).read_text(encoding="utf-8-sig") if written.startswith("@") else written
        value = exact_json.decoder().decode(text)
        _check(value, place)
    except OSError as error:
        raise _invalid(f"{place}: the file cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeError:
        raise _invalid(f"{place} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        example = """'{"key": "value"}'"""
        raise _invalid(f"{place} is not valid JSON: {error}. Write it like {example}, or as @FILE.") from None
    return value


def with_pairs(given: Any, pairs: Sequence[str], parse: Callable[[str], Any]) -> Any:
    if pairs and given is None:
        given = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        *parents, last = names = key.split(".")
        if not (equals and all(names)):
            raise _invalid(f"{pair!r} is not KEY=VALUE. Write it like depth=3 or filter.country=NO.")
        holder = given
        for name in parents:
            holder = holder.setdefault(name, {}) if isinstance(holder, dict) else None
        if not isinstance(holder, dict):
            raise _invalid(f"{key} cannot be set, because what would hold it is given too, and is not an object.")
        holder[last] = parse(text)
        try:
            _check({key: holder[last]}, key, len(parents))
        except UnicodeError:
            raise _invalid(f"The value of {key!r} is not UTF-8 text.") from None
    return given


def _parsed_if_lossless(text: str) -> Any:
    """A schema that wants text can turn 12 back into "12", but not 1.1 into "1.10"."""
    value = exact_json.parsed_or_text(text)
    exact = isinstance(value, int | float) and str(value).lower() == text
    return value if exact or isinstance(value, dict | list) else text


def _check(value: Any, place: str, depth: int = 0) -> None:
    """Python's JSON takes any depth and half a character, which nothing after it can store."""
    if depth > limits.NESTING:
        raise _invalid(f"{place} is nested more than {limits.NESTING} deep.")
    if isinstance(value, str):
        value.encode()
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            _check(item, place, depth + 1)


def _invalid(message: str) -> ChainstayError:
    return ChainstayError("invalid_input", message)
