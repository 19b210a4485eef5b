import json
import time

import pytest

from chainstay.cli.output.display import Display
from chainstay.cli.output.wording import describe_end
from chainstay.protocol.record import Record, StepRecord
from tests.support.flows import call, called, each, flow
from tests.support.prompts import PUBLIC
from tests.support.shell import Terminal


def test_a_terminal_gets_a_bar_and_prompts_and_no_codes_from_data(shell, ledger):
    steps = [
        each("look", "slow", concurrency=1) | {"arguments": {"seconds": 0.1}},
        {"id": "tell", "type": "log", "message": "[blink]\x1b]0;title\x07"},
        call("make", "create", id=1),
        call("q", "ask"),
    ]
    path = shell.write(flow(ledger, *steps, writes="ask"))
    with Terminal(shell, "run", path, "--rows", shell.table(*range(22)), "--id", shell.id) as terminal:
        terminal.expect(r"━.* of 22 rows, [\d.]+/s, [\d.]+ s left")
        terminal.expect(r"tell: \[blink\]\\u001b")
        terminal.reply(r"Approve\?", "perhaps")
        terminal.expect(r"Approve\?")
        assert ledger.calls("create") == []
        terminal.reply("", "y")
        terminal.reply(r"Approve\?", "y")
        terminal.reply(r"Answer\?", "y")
        terminal.reply(r"region \(eu \| us\)", "eu")
        terminal.reply("tier", "")
        terminal.expect("completed")
        assert "eu" in json.dumps(json.loads(terminal.process.communicate(timeout=60)[0]))
    assert b"\x1b]0;" not in terminal.raw
    assert called(ledger, "create") == [1]


def test_a_prompt_is_withdrawn_at_its_deadline_and_can_be_left_for_later(shell):
    first = {"id": "a", "type": "approval", "message": "A?", "deadline": 1.5, "continue_on_error": True}
    path = shell.write({"steps": [first, {"id": "b", "type": "approval", "message": "B?"}]})
    with Terminal(shell, "run", path, "--id", shell.id) as terminal:
        terminal.expect("settled in the meantime")
        terminal.reply(r"B\?\s+Approve\?", "later")
        terminal.expect(f"chainstay approve {shell.id}")
        assert terminal.process.wait(timeout=60) == 3


def test_streamed_text_is_joined_and_a_reset_is_visible(capsys):
    display, record = Display(), Record(id="r", flow="f", steps={"ask": StepRecord(status="running")})
    display.show(record, [])
    for kind, text in [("start", ""), ("text", "Hel"), ("text", "lo"), ("start", ""), ("text", "Hi\r!")]:
        display.show(record, [{"kind": kind, "step": "ask", "stream": "0", "text": text}])
    display.stop()
    assert capsys.readouterr().err.splitlines() == [
        "ask: running",
        "ask says:",
        "Hello",
        "ask: the reply starts again; disregard its text so far.",
        "ask says:",
        "Hi\\u000d!",
    ]


def test_a_pause_is_shown_at_once(capsys):
    display, progress = Display(), {"phase": "calling", "total": 9, "done": 2, "failed": 0}
    for more in ({}, {"paused": "acme"}):
        display.show(Record(id="r", flow="f", steps={"s": StepRecord(status="running", progress=progress | more)}), [])
    assert "s: 2 of 9 rows, paused until `chainstay unpause acme`" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("cost", "said"),
    [
        (1234.5, "which cost $1,234.50"),
        (0.5, "which cost $0.50"),
        (0.0027049, "which cost $0.0027"),
        (None, "whose price is not known"),
    ],
)
def test_the_closing_line_has_the_tokens_and_their_cost(cost, said):
    usage = {"input_tokens": 1200, "output_tokens": 30}
    [line] = describe_end(Record(id="r", flow="f", status="completed", usage=usage, cost_usd=cost))
    assert line == f"Run r completed. Claude used 1,230 tokens (1,200 input, 30 output), {said}."


@pytest.mark.parametrize("kind", ["agent", "mcp_message", "flow"])
def test_a_table_of_prompts_or_sub_flows_gets_a_bar_and_no_line_for_each_row(shell, claude, ledger, kind):
    claude(lambda _: time.sleep(0.15) or "Salutations", routes={PUBLIC: ledger.url})
    ask = {"id": "ask", "type": "agent", "prompt": "Hi"}
    shell.write({"steps": [ask | {"id": "inside"}]}, "inner")
    step = {"id": "ask", "type": "flow", "flow": "inner"} if kind == "flow" else ask | {"type": kind}
    if kind == "mcp_message":
        step["servers"] = [{"name": "acme", "url": PUBLIC}]
    path = shell.write({"steps": [step | {"for_each": "{{ rows }}", "concurrency": 1}]})
    with Terminal(shell, "run", path, "--rows", shell.table(*range(14)), "--out", "out.csv") as terminal:
        terminal.expect(r"━.* [1-9]\d? of 14 rows")
        terminal.expect("completed")
    assert b"says:" not in terminal.raw
