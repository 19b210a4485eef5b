"""Finds which of many credentials a text holds."""

_PREFIX = 6
_SEARCH_COST, _BYTES_PER_COST = 0.5, 200
"""What one search for one spelling costs, in look-ups of a prefix: to begin, and as the text grows."""


class Spellings:
    """Texts to look for. With a token for each row there are many thousands, and looking must not grow with them."""

    def __init__(self) -> None:
        self._meant: dict[bytes, str] = {}
        self._lengths: dict[bytes, frozenset[int]] = {}
        """For each prefix, the lengths of the spellings that begin with it."""

    def add(self, spelling: bytes, meant: str) -> None:
        if len(spelling) >= _PREFIX:
            self._meant[spelling] = meant
            self._lengths[spelling[:_PREFIX]] = self._lengths.get(spelling[:_PREFIX], frozenset()) | {len(spelling)}

    def found_in(self, content: bytes) -> set[str]:
        """What each spelling that occurs was added as meaning."""
        if not self._meant:
            return set()
        if len(self._meant) * (_SEARCH_COST + len(content) / _BYTES_PER_COST) <= len(content):
            # A copy, since other threads may add to it.
            return {meant for spelling, meant in self._meant.copy().items() if spelling in content}
        lengths, known = self._lengths, self._meant
        starts = [at for at in range(len(content)) if content[at : at + _PREFIX] in lengths]
        pieces = (content[at : at + length] for at in starts for length in lengths[content[at : at + _PREFIX]])
        return {known[piece] for piece in pieces if piece in known}
