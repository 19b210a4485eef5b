import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.foreign import chain, rule, transform
from tests.support.servers import Ledger

HOSTILE = 'a", "n": 5, "zip": "\n{{ 7 }} ${HOME}'


def client(name, server, tool="", args="", **more):
    return rule(name, "ai/mcpClient", server=server.url, toolName=tool, args=args, **more)


def ends(record):
    assert record.status == "completed", record.error
    return [(each["node"], each["relation"], each["data"]) for each in record.output]


async def test_a_lone_node_is_one_step_and_data_stays_inside_its_argument(both, ledger):
    args = '{"note": "${msg.note}", "tags": ${msg.tags}, "zip": "${deviceId} {{ 1 }}"}'
    run = both(client("s1", ledger, "inspect", args))
    record = await run({"msg": {"note": HOSTILE, "tags": [1]}, "metadata": {"deviceId": 1.5}, "type": "T"})
    sent = {"note": HOSTILE, "tags": [1], "zip": "1.5 {{ 1 }}"}
    assert [call["arguments"] for call in ledger.calls()] == [sent, sent]
    assert list(record.steps) == ["s1"]
    assert record.output == [
        {"node": "s1", "relation": "Success", "data": json.dumps(sent), "metadata": {"deviceId": "1.5"}, "type": "T"}
    ]


@pytest.mark.parametrize("name", ["", "${metadata.mcpToolName}"])
async def test_the_tool_and_its_arguments_can_come_from_the_message(both, ledger, name):
    run = both(client("s1", ledger, name, toolFilter=["echo"]))
    created = await run({"msg": {"id": 3}, "metadata": {"mcpToolName": "create"}})
    assert ends(created) == [("s1", "Success", '{"id": 3}')]
    blocks = await run({"metadata": {"mcpToolName": "blocks"}})
    first, image, _ = blocks.output[0]["data"].split("\n")
    assert (first, json.loads(image)["type"]) == ("hi", "image")


async def test_a_command_line_is_a_stdio_server(project, tmp_path):
    with Ledger(tmp_path / "with space", "stdio") as server:
        node = rule("s1", "x/mcpClient", server=shlex.join(server.command), toolName="echo", args='{"text": "${data}"}')
        assert ends(await project.run(node, {"msg": "plain"})) == [("s1", "Success", "plain")]


async def test_failure_is_routed_or_else_fails_the_run(project, both, ledger):
    nodes = [
        client("call", ledger, "${tool}"),
        rule("say", "log", jsScript="return 'Result: ' + msg.data;"),
        transform("sorry", "return {msg: metadata.errorMsg + ' for ' + msg.message};"),
    ]
    run = both(chain(nodes, "call Success say", "call Failure sorry"))
    failing = {"msg": "quota", "metadata": {"tool": "fail"}}
    assert ends(await run(failing | {"msg": {"message": "quota"}})) == [
        ("sorry", "Success", "fail failed: quota for quota")
    ]
    assert ends(await run({"msg": {"text": "sunny"}, "metadata": {"tool": "echo"}})) == [("say", "Success", "sunny")]
    unrouted = await project.run(chain(nodes[:2], "call Success say"), failing)
    assert (unrouted.status, unrouted.error.code) == ("failed", "tool_error")
    assert ledger.calls()[-1]["arguments"] == {"message": "quota"}


async def test_a_log_script_reads_the_result_as_msg_data(project, ledger, caplog):
    nodes = [client("call", ledger, "echo"), rule("say", "log", jsScript="return 'Result: ' + msg.data;")]
    with caplog.at_level("INFO", "chainstay.flow"):
        await project.run(chain(nodes, "call Success say"), {"msg": {"text": "sunny"}})
    assert "Result: sunny" in caplog.messages


async def test_a_failure_branch_never_repeats_a_write_in_doubt(project, ledger):
    ledger.fault(status=503, ran=True, times=1)
    nodes = [client("first", ledger, "create"), client("again", ledger, "create")]
    record = await project.run(chain(nodes, "first Failure again"), {"msg": {"id": 1}})
    assert (record.error.code, len(ledger.calls())) == ("outcome_unknown", 1)


async def test_a_node_with_two_parents_runs_twice_and_a_join_once(both):
    nodes = [
        rule("split", "fork"),
        transform("a", "metadata.a = 1; return {msg: {a: msg.n}, metadata};"),
        transform("b", "return {msg: 'text', metadata: {b: true}};"),
        rule("each", "delay", delayMs="${10 * 2}"),
        rule("listed", "join"),
        rule("merged", "join", mergeToMap=True),
    ]
    links = [f"{parent} Success {child}" for parent in "ab" for child in ("each", "listed", "merged")]
    record = await both(chain(nodes, "split Success a", "split Success b", *links))({"msg": {"n": 7}})
    *copies, listed, merged = ends(record)
    assert copies == [("each", "Success", '{"a":7}'), ("each", "Success", "text")]
    assert [(each["nodeId"], each["msg"]["data"]) for each in json.loads(listed[2])] == [
        ("a", '{"a":7}'),
        ("b", "text"),
    ]
    assert (json.loads(merged[2]), record.output[-1]["metadata"]) == ({"a": 7, "b": "text"}, {"a": "1", "b": "true"})


