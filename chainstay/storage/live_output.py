"""What a run says while it goes: log lines and streamed text. It is kept in the blob store, so it costs no history."""

import asyncio
import math
import os
import time
from typing import Literal, TypedDict

from chainstay.json_values import dumps, loads
from chainstay.secrets.vault import Secrets
from chainstay.storage.blobs import Blobs

_FOLDER_SECONDS = 20
"""Lines are filed by time, so that following a long stream costs no more than following a short one."""
_FULL_LOOK_SECONDS = 5.0


class Line(TypedDict):
    """A log line, or a piece of a streamed reply."""

    kind: Literal["log", "start", "text"]
    """A `start` for a stream that has text already is a reset: that text is withdrawn."""
    step: str
    stream: str
    text: str


class LiveOutput:
    """Collects one step's lines, and stores them a few times a second."""

    def __init__(self, blobs: Blobs, root: str, step: str, secrets: Secrets, *, streams: bool = True) -> None:
        self._blobs = blobs
        self._root = root
        self._step = step
        self._secrets = secrets
        self._streams = streams
        self._lines: list[Line] = []
        self._held: dict[str, str] = {}
        self._flushing = asyncio.Lock()

    def log(self, text: str) -> None:
        self._lines.append(Line(kind="log", step=self._step, stream="", text=self._secrets.redact(text)))

    def start(self, stream: str) -> None:
        if not self._streams:
            return
        self._held[stream] = ""
        self._lines.append(Line(kind="start", step=self._step, stream=stream, text=""))

    def text(self, stream: str, text: str, *, last: bool = False) -> None:
        if not self._streams:
            return
        # A credential may arrive split over two pieces, so a possible start of one waits for the next piece.
        text = self._secrets.redact(self._held.pop(stream, "") + text)
        if not last and (held := self._secrets.unfinished(text)):
            text, self._held[stream] = text[:-held], text[-held:]
        if self._lines and self._lines[-1]["kind"] == "text" and self._lines[-1]["stream"] == stream:
            self._lines[-1]["text"] += text
        elif text:
            self._lines.append(Line(kind="text", step=self._step, stream=stream, text=text))

    async def flush(self) -> None:
        # One at a time, or a reader could see later text before earlier.
        async with self._flushing:
            lines, self._lines = self._lines, []
            if lines:
                now = time.time_ns()
                key = f"{self._root}/feed/{_folder(now / 1e9)}/{now}-{os.urandom(3).hex()}"
                await asyncio.shield(self._blobs.put(key, dumps(lines), sync=False))


class LiveOutputReader:
    """Gives each line once, from the first, whenever it attaches."""

    def __init__(self, blobs: Blobs, root: str) -> None:
        self._blobs = blobs
        self._prefix = f"{root}/feed"
        self._seen: set[str] = set()
        self._looked = -math.inf

    async def read(self, *, last: bool = False) -> list[Line]:
        """Looks everywhere now and then, and the `last` time, since a worker's clock may be far from ours."""
        now = time.time()
        prefixes = [f"{self._prefix}/{_folder(now) + step}" for step in (-1, 0, 1)]
        if last or abs(now - self._looked) > _FULL_LOOK_SECONDS:
            prefixes, self._looked = [self._prefix], now
        # Newest first: a blob that appears meanwhile is then never found without those before it.
        listed = [key for prefix in reversed(prefixes) for key in await self._blobs.keys(prefix)]
        keys = sorted(key for key in listed if key not in self._seen)
        contents = await self._blobs.get_all(keys)
        self._seen.update(keys)
        return [line for content in contents for line in _lines(content)]


def _lines(content: bytes) -> list[Line]:
    """These blobs are not synced, so a power cut may leave one empty. Only what was shown live is lost."""
    try:
        return loads(content)  # type: ignore[no-any-return]
    except ValueError:
        return []


def _folder(seconds: float) -> int:
    return int(seconds // _FOLDER_SECONDS)
