"""Asks the person at the terminal about a wait. It never blocks the loop, which the run's worker shares."""

import asyncio
import os
import select
from typing import Any

import click

from chainstay.cli.common import printable, say
from chainstay.cli.options import user
from chainstay.cli.output.wording import DUPLICATES, answer_fields, command, describe_type, describe_wait
from chainstay.errors import ChainstayError
from chainstay.protocol import decisions
from chainstay.protocol.decisions import Action, Decision
from chainstay.protocol.record import Wait

_CHOICES: dict[str, tuple[str, dict[str, Action]]] = {
    "approval": ("Approve? [y]es, [n]o, [l]ater: ", {"yes": "approve", "no": "deny"}),
    "outcome_unknown": (
        f"Retrying {DUPLICATES}. [r]etry, [s]kip, [f]ail, [l]ater: ",
        {"retry": "retry", "skip": "skip", "fail": "fail"},
    ),
    "question": ("Answer? [y]es, [n]o, [l]ater: ", {"yes": "answer", "no": "deny"}),
    "login": ("Log in from another terminal. [c]ontinue, [l]ater: ", {"continue": "login"}),
}


async def ask(run_id: str, wait: Wait) -> Decision | None:
    """None if the person leaves it for later."""
    say(f"\n{describe_wait(wait)}")
    if wait.count > len(wait.calls) > 0:
        say(f"`{command('audit', run_id, '--waiting')}` lists all {wait.count:,}.")
    question, actions = _CHOICES[wait.kind]
    try:
        while True:
            typed = (await _read(question)).strip().lower()
            if typed in ("l", "later"):
                return None
            if action := next((action for word, action in actions.items() if typed in (word, word[0])), None):
                value = await _answer(wait) if action == "answer" else None
                decision = Decision(action=action, id=wait.id, by=user(), value=value)
                try:
                    return decisions.match(decision, [wait])[1]
                except ChainstayError as error:
                    say(error.message)
    except EOFError:
        say("")
        return None


async def _answer(wait: Wait) -> dict[str, Any]:
    answer = {}
    for name, schema in answer_fields(wait).items():
        about = schema.get("description") if isinstance(schema, dict) else None
        if typed := await _read(f"  {name} ({describe_type(schema)}{f'; {about}' if about else ''}): "):
            answer[name] = typed
    return answer


async def _read(question: str) -> str:
    click.echo(click.style(printable(question), bold=True), err=True, nl=False)
    # The loop's own reader would make the terminal non-blocking, for our output too.
    while not select.select([0], [], [], 0)[0]:
        await asyncio.sleep(0.03)
    if not (line := os.read(0, 65536)):
        raise EOFError
    return line.decode(errors="replace").rstrip("\n")
