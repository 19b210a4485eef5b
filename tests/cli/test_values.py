"""What one tool gives, or a file holds, is what the next tool gets. The server here reads and writes bare JSON text."""

import json
import subprocess
import sys
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.json_values import dumps, loads
from tests.support.flows import call, flow

# An SDK's server would round a long number itself.
SERVER = r"""
import json, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
TOOL = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
TOOLS = [TOOL | {"name": name} for name in ("give", "take")]

def answer(line):
    message = json.loads(line)
    params = message.get("params") or {}
    if "id" not in message:
        return None
    if message["method"] == "initialize":
        info = {"name": "bare", "version": "1"}
        result = json.dumps({"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": info})
    elif message["method"] == "tools/list":
        result = json.dumps({"tools": TOOLS})
    elif message["method"] != "tools/call":
        return json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "no"}})
    elif params["name"] == "take":
        with open(sys.argv[1], "a") as ledger:
            ledger.write(line.strip() + "\n")
        result = '{"content": []}'
    elif params["arguments"].get("as_text"):
        result = json.dumps({"content": [{"type": "text", "text": params["arguments"]["json"]}]})
    else:
        result = '{"content": [], "structuredContent": %s}' % params["arguments"]["json"]
    return '{"jsonrpc": "2.0", "id": %s, "result": %s}' % (json.dumps(message["id"]), result)

class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        reply = answer(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200 if reply else 202)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {reply}\n\n".encode() if reply else b"")

if sys.argv[2:]:
    ThreadingHTTPServer.request_queue_size = 64
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
for line in sys.stdin:
    if reply := answer(line):
        print(reply, flush=True)
"""
LONG = "12345678901234567.89"
NUMBERS = st.from_regex(r"-?(0|[1-9][0-9]{0,25})(\.[0-9]{1,25})?([eE](-[0-9]{1,3}|\+?[0-9]{1,2}))?", fullmatch=True)
TEXTS = (st.text(max_size=8) | NUMBERS | st.sampled_from(["1.250", "2/1/2027", "{{ 1 }}", "${HOME}"])).map(json.dumps)
JSON_TEXTS = st.recursive(
    NUMBERS.filter(lambda text: Decimal(text).adjusted() > -1000) | TEXTS | st.sampled_from(["null", "true", "false"]),
    lambda inner: (
        st.lists(inner, max_size=3).map(lambda items: f"[{','.join(items)}]")
        | st.dictionaries(TEXTS, inner, max_size=3).map(lambda d: f"{{{','.join(map(':'.join, d.items()))}}}")
    ),
    max_leaves=6,
)
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def exact(text):
    """Numbers as pairs, so that neither `true` nor `"1"` equals 1."""
    return json.loads(text, parse_float=lambda n: ("number", Decimal(n)), parse_int=lambda n: ("number", Decimal(n)))


