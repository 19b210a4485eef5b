"""Whether an answer that the server did not flag as an error is one all the same."""

import re
from typing import Any

from chainstay.clients.rate_limits import delay, is_rate_limit
from chainstay.engine.call import Call, CallContext
from chainstay.errors import ChainstayError, NoAnswerError, UnprovenError
from chainstay.flow.blocks import text_value
from chainstay.flow.step import CallStep, Step
from chainstay.json_values import as_text, shorten
from chainstay.templates.render import condition, texts

_KINDS = (
    r"\w+ api|api|auth\w*|connection|database|db|fatal|http|internal|internal server|mcp|network|permission|query|"
    r"request|server|sql\w*|syntax|tool|unexpected|unknown|validation"
)
_ERROR_TEXT = re.compile(
    rf"\W{{0,3}}(?:(?i:(?:(?:{_KINDS}) )?(?:error|exception)(?: -?\d+)?(?: \(\w+\))?\]?:)"
    r"|(?i:error (?:while )?[a-z]+ing\b[^:\n]{0,80}:|failed to \w+)"
    r"|[\w.]*[a-z](?:Error|Exception):|Traceback \(most recent call last\))"
)
_ERROR_FIELDS = {
    *("object", "type", "status", "statuscode", "code", "error", "errors", "errorcode", "errordescription"),
    *(
        "errormessage",
        "message",
        "msg",
        "detail",
        "details",
        "reason",
        "ok",
        "success",
        "requestid",
        "documentationurl",
    ),
}
_REMEDY = "Set `fail_when` to say which answers are errors, or `fail_when: false` if the server flags them all."


class DoubtfulAnswerError(UnprovenError):
    """A write was answered, but it cannot be told whether the answer is a success."""


def refuse_plain_error(step: Step, call: Call | None, output: Any) -> str | bool | None:
    """Raises if a write's answer plainly reads as an error. Not if a `fail_when` applies, which it gives instead."""
    rule = step.fail_when if isinstance(step, CallStep) else None
    if rule is not None or call is None or not call.may_hide_errors:
        return rule
    if call.connection:
        rule = call.connection.spec.fail_when
    if rule is None and call.write and _reads_as_error(step, call, output):
        said = shorten(" ".join(text_of(step, output).split()), 500)
        message = f"The server flagged no error, but its answer reads as one: {said.rstrip('.')}. {_REMEDY}"
        raise DoubtfulAnswerError("tool_error", message)
    return rule


async def check_answer(step: Step, call: Call | None, output: Any, context: CallContext) -> None:
    """Raises unless the answer is a success."""
    rule = refuse_plain_error(step, call, output)
    read = call if call and call.may_hide_errors and not call.write else None
    if rule is None and read and _reads_as_error(step, read, output):
        _check_rate_limit(text_of(step, output))
        context.note(f"An answer reads as an error, but the server flagged none, so it counts as a result. {_REMEDY}")
    if not rule:
        return
    try:
        failed = await holds(rule, step, output, context)
    except ChainstayError as error:
        kind = DoubtfulAnswerError if call and call.write else ChainstayError
        raise kind(error.code, f"`fail_when` cannot be evaluated. {error.message}") from None
    if failed and read:
        _check_rate_limit(text_of(step, output))
    if failed:
        raise ChainstayError("tool_error", f"`fail_when` is true of the answer: {shorten(text_of(step, output), 2000)}")


def _check_rate_limit(said: str) -> None:
    if is_rate_limit(said):
        message = f"The answer reports a rate limit: {shorten(said, 500)}"
        raise NoAnswerError("rate_limited", message, retry_after=delay(said))


async def check_look(step: Step, look: Call, output: Any, context: CallContext) -> None:
    """Raises if `confirm` was answered with an error, which says nothing of the write.

    The step's own `fail_when` is about the write's answer, so only the connection's applies.
    """
    rule = look.connection.spec.fail_when if look.connection else None
    if _reads_as_error(step, look, output) if rule is None else await holds(rule, step, output, context):
        _check_rate_limit(text_of(step, output))
        raise ChainstayError("tool_error", shorten(text_of(step, output), 500))


async def holds(rule: str | bool, step: Step, output: Any, context: CallContext) -> bool:
    """Evaluates a condition over an answer's `result` and `text`."""
    seen = context.scope | {"result": step.value(output), "text": text_of(step, output)}
    return await context.with_scope(seen).compute(condition, rule)


def text_of(step: Step, output: Any) -> str:
    """A tool's text blocks, or else the step's value as text."""
    blocks = output.get("content") if "content" in (step.outputs or ("content",)) and isinstance(output, dict) else None
    said = [each["text"] for each in blocks if each.get("type") == "text"] if isinstance(blocks, list) else []
    return "\n".join(said) if said else as_text(step.value(output))


def _reads_as_error(step: Step, call: Call, output: Any) -> bool:
    """Kept narrow: the whole answer must be the error, and not a record that mentions one or echoes what was sent."""
    value = step.value(output)
    if isinstance(value, dict) and value.keys() == {"result"}:  # The Python SDK wraps a tool's plain value in this.
        value = value["result"]
    blocks = (output.get("content") or []) if isinstance(value, list) and call.connection else []
    if len(blocks) > 1 and value == text_value(blocks):  # An error may come in several blocks.
        value = text_of(step, output)
    if isinstance(value, str) and _ERROR_TEXT.match(value):
        return all(value != text for _, text in texts(call.request))
    if not isinstance(value, dict) or len(value) > len(_ERROR_FIELDS):
        return False
    fields = {name.replace("_", "").lower(): each for name, each in value.items() if each is not None}
    labelled = "error" in (fields.get("object"), fields.get("type"), fields.get("status"))
    failed = (
        labelled
        or fields.get("error")
        or fields.get("errors")
        or any(fields.get(n) is False for n in ("ok", "success"))
    )
    sent = call.request.get("arguments") or {}
    return bool(failed) and fields.keys() <= _ERROR_FIELDS and value not in (sent, sent.get("body"))
