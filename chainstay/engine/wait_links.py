"""The link that `notify` is given: it opens one wait in the console, with no account, until it expires."""

import math
import time
from typing import NamedTuple

from chainstay.engine.runtime import Runtime
from chainstay.protocol.record import Wait
from chainstay.secrets.wait_links import PREFIX
from chainstay.storage import signing
from chainstay.storage.blobs import Blobs

PATH = "/wait/"
_PURPOSE = "wait"
_LIFETIME = 7 * 86_400
"""In seconds, for a wait that has no deadline."""


class Link(NamedTuple):
    """What a link's token says."""

    run: str
    """The outermost run, which takes the decision."""
    inside: str
    """The sub-flow that waits, if it is not the run itself."""
    wait: str
    expires: int


async def make_link(runtime: Runtime, run_id: str, wait: Wait) -> str:
    expires = math.ceil(time.time() + (wait.deadline or _LIFETIME))
    link = Link(run_id, "" if wait.run == run_id else wait.run, wait.id, expires)
    return f"{runtime.settings.console_address}{PATH}{PREFIX}{await signing.sign(runtime.blobs, _PURPOSE, link)}"


async def read_link(blobs: Blobs, token: str) -> Link | None:
    """What a link's token says, or None if it is not genuine. The caller checks whether it has expired."""
    content = token.startswith(PREFIX) and await signing.verify(blobs, _PURPOSE, token.removeprefix(PREFIX))
    return Link(*content) if content else None
