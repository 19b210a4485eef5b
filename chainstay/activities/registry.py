"""The activities that a worker registers: one per node type, and the workflow's own."""

from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from chainstay.activities import finish_run, load_output, rounds
from chainstay.engine import launches
from chainstay.engine.batch import run_batch
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.protocol import messages
from chainstay.protocol.conversation import CLAUDE_TOOL, CLAUDE_TURN
from chainstay.storage.blobs import STORE_ERRORS

Body = Callable[[Runtime, Any], Awaitable[Any]]

_OWN: dict[str, Body] = {
    messages.BEGIN: launches.begin,
    messages.EVALUATE: finish_run.evaluate,
    messages.JUDGE_ROUND: rounds.judge_round,
    messages.GATHER_ROUNDS: rounds.gather_rounds,
    messages.LOG_DECISION: finish_run.log_decision,
    messages.NOTIFY: finish_run.prepare_notification,
    messages.FINISH: finish_run.finish,
    messages.RELEASE: finish_run.release,
    messages.LOAD_OUTPUT: load_output.load_output,
}


def all_activities(runtime: Runtime) -> list[Callable[..., Any]]:
    nodes = dict.fromkeys([*(spec.activity for spec in runtime.specs.values()), CLAUDE_TURN, CLAUDE_TOOL], run_batch)
    return [_define(runtime, name, body) for name, body in (_OWN | nodes).items()]


def _define(runtime: Runtime, name: str, body: Body) -> Callable[..., Any]:
    async def run(message: Any) -> Any:
        try:
            return await body(runtime, message)
        except ChainstayError as error:
            raise ApplicationError(runtime.secrets.redact(error.message), type=error.code, non_retryable=True) from None
        except (*STORE_ERRORS, RPCError):
            raise
        except Exception as error:  # A fault in the code does not pass, so the run should not wait for it to.
            said = runtime.secrets.redact(f"{type(error).__name__}: {error}")
            raise ApplicationError(said, type="internal", non_retryable=activity.info().attempt > 2) from error

    run.__annotations__["message"] = list(get_type_hints(body).values())[1]  # What Temporal decodes the argument as.
    return activity.defn(name=name)(run)
