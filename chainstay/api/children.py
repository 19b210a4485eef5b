"""Calls for a user's own workflow code. Each is a run of one step, as a child workflow."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, NotRequired, TypedDict, cast

from temporalio import workflow
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import ApplicationError, ChildWorkflowError

from chainstay.protocol.names import LOAD_OUTPUT, fitted_id


class ToolOutput(TypedDict):
    result: Any
    content: list[dict[str, Any]]


class AgentOutput(TypedDict):
    text: str
    data: NotRequired[Any]
    events: list[dict[str, Any]]
    tool_calls: list[dict[str, Any]]
    usage: dict[str, int]
    cost_usd: float | None
    model: str
    stop_reason: str


async def mcp_call(
    connection: str,
    tool: str,
    arguments: Mapping[str, Any] | None = None,
    *,
    id: str | None = None,
    task_queue: str | None = None,
) -> ToolOutput:
    """Calls a tool on a named connection, under its policy. A failure is an ApplicationError whose type is the code."""
    given = {"connection": connection, "tool": tool, "arguments": dict(arguments or {})}
    return cast(ToolOutput, await _run("mcp_call", given, id, task_queue))


async def agent(
    prompt: str,
    *,
    connections: Sequence[str] = (),
    system: str | None = None,
    output_schema: Mapping[str, Any] | None = None,
    max_steps: int | None = None,
    model: str | None = None,
    max_tokens: int | None = None,
    account: str | None = None,
    id: str | None = None,
    task_queue: str | None = None,
) -> AgentOutput:
    """Lets Claude use the tools of named connections, each call under their policy. It fails as `mcp_call` does."""
    given = {
        "prompt": prompt,
        "connections": connections or None,
        "system": system,
        "output_schema": output_schema,
        "max_steps": max_steps,
        "model": model,
        "max_tokens": max_tokens,
        "account": account,
    }
    given = {name: value for name, value in given.items() if value is not None}
    return cast(AgentOutput, await _run("agent", given, id, task_queue))


async def _run(kind: str, given: dict[str, Any], run_id: str | None, task_queue: str | None) -> Any:
    # Not joined with "/", which marks a sub-flow: this is a run that `chainstay runs` must list.
    run_id = run_id or fitted_id(workflow.info().workflow_id, f".{kind}-{workflow.uuid4().hex[:12]}")
    try:
        output = await workflow.execute_child_workflow(
            f"chainstay.{kind}",
            given,
            id=run_id,
            task_queue=task_queue,
            id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            # Terminating it, the default, would leave a write in flight unrecorded.
            parent_close_policy=workflow.ParentClosePolicy.REQUEST_CANCEL,
        )
    except ChildWorkflowError as error:
        if isinstance(error.cause, ApplicationError):
            raise error.cause from None
        raise
    if "$value" not in output:
        return output
    return await workflow.execute_activity(
        LOAD_OUTPUT, run_id, task_queue=task_queue, start_to_close_timeout=timedelta(minutes=1)
    )
