"""Encryption at rest, for blobs and for Temporal's payloads."""

import os
from hashlib import sha256

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from chainstay.errors import ChainstayError

SEALED = b"\0chainstay1"
_SHORTEST_KEY = 32


class Cipher:
    """AES-256-GCM. With no key nothing is encrypted; what was stored in the clear always opens."""

    def __init__(self, keys: str | None) -> None:
        texts = [key.strip() for key in keys.split(",")] if keys else []
        if any(len(key) < _SHORTEST_KEY for key in texts):
            raise ChainstayError(
                "invalid_input",
                f"Each key in CHAINSTAY_ENCRYPTION_KEY needs at least {_SHORTEST_KEY} random characters. "
                "Make one with `openssl rand -base64 32`.",
            )
        self._keys = [AESGCM(sha256(key.encode()).digest()) for key in texts]
        self.fingerprint = sha256(b"fingerprint:" + texts[0].encode()).hexdigest()[:16] if texts else "plain"
        """Names the key that encrypts, without giving it away."""

    def __bool__(self) -> bool:
        return bool(self._keys)

    def seal(self, content: bytes) -> bytes:
        if not self._keys:
            return content
        nonce = os.urandom(12)
        return SEALED + nonce + self._keys[0].encrypt(nonce, content, None)

    def open(self, content: bytes) -> bytes:
        if not content.startswith(SEALED):
            return content
        start = len(SEALED) + 12
        if len(content) < start + 16:  # Cut short, which whoever parses it reports.
            return b""
        for key in self._keys:
            try:
                return key.decrypt(content[len(SEALED) : start], content[start:], None)
            except InvalidTag:
                continue
        raise LockedError("This run's data is encrypted. Add the key it was written with to CHAINSTAY_ENCRYPTION_KEY.")


class LockedError(OSError):
    """The fault is this process's, not the run's, so the work is left for a worker that has the key."""
