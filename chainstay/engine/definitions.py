"""A flow and its sub-flows as a run recorded them. The run goes by these, whatever happens to the files."""

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from cachetools import LRUCache
from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python

from chainstay.engine.catalog import Catalog
from chainstay.errors import ChainstayError
from chainstay.flow import graph
from chainstay.flow.model import Flow, InPlaceFlow, in_place_name
from chainstay.flow.step import CallStep, Step
from chainstay.formats.native import restore_flow
from chainstay.json_values import digest, dumps, loads
from chainstay.nodes import Specs
from chainstay.protocol.messages import Options, Run
from chainstay.protocol.state import Planned
from chainstay.secrets.vault import Secrets
from chainstay.storage.blobs import Blobs
from chainstay.templates.render import may_take_long

Defaults = dict[str, dict[str, Any]]
"""For each class of spec, the default of each field."""
_AROUND_THE_CALL = CallStep.model_fields.keys() - {"type", "select", "fail_when", "repeat"} | {"confirm"}


@dataclass
class RecordedFlow:
    """One flow of a definition, and what a worker has learnt about it."""

    flow: Flow
    flows: dict[str, "RecordedFlow"]
    """Every flow of the definition, this one too."""
    secrets: Secrets
    """The credentials of those flows, and of the connections that they use."""
    plan: list[Planned] | None = None
    quick: set[str] = field(default_factory=set)
    """The steps whose last call here answered at once."""
    heavy: dict[tuple[str, str | None], tuple[bool, list[str]]] = field(default_factory=dict)
    """For each step or part of one, whether its templates loop, and the values that they read."""
    _reads_inside: dict[str, list[str]] = field(default_factory=dict)

    @cached_property
    def steps(self) -> dict[str, Step]:
        return {step.id: step for step in self.flow.steps}

    @cached_property
    def _names_used(self) -> set[tuple[str, str | None]]:
        """Steps written in place see the `state` and the `run` of the flow around them."""
        return set() if isinstance(self.flow, InPlaceFlow) else graph.names_used(self.flow)

    @property
    def has_callback(self) -> bool:
        return ("run", "callback_url") in self._names_used

    @property
    def has_state(self) -> bool:
        return bool(self.flow.remember) or any(name == "state" for name, _ in self._names_used)

    @cached_property
    def output_reads(self) -> list[str] | None:
        """What the flow's `output` needs; None if it has none."""
        return graph.reads(self.flow, self.flow.output) if "output" in self.flow.model_fields_set else None

    @cached_property
    def output_may_take_long(self) -> bool:
        return may_take_long(self.flow.output)

    def reads(self, step: Step) -> list[str]:
        return graph.reads(self.flow, list(graph.templates_of(self.flow, step)))

    def reads_inside(self, step: Step) -> list[str]:
        """What the steps that are written in it read."""
        if step.id not in self._reads_inside:
            self._reads_inside[step.id] = graph.reads(self.flow, list(graph.templates_inside(self.flow, step)))
        return self._reads_inside[step.id]

    def redone(self, options: Options) -> set[str]:
        """The steps that a retry makes afresh, whatever became of them before."""
        if options.redo_from == "*":
            return set(self.steps)
        asked = graph.following(self.flow, options.redo_from) if options.redo_from in self.steps else set()
        return asked | {step.id for step in self.flow.steps if step.reads_files and options.reloaded}

    def rereads(self, step: str, options: Options) -> bool:
        """Whether a retry reads files again somewhere inside the step, whose outcome then may not stand."""
        inner = (one for each in self.inside(self.steps[step]) for one in each.flow.steps)
        return options.reloaded and any(one.reads_files for one in inner)

    def fingerprint(self, step: str, *, call_only: bool = False) -> str:
        """Changes when the step or a flow that it runs is edited. With `call_only`, when its result may change."""
        spec = self.steps[step]
        written = spec.model_dump(mode="json", exclude_unset=True, exclude=_AROUND_THE_CALL if call_only else None)
        named = (each.flow for each in self.inside(spec) if not isinstance(each.flow, InPlaceFlow))
        inner = [flow.model_dump(mode="json", exclude_unset=True, exclude={"origin"}) for flow in named]
        return digest(dumps([written, inner]))

    def inside(self, step: Step) -> list["RecordedFlow"]:
        """The flows that a step runs, at any depth."""
        names = list(dict.fromkeys(_callees(self.flow, step)))
        for name in names:  # It grows meanwhile.
            flow = self.flows[name].flow
            used = (other for each in flow.steps for other in _callees(flow, each))
            names += [other for other in dict.fromkeys(used) if other not in names]
        return [self.flows[name] for name in names]


