"""Keeps spreadsheets from running CSV text as a formula, in a way that reading undoes."""

import re

# Apostrophes already there count too, or reading could not tell them from ours.
_RISKY = re.compile(r"(?!-\d+(?:[.,]\d+)*(?:[eE][+-]?\d+)?\Z)'*(?:[\t\r]|\s*[-=+@\uff0d\uff1d\uff0b\uff20])", re.ASCII)


def guard(text: str) -> str:
    return "'" + text if _RISKY.match(text) else text


def unguard(text: str) -> str:
    return text[1:] if text.startswith("'") and _RISKY.match(text, 1) else text
