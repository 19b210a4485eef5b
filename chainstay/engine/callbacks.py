"""`run.callback_url`. Its token is the run's journal, signed for this purpose alone, so it can only deliver events."""

from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.protocol.messages import Run
from chainstay.storage import signing
from chainstay.storage.blobs import Blobs

PATH = "/callbacks/"
_PURPOSE = "callback"


async def callback_url(runtime: Runtime, run: Run) -> str:
    settings = runtime.settings
    # Only for a run on someone's own machine is `chainstay ui` a fair guess. A wrong address would lose the callback.
    if not (settings.hooks_url or settings.web_url or run.options.host):
        raise ChainstayError(
            "invalid_flow",
            f"The flow {run.flow} uses `run.callback_url`, and this worker does not know its address. Start it with "
            "--web or --hooks, or set CHAINSTAY_WEB_URL to where another serves it.",
        )
    token = await signing.sign(runtime.blobs, _PURPOSE, run.journal)
    return f"{settings.hooks_url or settings.console_address}{PATH}{token}"


async def journal_of(blobs: Blobs, token: str) -> str | None:
    """None unless the token is genuine."""
    return await signing.verify(blobs, _PURPOSE, token)  # type: ignore[no-any-return]
