"""Prepares the flow that `on_failure` names."""

from typing import Any

from temporalio import activity

from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.alerts import alert_id, prepare_alert
from chainstay.engine.runtime import current_runtime
from chainstay.engine.terminated_runs import answers_for_itself
from chainstay.protocol import names
from chainstay.protocol.state import Alert


@activity.defn(name=names.ALERT)
@translates_errors
async def alert(about: Alert) -> dict[str, Any]:
    """Gives its flow, id and launch, or nothing if there is none to start."""
    # A run that fails before its first step has not learnt what kind it is.
    if not about.run and not answers_for_itself(await activity.client().get_workflow_handle(about.id).describe()):
        return {}
    return await prepare_alert(current_runtime.get(), about, alert_id(about))
