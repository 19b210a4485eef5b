"""The checks between preparing a call and sending it: a pause, guardrails, a dry run and approval."""

from dataclasses import asdict

from chainstay.connections.policy import Ask
from chainstay.engine import waits
from chainstay.engine.batch_context import BatchContext
from chainstay.engine.call import Call
from chainstay.engine.write_ledger import move
from chainstay.protocol.record import Preview
from chainstay.storage.entries import Entry


class Gate:
    """Holds back those of one batch's calls that may not be sent, or not yet."""

    def __init__(self, shared: BatchContext) -> None:
        self._shared = shared
        self._options = shared.batch.run.options
        self._is_inner = shared.top is not shared and not shared.table
        self.preview = shared.top.inner_preview if self._is_inner else Preview()

    async def holds(self, entry: Entry, call: Call, *, checking: bool) -> bool:
        """True if the call goes no further for now."""
        shared = self._shared
        if call.connection and call.write and not self._options.dry_run:
            await shared.check_pause(call.connection, write=True)
        ask = call.review() if call.review else None
        withheld = self._options.dry_run and (call.write or call.costly or ask is not None)
        if (withheld or (self._options.dry_run and call.audited)) if self._is_inner else checking or not shared.table:
            waits.add_to_preview(self.preview, entry, call.left_out, withheld=withheld, table=shared.many)
        if withheld and not checking:
            move(entry, "skip")
            entry["withheld"] = True
            return True
        return ask is not None and not withheld and self.needs_approval(entry, ask)

    def needs_approval(self, entry: Entry, ask: Ask) -> bool:
        """True if the call has not been approved. Its entry is then marked as waiting for a person."""
        if entry.get("approved") == entry["digest"]:
            return False
        if (by := self._options.approved_by) and not ask.strict:
            entry["decision"] = entry.get("decision") or {"action": "approve", "by": by, "reason": ""}
            return False
        asked = {**asdict(ask), "message": self._shared.secrets.redact(ask.message)}
        waits.park(self._shared.batch, entry, "ask_approval", asked)
        return True
