"""What an HTTP request may carry as a header."""

import re

from chainstay.errors import ChainstayError

TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")


def checked_header(name: str, value: str) -> str:
    """The value without the blanks around it. No message repeats it, since it may be a secret."""
    if not TOKEN.fullmatch(name):
        raise ChainstayError("invalid_arguments", f"{name[:40]!r} is not a valid header name. Correct it.")
    if not value.replace("\t", " ").isprintable():
        raise ChainstayError(
            "invalid_arguments", f"The header {name} would hold a line break or control character. Remove it."
        )
    return value.strip(" \t")
