"""Stand-ins for names that the API does not accept."""

import hashlib
import re

_LENGTH = 64


def is_plain(name: str, *, dots: bool = False) -> bool:
    return re.fullmatch(rf"[a-zA-Z0-9_{'.' * dots}-]{{1,{_LENGTH}}}", name) is not None


def readable(name: str) -> str:
    return re.sub(r"[^a-zA-Z0-9_-]+", "_", name).strip("_")


def fingerprinted(name: str, identity: object) -> str:
    """A plain name that reads like `name` and differs for each `identity`."""
    digest = hashlib.sha256(ascii(identity).encode()).hexdigest()[:12]
    return f"{readable(name)[: _LENGTH - len(digest) - 1]}_{digest}"
