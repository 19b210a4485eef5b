"""A flow for each node type, as a single step and over a table."""

import json
from typing import NamedTuple

from benchmarks.stage import step
from chainstay.nodes import NODES

MESSAGE = "{{ row.message }}"
"""In a single step, this becomes a text."""


class Work(NamedTuple):
    step: dict
    waits: int = 0
    """How many answers from outside each row needs, one after the other."""
    on_table: dict | None = None
    """What takes the place of `for_each`, for a type that is given a whole table."""
    fails: bool = False


def _call(tool, **fields):
    return step("it", "SERVER", tool, MESSAGE, **fields)


def _mcp(kind, **fields):
    return {"type": kind, "connection": "SERVER", **fields}


_ALL = "{{ chunk | map(attribute='message') | list }}"
_CHUNKS = {"for_each": "{{ rows }}", "rows_per_call": 100, "arguments": {"messages": _ALL}, "select": "result"}
_GROUP = "SELECT message[-1] AS digit, count(*) AS n FROM t GROUP BY digit"
WORK = {
    "mcp_call, a read": Work(_call("echo"), 1),
    "mcp_call, a write": Work(_call("write"), 1),
    "mcp_call, a write with once": Work(_call("write", once=f"{{{{ run.id }}}} {MESSAGE}"), 1),
    "mcp_call, 100 writes a call": Work(_call("write_all", arguments={"messages": ["m"]}), 1, _CHUNKS),
    "discover_tools": Work(_mcp("discover_tools", filter="echo"), 1),
    "mcp_resource": Work(_mcp("mcp_resource", uri=f"echo://{MESSAGE}"), 1),
    "mcp_prompt": Work(_mcp("mcp_prompt", prompt="prompt", arguments={"message": MESSAGE}), 1),
    "mcp_message": Work({"type": "mcp_message", "connections": ["SERVER"], "prompt": MESSAGE}, 3),
    "agent": Work({"type": "agent", "connections": ["SERVER"], "prompt": MESSAGE}, 3),
    "http, a GET": Work({"type": "http", "url": f"PLAIN/{MESSAGE}"}, 1),
    "http, a POST": Work({"type": "http", "method": "POST", "url": f"PLAIN/{MESSAGE}"}, 1),
    "flow, by name": Work({"type": "flow", "flow": "SERVER", "input": {"message": MESSAGE}}, 1),
    "flow, in place": Work({"type": "flow", "steps": [_call("echo", id="inner")]}, 1),
    "set": Work({"type": "set", "values": {"copy": MESSAGE}}),
    "script": Work({"type": "script", "with": {"text": MESSAGE}, "javascript": "return text.length"}),
    "sql": Work(
        {"type": "sql", "query": _GROUP, "tables": {"t": [{"message": "m"}]}}, 0, {"tables": {"t": "{{ rows }}"}}
    ),
    "read_table, one file": Work({"type": "read_table", "path": "one.csv"}, 0, {"path": "rows.csv"}),
    "read_table, a file a row": Work({"type": "read_table", "path": "one.csv"}),
    "write_table": Work({"type": "write_table", "path": "out.xlsx", "rows": [{"a": 1}]}, 0, {"rows": "{{ rows }}"}),
    "wait": Work({"type": "wait", "duration": "1ms"}),
    "wait_for, whose deadline passes": Work({"type": "wait_for", "event": MESSAGE, "deadline": "1ms"}, fails=True),
    "approval": Work({"type": "approval", "message": MESSAGE}),
    "log": Work({"type": "log", "message": MESSAGE}),
    "fail": Work({"type": "fail", "message": MESSAGE}, fails=True),
}
assert {work.step["type"] for work in WORK.values()} == NODES.keys(), "Each node type needs a work."


def inner_flow(server):
    """The sub-flow, which is named after its connection."""
    return {"steps": [step("inner", server, "echo", "{{ input.message }}")]}


def flow_of(work, server, url, concurrency=None):
    """Over a table if `concurrency` is given. A type that has no `for_each` then goes inside a `flow` step."""
    written = work.step | {"id": "it"} | ({"continue_on_error": True} if work.fails else {})
    for_each = {"for_each": "{{ rows }}", "concurrency": concurrency}
    if concurrency and work.on_table:
        written |= work.on_table
    elif concurrency and "for_each" in NODES[written["type"]].model_fields:
        written |= for_each
    elif concurrency:
        written = {"id": "it", "type": "flow", "steps": [written | {"id": "inner"}], **for_each}
    text = json.dumps({"steps": [written], "output": "done"})
    text = text.replace("SERVER", server).replace("PLAIN", url.replace("/mcp", "/plain"))
    return json.loads(text if concurrency else text.replace(MESSAGE, "m"))
