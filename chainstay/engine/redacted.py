"""Keeps a value that redaction has changed from being sent on as if it were the real one."""

from typing import Any

from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Run
from chainstay.secrets.redaction import holds_mark
from chainstay.secrets.vault import Secrets
from chainstay.storage.blobs import Blobs


class RedactedResults:
    """Data may hold the text `[redacted]` too, so the store records whether a run has ever put it into a result."""

    def __init__(self, blobs: Blobs, run: Run, secrets: Secrets) -> None:
        self._blobs = blobs
        self._key = f"{run.root}/redacted"
        self._secrets = secrets
        self._recorded = False

    async def clean(self, output: Any, content: bytes) -> Any:
        """A result without credentials. `content` is its JSON."""
        if (cleaned := self._secrets.clean(output, content)) is not output:
            await self._record()
        return cleaned

    async def inherit(self, content: bytes) -> None:
        """For a result that another run has stored."""
        if holds_mark(content):
            await self._record()

    async def check(self, sent: bytes) -> None:
        if holds_mark(sent) and (self._recorded or await self._blobs.load_if_there(self._key)):
            raise ChainstayError(
                "blocked",
                "This call would send `[redacted]`, which stands for a credential that an earlier result held. "
                "Write the ${NAME} where it is used, or leave that value out.",
            )

    async def _record(self) -> None:
        if not self._recorded:
            await self._blobs.put(self._key, b"true")
            self._recorded = True
