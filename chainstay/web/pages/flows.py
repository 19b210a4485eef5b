"""The flows, and the form that starts one."""

import asyncio
import secrets
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from chainstay.clients.tables import read_rows
from chainstay.engine.catalog import Catalog
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.checks import needs_rows
from chainstay.flow.model import Flow
from chainstay.json_values import MISSING, dumps
from chainstay.protocol.messages import Options
from chainstay.runs import webhooks
from chainstay.runs.control import new_run_id
from chainstay.runs.excerpts import excerpt
from chainstay.storage import flow_state
from chainstay.web.bodies import number, read_form, text
from chainstay.web.console import console_of
from chainstay.web.drawing import lay_out
from chainstay.web.fields import Field, fields_for, read_fields
from chainstay.web.responses import address, go_to, page
from chainstay.web.uploads import READING, for_the_form, reading_options, save_upload

_ANY_INPUT = Field("input", "json", "Input", "This flow declares no inputs, so it takes any value.")


@dataclass
class FlowFile:
    name: str
    path: Path
    flow: Flow | None
    """None if the file cannot be read as it is now."""
    problems: list[str]


async def flows(request: Request) -> Response:
    runtime = console_of(request).runs.runtime
    files = await asyncio.to_thread(_files, runtime.catalog)
    return page(request, "flows", files=files, folder=runtime.settings.flows.absolute())


async def flow(request: Request) -> Response:
    file = await _checked(request)
    found, runtime = file.flow, console_of(request).runs.runtime
    state = (await flow_state.read(runtime.blobs, file.name)).values
    return page(
        request,
        "flow",
        file=file,
        graph=found and lay_out(found),
        fields=found and _fields(found),
        takes_rows=found and "rows" in _reads(found) and "rows" not in (found.inputs or {}),
        needs_rows=found and needs_rows(found),
        state=excerpt(state) if state else None,
        hook=(runtime.settings.hooks_url or runtime.settings.console_address) + address(webhooks.PATH, file.name),
        reading=READING,
        nonce=secrets.token_hex(16),
    )


async def start(request: Request) -> Response:
    console, file = console_of(request), await _checked(request)
    if file.problems or file.flow is None:
        raise ChainstayError("invalid_flow", "\n".join(["The flow has problems, so nothing started.", *file.problems]))
    found, notes = file.flow, list[str]()
    async with read_form(request, upload=True) as form:
        with TemporaryDirectory() as folder:
            try:
                upload, fingerprint = await asyncio.to_thread(save_upload, form, Path(folder))
                if upload is None and needs_rows(found) and "rows" not in (found.inputs or {}):
                    raise ChainstayError("invalid_input", "This flow works on a table. Choose its file.")
                reading = reading_options(form)
                rows = read_rows(upload, columns=found.columns, note=notes.append, **reading) if upload else None
                # The same form gives the same id, so that sending it twice starts one run.
                typed = [pair for pair in form.multi_items() if isinstance(pair[1], str)]
                seed = dumps([typed, fingerprint]).decode() if text(form, "nonce") else None
                handle = await console.runs.start(
                    found,
                    _input(found, form),
                    rows=rows,
                    limit=number(form, "limit", 0) or None,
                    id=new_run_id(found.name, seed),
                    task_queue=console.task_queue,
                    options=Options(dry_run=text(form, "do") != "start"),
                )
            except ChainstayError as error:
                raise ChainstayError(error.code, for_the_form(error.message, folder)) from None
    return go_to(request, address("/runs/", handle.id), for_the_form("\n".join(notes), folder))


def _files(catalog: Catalog) -> list[FlowFile]:
    found = []
    for path, loaded in catalog.scan().items():
        name = loaded.good.name if loaded.good else path.stem
        try:
            found.append(FlowFile(name, path, catalog.at(path), []))
        except ChainstayError as error:
            found.append(FlowFile(name, path, None if loaded.error else loaded.good, error.message.splitlines()))
    for name in {each.name for each in found if sum(other.name == each.name for other in found) > 1}:
        twins = [each for each in found if each.name == name]
        for each in twins:
            each.problems.append(f"{' and '.join(twin.path.name for twin in twins)} both define {name!r}. Rename one.")
    return sorted(found, key=lambda each: each.name.casefold())


async def _checked(request: Request) -> FlowFile:
    console, name = console_of(request), request.path_params["flow"]
    files = await asyncio.to_thread(_files, console.runs.runtime.catalog)
    if (file := next((each for each in files if each.name == name), None)) is None:
        raise HTTPException(404, f"There is no flow {name!r} in the console's folder of flows.")
    problems = dict.fromkeys([*file.problems, *await console.check(file.path)])
    file.problems = [line.removeprefix(f"{file.path.parent}/") for line in problems]
    return file


def _reads(found: Flow) -> list[str]:
    written = [value for _, _, step in found.every_step() for _, value, _ in step.templates()]
    return graph.reads(found, [*(each.output for each in found.family()), *written])


def _fields(found: Flow) -> list[Field]:
    if found.inputs is None:
        return [_ANY_INPUT] if "input" in _reads(found) else []
    return fields_for(found.inputs, found.inputs)


def _input(found: Flow, form: FormData) -> Any:
    if found.inputs is not None:
        return read_fields(_fields(found), form)
    return None if (given := _ANY_INPUT.read(form)) is MISSING else given
