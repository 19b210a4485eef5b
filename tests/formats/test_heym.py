import json

import pytest

from tests.support.foreign import mapped, node, workflow
from tests.support.servers import Ledger

START = node("userInput", "textInput", inputFields=[{"key": "text"}, {"key": "size", "defaultValue": "small"}])


def call(label, server, tool, arguments, **more):
    connection = {"transport": server.transport, "url": server.url, "timeoutSeconds": 30}
    return node(label, "mcpCall", **{"connection": connection, **more}, selectedTool=tool, toolArguments=arguments)


async def test_a_lone_node_reads_the_request(both, ledger):
    arguments = {"note": "$userInput.body.text", "n": "10", "zip": "", "q": '{"said": "$userInput.text!", "usd": "$5"}'}
    lone = call("searchCall", ledger, "inspect", arguments)
    text = 'x", "y": "$userInput.body {{ 1 }}'
    record = await both({"type": lone["type"], "data": lone["data"]})({"text": text})
    assert record.output == {"searchCall": {"result": {"note": text, "n": 10, "q": {"said": f"{text}!", "usd": "$5"}}}}


async def test_expressions_reach_the_url_headers_and_environment(project, tmp_path, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_CREDENTIAL_ACME", "sse-token-91")
    with Ledger(tmp_path, "sse", token="sse-token-91") as remote, Ledger(tmp_path, "stdio") as local:
        over_sse = {
            "transport": "sse",
            "url": remote.url.replace("/sse", "/$userInput.path"),
            "headers": '{"Authorization": "Bearer $credentials.acme"}',
        }
        spawned = {"command": local.command[0], "args": json.dumps(local.command[1:]), "env": {"SAID": "$far.result"}}
        nodes = [
            START,
            call("far", remote, "echo", {"text": "$input.size"}, connection=over_sse),
            call("near", local, "environment", {}, connection=spawned),
            node("out", "output", message="$near.result.SAID"),
        ]
        record = await project.run(workflow(nodes, "userInput far", "far near", "near out"), {"path": "sse"})
    assert record.output == {"out": {"result": "small"}}, record.error


async def test_branches_are_skipped_and_merged(both):
    nodes = [
        START,
        node("long", "condition", condition="$userInput.text.length > 3 && $userInput.size != 'none'"),
        mapped("loud", said="$userInput.text.upper()"),
        node("pick", "switch", expression="$userInput.size", cases=["big", "small"]),
        mapped("tiny", said="tiny $userInput.text"),
        node("stop", "throwError", errorMessage="No size $pick.value"),
        node("pause", "wait", duration=10),
        node("note", "consoleLog", logMessage="Got $input.said"),
        node("off", "slack", active=False),
        node("all", "merge"),
        node("out", "output", outputSchema=[{"key": "merged", "value": "$all.merged"}]),
        node("remark", "sticky"),
    ]
    links = ["userInput long", "long true loud", "long false pick", "pick case-1 tiny", "pick default stop"]
    run = both(workflow(nodes, *links, "tiny pause", "pause note", "note off", "loud all", "off all", "all out"))
    assert (await run({"text": "hello"})).output == {"out": {"result": {"merged": {"loud": {"said": "HELLO"}}}}}
    assert (await run({"text": "hi"})).output == {"out": {"result": {"merged": {"off": {"said": "tiny hi"}}}}}
    assert "No size odd" in (await run({"size": "odd"})).error.message


async def test_an_error_takes_its_branch_or_fails_the_run(project, both, ledger):
    def failing(**more):
        return call("risky", ledger, "fail", {"message": "quota"}, **more)

    after = [node("good", "output", message="fine"), node("bad", "output", message="Sorry: $risky.error")]
    record = await both(workflow([failing(onErrorEnabled=True), *after], "risky good", "risky error bad"))()
    assert record.output == {"bad": {"result": "Sorry: fail failed: quota"}}
    unrouted = await project.run(workflow([failing(onErrorEnabled=True), after[0]], "risky good"))
    assert unrouted.output == {"risky": {"error": "fail failed: quota", "_errorBranch": True}}
    assert (await project.run(workflow([failing()]))).error.code == "tool_error"


async def test_the_retry_fields_and_both_timeouts_apply(project, ledger):
    ledger.fault(status=503, tool="get", times=1)
    ledger.fault(error="busy", tool="get", times=2)
    retried = call("again", ledger, "get", {"id": 1}, retryEnabled=True, retryMaxAttempts=4, retryWaitSeconds=0)
    assert (await project.run(retried)).steps["again"].attempts == 4
    session = {"transport": "streamable_http", "url": ledger.url, "timeoutSeconds": 0.5}
    for limit in ({"timeoutSeconds": 0.2}, {"connection": session}):
        record = await project.run(call("slow", ledger, "slow", {"seconds": 20}, retryEnabled=False, **limit))
        assert (record.error.code, record.steps["slow"].attempts) == ("timeout", 1)


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (workflow([START, node("each", "loop")]), "nodes[1].type: node 'each': the node type 'loop' is not supported"),
        (workflow([START, mapped("a", x="$userInpt.text")], "userInput a"), "Did you mean 'userInput'?"),
        (workflow([START, mapped("a", x="$input.text.zip()")], "userInput a"), "mappings[0].value: node 'a': zip()"),
        (workflow([node("a", "condition", condition="true"), mapped("b")], "a b"), "which branch of 'a'"),
        (node("a", "mcpCall", connection={"command": "run"}), "`selectedTool` is missing"),
        (node("a", "mcpCall", connection={"url": "http://x.example", "headers": "{oops"}), "not valid JSON"),
        (mapped("a", x="$input.a " * 2001), "limit of 2,000 expressions"),
        (node("a", "agent", hitlEnabled=True, jsonOutputEnabled=True), "a review needs a text answer"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_and_place(refusal, document, said):
    assert said in refusal(document)
