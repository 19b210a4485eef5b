"""When Anthropic retires each model, by the dates that its SDK carries."""

import re
import runpy
from datetime import date, datetime
from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def retirement_dates() -> dict[str, date]:
    """By model id. Only the SDK's file of dates is run, since importing the SDK takes most of a second."""
    spec = find_spec("anthropic")
    assert spec and spec.origin
    file = Path(spec.origin).parent / "_data" / "deprecated_models.py"
    if not file.exists():  # The SDK does not promise to keep it there, and a model runs without it.
        return {}
    return {model: _date(day) for model, day in runpy.run_path(str(file))["DEPRECATED_MODELS"].items()}


def _date(written: str) -> date:
    """Reads a date such as "January 22nd, 2027"."""
    return datetime.strptime(re.sub(r"(?<=\d)(st|nd|rd|th)", "", written), "%B %d, %Y").date()
