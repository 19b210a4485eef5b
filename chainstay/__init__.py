"""Durable chains of MCP tool calls and Claude prompts on Temporal. Each name here is imported on first use."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chainstay.api.children import agent as agent
    from chainstay.api.children import mcp_call as mcp_call
    from chainstay.api.functions import node as node
    from chainstay.engine.call import Call as Call
    from chainstay.engine.call import CallContext as CallContext
    from chainstay.engine.call import NodeType as NodeType
    from chainstay.errors import ChainstayError as ChainstayError
    from chainstay.errors import NoAnswerError as NoAnswerError
    from chainstay.errors import NotRunError as NotRunError
    from chainstay.errors import UnprovenError as UnprovenError
    from chainstay.flow.step import CallStep as CallStep
    from chainstay.protocol.decisions import Decision as Decision
    from chainstay.protocol.messages import Options as Options
    from chainstay.protocol.record import Record as Record
    from chainstay.runs.control import Runs as Runs
    from chainstay.runs.handle import RunHandle as RunHandle
    from chainstay.settings import Settings as Settings
    from chainstay.worker import ChainstayPlugin as ChainstayPlugin

_EXPORTS = {
    "engine.call": ("Call", "CallContext", "NodeType"),
    "api.children": ("agent", "mcp_call"),
    "api.functions": ("node",),
    "protocol.decisions": ("Decision",),
    "errors": ("ChainstayError", "NoAnswerError", "NotRunError", "UnprovenError"),
    "protocol.messages": ("Options",),
    "protocol.record": ("Record",),
    "flow.step": ("CallStep",),
    "runs.control": ("Runs",),
    "runs.handle": ("RunHandle",),
    "settings": ("Settings",),
    "worker": ("ChainstayPlugin",),
}


def __dir__() -> list[str]:
    return [name for names in _EXPORTS.values() for name in names]


if not TYPE_CHECKING:  # Or a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        module = next((module for module, names in _EXPORTS.items() if name in names), None)
        if module is None:
            raise AttributeError(f"module 'chainstay' has no attribute {name!r}")
        from temporalio import workflow

        # A workflow's sandbox would load all of Chainstay again for each run. It hooks `__import__`, not importlib.
        with workflow.unsafe.imports_passed_through():
            return getattr(__import__(f"chainstay.{module}", fromlist=[name]), name)
