import asyncio
import os
import socket
import threading

import pytest

from chainstay.clients.claude.client import Account, Claude
from chainstay.clients.claude.models import DEFAULT_MODEL
from chainstay.clients.claude.reply import RefusedError
from chainstay.clients.claude.tools import ConnectorServer, connector_fields, tool_result
from chainstay.clients.claude.turn import take_turn
from chainstay.errors import ChainstayError, NoAnswerError, NotRunError
from tests.support.claude_pictures import picture
from tests.support.claude_script import (
    CUT,
    EARLY_END,
    by_turn,
    error_event,
    half_tool_use,
    hold,
    mcp_use,
    reply,
    status,
    tool_use,
)
from tests.support.claude_server import FakeClaude
from tests.support.servers import Ledger

ASK = {"role": "user", "content": "Hello?"}
URL, TOKEN = "https://crm.example/mcp", "crm-secret"
both_ways = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture
async def send(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_CONFIG_HOME"):  # where the SDK looks for a profile
        monkeypatch.setenv(name, str(tmp_path))
    client = Claude()

    async def send(fake, *, stream=True, on_text=lambda text: None, account=None, **fields):
        request = {"model": DEFAULT_MODEL, "max_tokens": 50_000, "messages": [ASK], **fields}
        return await client.send(account or Account(fake.api_key, fake.url), request, stream=stream, on_text=on_text)

    yield send
    await client.close()


@pytest.fixture(scope="module")
def ledger(tmp_path_factory):
    with Ledger(tmp_path_factory.mktemp("ledger"), token=TOKEN) as server:
        yield server


def crm(**fields):
    return connector_fields([ConnectorServer(**{"name": "crm", "url": URL, "token": TOKEN, **fields})])


async def failure(sending):
    with pytest.raises(ChainstayError) as caught:
        await sending
    return caught.value


async def test_text_is_passed_on_before_the_reply_ends(send):
    heard, pieces = threading.Event(), []
    with FakeClaude([reply("One two ", hold(heard), "three", usage={"cache_read_input_tokens": 7})]) as fake:
        answer = await send(fake, on_text=lambda text: (pieces.append(text), heard.set()))
    assert pieces == [event["text"] for event in answer.events] == ["One ", "two ", "three"]
    assert (answer.text, answer.stop_reason) == ("One two three", "end_turn")
    assert list(answer.usage.values()) == [10, 5, 0, 7]
    assert "anthropic-beta" not in fake.headers[0]


@both_ways
async def test_a_turn_goes_back_with_its_thinking_and_unknown_blocks(send, stream):
    novel = {"type": "novelty", "input": {"a": None}, "extra": [1]}
    with FakeClaude(by_turn(reply(novel, tool_use("add", {"n": "é"}), thinking="Hm."), "Done")) as fake:
        first = await send(fake, stream=stream)
        thought, block, call = content = first.message["content"]
        assert (first.stop_reason, block, call["input"]) == ("tool_use", novel, {"n": "é"})
        result = {"role": "user", "content": [tool_result(call["id"], [])]}
        messages = [ASK, {"role": "assistant", "content": content}, result]
        assert (await send(fake, stream=stream, messages=messages)).text == "Done"
        assert "signature" in (await failure(send(fake, messages=messages, system="Changed"))).message
        content.remove(thought)
        assert "left out" in (await failure(send(fake, messages=messages))).message


@both_ways
async def test_the_connector_calls_allowed_tools_and_resumes_a_pause(send, ledger, stream):
    before = len(ledger.calls())
    calls = mcp_use("crm", "put", {"id": 1}), mcp_use("crm", "create", {"id": 2})
    with FakeClaude(by_turn(reply(*calls, stop="pause_turn"), "Done"), routes={URL: ledger.url}) as fake:
        first = await send(fake, stream=stream, **crm(allowed_tools=["put"]))
        messages = [ASK, {"role": "assistant", "content": first.message["content"]}]
        assert (await send(fake, stream=stream, messages=messages, **crm(allowed_tools=["put"]))).text == "Done"
    assert [call["tool"] for call in ledger.calls()[before:]] == ["put"]
    assert [event["type"] for event in first.events] == ["mcp_tool_use", "mcp_tool_result"] * 2 * stream


@pytest.mark.parametrize(
    ("answer", "kind", "code", "words"),
    [
        (status(400, "bad thing"), ChainstayError, "model_error", "bad thing"),
        (status(400, "Your credit balance is too low"), ChainstayError, "model_error", "budget"),
        (status(401), ChainstayError, "auth", "did not accept the API key"),
        (status(402), ChainstayError, "model_error", "budget"),
        (status(403), ChainstayError, "auth", "not allowed"),
        (status(404), ChainstayError, "model_error", "no such model"),
        (status(413), RefusedError, "too_large", "too large"),
        (status(429, error_code="enforced_spend_limit_reached"), ChainstayError, "model_error", "budget"),
        (status(429, retry_after=7), NotRunError, "rate_limited", "rate limit"),
        (status(500), NotRunError, "model_error", "internal error"),
        (status(500, headers={"x-should-retry": "false"}), ChainstayError, "model_error", "internal error"),
        (status(503, retry_after=7), NotRunError, "model_error", "unavailable"),
        (status(529, retry_after=7), NotRunError, "rate_limited", "overloaded"),
        (status(307, headers={"location": "/v1/messages"}), ChainstayError, "model_error", "307"),
        (reply("Hi", error_event()), NotRunError, "rate_limited", "middle of the stream"),
        (reply("Hi", CUT), NotRunError, "connection", "connection broke"),
        (reply("Hi", EARLY_END), NotRunError, "connection", "ended before"),
    ],
)
async def test_each_failure_has_its_class_and_message(send, answer, kind, code, words):
    with FakeClaude([answer]) as fake:
        error = await failure(send(fake))
    assert (type(error), error.code, len(fake.requests)) == (kind, code, 1)
    assert words in error.message
    assert getattr(error, "retry_after", None) == (7 if "retry-after" in getattr(answer, "headers", ()) else None)


@pytest.mark.parametrize(
    ("answer", "stream", "enabled", "kind"),
    [
        (status(429), True, True, NotRunError),
        (status(529), True, True, NotRunError),
        (status(500), True, True, NoAnswerError),
        (status(500), True, False, NotRunError),
        (reply("Hi", error_event()), True, True, NotRunError),
        (reply(mcp_use("crm", "put", {"id": 1}), error_event()), True, True, NoAnswerError),
        (reply("Hi", CUT), True, True, NoAnswerError),
        (reply("Hi", CUT), False, True, NoAnswerError),
        (reply("Hi", EARLY_END), True, True, NoAnswerError),
        (reply("Hi", EARLY_END), False, True, NoAnswerError),
    ],
)
async def test_a_connector_request_is_in_doubt_only_if_a_tool_can_have_run(send, ledger, answer, stream, enabled, kind):
    with FakeClaude([answer], routes={URL: ledger.url}) as fake:
        assert type(await failure(send(fake, stream=stream, **crm(enabled=enabled)))) is kind


async def test_connector_problems_say_what_to_do_and_show_no_secret(send, ledger):
    with FakeClaude([status(400, f"Bad {TOKEN} for {URL} by made-up-key")], routes={URL: ledger.url}) as fake:
        unreached = await failure(send(fake, **crm(url="https://private.example/mcp")))
        refused = await failure(send(fake, **crm(token="wrong")))
        quoted = await failure(send(fake, **crm()))
    assert (type(unreached), unreached.code, refused.code) == (ChainstayError, "connection", "auth")
    assert "`via: worker`" in unreached.message
    assert "Bad [hidden] for (crm) by [hidden]" in quoted.message


@both_ways
@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (reply(half_tool_use("add", {"a": 1, "b": 2}), stop="max_tokens"), "`max_tokens`"),
        (reply("Hi", stop="model_context_window_exceeded"), "context window"),
        (reply(stop="refusal"), "refused"),
        (reply("Hi", stop="something_new"), "something_new"),
    ],
)
async def test_a_reply_that_is_not_whole_fails_and_still_counts_its_tokens(send, answer, words, stream):
    with FakeClaude([answer]) as fake:
        error = await failure(send(fake, stream=stream))
    assert (type(error), error.code, error.details["usage"]["output_tokens"]) == (ChainstayError, "model_error", 5)
    assert words in error.message