def _callees(flow: Flow, step: Step) -> list[str]:
    return [*[in_place_name(flow.name, step)] * bool(step.inner_steps()), *step.flows_used()]


def definition_content(flows: dict[str, Flow]) -> bytes:
    """With the defaults of the day, so that a release which changes one does not change the runs under way."""
    kinds = {type(spec) for flow in flows.values() for spec in _specs_in(flow)}
    defaults = {kind.__name__: defaults_of(kind) for kind in sorted(kinds, key=lambda kind: kind.__name__)}
    return dumps(
        {"version": 2, "flows": {name: flow.as_written() for name, flow in flows.items()}, "defaults": defaults}
    )


@cache
def defaults_of(kind: type[BaseModel]) -> dict[str, Any]:
    """A default that is itself a spec is left out, since its own class has its defaults."""
    fields = ((name, each.default) for name, each in kind.model_fields.items() if not each.is_required())
    return {
        name: to_jsonable_python(value, fallback=str)
        for name, value in fields
        if isinstance(value, str | int | float | list | dict | None)
    }


class Definitions:
    """The definitions that one worker has read lately."""

    def __init__(self, blobs: Blobs, specs: Specs, catalog: Catalog, secrets: Secrets) -> None:
        self._blobs = blobs
        self._specs = specs
        self._catalog = catalog
        self._secrets = secrets
        self._recent: LRUCache[str, dict[str, RecordedFlow]] = LRUCache(200)

    async def of(self, run: Run) -> RecordedFlow:
        return (await self.flows(run.definition))[run.flow]

    async def flows(self, key: str) -> dict[str, RecordedFlow]:
        content_hash = key.rpartition("-")[2]
        if (flows := self._recent.get(content_hash)) is None:
            restored = await asyncio.to_thread(self.restore, await self._blobs.load(key))
            flows = self._recent.setdefault(content_hash, restored)
        return flows

    def restore(self, stored: dict[str, Any]) -> dict[str, RecordedFlow]:
        """Reads files, so call it in a thread."""
        flows: dict[str, RecordedFlow] = {}
        secrets = self._secrets.for_flow()
        for name, written in stored["flows"].items():
            flows[name] = RecordedFlow(restore_flow(written, self._specs), flows, secrets)
            _apply_defaults(flows[name].flow, stored.get("defaults") or _first_defaults())
            flows |= {each.name: RecordedFlow(each, flows, secrets) for each in flows[name].flow.family()[1:]}
            self._catalog.current(flows[name].flow)  # Puts the file's written credentials in this worker's vault.
            secrets.learn(written)
            with suppress(ChainstayError):  # The step that needs a broken connections file will say so.
                shared = self._catalog.connections().connections
                used = (each for step in flows[name].flow.steps for each in step.connections_used())
                for each in shared.keys() & {each for each in used if isinstance(each, str)}:
                    secrets.learn({"connection": shared[each].address()})
        return flows


@cache
def _first_defaults() -> Defaults:
    """The defaults of release 0.1.0, whose runs did not record them."""
    return loads(Path(__file__).with_name("format_1_defaults.json").read_bytes())  # type: ignore[no-any-return]


def _apply_defaults(flow: Flow, then: Defaults) -> None:
    """The fields stay unset, since whether a field was written has a meaning of its own."""
    for spec in _specs_in(flow):
        kind, fields = type(spec), vars(spec)
        for name in fields.keys() - spec.model_fields_set:
            if isinstance(fields[name], BaseModel):  # A default that every step shares.
                fields[name] = fields[name].model_copy()
        for name, value in then.get(kind.__name__, {}).items():
            if name not in spec.model_fields_set and defaults_of(kind).get(name, value) != value:
                annotation: Any = kind.model_fields[name].annotation
                fields[name] = TypeAdapter(annotation).validate_python(value)


def _specs_in(value: Any) -> Iterator[BaseModel]:
    if isinstance(value, BaseModel):
        yield value
        value = vars(value)
    for item in list(value.values()) if isinstance(value, dict) else value if isinstance(value, list) else ():
        if isinstance(item, BaseModel | dict | list):
            yield from _specs_in(item)
