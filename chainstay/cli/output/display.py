"""A run's progress on standard error, as plain lines. `live.py` adds what a terminal can do."""

import sys
import time

from chainstay.cli.common import printable
from chainstay.cli.output.wording import describe_progress, describe_step
from chainstay.protocol.record import Record, StepRecord
from chainstay.storage.live_output import Line

_TABLE_SECONDS = 5.0
_UNDER_WAY = ("running", "waiting")


class Display:
    def __init__(self) -> None:
        self._statuses: dict[str, str] = {}
        self._notes: set[tuple[str, str]] = set()
        self._progress: dict[str, tuple[float, str]] = {}
        self._streams: set[tuple[str, str]] = set()
        self._speaking: tuple[str, str] | None = None
        self._mid_line = False
        self._held: str | None = None

    def show(self, record: Record, lines: list[Line]) -> None:
        # A step's own words come after the end of the steps before it, and before its own end.
        ends = {line["step"]: count for count, line in enumerate(lines, 1)}
        said = 0
        for name, step in record.steps.items():
            for line in lines[said : ends.get(name, 0)]:
                self._live_line(line)
                said += 1
            self._step(name, step)
        for line in lines[said:]:
            self._live_line(line)
        if record.held and record.held != self._held:
            self.say(f"The run is held, and goes on when this is over: {record.held}", "yellow")
        self._held = record.held

    def say(self, text: str, style: str = "") -> None:
        self._speaking = None
        self.end_line()
        self._write(printable(text) + "\n", style)

    def end_line(self) -> None:
        if self._mid_line:
            self._write("\n")
        self._mid_line = False

    def stop(self) -> None:
        """Leaves the screen to others, until the next `show`."""
        self._speaking = None
        self.end_line()

    def _write(self, text: str, style: str = "") -> None:
        sys.stderr.write(text)
        sys.stderr.flush()

    def _step(self, name: str, step: StepRecord) -> None:
        changed = self._statuses.get(name, "pending") != step.status
        self._statuses[name] = step.status
        if step.status in _UNDER_WAY:
            self._under_way(name, step, changed=changed)
        elif changed and step.status != "pending":
            self._ended(name, step)
        for note in step.notes:
            if (name, note) not in self._notes:
                self._notes.add((name, note))
                self.say(f"{name}: {note}", "yellow")

    def _under_way(self, name: str, step: StepRecord, *, changed: bool) -> None:
        if changed and not self._mid_line:
            self.say(f"{name}: {step.status}")
        if step.progress and (text := describe_progress(step.progress)):
            at, last = self._progress.setdefault(name, (time.monotonic(), ""))
            same_kind = all((word in step.progress) == (word in last) for word in ("paused", "event", "batched"))
            counting = "total" in step.progress and same_kind
            if text != last and not (counting and time.monotonic() - at < _TABLE_SECONDS):
                self._progress[name] = (time.monotonic(), text)
                self.say(f"{name}: {text}")

    def _ended(self, name: str, step: StepRecord) -> None:
        details = describe_step(step)
        self.say(f"{name}: {step.status}{details and f' ({details})'}")

    def _live_line(self, line: Line) -> None:
        step, stream = line["step"], (line["step"], line["stream"])
        if line["kind"] == "log":
            self.say(f"{step}: {line['text']}")
        elif line["kind"] == "start" and stream in self._streams:
            self._streams.remove(stream)
            self.say(f"{step}: the reply starts again; disregard its text so far.", "yellow")
        elif line["kind"] == "text" and line["text"]:
            if self._speaking != stream:
                self.say(f"{step} says:", "dim")
            self._streams.add(stream)
            self._speaking, self._mid_line = stream, not line["text"].endswith("\n")
            self._write(printable(line["text"]))