@both_ways
async def test_a_reply_that_broke_the_schema_may_be_asked_for_again_unless_a_tool_ran(send, ledger, stream):
    stop = "schema_enforcement_failed"
    script = [reply("{", stop=stop), reply(mcp_use("crm", "put", {"id": 1}), stop=stop)]
    with FakeClaude(script, routes={URL: ledger.url}) as fake:
        errors = [await failure(send(fake, stream=stream, **crm())) for _ in script]
    assert [type(error) for error in errors] == [NotRunError, ChainstayError]
    assert errors[0].details["usage"]["output_tokens"] == 5


async def test_an_image_that_the_api_refuses_is_left_out_of_the_next_request(send):
    with FakeClaude([reply(tool_use("look", {})), status(400, "Could not process image"), "Done"]) as fake:
        content = (await send(fake)).message["content"]
        body = {"model": DEFAULT_MODEL, "max_tokens": 9, "messages": [ASK, {"role": "assistant", "content": content}]}
        said = [tool_result(content[-1]["id"], [picture()])]
        settings = {"tokens_used": 0, "max_tool_result": 9, "schema": None, "schema_in_words": False}
        taken = await take_turn(lambda request: send(fake, **request), body, said, **settings)
    assert (taken.reply.text, [block["type"] for block in taken.said[0]["content"]]) == ("Done", ["text"])


