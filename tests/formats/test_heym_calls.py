"""Heym's nodes that reach outside the workflow, its variables, and its human review."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import pytest

from tests.support.claude_pictures import picture
from tests.support.claude_script import by_turn, reply, tool_use
from tests.support.foreign import mapped, node, workflow

START = node("start", "textInput")
HOSTILE = "a\" -H 'X-Evil: 1' &admin=true/#?{{ 7 }} é"


class Mirror(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("content-length", 0))).decode()
        headers = {name.lower(): value for name, value in self.headers.items()}
        answer = json.dumps({"method": self.command, "path": self.path, "headers": headers, "body": body}).encode()
        self.send_response(404 if "missing" in self.path else 200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(answer)))
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def curl(both):
    """Runs a command in which URL stands for a server that answers with the request, and gives the node's output."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()

        async def run(command):
            command = command.replace("URL", f"http://127.0.0.1:{server.server_port}")
            record = await both(workflow([START, node("get", "http", curl=command)], "start get"))(
                {"text": HOSTILE, "tags": [1], "id": 7}
            )
            assert record.error is None
            return record.output["get"]

        yield run
        server.shutdown()


@pytest.fixture(autouse=True)
def _no_dates(monkeypatch):
    """So that a file and its conversion get the same answer."""
    monkeypatch.setattr(Mirror, "date_time_string", lambda *_: "Thu, 01 Jan 1970 00:00:00 GMT")


async def test_data_stays_inside_its_json_value(curl, monkeypatch):
    monkeypatch.setenv("CHAINSTAY_GLOBAL_SITE", "north")
    command = """curl -sS -XPUT "URL/a/$start.id" \\\n -H 'X-Site: $global.site' -H "X-Id: $start.id"
        -d '{"said": "$start.text.replace("é", "e")", "id": "$start.id", "tags": $start.tags}'"""
    sent = (await curl(command))["body"]
    assert (sent["method"], sent["path"]) == ("PUT", "/a/7")
    assert json.loads(sent["body"]) == {"said": HOSTILE.replace("é", "e"), "id": "7", "tags": [1]}
    assert [sent["headers"][name] for name in ("x-site", "x-id", "content-type")] == ["north", "7", "application/json"]


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ("URL -d n=1+1 -d said=$start.text", "POST"),
        ("URL --data-urlencode 'n=1 1' --data-raw 'said=$start.text.urlEncode()'", "POST"),
        ("-G URL/?n=1+1 --data-urlencode said=$start.text", "GET"),
        ("--url 'URL/?n=1+1&said=$start.text.urlEncode()'", "GET"),
    ],
)
async def test_data_stays_inside_its_field_and_is_escaped_once(curl, options, method):
    sent = (await curl(f"curl {options}"))["body"]
    fields = parse_qsl(sent["body"] or sent["path"].partition("?")[2])
    assert (sent["method"], fields) == (method, [("n", "1 1"), ("said", HOSTILE)])


async def test_an_error_status_is_an_answer_and_options_become_headers(curl, monkeypatch):
    monkeypatch.setenv("GET_TOKEN", "a=1")  # The conversion has this in place of the cookie.
    output = await curl("curl URL/missing -A robot -b a=1 --json $start.tags")
    headers = output["body"]["headers"]
    assert (output["status"], output["body"]["body"]) == (404, "[1]")
    assert [headers[name] for name in ("user-agent", "cookie", "accept")] == ["robot", "a=1", "application/json"]


@pytest.mark.parametrize(
    ("command", "said"),
    [
        ("curl -F a=b https://a.example", "option `F` is not supported"),
        ("curl https://a.example --proxy b", "option `proxy` is not supported"),
        ("curl https://a.example -H", "needs a value"),
        ("curl https://a.example -d @body.json", "from a file"),
        ("curl https://a.example -H $credentials.key", "name must be written out"),
        ("curl https://a.example -u $credentials.key:", "`-u` takes no expression"),
        ("curl https://a.example -d '{oops'", "starts like JSON"),
        ("curl 'https://a.example", "never closed"),
        ("curl -X GET", "0 URLs"),
    ],
)
def test_a_command_that_cannot_be_followed_is_refused(refusal, command, said):
    assert said in refusal(node("get", "http", curl=command))


