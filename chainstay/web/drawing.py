"""Lays out a flow's graph and a run's timeline. The templates draw them as SVG."""

import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from chainstay.flow import graph
from chainstay.flow.model import Flow
from chainstay.flow.step import Step
from chainstay.protocol.record import Record, StepRecord
from chainstay.runs.calls import Attempt

WIDTH, HEIGHT = 196, 72
_ACROSS, _DOWN, _MARGIN = 48, 24, 14
_LABEL_ROOM = 40


class Node(NamedTuple):
    step: Step
    x: int
    y: int
    table: bool


class Edge(NamedTuple):
    path: str
    label: str
    x: int
    y: int
    on_failure: bool


@dataclass
class Graph:
    nodes: list[Node]
    edges: list[Edge]
    width: int
    height: int


class Bar(NamedTuple):
    """In percent of the run's time."""

    start: float
    width: float
    state: str
    title: str = ""


def lay_out(flow: Flow) -> Graph:
    """From left to right: a step stands one column after its last parent, and level with its first if there is room."""
    parents, needs = graph.parents(flow), graph.needs(flow)
    across = _ACROSS + _LABEL_ROOM * any(step.after or step.catches for step in flow.steps)
    lines: dict[str, int] = {}
    free: dict[int, int] = defaultdict(int)
    nodes: dict[str, Node] = {}
    columns: dict[str, int] = {}
    ordered = graph.in_order(flow)
    for step in ordered:
        columns[step.id] = max((columns[name] + 1 for name in parents[step.id]), default=0)
    for step in sorted(ordered, key=lambda step: (columns[step.id], bool(step.catches))):
        column = columns[step.id]
        line = max(free[column], min((lines[name] for name in parents[step.id]), default=0) + bool(step.catches))
        lines[step.id], free[column] = line, line + 1
        x, y = _MARGIN + column * (WIDTH + across), _MARGIN + line * (HEIGHT + _DOWN)
        nodes[step.id] = Node(step, x, y, step.is_table)
    edges = []
    for step in flow.steps:
        labelled = {name: each if isinstance(each, str) else ", ".join(each) for name, each in step.after.items()}
        labels = dict.fromkeys(needs[step.id], "") | labelled | dict.fromkeys(step.catches, "on failure")
        edges += [_edge(nodes[name], nodes[step.id], across, labels[name]) for name in labels]
    right, bottom = max(node.x for node in nodes.values()), max(node.y for node in nodes.values())
    return Graph(list(nodes.values()), edges, right + WIDTH + _MARGIN, bottom + HEIGHT + _MARGIN)


def _edge(parent: Node, child: Node, across: int, label: str) -> Edge:
    x, y, end_x, end_y = parent.x + WIDTH, parent.y + HEIGHT // 2, child.x, child.y + HEIGHT // 2
    path, half = f"M{x} {y}", across // 2
    if end_x - x > across:  # It passes the columns between them in the gap under its own line.
        gap = parent.y + HEIGHT + _DOWN // 2
        path += f"C{x + half} {y} {x + half} {gap} {x + across} {gap}H{end_x - across}"
        y = gap
    path += f"C{end_x - half} {y} {end_x - half} {end_y} {end_x - 3} {end_y}"
    return Edge(path, label, end_x - half, (y + end_y) // 2 - 6, parent.step.id in child.step.catches)


class Timeline:
    """Places steps and attempts between a run's start and its end, or now."""

    def __init__(self, record: Record) -> None:
        self._start = datetime.fromisoformat(record.started_at).timestamp()
        self._end = datetime.fromisoformat(record.ended_at).timestamp() if record.ended_at else time.time()
        self.seconds = max(self._end - self._start, 0.001)

    def took(self, step: StepRecord) -> float | None:
        """A step that was under way when its run was ended from outside has recorded no time."""
        unfinished = step.status in ("running", "waiting") or (step.status == "cancelled" and not step.seconds)
        return None if step.started is None else max(self._end - step.started, 0) if unfinished else step.seconds

    def bars(self, step: StepRecord, attempts: list[Attempt]) -> list[Bar]:
        if step.started is None:
            return []
        whole = self._bar(step.started, self.took(step) or 0, step.status)
        tries = [
            self._bar(
                each.at, each.seconds, "failed" if each.code else step.status, f"Attempt {each.number} {each.code}"
            )
            for each in attempts
            if each.at
        ]
        return [whole._replace(state="between"), *tries] if tries else [whole]

    def _bar(self, at: float, seconds: float, state: str, title: str = "") -> Bar:
        width = min(max(100 * seconds / self.seconds, 0.6), 100)
        start = min(max(100 * (at - self._start) / self.seconds, 0), 100 - width)
        return Bar(round(start, 2), round(width, 2), state, title.strip())
