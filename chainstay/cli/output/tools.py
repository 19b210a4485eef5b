"""What `tools` prints."""

import json
from collections.abc import Iterator
from typing import Any

import click

from chainstay.cli.common import printable, say
from chainstay.cli.output.wording import describe_type
from chainstay.cli.servers import Servers
from chainstay.connections import policy
from chainstay.connections.resolve import ResolvedConnection
from chainstay.flow.connection import Connection
from chainstay.json_schema.schema import Schema
from chainstay.json_values import as_text, dumps, shorten


async def list_tools(servers: Servers, resolved: ResolvedConnection, *, as_json: bool) -> None:
    found = list((await servers.tools(resolved)).values())
    found = servers.secrets.clean(found, dumps(found))
    listed = [tool | _verdict(resolved.spec, tool) for tool in found if policy.is_allowed(resolved.spec, tool["name"])]
    if as_json:
        click.echo(printable(json.dumps(listed, indent=2, ensure_ascii=False)))
    elif listed:
        click.echo(printable("\n\n".join("\n".join(_describe(tool)) for tool in listed)))
    if len(listed) < len(found):
        say(f"The connection's `tools` leaves out {len(found) - len(listed):,} more.")
    elif not found:
        say(f"{resolved.name} has no tools.")


def _verdict(connection: Connection, tool: policy.Tool) -> dict[str, Any]:
    """What the gate would do, as far as that can be told without the arguments."""
    read_only = policy.is_read_only(connection, tool)
    rules = [rule for rule in connection.guardrails if policy.matches(tool["name"], [rule.tool])]
    certain = {rule.action for rule in rules if rule.when is True} | {"allow" if read_only else connection.writes}
    action = next(each for each in ("deny", "ask", "allow") if each in certain)
    return {
        "read_only": read_only,
        "idempotent": policy.is_idempotent(connection, tool),
        "gate": "agent_only" if policy.is_governed(tool) and action != "deny" else action,
        "guarded": any(isinstance(rule.when, str) for rule in rules),
    }


def _describe(tool: dict[str, Any]) -> Iterator[str]:
    gates = {
        "allow": "runs unasked",
        "ask": "needs approval",
        "deny": "denied",
        "agent_only": "governed: only an `agent` step may call it, with approval",
    }
    kind = "read-only" if tool["read_only"] else "idempotent write" if tool["idempotent"] else "write"
    guarded = "; a guardrail looks at its arguments" * tool["guarded"]
    yield f"{_line(tool['name'])}  ({kind}, {gates[tool['gate']]}{guarded})"
    if tool.get("description"):
        yield f"  {_line(tool['description'])}"
    schema = tool.get("inputSchema") or {}
    required, arguments = Schema(schema).required, schema.get("properties")
    for name, about in arguments.items() if isinstance(arguments, dict) else ():
        fields = about if isinstance(about, dict) else {}
        need = "required" if name in required else "optional"
        default = f", default {dumps(fields['default']).decode()}" if "default" in fields else ""
        described = f". {as_text(fields['description'])}" if fields.get("description") else ""
        yield f"    {_line(f'{name}: {describe_type(about)}, {need}{default}{described}')}"


def _line(text: Any) -> str:
    """On one line, so that a description cannot pass for another tool's entry."""
    return shorten(" ".join(as_text(text).split()), 600)