@pytest.mark.parametrize(
    ("given", "got"),
    [
        ({"executeInput": "$start.text"}, {"text": "hi"}),
        ({"executeInput": "$start.n"}, {"value": 2}),
        ({"executeInput": "$start.body"}, {"text": "hi", "n": 2}),
        ({"executeInput": "$input.text", "executeInputMappings": [{"key": "m", "value": "$start.n"}]}, {"m": 2}),
    ],
)
async def test_execute_runs_the_workflow_that_is_saved_under_its_id(project, both, given, got):
    target = "3f2b8c1e-0000-4000-8000-000000000001"
    project.write(workflow([START, node("output", "output", message="$start.body")], "start output"), target)
    run = both(workflow([START, node("sub", "execute", executeWorkflowId=target, **given)], "start sub"))
    output = (await run({"text": "hi", "n": 2})).output
    assert output == {"sub": {"workflow_id": target, "status": "success", "outputs": {"output": {"result": got}}}}


async def test_a_cron_node_starts_the_workflow_and_says_how_to_schedule_it(project):
    document = workflow([node("daily", "cron", cronExpression="0 9 * * *"), mapped("a", at="$daily")], "daily a")
    record = await project.run(document)
    assert record.output == {"a": {"at": {"cron": "0 9 * * *", "triggered_at": record.started_at}}}


async def test_a_variable_has_the_value_of_the_last_node_that_set_it(both):
    def variable(label, name, value, kind="auto"):
        return node(label, "variable", variableName=name, variableValue=value, variableType=kind)

    nodes = [
        START,
        variable("first", "n", "5", "number"),
        variable("flag", "on", "Yes", "boolean"),
        node("big", "condition", condition="$start.more"),
        variable("second", "n", "$vars.n + 1"),
        mapped("out", n="$vars.n", on="$vars.on", kind="$second.type"),
    ]
    links = ["start first", "first flag", "flag big", "big true second", "second out", "big false out"]
    run = both(workflow(nodes, *links))
    assert (await run({"more": True})).output == {"out": {"n": 6, "on": True, "kind": "number"}}
    assert (await run({"more": False})).output == {"out": {"n": 5, "on": True, "kind": None}}


async def test_an_agents_image_and_effort_reach_claude(both, claude):
    api, data = claude(by_turn("A square.")), picture()["data"]
    settings = {"imageInputEnabled": True, "imageInput": "$input.image", "reasoningEffort": "low"}
    run = both(node("look", "llm", **settings))
    for image in (f"data:image/png;base64,{data}", "https://a.example/a.png", None):
        assert (await run({"text": "What?", "image": image})).output["look"]["text"] == "A square."
    inline, linked, plain = (each["messages"] for each in api.requests[::2])
    assert inline[1]["content"][0]["source"] == {"type": "base64", "media_type": "image/png", "data": data}
    assert linked[1]["content"][0]["source"] == {"type": "url", "url": "https://a.example/a.png"}
    assert (plain, api.requests[0]["output_config"]) == ([{"role": "user", "content": "What?"}], {"effort": "low"})


async def test_under_review_an_agents_write_waits_for_a_person(project, claude, ledger):
    claude(by_turn(reply(tool_use("create", {"id": 1})), "Made."))
    agent = node("maker", "agent", hitlEnabled=True, mcpConnections=[{"url": ledger.url}])

    waiting = await project.run(agent, {"text": "Go."})
    assert (waiting.status, ledger.calls()) == ("waiting", [])
    output = (await project.decide(waiting.id, "approve")).output["maker"]

    assert (output["text"], output["decision"], len(ledger.calls("create"))) == ("Made.", "accepted", 1)


@pytest.mark.parametrize(("action", "said"), [("approve", "accepted: Dear Ada"), ("deny", "refused: ")])
async def test_under_review_an_answer_waits_before_a_node_acts_on_it(project, claude, ledger, action, said):
    claude(by_turn(reply(tool_use("get", {"id": 1})), "Dear Ada"))
    server = {"url": ledger.url}
    agent = node("draft", "agent", hitlEnabled=True, hitlSummary="Check {{ it }}.", mcpConnections=[server])
    arguments = {"text": "$draft.decision: $draft.text"}
    send = node("send", "mcpCall", connection=server, selectedTool="echo", toolArguments=arguments)

    waiting = await project.run(workflow([agent, send], "draft send"), {"text": "Go."})
    assert (waiting.waiting[0].message, ledger.calls("echo")) == ("Check {{ it }}.\n\nDear Ada", [])
    await project.decide(waiting.id, action)

    assert [call["arguments"] for call in ledger.calls("echo")] == [{"text": said}]
