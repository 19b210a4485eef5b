"""What can be found wrong with a flow whose fields all have the right shape."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from graphlib import CycleError
from typing import Any, NamedTuple

from chainstay.errors import ChainstayError, suggest
from chainstay.flow import graph
from chainstay.flow.connection import Connections
from chainstay.flow.model import Flow
from chainstay.flow.model import Keys as Keys
from chainstay.flow.webhook import REQUEST_NAMES, Webhook, is_credential_header
from chainstay.secrets.finding import is_secret_name
from chainstay.templates.render import template, texts, uses_data
from chainstay.templates.sandbox import VARIABLE

_EVERYWHERE = ("input", "rows", "steps", "run", "state")
_OPTIONAL_ROWS = re.compile(r"\|\s*(?:default|d)\b|\bis (?:not )?(?:un)?defined|\bif\b")


class Problem(NamedTuple):
    """`at` is the keys that lead to the place in the file."""

    at: Keys
    message: str


def check_flow(flow: Flow) -> Iterator[Problem]:
    ids = [step.id for step in flow.steps]
    yield from _check_steps(flow, (), _EVERYWHERE, flow, set())
    yield from _check_templates(flow.remember, ("remember",), _EVERYWHERE, flow, ids)
    yield from check_connections(flow, flow)
    if flow.webhook:
        yield from _check_webhook(flow.webhook)
        yield from _check_webhook_input(flow, flow.webhook.input)


def _check_steps(flow: Flow, at: Keys, names: tuple[str, ...], known: Flow, ended: set[str]) -> Iterator[Problem]:
    """`known` has the flow's steps and those around it, of which `ended` have ended."""
    ids = [step.id for step in flow.steps]
    edges = list(_check_edges(flow, ids))
    yield from (Problem((*at, *keys), message) for keys, message in edges)
    upstream = None if edges else graph.upstream(flow)
    for index, step in enumerate(flow.steps):
        here, before = (*at, "steps", index), ended.union(upstream[step.id] if upstream else ids)
        around = (*names, *(["error"] if step.catches else []))
        for field, value, own in step.templates():
            yield from _check_templates(value, (*here, field), (*around, *own), known, before)
        if step.inner_steps():
            outer = {each.id for each in known.steps}
            for number, inner in enumerate(step.inner_steps()):
                if inner.id in outer:
                    message = f"a step around it has the id {inner.id!r} too. Give each its own."
                    yield Problem((*here, "steps", number, "id"), message)
            both = known.model_copy(update={"steps": [*step.inner_steps(), *known.steps]})
            yield from _check_steps(flow.inside(step), here, (*around, *step.call_names()), both, before)
    yield from _check_templates(flow.output, (*at, "output"), names, known, ended.union(ids))


def check_connections(file: Connections, flow: Flow | None = None) -> Iterator[Problem]:
    steps = [step for _, _, step in flow.every_step()] if flow else []
    ids, flow = [step.id for step in steps], flow and flow.model_copy(update={"steps": steps})
    for name, connection in file.connections.items():
        at = ("connections", name)
        yield from _check_templates(connection.address(), at, (*_EVERYWHERE, "row", "error", "previous"), flow, ids)
        yield from _check_templates(connection.fail_when, (*at, "fail_when"), ("result", "text"))
        for index, rule in enumerate(connection.guardrails):
            yield from _check_templates(rule.when, (*at, "guardrails", index, "when"), ("arguments", "annotations"))


def needs_rows(flow: Flow) -> str | None:
    """The first place that cannot do without the run's table. One behind a condition or a `default` may."""
    for place, value in (
        dict(_always_rendered(flow)) | {f"The output of {flow.name}": [flow.output, flow.remember]}
    ).items():
        for _, text in texts(value):
            if "rows" in graph.reads(flow, text) and not _OPTIONAL_ROWS.search(text):
                return place
    return None


def _always_rendered(flow: Flow) -> Iterator[tuple[str, Any]]:
    for step in flow.steps:
        if step.when is True and not (step.after or step.catches):
            yield flow.place(step.id), [value for _, value, _ in step.templates()]
            yield from _always_rendered(flow.inside(step)) if step.inner_steps() else ()


