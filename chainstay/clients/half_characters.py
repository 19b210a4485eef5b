"""JavaScript cuts text inside an emoji and writes the half as an escape, which no UTF-8 can hold once it is parsed."""

import re

_ANY = re.compile(r"\\u[dD][89a-fA-F]")
_ESCAPE = re.compile(r"\\\\|\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?P<half>\\ud[89a-f][0-9a-f]{2})", re.I)


def without_half_characters(text: str) -> str:
    """JSON text with the escape of U+FFFD for each such half. Other text is left as it is."""
    if not (text[:100].lstrip().startswith(("{", "[", '"')) and _ANY.search(text)):
        return text
    return _ESCAPE.sub(lambda found: r"\ufffd" if found["half"] else found[0], text)