async def test_half_a_tool_call_is_never_returned(send):
    with FakeClaude([reply(half_tool_use("add", {"a": 1, "b": 2}))]) as fake:
        assert "unfinished" in (await failure(send(fake))).message


async def test_keys_are_checked_before_any_request(send, monkeypatch):
    with FakeClaude(["Hi"]) as fake:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", fake.url)
        assert "no API key" in (await failure(send(fake, account=Account()))).message
        monkeypatch.setenv("ANTHROPIC_API_KEY", f"{fake.api_key}\n")
        for key in ("", "two\nlines", "“quoted”"):
            assert (await failure(send(fake, account=Account(key)))).code == "auth"
        assert "base URL" in (await failure(send(fake, account=Account("key", "no-scheme")))).message
        assert fake.requests == []
        assert (await send(fake, account=Account())).text == "Hi"


async def test_text_that_cannot_be_sent_is_named(send):
    with FakeClaude([]) as fake:
        assert (await failure(send(fake, system="cut \ud83d"))).code == "invalid_input"


async def test_a_refused_connection_ran_nothing(send):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        error = await failure(
            send(None, account=Account("key", f"http://127.0.0.1:{closed.getsockname()[1]}"), **crm())
        )
    assert (type(error), error.code) == (NotRunError, "connection")


async def test_the_caller_can_give_up_on_a_stalled_stream(send):
    heard = asyncio.Event()
    with FakeClaude([reply("Hi", hold(threading.Event())), "Again"]) as fake:
        task = asyncio.create_task(send(fake, on_text=lambda text: heard.set()))
        await heard.wait()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert (await send(fake)).text == "Again"


CALL = {"role": "assistant", "content": [{"id": "x", **tool_use("add", {})}]}
OPEN = {"type": "json_schema", "schema": {"type": "object"}}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"model": "claude-sonnet-4-20250514"}, "no such model"),
        ({"temperature": 0}, "temperature"),
        ({"tool_choice": {"type": "any"}}, "forced"),
        ({"messages": [ASK, {"role": "assistant", "content": "Well"}]}, "prefill"),
        ({"messages": [ASK, CALL, ASK]}, "without tool_result"),
        ({"messages": [{"role": "user", "content": [tool_result("x", [])]}]}, "no matching tool_use"),
        ({"tools": [{"name": "a.b", "input_schema": {"type": "object"}}]}, "tools.name"),
        ({"tools": [{"name": "a", "input_schema": {"type": "object", "anyOf": [{}]}}]}, "top level"),
        ({"output_config": {"format": OPEN}}, "additionalProperties"),
        ({"mcp_servers": crm()["mcp_servers"]}, "exactly one"),
        ({"tools": crm()["tools"]}, "beta header"),
        (crm(url="http://crm.example/mcp"), "https"),
    ],
)
async def test_the_stand_in_rejects_what_the_api_would(send, fields, words):
    with FakeClaude(["Hi"]) as fake:
        assert words in (await failure(send(fake, **fields))).message
    assert len(fake.rejections) == 1
