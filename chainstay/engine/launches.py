"""Stores all that a run starts from: its flows, its input, and the launch, which is the blob that names them."""

import asyncio
from collections.abc import Callable
from typing import Any

from chainstay.engine.definitions import definition_content
from chainstay.engine.runtime import Runtime
from chainstay.errors import ChainstayError
from chainstay.flow.checks import needs_rows
from chainstay.flow.model import Flow
from chainstay.json_schema.schema import Schema
from chainstay.json_values import digest, is_list, kind_of
from chainstay.protocol.messages import Launch, Options, Run
from chainstay.storage.blobs import Blobs, run_folder
from chainstay.storage.launches import save_launch
from chainstay.storage.values import Values


def checked_input(flow: Flow, given: Any, *, has_rows: bool) -> Any:
    """The input with its defaults, converted and validated."""
    if not has_rows and (place := needs_rows(flow)):
        message = f"{place} reads `rows`. Give a table with --rows, or a list as the input `rows`."
        raise ChainstayError("invalid_input", message)
    given = {} if given is None else given
    if flow.inputs is None:
        return given
    if not isinstance(given, dict):
        raise ChainstayError("invalid_input", f"The input of {flow.name} must be an object, not {kind_of(given)}.")
    try:
        converted = Schema(flow.input_schema()).convert(given)
    except ChainstayError as error:
        raise ChainstayError("invalid_input", f"The input of {flow.name} does not fit. {error.message}") from None
    return {name: schema["default"] for name, schema in flow.inputs.items() if "default" in schema} | converted


def split_rows(flow: Flow, given: Any) -> tuple[Any, Any]:
    """The input, and the table that a list named `rows` in it stands for."""
    if isinstance(given, dict) and "rows" not in (flow.inputs or {}) and is_list(given.get("rows")):
        return given if flow.inputs is None else {k: v for k, v in given.items() if k != "rows"}, given["rows"]
    return given, None


async def prepare_launch(
    runtime: Runtime,
    find: Callable[[], Flow],
    run_id: str,
    token: str,
    given: Any,
    rows: Any = None,
    options: Options | None = None,
) -> Launch:
    """Records the flow, its sub-flows and the input. `token` tells this run from any other that has had its id.

    `find` gives the flow. It is called in a thread, since it may read files.
    """
    journal = f"{run_folder(run_id)}/{token}"

    def record() -> tuple[Flow, bytes, Any, Any]:
        flow = find()
        rest, table = split_rows(flow, given) if rows is None else (given, rows)
        return (
            flow,
            definition_content(runtime.catalog.with_sub_flows(flow)),
            checked_input(flow, rest, has_rows=table is not None),
            table,
        )

    flow, content, checked, rows = await asyncio.to_thread(record)
    definition = await save_definition(runtime.blobs, journal, content)
    values = Values(runtime.blobs, journal)
    run = Run(
        id=run_id, flow=flow.name, definition=definition, journal=journal, root=journal, options=options or Options()
    )
    table = None if rows is None else await values.pack(await values.table(rows))
    return Launch(run=run, input=await values.pack(checked), rows=table)


async def save_definition(blobs: Blobs, journal: str, content: bytes) -> str:
    key = f"{journal}/definition-{digest(content)}"
    await blobs.put(key, content)
    return key


async def save_message_launch(
    runtime: Runtime, name: str, run_id: str, token: str, facts: dict[str, Any], *, timeout: float | None = None
) -> dict[str, Any]:
    """For a flow that tells people of another run, and takes those `facts` that it declares. Gives what starts it."""
    flow = await asyncio.to_thread(runtime.catalog.named, name)
    given = {key: value for key, value in facts.items() if flow.inputs is None or key in flow.inputs}
    launch = await prepare_launch(runtime, lambda: flow, run_id, token, given, options=Options(quiet=True, depth=1))
    launch.timeout = timeout
    return {"flow": name, "id": run_id, "launch": await save_launch(runtime.blobs, launch)}
