"""A stock Python SDK server over stdio, whose tools ask questions. It notes what they do in `ledger`, in its folder."""

import sys
from pathlib import Path
from typing import Annotated

import mcp_types as types
from mcp.server.mcpserver import Context, Elicit, MCPServer, Resolve
from pydantic import BaseModel

FOLDER = Path(sys.argv[1])
server = MCPServer("asking")


class Answer(BaseModel):
    text: str


def note(line):
    with (FOLDER / "ledger").open("a") as ledger:
        ledger.write(f"{line}\n")


def region() -> Elicit[Answer]:
    return Elicit((FOLDER / "question").read_text(), Answer)


def size(region: Annotated[Answer, Resolve(region)]) -> Elicit[Answer]:
    return Elicit(f"Which size in {region.text}?", Answer)


@server.tool()
def create(region: Annotated[Answer, Resolve(region)]) -> str:
    note(f"create {region.text}")
    return region.text


@server.tool()
def create_sized(region: Annotated[Answer, Resolve(region)], size: Annotated[Answer, Resolve(size)]) -> str:
    note(f"create {region.text} {size.text}")
    return size.text


@server.tool()
def reserve_then_ask(ctx: Context, key: str = "order:where") -> str | types.InputRequiredResult:
    if key not in (ctx.input_responses or {}):
        note("reserve")
        asked = types.ElicitRequestFormParams(message="Which region?", requested_schema=Answer.model_json_schema())
        requests = {key: types.ElicitRequest(params=asked)}
        return types.InputRequiredResult(input_requests=requests, request_state="reserved")
    return ctx.input_responses[key].content["text"]


server.run()
