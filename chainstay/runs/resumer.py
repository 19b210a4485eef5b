"""Gives a worker to runs that `chainstay run` began, for a process that cannot take on each one's folder and `.env`."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL

from chainstay.errors import ChainstayError
from chainstay.json_values import digest
from chainstay.runs.control import Runs
from chainstay.runs.handle import View
from chainstay.runs.hosts import host_of, is_hosted

log = logging.getLogger(__name__)
_WAITING = 3
"""The exit status of a command whose run waits for a person."""


class Resumer:
    """Runs `chainstay resume` for each, until it ends or waits.

    A note in the home names each such run meanwhile, so that after a restart it is carried on unasked.
    """

    def __init__(self, runs: Runs, environment: Mapping[str, str]) -> None:
        self._runs = runs
        self._environment = environment
        self._notes = runs.runtime.settings.private_folder("resuming")
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._processes: set[asyncio.subprocess.Process] = set()
        self._wanted: set[str] = set()
        self._closing = False

    def is_resuming(self, run_id: str) -> bool:
        return run_id in self._tasks

    async def take_up(self) -> None:
        """Carries on what an earlier process left."""
        for note in self._notes.iterdir():
            try:
                view = await self._runs.get(note.read_text()).view()
                if view.ended or not is_hosted(view):
                    note.unlink()
                else:
                    self._resume(view.record.id, host_of(view).folder)
            except ChainstayError:  # The run is another Temporal's, or its folder is away.
                continue

    @asynccontextmanager
    async def carrying_on(self, view: View) -> AsyncIterator[None]:
        """Surrounds the change that lets the run go on. If that raises, no worker is started."""
        run_id, folder = view.record.id, host_of(view).folder
        self._note(run_id).write_text(run_id)
        try:
            yield
        except Exception:
            if not self.is_resuming(run_id):
                self._note(run_id).unlink(missing_ok=True)
            raise
        self._resume(run_id, folder)

    async def close(self) -> None:
        """Each finishes its calls in flight first."""
        self._closing = True
        for process in self._processes:
            with suppress(ProcessLookupError):
                process.terminate()
        await asyncio.gather(*self._tasks.values())

    def _note(self, run_id: str) -> Path:
        return self._notes / digest(run_id.encode())

    def _resume(self, run_id: str, folder: str) -> None:
        self._note(run_id).write_text(run_id)
        self._wanted.add(run_id)
        if run_id not in self._tasks:
            self._tasks[run_id] = asyncio.create_task(self._keep_resuming(run_id, folder))

    async def _keep_resuming(self, run_id: str, folder: str) -> None:
        """A command that was on its way out has missed the latest decision, so another follows it."""
        try:
            while run_id in self._wanted and not self._closing:
                self._wanted.remove(run_id)
                await self._run_command(run_id, folder)
            if not self._closing:
                self._note(run_id).unlink(missing_ok=True)
        finally:
            del self._tasks[run_id]

    async def _run_command(self, run_id: str, folder: str) -> None:
        # In a session of its own, or a Ctrl-C would reach it twice, which quits in the middle of a write.
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "chainstay", "resume", "--", run_id),
            cwd=folder,
            env=self._environment,
            stdin=DEVNULL,
            stdout=DEVNULL,
            stderr=DEVNULL,
            start_new_session=True,
        )
        self._processes.add(process)
        status = await process.wait()
        self._processes.remove(process)
        if status not in (0, _WAITING) and not self._closing:
            log.warning("Run %s did not complete. `chainstay resume` with its id says why.", run_id)
