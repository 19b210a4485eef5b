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
            raise root.labelled(*_CREDITS).refuse(
                "MCP (Model Context Protocol) is not supported with Robomotion AI Credits. Turn this off and give "
                "an API Key, a Connection Id or ANTHROPIC_API_KEY."
            )
        model = _fixed(root, "Model")
        if bare(model.text()) in ("custom", "custommodel"):
            model = _fixed(root, "Custom Model")
            model.required()
        prompt, servers = root.labelled("Prompt"), root.labelled("MCP Servers")
        draft.add(
            "mcp_message",
            "mcp_message",
            name=root.labelled("Name").text() or None,
            prompt=_from_message(prompt) or plain(_fixed(root, "Prompt").required()),
            servers=_from_message(servers) or _servers(_fixed(root, "MCP Servers")),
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
    return written["scope"].choice("Custom", "Message") if isinstance(written.value, dict) else None


def _fixed(root: Part, *labels: str) -> Part:
    written = root.labelled(*labels)
    if _scope(written) == "Message":
        raise written.refuse("only Prompt and MCP Servers can come from the message. Write the value here.")
    return written.labelled("name", "value") if _scope(written) else written


def _from_message(written: Part) -> str | None:
    if _scope(written) != "Message":
        return None
    path = re.sub(r"^msg\.", "", written.labelled("name", "value").required())
    return reduce(Code.key, path.split("."), INPUT).template()


def _servers(written: Part) -> Any:
    servers = written.decoded()
    if not servers.items():
        raise written.refuse('MCP Servers is missing or empty. Give an array such as [{"url": ..., "name": ...}].')
    return translated(servers, plain)


def _account(root: Part, draft: Draft) -> str | None:
    key = _fixed(root, "API Key")
    if not key:
        return plain(_fixed(root, "Connection Id").text()) or None
    draft.header["accounts"] = {"claude": {"api_key": plain(key.text())}}
    draft.places["accounts", "claude"] = key.at
    return "claude"
