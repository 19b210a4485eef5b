"""The order of a flow's steps, and what each reads."""

from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from typing import Any

from chainstay.flow.connection import Connection
from chainstay.flow.model import Flow
from chainstay.flow.step import CallStep, HasSteps, Step
from chainstay.protocol.state import Planned
from chainstay.templates.render import template, texts, uses_data


def needs(flow: Flow) -> dict[str, list[str]]:
    """Each step's unlabelled parents."""
    found: dict[str, list[str]] = {}
    above: list[str] = []
    for step in flow.steps:
        found[step.id] = step.needs if step.needs is not None else [] if step.catches or step.after else above
        if not step.catches:
            above = [step.id]
    return found


def parents(flow: Flow) -> dict[str, list[str]]:
    unlabelled = needs(flow)
    return {step.id: [*unlabelled[step.id], *step.after, *step.catches] for step in flow.steps}


def in_order(flow: Flow) -> list[Step]:
    """Parents first, and otherwise as written. Raises `graphlib.CycleError`."""
    steps = {step.id: step for step in flow.steps}
    edges = parents(flow)
    written = {name: index for index, name in enumerate(steps)}
    rank: dict[str, tuple[int, int]] = {}
    for count, name in enumerate(TopologicalSorter(edges).static_order()):
        rank[name] = (max([written[name], *(rank[parent][0] for parent in edges[name])]), count)
    return [steps[name] for name in sorted(rank, key=rank.__getitem__)]


def upstream(flow: Flow) -> dict[str, set[str]]:
    """For each step, the steps that are sure to have ended before it starts."""
    edges = parents(flow)
    found: dict[str, set[str]] = {}
    for step in in_order(flow):
        found[step.id] = set(edges[step.id]).union(*(found[parent] for parent in edges[step.id]))
    catchers = [step for step in in_order(flow) if step.catches]
    for name, before in found.items():
        for catcher in catchers:
            if catcher.id != name and before.intersection(catcher.catches):
                before.add(catcher.id)
    return found


def templates_of(flow: Flow, step: Step) -> Iterator[Any]:
    """The step's own templates, and those of the flow's connections that it may use."""
    yield from (value for _, value, _ in step.templates())
    for used in step.connections_used():
        if isinstance(used, str):
            yield "{{ input }}"  # The connections file may refer to it.
            yield from (each.address() for name, each in flow.connections.items() if name == used or uses_data(used))
    yield from templates_inside(flow, step)


def templates_inside(flow: Flow, step: Step) -> Iterator[Any]:
    """The templates of the steps that are written inside this one, and of its `output`."""
    if isinstance(step, HasSteps) and step.steps:
        yield step.output
        yield from (value for inner in step.steps for value in templates_of(flow, inner))


def reads(flow: Flow, value: Any) -> list[str]:
    """The stored values that these templates need: `input`, `rows`, `state` and `steps.ID`."""
    found: set[str] = set()
    for _, text in texts(value):
        for name, key in template(text).reads if uses_data(text) else ():
            if name == "steps":
                found.update([f"steps.{key}"] if key else (f"steps.{step.id}" for step in flow.steps))
            elif name in ("input", "rows", "state"):
                found.add(name)
    return sorted(found)


def names_used(flow: Flow) -> set[tuple[str, str | None]]:
    """Each name that any of the flow's templates reads, with the key after it."""
    written = [flow.output, flow.remember, *(list(templates_of(flow, step)) for step in flow.steps)]
    return {read for _, text in texts(written) if uses_data(text) for read in template(text).reads}


def following(flow: Flow, step: str) -> set[str]:
    """A step and all that come after it."""
    edges, found = parents(flow), {step}
    for each in in_order(flow):
        if found.intersection(edges[each.id]):
            found.add(each.id)
    return found


def plan(flow: Flow, declared: Mapping[str, Connection]) -> list[Planned]:
    """All that the workflow needs to know. The rest of the definition stays with the activities."""
    unlabelled = needs(flow)
    expected = {name for step in flow.steps if "outcome_unknown" in step.codes for name in step.catches}
    return [
        Planned(
            id=step.id,
            title=step.name or step.id,
            summary=_summary(step),
            activity=step.activity_name(),
            instant=step.instant,
            repeats=isinstance(step, CallStep) and step.repeat is not None,
            table=step.is_table,
            concurrency=step.concurrency if isinstance(step, CallStep) else 1,
            timeout=step.time_limit() or _connection_timeout(step, declared) or None,
            connect_timeout=_connection_timeout(step, declared),
            attempts=step.retry.attempts,
            needs=unlabelled[step.id],
            after={name: [labels] if isinstance(labels, str) else labels for name, labels in step.after.items()},
            reads=reads(flow, list(templates_of(flow, step))),
            conditional=step.when is not True,
            routes=step.route is not None,
            delay_before=step.delay_before,
            delay_after=step.delay_after,
            continue_on_error=step.continue_on_error,
            catches=step.catches,
            codes=list(step.codes),
            recover=step.recover,
            fail_unknown=step.continue_on_error or step.id in expected,
        )
        for step in in_order(flow)
    ]


def _summary(step: Step) -> str:
    name = f"{step.id} ({step.name})" if step.name and step.name != step.id else step.id
    return f"{name}: {step.target()}" if step.target() else name


def _connection_timeout(step: Step, declared: Mapping[str, Connection]) -> float:
    """A connection that a template names is taken to have the default. Its call asks for more time if it needs it."""
    used = (declared.get(each) if isinstance(each, str) else each for each in step.connections_used())
    return max((each.timeout if each else Connection.model_fields["timeout"].default for each in used), default=0)
