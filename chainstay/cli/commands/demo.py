"""`demo` runs the real commands as a user would, and kills one on the way."""

import json
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import click

import chainstay.demo
from chainstay.cli.common import is_configured, load_settings, say
from chainstay.demo import CUSTOMERS, LOST, UNANSWERED
from chainstay.errors import ChainstayError


@click.command()
def demo() -> None:
    """Watch a run survive kill -9. It needs no keys and no set-up."""
    from chainstay.dev_server.embedded import EmbeddedServer

    home = load_settings().private_folder("")
    env = {**os.environ, "CHAINSTAY_HOME": str(home), "DEMO_PYTHON": sys.executable}
    with ExitStack() as stack:
        if not is_configured():
            env["TEMPORAL_ADDRESS"] = stack.enter_context(EmbeddedServer(home, say)).wait().address
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="chainstay-demo-")))
        shutil.copy(Path(chainstay.demo.__file__).with_name("invoices.yaml"), folder)
        (folder / "customers.csv").write_text("".join(f"{row}\n" for row in ["customer", *range(1, CUSTOMERS + 1)]))
        click.echo(json.dumps(_Demo(folder, env, stack).play()))


class _Demo:
    def __init__(self, folder: Path, env: dict[str, str], stack: ExitStack) -> None:
        self._folder = folder
        self._env = env
        self._stack = stack
        self._id = f"demo-{os.urandom(3).hex()}"

    def play(self) -> dict[str, object]:
        _tell(f"This flow sends {CUSTOMERS} customers an invoice each, through a small MCP server that keeps a ledger.")
        worker = self._start("run", "invoices.yaml", "--rows", "customers.csv", "--id", self._id)
        while self._ledger().total() < UNANSWERED[-1] - len(LOST):
            _expect(worker.poll() is None, "the run ended before it could be killed")
            time.sleep(0.05)
        time.sleep(0.6)  # For the progress bar to catch up.
        worker.kill()
        worker.wait()
        if sys.stderr.isatty():
            click.echo("\x1b[?25h", err=True)  # The cursor, which the killed process had hidden.
        _tell(
            f"kill -9. {len(UNANSWERED)} invoices were unanswered: the server has recorded all but {len(LOST)}, and "
            "the worker cannot know which.\nTemporal takes a few seconds to find that the worker is gone."
        )
        _expect(self._start("resume", self._id).wait() == 0, "the run did not complete")
        _expect(len(self._ledger()) == CUSTOMERS, "the ledger lacks an invoice")
        _tell("The step's `confirm` looked each up, and only the missing one was sent again. Nobody was asked.")
        ledger = self._ledger()
        twice = ledger.total() - len(ledger)
        _tell(f"The server's own ledger: {ledger.total()} invoices for {len(ledger)} customers, {twice} sent twice.")
        _expect(twice == 0, "an invoice was sent twice")
        say(f"To see every call: chainstay audit {self._id}")
        return {"run": self._id, "customers": len(ledger), "invoices": ledger.total(), "sent_twice": twice}

    def _start(self, *arguments: str) -> "subprocess.Popen[bytes]":
        click.secho(f"$ chainstay {' '.join(arguments)}", fg="cyan", err=True)
        process = subprocess.Popen(
            [sys.executable, "-m", "chainstay", *arguments],
            cwd=self._folder,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _ledger(self) -> Counter[str]:
        """How many invoices each customer has had."""
        path = self._folder / "ledger.txt"
        return Counter(line.split()[0] for line in path.read_text().splitlines()) if path.exists() else Counter()


def _tell(text: str) -> None:
    click.secho(f"\n{text}", bold=True, err=True)


def _expect(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ChainstayError("failed", f"The demo went wrong: {otherwise}. The lines above show why.")
