"""Follows a run until it ends or needs a person, and ends the command accordingly."""

import asyncio
import os
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, aclosing, chdir, suppress

from chainstay.cli import prompts
from chainstay.cli.common import at_terminal, exit_status, say
from chainstay.cli.options import OutputOptions, approver
from chainstay.cli.output.display import Display
from chainstay.cli.output.results import print_json, print_record, write_out
from chainstay.cli.output.wording import command, describe_end, describe_preview, describe_waits
from chainstay.errors import ChainstayError
from chainstay.protocol.decisions import Decision
from chainstay.protocol.record import Wait
from chainstay.runs.control import Runs
from chainstay.runs.handle import RunHandle, View
from chainstay.runs.hosts import Host, is_hosted, served_by
from chainstay.worker import build_worker

WAITING = 3
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_FIXED_BY_AN_EDIT = {
    "invalid_flow",
    "invalid_input",
    "template",
    "invalid_arguments",
    "script_error",
    "sql_error",
    "failed",
}
"""A plain retry has the same flow, so for these it takes a reload."""
_LOGIN_TRY_SECONDS = 2.0
"""A wait for a login is out of sight while the run tries the call again."""


class Follower:
    def __init__(self, runs: Runs, run_id: str, wanted: OutputOptions) -> None:
        self._runs = runs
        self._handle = runs.get(run_id)
        self._wanted = wanted
        self._again = [*(["--out", str(wanted.out)] if wanted.out else []), *["--json"] * wanted.as_json]
        self._display = _open_display()
        self._decided: set[str] = set()
        self._signal = 0

    async def follow(
        self, *, host: Host | None = None, first: Callable[[], Awaitable[object]] | None = None, ask: bool = True
    ) -> int:
        """Gives the exit status. With `host`, a worker runs meanwhile; `first` is called once that is up."""
        loop = asyncio.get_running_loop()
        view = None
        async with AsyncExitStack() as stack:
            for number in _SIGNALS:
                stack.callback(loop.remove_signal_handler, number)
            if host:  # Leaving it lets the calls in flight finish.
                stack.enter_context(chdir(host.folder))
                await stack.enter_async_context(build_worker(self._runs.client, host.task_queue))
            if first:
                await first()
            stack.callback(self._display.stop)
            watching = asyncio.create_task(self._watch(ask=ask))
            for number in _SIGNALS:
                loop.add_signal_handler(number, self._interrupt, number, watching, bool(host))
            with suppress(asyncio.CancelledError):
                view = await watching
        return await self.conclude(view) if view else 128 + self._signal

    async def decide(self, decision: Decision) -> Wait:
        wait = await self._handle.decide(decision)
        if wait.kind != "login":  # It comes back under the same id for as long as nobody has logged in.
            self._decided.add(wait.id)
        return wait

    async def conclude(self, view: View) -> int:
        record, out = view.record, self._wanted.out
        dry = bool(view.run and view.run.options.dry_run)
        for name, step in record.steps.items():
            if step.preview and dry:
                say("\n".join(describe_preview(name, step.preview)))
        if not view.ended:
            say("\n".join([f"Run {record.id} is waiting.", *describe_waits(record, self._again)]))
        else:
            say("\n".join([*describe_end(record), *self._advice(view)]))
        output = await self._handle.output(view)
        written = False
        try:
            if out and dry:
                say(f"A dry run does not write {out}.")
            elif out and view.run and record.status == "completed":
                await write_out(out, output, self._runs.runtime.values(view.run))
                written = True
        except (ChainstayError, OSError):
            say(f"The output is kept: {command('status', record.id, '--out', 'FILE')}")
            raise
        finally:
            if self._wanted.as_json:
                print_record(record, output, brief=written)
            elif record.status == "completed":
                print_json(output, brief=written)
        return exit_status(record.error.code) if record.error else 0 if view.ended else WAITING

    def _advice(self, view: View) -> list[str]:
        record, out = view.record, self._wanted.out
        counts = [step.rows for step in record.steps.values() if step.rows]
        lines = []
        if record.error and any(rows.succeeded for rows in counts):
            export = command("status", record.id, "--out", str(out) if out else "rows.csv")
            lines.append(f"  {export}  # the rows so far")
        codes = {code for rows in counts if rows.failed > rows.rejected for code in rows.errors} | (
            {record.error.code} if record.error else set()
        )
        if record.error and "column" in (record.error.details or ()):  # The message names the option for a new run.
            return lines
        if view.run and record.error and "cap" in (record.error.details or ()):
            return [*lines, f"  {command('retry', record.id, '--reload', *self._again)}  # once `max_cost` allows it"]
        if codes - _FIXED_BY_AN_EDIT and view.run and not view.run.options.dry_run:
            lines.append(f"  {command('retry', record.id, *self._again)}  # redoes only what failed")
        if codes & _FIXED_BY_AN_EDIT and view.run and not view.run.options.dry_run and record.flow != "call":
            lines.append(f"  {command('retry', record.id, '--reload', *self._again)}  # goes on once the file is fixed")
        return lines

    async def _watch(self, *, ask: bool) -> View:
        announced: set[str] = set()
        async with aclosing(self._handle.follow()) as views:
            async for view, lines in views:
                self._display.show(view.record, lines)
                waits = view.record.waiting
                if any(wait.id in self._decided for wait in waits) or await self._approve(waits):
                    continue
                if not view.needs_a_person:
                    continue
                if not at_terminal():
                    break
                if ask:
                    self._display.stop()
                    if not await self._ask(waits[0]):
                        return await self._handle.view()
                elif not announced.issuperset(wait.id for wait in waits):
                    announced.update(wait.id for wait in waits)
                    self._display.say("\n".join(describe_waits(view.record, [])))
        return view

    async def _approve(self, waits: list[Wait]) -> bool:
        given = approvals(waits, self._wanted)
        for decision in given:
            await self._try(decision)
        return bool(given)

    async def _ask(self, wait: Wait) -> bool:
        """False if the person leaves it for later. A wait that is settled elsewhere withdraws its prompt."""
        asking = asyncio.create_task(prompts.ask(self._handle.id, wait))
        gone = asyncio.create_task(_until_gone(self._handle, wait))
        try:
            await asyncio.wait([asking, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            asking.cancel()
            gone.cancel()
        if not asking.done():
            say("\nThat was settled in the meantime.")
        elif decision := asking.result():
            await self._try(decision)
        else:
            return False
        return True

    async def _try(self, decision: Decision) -> None:
        try:
            await self.decide(decision)
        except ChainstayError as error:  # Someone else was quicker.
            self._display.say(error.message)

    def _interrupt(self, number: int, watching: "asyncio.Task[View]", hosted: bool) -> None:
        if self._signal:
            os._exit(128 + number)
        self._signal = number
        watching.cancel()
        self._display.stop()
        if hosted:
            say("\nStopping once the calls in flight have finished. Ctrl-C again quits at once. To carry on:")
        else:
            say("\nThe run goes on. To follow it again:")
        say(f"  {command('resume' if hosted else 'watch', self._handle.id, *self._again)}")


def approvals(waits: list[Wait], wanted: OutputOptions) -> list[Decision]:
    """What `--yes` settles."""
    by = approver(wanted.yes)
    covered = (wait for wait in waits if wait.kind == "approval" and not wait.strict)
    return [Decision(action="approve", id=wait.id, by=by) for wait in covered if by]


async def _until_gone(handle: RunHandle, wait: Wait) -> None:
    patience = _LOGIN_TRY_SECONDS if wait.kind == "login" else 0
    seen = time.monotonic()
    async with aclosing(handle.follow()) as views:
        async for view, _ in views:
            if any(each.id == wait.id for each in view.record.waiting):
                seen = time.monotonic()
            elif time.monotonic() - seen >= patience:
                return


async def warn_if_unserved(runs: Runs, view: View) -> None:
    if view.record.status == "running" and is_hosted(view):
        say(f"If the command that runs it has ended, carry it on: {command('resume', view.record.id)}")
    elif not (view.ended or view.needs_a_person or is_hosted(view) or await runs.is_served(view.task_queue)):
        remedy = f"The run goes on once `{command(served_by(view.task_queue))}` is up."
        say(f"No worker is polling the task queue {view.task_queue}. {remedy}")


async def leave_to_workers(runs: Runs, run_id: str, wanted: OutputOptions, *, wait: bool) -> int:
    """Ends a command that has given the deployed workers something to do."""
    view = await runs.get(run_id).view()
    await warn_if_unserved(runs, view)
    if wait or wanted.out:
        return await Follower(runs, run_id, wanted).follow()
    if wanted.as_json:
        print_record(view.record, await runs.get(run_id).output(view))
    return 0


def _open_display() -> Display:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        return Display()
    from chainstay.cli.output.live import LiveDisplay  # Its library is slow to import.

    return LiveDisplay()