async def test_switches_choose_relations(both):
    cases = [{"case": "msg.n > 5 && msg.name startsWith 'b'", "then": "Big"}, {"case": "msg.n > 0", "then": "Small"}]
    nodes = [
        rule("split", "fork"),
        rule("cases", "switch", cases=cases),
        rule("kind", "msgTypeSwitch"),
        rule("filter", "jsFilter", jsScript="return msg.n > 5 || 'yes';"),
        rule("script", "jsSwitch", jsScript="return msg.n > 5 ? ['one', 'other'] : ['one'];"),
        rule("alarm", "fork"),
        rule("one", "fork"),
    ]
    links = [f"split Success {name}" for name in ("cases", "kind", "filter", "script")]
    run = both(chain(nodes, *links, "kind ALARM alarm", "script one one"))
    big = await run({"msg": {"n": 9, "name": "bo"}, "type": "ALARM"})
    assert {f"{node} {relation}" for node, relation, _ in ends(big)} == {
        *("cases Big", "alarm Success", "filter True", "one Success", "script Default")
    }
    assert {f"{node} {relation}" for node, relation, _ in ends(await run({"msg": "no JSON"}))} == {
        *("cases Default", "kind Default", "filter False", "one Success")
    }


async def test_with_an_end_node_only_it_reports(both):
    nodes = [transform("bad", "return 5;"), rule("stop", "end"), rule("aside", "fork")]
    record = await both(chain(nodes, "bad Failure stop", "bad Failure aside"))({"msg": "x"})
    assert ends(record) == [("stop", "Failure", "x")]
    assert "must return an object" in record.output[0]["metadata"]["errorMsg"]


async def test_a_flow_node_runs_another_chain_by_its_id(project, both):
    inner = [transform("up", "return {msg: msg.toUpperCase()};"), rule("is", "jsFilter", jsScript="return true;")]
    project.write(chain(inner, "up Success is", id="inner-chain"), "any-name")
    nodes = [
        rule("split", "fork"),
        rule("listed", "flow", targetId="inner-chain"),
        rule("forwarded", "flow", targetId="inner-chain", extend=True),
        rule("unrouted", "flow", targetId="inner-chain", extend=True),
        transform("next", "return {msg: msg + '!'};"),
    ]
    links = [f"split Success {name}" for name in ("listed", "forwarded", "unrouted")]
    listed, *others = ends(await both(chain(nodes, *links, "forwarded True next"))({"msg": "hi"}))
    assert [(each["nodeId"], each["msg"]["data"]) for each in json.loads(listed[2])] == [("is", "HI")]
    assert others == [("next", "Success", "HI!"), ("unrouted", "True", "HI")]


class Mirror(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        reply = json.dumps({"path": self.path, "body": body, "site": self.headers["X-Site"]}).encode()
        self.send_response(404 if "missing" in self.path else 201)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


async def test_a_rest_call_sets_the_data_and_the_status(both, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_GLOBAL_SITE", "north")
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        settings = {"headers": {"X-Site": "${global.site}"}, "body": '{"said": "${data}"}', "readTimeoutMs": "30000"}
        nodes = [
            rule("post", "restApiCall", restEndpointUrlPattern="${vars.base}/${data}", **settings),
            rule("e", "end"),
        ]
        variables = {"vars": {"base": f"http://127.0.0.1:{server.server_port}"}}
        run = both(chain(nodes, "post Success e", "post Failure e", configuration=variables))
        (made,), (missing,) = (await run({"msg": 'a/"b'})).output, (await run({"msg": "missing"})).output
        server.shutdown()
    assert json.loads(made["data"]) == {"path": "/a%2F%22b", "body": {"said": 'a/"b'}, "site": "north"}
    assert made["metadata"]["statusCode"] == "201"
    assert (missing["relation"], missing["data"], missing["metadata"]["statusCode"]) == ("Failure", "missing", "404")
    assert "/missing" in missing["metadata"]["errorBody"]


def diamonds(count):
    nodes = [rule(f"{side}{n}", "fork") for n in range(count + 1) for side in "tlr"]
    return chain(
        nodes,
        *(link for n in range(count) for s in "lr" for link in (f"t{n} Success {s}{n}", f"{s}{n} Success t{n + 1}")),
    )


@pytest.mark.parametrize(
    ("document", "said"),
    [
        (
            chain([rule("a", "fork"), rule("b", "functions")]),
            "flow.json:12: metadata.nodes[1].type: node 'b': the node type 'functions'",
        ),
        (chain([rule("a", "fork")], "a Success b"), "toId: there is no node 'b'"),
        (chain([rule("a", "fork"), rule("b", "fork")], "a Success b", "b Success a"), "cycle"),
        (chain([rule("a", "fork")], disabled=True), "disabled"),
        (rule("a", "ai/mcpClient"), "`server` is missing"),
        (rule("a", "ai/mcpClient", server="run ${msg.program}"), "fixed when the chain loads"),
        (rule("a", "ai/mcpClient", server="run", args='{"a": }'), "args: node 'a': this starts like a JSON object"),
        (rule("a", "ai/mcpClient", server="run", args='{"${msg.key}": 1}'), "stands in a key"),
        (rule("a", "ai/mcpClient", server="run", toolName="${include('/x')}"), "include() is not supported"),
        (rule("a", "ai/agent", model="gpt-4o"), "CHAINSTAY_MODEL"),
        (rule("a", "ai/agent", tools=[{"type": "builtin"}]), "'builtin' is not supported"),
        (rule("a", "ai/agent", tools=[{"type": "mcp", "config": {"server": "self"}}]), "no ai/mcpClient node"),
        (diamonds(60), "limit of 2,000 steps"),
    ],
)
def test_what_is_unsupported_is_refused_by_name_and_place(refusal, document, said):
    assert said in refusal(document)
