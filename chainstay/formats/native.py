"""Chainstay's own format. Every problem in a file is reported at once."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from chainstay import limits
from chainstay.errors import suggest
from chainstay.flow.checks import Keys, Problem, check_connections, check_flow
from chainstay.flow.connection import Connections
from chainstay.flow.model import Flow
from chainstay.flow.step import HasSteps, Step
from chainstay.formats.document import Document
from chainstay.nodes import Specs

M = TypeVar("M", bound=BaseModel)


def build_flow(data: Any, name: str, specs: Specs) -> tuple[Flow | None, list[Problem]]:
    """The flow and what is wrong with it. Where there are problems, the flow is only good for finding more."""
    if not isinstance(data, dict) or not isinstance(data.get("steps"), list) or not data["steps"]:
        return None, [Problem(("steps",), "a flow needs `steps`: a list of steps, each with an `id` and a `type`.")]
    if _count(data["steps"]) > limits.STEPS:
        return None, [Problem(("steps",), f"more than the limit of {limits.STEPS:,} steps. Use sub-flows.")]
    problems: list[Problem] = []
    steps = [_step(written, ("steps", index), specs, problems) for index, written in enumerate(data["steps"])]
    fields = {key: value for key, value in data.items() if key not in ("$schema", "origin")}
    flow = _salvage(Flow, {"name": name, **fields, "steps": steps}, (), problems) or Flow(name="flow", steps=steps)
    return flow, [*problems, *check_flow(flow)]


def restore_flow(data: dict[str, Any], specs: Specs) -> Flow:
    """A flow that was checked before it was stored."""
    return Flow.model_validate({**data, "steps": [_restore_step(step, specs) for step in data["steps"]]})


def _restore_step(written: dict[str, Any], specs: Specs) -> Step:
    spec = specs[written["type"]]
    if issubclass(spec, HasSteps) and written.get("steps"):
        written = written | {"steps": [_restore_step(step, specs) for step in written["steps"]]}
    return spec.model_validate(written)


def read_connections(document: Document) -> Connections:
    data = document.data or {}
    if isinstance(data, dict) and "mcpServers" in data:  # A desktop client's file has its other settings beside them.
        data = {key: value for key, value in data.items() if key in ("mcpServers", *Connections.model_fields)}
    problems: list[Problem] = []
    file = _salvage(Connections, data, (), problems) or Connections()
    if problems := [*problems, *check_connections(file)]:
        raise document.refuse(problems)
    return file


def _count(steps: Any) -> int:
    inner = (each.get("steps") for each in steps if isinstance(each, dict))
    return len(steps) + sum(_count(each) for each in inner if isinstance(each, list))


def _step(written: Any, at: Keys, specs: Specs, problems: list[Problem]) -> Step:
    """A broken step keeps its place and id, so that the steps around it can still be checked."""
    kind = written.get("type") if isinstance(written, dict) else None
    step = None
    if not isinstance(written, dict):
        problems.append(Problem(at, "a step is a mapping with an `id` and a `type`."))
    elif not isinstance(kind, str) or kind not in specs:
        cause = "`type` is missing" if kind is None else f"there is no node type {kind!r}"
        problems.append(Problem((*at, "type"), f"{cause}. {suggest(kind, specs, 'types')}"))
    elif issubclass(specs[kind], HasSteps) and isinstance(inner := written.get("steps"), list):
        if at.count("steps") > limits.FLOW_DEPTH:
            problems.append(Problem(at, f"steps are nested more than the limit of {limits.FLOW_DEPTH} deep."))
        else:
            steps = [_step(each, (*at, "steps", index), specs, problems) for index, each in enumerate(inner)]
            step = _salvage(specs[kind], written | {"steps": steps}, at, problems)
    else:
        step = _salvage(specs[kind], written, at, problems)
    name = written.get("id") if isinstance(written, dict) else None
    return step or Step.model_construct(id=name if isinstance(name, str) else f"step_{at[1]}", type="")


def _salvage(model: type[M], data: Any, at: Keys, problems: list[Problem]) -> M | None:
    """The model, without its broken fields if need be."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        problems.extend(_explain(error, model, data, at))
        broken = {detail["loc"][0] for detail in error.errors() if detail["loc"]}
    try:
        return model.model_validate({key: value for key, value in data.items() if key not in broken})
    except (ValidationError, AttributeError):
        return None


def _explain(error: ValidationError, model: type[BaseModel], data: Any, at: Keys) -> Iterator[Problem]:
    """Values are never quoted, since one may be a secret."""
    found: dict[Keys, list[str]] = {}
    for detail in error.errors(include_input=False):
        keys = _written(detail["loc"], data)
        last = detail["loc"][-1] if detail["loc"] else ""
        if detail["type"] == "missing":
            yield Problem((*at, *keys), f"`{last}` is missing. Add it.")
        elif detail["type"] == "extra_forbidden":
            known = _fields_at(model, keys[:-1])
            yield Problem((*at, *keys), f"there is no field {last!r}. {suggest(last, known, 'fields')}")
        elif detail["type"] == "value_error":
            yield Problem((*at, *keys), f"{detail['msg'].removeprefix('Value error, ')}.")
        else:
            found.setdefault(keys, []).append(detail["msg"].removeprefix("Input ").partition(" or instance of")[0])
    inner = [_written(each["loc"], data) for each in error.errors() if not each["type"].endswith("_type")]
    for keys, messages in found.items():
        # The other side of a union fails too, which says nothing once the side that was meant has an error.
        meant = any(other[: len(keys)] == keys for other in inner if other != keys or other not in found)
        if not meant:
            yield Problem((*at, *keys), f"{', or '.join(dict.fromkeys(messages))}. Correct or remove it.")


def _written(location: Keys, data: Any) -> Keys:
    """An error's location without the names that pydantic gives to the sides of a union."""
    keys = []
    for key in location:
        if (isinstance(data, dict) and key in data) or (isinstance(data, list) and isinstance(key, int)):
            keys.append(key)
            data = data[key]
    return tuple(keys)


def _fields_at(model: type[BaseModel], keys: Keys) -> list[str]:
    for key in keys:
        field = model.model_fields.get("connections" if key == "mcpServers" else key)
        model = next(_models(field.annotation), model) if field else model
    return [field.alias or name for name, field in model.model_fields.items() if name != "origin"]


def _models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _models(argument)
