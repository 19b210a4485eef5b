"""Checks a person's decision, and stores it for the audit."""

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.runtime import current_runtime
from chainstay.errors import ChainstayError
from chainstay.json_values import digest, dumps
from chainstay.protocol import names
from chainstay.protocol.decisions import with_checked_answer
from chainstay.protocol.state import Notice


@activity.defn(name=names.RECORD_DECISION)
@translates_errors
async def record_decision(notice: Notice) -> Notice:
    """Gives it back with its answer converted, or with no decision if the answer does not fit."""
    assert notice.decision
    try:
        notice.decision = with_checked_answer(notice.wait, notice.decision)
    except ChainstayError:
        return notice.model_copy(update={"decision": None})
    key = f"{notice.run.journal}/decisions/{digest(notice.wait.id.encode())}"
    await current_runtime.get().blobs.create(key, dumps(notice))
    return notice