def _check_edges(flow: Flow, ids: list[str]) -> Iterator[Problem]:
    counts = Counter(ids)
    sound = True
    for index, step in enumerate(flow.steps):
        if counts[step.id] > 1 and ids.index(step.id) != index:
            sound = False
            yield Problem(("steps", index, "id"), f"the id {step.id!r} is used twice. Give each step its own.")
        for field in ("needs", "after", "catches"):
            for name in getattr(step, field) or ():
                if name not in counts:
                    sound = False
                    yield Problem(("steps", index, field), f"there is no step {name!r}. {suggest(name, ids, 'steps')}")
    try:
        if sound:
            graph.in_order(flow)
    except CycleError as error:
        cycle = error.args[1]
        yield Problem(
            ("steps", ids.index(cycle[0])),
            f"steps wait for each other in a cycle: {' → '.join(cycle)}. A step without `needs` waits for the one "
            "above it; use `repeat` for a loop.",
        )


def _check_webhook(webhook: Webhook) -> Iterator[Problem]:
    own = {name for name, _ in VARIABLE.findall(webhook.secret or "")}
    for field, value in webhook.templates():
        problems = list(_check_templates(value, ("webhook", field), REQUEST_NAMES))
        yield from problems
        for at, text in texts(value, ("webhook", field)) if not problems else ():
            for read in template(text).paths if uses_data(text) else ():
                if read[0] == "headers" and read[1:] and is_credential_header(read[1]):
                    yield Problem(at, f"the header {read[1]!r} carries credentials, so templates do not see it.")
                elif field == "key" and webhook.is_replayable(read):
                    cause = f"`verify: {webhook.verify}` does not cover `{read[0]}`, so a replay could change this key"
                    yield Problem(at, f"{cause} and start a second run. Take it from `body`, or remove it.")
            for name, _ in VARIABLE.findall(text) if field == "input" else ():
                if name in own or is_secret_name(name):
                    yield Problem(at, f"an input is stored, and ${{{name}}} is a credential. Write it in the step.")


def _check_webhook_input(flow: Flow, given: Any) -> Iterator[Problem]:
    if flow.inputs is not None and isinstance(given, dict):
        for name in given.keys() - flow.inputs.keys() - {"rows"}:
            known = suggest(name, flow.inputs, "inputs")
            yield Problem(("webhook", "input", name), f"there is no input {name!r}. {known}")
        for name in set(flow.input_schema()["required"]) - given.keys():
            yield Problem(("webhook", "input"), f"the input {name!r} is missing. Add it, or give it a default.")


def _check_templates(
    value: Any, at: Keys, names: Collection[str], flow: Flow | None = None, before: Collection[str] = ()
) -> Iterator[Problem]:
    for path, text in texts(value, at):
        try:
            reads = template(text).paths if uses_data(text) else frozenset()
        except ChainstayError as error:
            yield Problem(path, error.message)
            continue
        messages = dict.fromkeys(_check_read(read, names, flow, before) for read in sorted(reads))
        yield from (Problem(path, message) for message in messages if message)


def _check_read(read: tuple[str, ...], names: Collection[str], flow: Flow | None, before: Collection[str]) -> str:
    name = read[0]
    if name not in names:
        if name == "row" and "chunk" in names:
            return "under `rows_per_call` a call is for several rows, and sees their list as `chunk` in place of `row`."
        needs = {"row": "for_each", "chunk": "rows_per_call", "previous": "repeat", "error": "catches"}.get(name)
        remedy = f"It is seen by the calls of a step with `{needs}`." if needs else suggest(name, names, "names")
        return f"there is nothing named {name!r} here. {remedy}"
    if flow is None or len(read) < 2:
        return ""
    key = read[1]
    if name == "input" and flow.inputs is not None and key not in flow.inputs and "input" not in _shadowed(names):
        return f"there is no input {key!r}. {suggest(key, flow.inputs, 'inputs')}"
    if name == "state" and flow.remember and key not in flow.remember:
        return f"the flow's `remember` has no {key!r}. {suggest(key, flow.remember, 'names')}"
    if name == "steps" and key not in before:
        ids = [step.id for step in flow.steps]
        if key in ids:
            return f"step {key!r} has not ended when this step starts. Move it above this one, or add it to `needs`."
        return f"there is no step {key!r}. {suggest(key, ids, 'steps')}"
    return _check_output(flow, key, read[2]) if name == "steps" and len(read) > 2 else ""


def _check_output(flow: Flow, name: str, key: str) -> str:
    step = next(step for step in flow.steps if step.id == name)
    keys = step.output_keys()
    if keys is None or key in (*keys, "error") or any(each.recover and name in each.catches for each in flow.steps):
        return ""
    return f"the output of step {name!r} has no {key!r}. {suggest(key, keys, 'keys')}"


def _shadowed(names: Collection[str]) -> list[str]:
    """Names that a field gives a meaning of its own, as an agent's tool does with `input`."""
    return list(names)[len(_EVERYWHERE) :]
