"""`confirm`: looks for the effect of a write whose answer is lost."""

import time

from chainstay.engine import answers
from chainstay.engine.call import CallContext, Prepare
from chainstay.engine.resend_rules import ResendRules
from chainstay.engine.sender import Sender
from chainstay.errors import ChainstayError, LoginNeededError, QuestionError
from chainstay.flow.step import Step
from chainstay.json_values import digest
from chainstay.nodes.mcp_call import McpCall
from chainstay.storage.entries import Entry
from chainstay.storage.values import serialise


async def confirm(
    step: Step, prepare: Prepare, sender: Sender, rules: ResendRules, entry: Entry, context: CallContext
) -> None:
    try:
        write = await prepare(step, context)
        look = write.confirm
        if not (look and isinstance(step, McpCall) and step.confirm):
            raise ChainstayError("blocked", "The step no longer has it.")
        if digest(serialise(write.request)[0]) != entry["digest"]:
            raise ChainstayError("blocked", "The call would now differ, so it would look for another write.")
        if look.review and look.review():
            raise ChainstayError("blocked", "A guardrail asks about its tool.")
        if look.connect:
            await look.connect()
        entry.setdefault("lands_by", entry.get("at", time.time()) + (sender.timeout(write) or 0))
        async with sender.place(look):
            if not await sender.clear(look):
                return
            looked_at = time.time()
            output = await sender.send(look, looked_at)
        await answers.check_look(step, look, output, context)
        if await answers.holds(step.confirm.found, step, output, context):
            await rules.found(entry, output)
        else:
            await rules.not_found(entry, looked_at)
    except LoginNeededError:
        raise
    except ChainstayError as error:
        rules.could_not_look(entry, error)
    except QuestionError:
        rules.could_not_look(entry, ChainstayError("blocked", "Its tool asked a question."))