@pytest.fixture(params=["stdio", "http"])
def bare(request, shell):
    ledger = shell.directory / "taken.jsonl"
    (shell.directory / "bare.py").write_text(SERVER)
    arguments = [str(shell.directory / "bare.py"), str(ledger)]
    connection = {"command": sys.executable, "args": arguments}
    if request.param == "http":
        process = subprocess.Popen(
            [sys.executable, *arguments, "http"], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        shell.processes.append(process)
        connection = {"url": f"http://127.0.0.1:{int(process.stdout.readline())}/mcp"}
    shell.connections({"acme": connection})
    return lambda: [exact(line)["params"]["arguments"] for line in ledger.read_text().split("\n")[:-1]]


@seeded
@given(JSON_TEXTS)
def test_any_json_is_stored_unchanged(text):
    assert exact(dumps(loads(text))) == exact(text)


def test_any_json_passes_from_one_tool_to_the_next_unchanged(shell, bare):
    texts = [LONG, "0.1", "1e-400", str(2**70)]
    seeded(given(JSON_TEXTS)(lambda text: texts.append(text)))()
    rows = [{"n": n, "json": f'{{"v":{text}}}', "as_text": bool(n % 2)} for n, text in enumerate(texts * 2)]
    (shell.directory / "rows.json").write_text(json.dumps(rows))
    give = call("give", "give", json="{{ row.json }}", as_text="{{ row.as_text }}")
    take = call("take", "take", n="{{ row.n }}", got="{{ row.got }}")
    steps = give | {"for_each": "{{ rows }}", "into": "got"}, take | {"for_each": "{{ steps.give.rows }}"}
    shell("run", shell.write(flow(None, *steps)), "--rows", "rows.json", "--out", "out.jsonl")
    wanted = [exact(row["json"]) for row in rows]
    assert [each["got"] for each in sorted(bare(), key=lambda each: each["n"])] == wanted
    assert [exact(line)["got"] for line in (shell.directory / "out.jsonl").read_text().split("\n")[:-1]] == wanted


def test_a_long_number_keeps_its_digits_in_single_calls_and_exports(shell, bare):
    inner = {"inputs": {"v": {"type": "number"}}, "steps": [call("take", "take", v="{{ input.v }}")]}
    shell.write(inner, "inner")
    steps = [
        call("give", "give", json=f'{{"v":{LONG}}}'),
        {"id": "pass", "type": "flow", "flow": "inner", "input": "{{ steps.give.result }}"},
        {"id": "save", "type": "write_table", "path": "out.xlsx", "rows": ["{{ steps.give.result }}"]},
        {"id": "load", "type": "read_table", "path": "out.xlsx", "columns": {"v": "number"}},
    ]
    said = shell("run", shell.write(flow(None, *steps)), "--out", "out.csv")
    assert bare() == [exact(f'{{"v":{LONG}}}')]
    assert exact(said.out) == exact(f'{{"rows":[{{"v":{LONG}}}]}}')
    assert (shell.directory / "out.csv").read_text().split() == ["v", LONG]


@pytest.mark.parametrize("name", ["literal.yaml", "literal.json"])
def test_a_long_number_in_a_flow_file_keeps_its_digits(shell, bare, name):
    take = call("take", "take", plain="LONG", computed=f"{{{{ -{LONG} + 1 }}}}", default="{{ input.v }}")
    written = {"inputs": {"v": {"type": "number", "default": "LONG"}}, "steps": [take | {"timeout": "LONGER"}]}
    text = json.dumps(written).replace('"LONG"', LONG).replace('"LONGER"', "30.000000000000000001")
    (shell.directory / name).write_text(text)
    shell("run", name)
    assert bare() == [exact(f'{{"plain":{LONG},"computed":-12345678901234566.89,"default":{LONG}}}')]


def test_a_script_refuses_a_number_that_it_would_round(shell):
    path = shell.write(
        {"steps": [{"id": "s", "type": "script", "with": {"v": "{{ input }}"}, "javascript": "return v"}]}
    )
    assert "would round" in shell("run", path, "--input", LONG, status=1).err
    assert shell("run", path, "--input", "0.10000000000000001").json == {"result": 0.1}


def test_a_column_s_reading_lasts_through_every_kind_of_step(shell, ledger):
    (shell.directory / "in.csv").write_bytes("Name;Betrag\nZoë;1.250\nRenée;7,00\nSumme;1.257,00\n".encode("cp1252"))
    shell.write(flow(ledger, call("make", "create", id="{{ input.n }}", note="{{ input.n }}")), "inner")
    steps = [
        {"id": "load", "type": "read_table", "path": "in.csv"},
        {"id": "copy", "type": "set", "for_each": "{{ steps.load.rows }}", "values": {"n": "{{ row.betrag | trim }}"}},
        {"id": "pick", "type": "script", "with": {"all": "{{ steps.copy.rows }}"}, "javascript": "return all"},
        {"id": "first", "type": "set", "values": {"n": "{{ steps.pick.result[0].n }}"}},
        call("one", "put", id="{{ steps.first.n }}"),
        {"id": "each", "type": "flow", "flow": "inner", "for_each": "{{ steps.pick.result }}", "input": "{{ row }}"},
    ]
    record = shell("run", shell.write(flow(ledger, *steps)), "--json").json
    assert [each["arguments"] for each in ledger.calls("put")] == [{"id": 1250}]
    made = sorted((each["arguments"]["id"], each["arguments"]["note"]) for each in ledger.calls("create"))
    assert made == [(7, "7,00"), (1250, "1.250")]
    encoding, total = record["steps"]["load"]["notes"]
    assert "Windows-1252" in encoding and "line 4" in total
