"""Progress at a terminal: what has ended scrolls by, and what is under way is redrawn below it."""

import time
from collections import deque
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from chainstay.cli.common import printable
from chainstay.cli.output.display import Display
from chainstay.cli.output.wording import describe_progress, describe_step
from chainstay.protocol.record import Record, StepRecord
from chainstay.storage.live_output import Line
from chainstay.words import duration

_MARKS = {"completed": ("✓", "green"), "failed": ("✗", "red"), "cancelled": ("✗", "yellow"), "skipped": ("-", "dim")}
_RATE_SAMPLES = 100
"""The rate is that of the last ten seconds or so."""


class LiveDisplay(Display):
    def __init__(self) -> None:
        super().__init__()
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live: Live | None = None
        self._spinner = Spinner("dots", style="cyan")
        self._rows: list[tuple[RenderableType, ...]] = []
        self._samples: dict[tuple[str, str], deque[tuple[float, int]]] = {}
        self._unfinished_line = ""
        self._width = 0

    def show(self, record: Record, lines: list[Line]) -> None:
        self._rows = []
        self._width = min(max(map(len, record.steps), default=0), 30)
        super().show(record, lines)
        grid = Table.grid(padding=(0, 1))
        for row in self._rows:
            grid.add_row(*row)
        if self._live is None:
            self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
            self._live.start()
        text = [Text(self._unfinished_line)] if self._unfinished_line else []
        self._live.update(Group(*text, grid), refresh=True)

    def stop(self) -> None:
        super().stop()
        if self._live:
            self._live.update(Group())
            self._live.stop()
        self._live = None

    def _write(self, text: str, style: str = "") -> None:
        whole, newline, self._unfinished_line = (self._unfinished_line + text).rpartition("\n")
        if newline:
            self._console.print(Text(whole, style), soft_wrap=True)

    def _ended(self, name: str, step: StepRecord) -> None:
        mark, style = _MARKS[step.status]
        details = ", ".join(filter(None, [step.status * (step.status != "completed"), describe_step(step)]))
        self._speaking = None
        self.end_line()
        self._console.print(Text.assemble((mark, style), " ", self._label(name), " ", (details, "dim")))

    def _under_way(self, name: str, step: StepRecord, *, changed: bool) -> None:
        progress = step.progress or {}
        if step.status == "waiting":
            self._rows.append((Text("?", "yellow"), self._label(name), Text("waits for a person", "yellow")))
            return
        counts = progress if "total" in progress else progress.get("call", {})
        words = [describe_progress(progress), *(self._pace(name, progress) if "total" in progress else ())]
        details = Table.grid(padding=(0, 1))
        bar = [ProgressBar(counts["total"], counts["done"], width=20)] if counts.get("total") else []
        details.add_row(*bar, Text(printable(", ".join(words)), "yellow" if "paused" in progress else ""))
        self._rows.append((self._spinner, self._label(name), details))

    def _label(self, name: str) -> Text:
        return Text(printable(name).ljust(self._width), "bold")

    def _pace(self, name: str, progress: dict[str, Any]) -> list[str]:
        samples = self._samples.setdefault((name, progress["phase"]), deque(maxlen=_RATE_SAMPLES))
        now, done = time.monotonic(), progress["done"]
        samples.append((now, done))
        then, before = samples[0]
        if done <= before or now - then < 0.5 or "paused" in progress:
            return []
        rate = (done - before) / (now - then)
        return [f"{rate:,.{int(rate < 10)}f}/s", f"{duration((progress['total'] - done) / rate)} left"]
