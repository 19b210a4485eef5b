"""Signed tokens, such as the one in a link. The key is made once, in the blob store that workers and consoles share."""

import hmac
import os
from base64 import urlsafe_b64decode, urlsafe_b64encode
from contextlib import suppress
from typing import Any

from cachetools import TTLCache

from chainstay.json_values import dumps, loads
from chainstay.storage.blobs import Blobs
from chainstay.storage.cipher import Cipher, LockedError

FOLDER = "signing"
_KEY_BYTES = 32
_keys: TTLCache[tuple[str, str], bytes] = TTLCache(64, ttl=60)
"""Kept briefly, so that a table signs without a read for each row, and a key that is deleted soon stops signing."""


async def sign(blobs: Blobs, purpose: str, content: Any) -> str:
    """A token for a URL's path. Whoever holds it can read `content`, which is JSON, but cannot change it."""
    return seal(await _own_key(blobs), purpose, content)


async def verify(blobs: Blobs, purpose: str, token: str) -> Any:
    """What was signed for this purpose, or None."""
    # There is one for each encryption key that has been first. One that was stored in the clear is no secret.
    for name in await blobs.names(FOLDER):
        if blobs.cipher and name == Cipher(None).fingerprint:
            continue
        with suppress(LockedError):
            if (content := unseal(await blobs.load(f"{FOLDER}/{name}", _key), purpose, token)) is not None:
                return content
    return None


def seal(key: bytes, purpose: str, content: Any) -> str:
    """As `sign`, with a key of the caller's."""
    text = urlsafe_b64encode(dumps(content)).decode().rstrip("=")
    return f"{text}.{_signature(key, purpose, text)}"


def unseal(key: bytes, purpose: str, token: str) -> Any:
    """As `verify`, with a key of the caller's."""
    text, _, signature = token.partition(".")
    if not (token.isascii() and hmac.compare_digest(signature, _signature(key, purpose, text))):
        return None
    return loads(urlsafe_b64decode(f"{text}=="))


def _signature(key: bytes, purpose: str, text: str) -> str:
    # In hexadecimal, since chat programs leave a closing `-` or `_` out of a link.
    return hmac.digest(key, dumps([purpose, text]), "sha256").hex()[:32]


async def _own_key(blobs: Blobs) -> bytes:
    place = (blobs.location, blobs.cipher.fingerprint)
    if (key := _keys.get(place)) is None:
        name = f"{FOLDER}/{blobs.cipher.fingerprint}"
        if not await blobs.exists(name):
            await blobs.create(name, os.urandom(_KEY_BYTES))
        key = _keys[place] = await blobs.load(name, _key)
    return key


def _key(content: bytes) -> bytes:
    if len(content) != _KEY_BYTES:  # Anyone could sign with a key that has been emptied.
        raise ValueError
    return content
