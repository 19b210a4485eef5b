"""The entry point. A command's module is imported only when it is used."""

import gc
import sys
from importlib import import_module

import click

from chainstay.cli.common import exit_status, say
from chainstay.flow.errors import ChainstayError

# Command: the module in this package that defines it, as a function of the same name.
COMMANDS = {
    "demo": "demo",
    "run": "running",
    "start": "running",
    "worker": "worker",
    "check": "files",
    "graph": "files",
    "convert": "convert",
    "schema": "files",
    "tools": "exploring",
    "call": "exploring",
    "login": "exploring",
    "runs": "looking",
    "status": "looking",
    "watch": "looking",
    "audit": "looking",
    "ui": "looking",
    "resume": "settling",
    "retry": "settling",
    "cancel": "settling",
    "approve": "settling",
    "deny": "settling",
    "answer": "settling",
    "resolve": "settling",
    "pause": "pausing",
    "unpause": "pausing",
    "schedule": "schedule",
    "serve": "serve",
    "prune": "prune",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = COMMANDS.get(cmd_name)
        return getattr(import_module(f"chainstay.cli.{module}"), cmd_name) if module else None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="chainstay")
def chainstay() -> None:
    """Run chains of MCP tool calls and Claude prompts, durably."""


def main(arguments: list[str] | None = None) -> None:
    try:
        chainstay(arguments, prog_name="chainstay")
    except ChainstayError as error:
        say(error.message)
        sys.exit(exit_status(error.code))
    except OSError as error:
        say(str(error))
        sys.exit(1)
    finally:
        gc.freeze()  # Python's last collection takes a quarter of a second to free what the exit frees anyway.
