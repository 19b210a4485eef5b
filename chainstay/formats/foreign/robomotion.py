"""Robomotion's MCP Message node, keyed by the labels that its documentation gives."""

import re
from functools import reduce
from typing import Any

from chainstay.formats.foreign.code import INPUT, Code
from chainstay.formats.foreign.draft import Draft
from chainstay.formats.foreign.parts import Part, bare
from chainstay.formats.foreign.texts import plain, translated

_CREDITS = ("Use Robomotion AI Credits", "Use AI Credits")
_LABELS = (
    *("Type", "Id", "Name", "Color", "Delay Before (sec)", "Delay After (sec)", "Continue On Error"),
    *("Connection Id", "Prompt", "MCP Servers", "API Key", *_CREDITS, "Model", "Custom Model", "Max Tokens"),
    *("Stream Response", "Timeout (seconds)", "Include Raw Response"),
)


def read(root: Part, draft: Draft) -> None:
    with draft.reading(root, root.labelled("Name").text("MCP Message")):
        root.only(_LABELS)
        if _fixed(root, *_CREDITS).flag():
            root.labelled(*_CREDITS).reject(
                "MCP (Model Context Protocol) is not supported with Robomotion AI Credits. Turn this off and give "
                "an API Key, a Connection Id or ANTHROPIC_API_KEY."
            )
        model = _fixed(root, "Model")
        if bare(model.text()) in ("custom", "custommodel"):
            model = _fixed(root, "Custom Model")
            model.required()
        prompt = root.labelled("Prompt")
        draft.add(
            "mcp_message",
            "mcp_message",
            name=root.labelled("Name").text() or None,
            prompt=_from_message(prompt) or plain(_fixed(root, "Prompt").required()),
            **_servers(root, draft),
            model=plain(model.text()) or None,
            max_tokens=_fixed(root, "Max Tokens").number() or 4096,
            stream=_fixed(root, "Stream Response").flag(default=True),
            include_raw=_fixed(root, "Include Raw Response").flag() or None,
            account=_account(root, draft),
            timeout=_fixed(root, "Timeout").number() or None,
            delay_before=_fixed(root, "Delay Before").number() or None,
            delay_after=_fixed(root, "Delay After").number() or None,
            continue_on_error=_fixed(root, "Continue On Error").flag() or None,
        )


def _scope(written: Part) -> str | None:
    """A property is a plain value, or `{scope, name}`."""
    if not isinstance(written.value, dict):
        return None
    scope = written["scope"].choice("Custom", "Message")
    written.only(("scope", "name", "value"))
    return scope


def _fixed(root: Part, *labels: str) -> Part:
    written = root.labelled(*labels)
    if _scope(written) == "Message":
        written.reject("only Prompt and MCP Servers can come from the message. Write the value here.")
    return written.labelled("name", "value") if _scope(written) else written


def _from_message(written: Part) -> str | None:
    if _scope(written) != "Message":
        return None
    path = re.sub(r"^msg\.", "", written.labelled("name", "value").required())
    return reduce(Code.key, path.split("."), INPUT).template()


def _servers(root: Part, draft: Draft) -> dict[str, Any]:
    """The step's fields that give its servers."""
    if given := _from_message(root.labelled("MCP Servers")):
        return {"servers": given}
    servers = _fixed(root, "MCP Servers").decoded()
    if not servers.items():
        servers.reject('MCP Servers is missing or empty. Give an array such as [{"url": ..., "name": ...}].')
    enabled = [server for server in servers.items() if _tools(server).labelled("enabled").flag(default=True)]
    if all(server["url"].required().lower().startswith("https://") for server in enabled):
        return {"servers": translated(servers, plain)}
    # Anthropic's connector cannot reach these, and the worker would ask before writing to one of `servers`.
    return {"connections": list(dict.fromkeys(_connection(server, draft) for server in enabled))}


def _tools(server: Part) -> Part:
    return server.labelled("tool_configuration")


def _connection(server: Part, draft: Draft) -> str:
    server.only(("type", "url", "name", "authorization_token", "tool_configuration"))
    _tools(server).only(("enabled", "allowed_tools"))
    tools = _tools(server).labelled("allowed_tools").items()
    return draft.connection(
        server["name"].required(),
        server.at,
        url=plain(server["url"].required()),
        token=plain(server.labelled("authorization_token").text()),
        tools=[tool.required() for tool in tools],
    )


def _account(root: Part, draft: Draft) -> str | None:
    key = _fixed(root, "API Key")
    if not key:
        return plain(_fixed(root, "Connection Id").text()) or None
    draft.header["accounts"] = {"claude": {"api_key": plain(key.text())}}
    draft.places["accounts", "claude"] = key.at
    return "claude"
