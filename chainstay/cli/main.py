"""The entry point. A command's module is imported only when it is used."""

import gc
import sys
from importlib import import_module

import click

from chainstay.cli.common import exit_status, say
from chainstay.errors import ChainstayError, suggest

# Command: the module in `commands` that defines it, as a function of the same name.
COMMANDS = {
    "demo": "demo",
    "run": "run",
    "start": "run",
    "worker": "worker",
    "check": "files",
    "graph": "files",
    "convert": "convert",
    "schema": "files",
    "tools": "explore",
    "call": "explore",
    "login": "explore",
    "runs": "inspect",
    "status": "inspect",
    "watch": "inspect",
    "audit": "inspect",
    "ui": "ui",
    "resume": "decide",
    "retry": "decide",
    "cancel": "decide",
    "approve": "decide",
    "deny": "decide",
    "answer": "decide",
    "resolve": "decide",
    "send": "send",
    "pause": "pause",
    "unpause": "pause",
    "once": "once",
    "state": "state",
    "schedule": "schedule",
    "serve": "serve",
    "prune": "prune",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        module = COMMANDS.get(cmd_name)
        return getattr(import_module(f"chainstay.cli.commands.{module}"), cmd_name) if module else None

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not (args[0].startswith("-") or ctx.resilient_parsing):
            ctx.fail(f"There is no command {args[0]!r}. {suggest(args[0], COMMANDS, 'commands')}")
        return super().resolve_command(ctx, args)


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
