"""The activities that a worker registers."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from temporalio import activity

from chainstay.activities.agent import agent
from chainstay.activities.alert import alert
from chainstay.activities.approval import approval
from chainstay.activities.begin import begin
from chainstay.activities.check_pause import check_pause
from chainstay.activities.claude_tool import claude_tool
from chainstay.activities.claude_turn import claude_turn
from chainstay.activities.close_sessions import close_sessions
from chainstay.activities.discover_tools import discover_tools
from chainstay.activities.evaluate import evaluate
from chainstay.activities.fail import fail
from chainstay.activities.finish_run import finish_run
from chainstay.activities.gather_rounds import gather_rounds
from chainstay.activities.http import http
from chainstay.activities.judge_round import judge_round
from chainstay.activities.keep_event import keep_event
from chainstay.activities.load_output import load_output
from chainstay.activities.log import log
from chainstay.activities.mcp_call import mcp_call
from chainstay.activities.mcp_message_stream import mcp_message_stream
from chainstay.activities.mcp_prompt import mcp_prompt
from chainstay.activities.mcp_resource import mcp_resource
from chainstay.activities.message_batch import message_batch
from chainstay.activities.notify import notify
from chainstay.activities.read_table import read_table
from chainstay.activities.record_decision import record_decision
from chainstay.activities.repeat import repeat
from chainstay.activities.save_overflow import save_overflow
from chainstay.activities.script import script
from chainstay.activities.set_values import set_values
from chainstay.activities.sql import sql
from chainstay.activities.sub_flow import sub_flow
from chainstay.activities.suspend_run import suspend_run
from chainstay.activities.wait import wait
from chainstay.activities.wait_for import wait_for
from chainstay.activities.write_table import write_table
from chainstay.engine.activity_errors import translates_errors
from chainstay.engine.batch import run_batch
from chainstay.engine.call import NodeType, Prepare
from chainstay.nodes import NODES
from chainstay.protocol.batch import Batch, BatchResult

_NODE_TYPES = (
    *(mcp_call, discover_tools, mcp_resource, mcp_prompt, mcp_message_stream, agent, claude_turn, claude_tool),
    *(set_values, script, sql, http, sub_flow, read_table, write_table, wait, wait_for, approval, log, fail),
)
_AROUND_THE_STEPS = (
    *(begin, evaluate, repeat, judge_round, gather_rounds, check_pause, record_decision, notify),
    *(keep_event, alert, save_overflow, suspend_run, close_sessions, finish_run, load_output),
)
PREPARES: dict[str, Prepare] = {each.__name__: sys.modules[each.__module__].prepare for each in (*_NODE_TYPES, repeat)}
"""What each activity hands to the engine, for the steps that run inside another's activity."""


def all_activities(nodes: Sequence[NodeType]) -> list[Callable[..., Any]]:
    """Chainstay's own, and one for each node type that the worker's owner adds."""
    taken = {spec.activity for spec in NODES.values()}
    added = {node.spec.activity: node for node in nodes if node.spec.activity not in taken}
    return [*_NODE_TYPES, message_batch, *_AROUND_THE_STEPS, *map(_custom, added.values())]


def _custom(node: NodeType) -> Callable[..., Any]:
    @activity.defn(name=node.spec.activity)
    @translates_errors
    async def run(batch: Batch) -> BatchResult:
        return await run_batch(batch, node.prepare)

    return run
