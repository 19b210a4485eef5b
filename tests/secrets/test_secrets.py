"""Credentials reach their servers and nothing else."""

import asyncio
import json
import logging
import re
import stat
from base64 import b64encode
from urllib.parse import quote

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chainstay.json_values import shorten
from chainstay.secrets.finding import find_credentials
from chainstay.secrets.vault import Secrets
from tests.support.claude_script import status
from tests.support.claude_server import FakeClaude
from tests.support.flows import call, each, flow, ids, value
from tests.support.project import until
from tests.support.servers import Ledger
from tests.support.stored import blob_bytes, history_bytes

PLACES = ("token", "header", "query", "env", "arg", "account", "httpheader", "httpquery", "httpbody", "argument")
CANARIES = {place: f"canary-{place}-7f3a9" for place in PLACES}
ECHO = " ".join(CANARIES.values())
UUID = "3f2b8c1e-5d4a-4b6f-9a7c-1e2d3c4b5a69"
ON = {"continue_on_error": True}


def leaks(content):
    return re.findall(rb".{0,80}canary-.{0,30}", content)


def leaky(server, stdio, claude, secret):
    """A flow with a credential in every place. `secret` gives each as the file has it."""
    remote = {"url": f"{server.url}?api_key={secret('query')}", "headers": {"X-Api-Key": secret("header")}}
    local = stdio.connection(env={"SERVICE_PASSWORD": secret("env")})
    local["args"] += ["--token", secret("arg")]
    request = {
        "method": "POST",
        "url": f"{server.url}?access_token={secret('httpquery')}",
        "headers": {"Authorization": f"Bearer {secret('httpheader')}"},
        "body": {"client_secret": secret("httpbody")},
    }
    return {
        "connections": {"acme": remote | {"token": secret("token")}, "local": local},
        "accounts": {"main": {"api_key": secret("account"), "base_url": claude.url}},
        "steps": [
            call("environment", "environment") | {"connection": "local"},
            call("result", "inspect", q={"password": secret("argument")}),
            each("rows", "get", **ON),
            {"id": "request", "type": "http", **request, **ON},
            {"id": "prompt", "type": "agent", "prompt": "Hello", "account": "main", **ON},
            {"id": "say", "type": "log", "message": "{{ steps.environment.result.SERVICE_PASSWORD }}"},
            call("last", "echo", text="{{ input.last }}"),
        ],
        "output": "{{ steps }}",
    }


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    with Ledger(tmp_path_factory.mktemp("guarded"), token=CANARIES["token"]) as server:
        server.fault(error=ECHO, tool="get", where={"id": 0})
        server.fault(rpc_error=-32603, message=ECHO, tool="get", where={"id": 1})
        server.fault(status=400, body=ECHO, tool="get", where={"id": 2})
        server.fault(error=ECHO, tool="echo", where={"text": "bad"})
        yield server


@pytest.fixture
def refusing_claude():
    with FakeClaude(lambda body: status(400, message=ECHO), api_key=CANARIES["account"]) as claude:
        yield claude


async def test_written_canaries_are_absent_from_all_that_is_stored_or_logged(project, guarded, refusing_claude, caplog):
    caplog.set_level(logging.DEBUG)
    with Ledger(project.directory, "stdio") as stdio:
        chain = leaky(guarded, stdio, refusing_claude, CANARIES.get)
        good, bad = [await project.run(chain, {"last": last}, rows=ids(4)) for last in ("good", "bad")]
    assert (good.status, good.output["rows"]["succeeded"], bad.error.code) == ("completed", 1, "tool_error")
    assert good.output["environment"]["result"]["SERVICE_PASSWORD"] == "[redacted]"
    assert guarded.calls("inspect")[-1]["arguments"] == {"q": {"password": CANARIES["argument"]}}
    assert "[redacted]" in bad.error.message and "[redacted]" in good.output["prompt"]["error"]["message"]
    histories = b"".join([await history_bytes(project.runs.client, record.id) for record in (good, bad)])
    for kept in (histories, blob_bytes(project), caplog.text.encode(), bad.model_dump_json().encode()):
        assert b"[redacted]" in kept and leaks(kept) == []


async def test_canaries_from_the_environment_are_absent_from_what_commands_print(
    idle_project, guarded, refusing_claude
):
    project, env = idle_project, {place.upper(): canary for place, canary in CANARIES.items()}
    with Ledger(project.directory, "stdio") as stdio:
        path = project.write(leaky(guarded, stdio, refusing_claude, lambda place: f"${{{place.upper()}}}"))
        given = json.dumps({"last": "bad", "rows": ids(4)})
        run_id = project.settings.task_queue
        done = [await asyncio.to_thread(project.cli, "run", path, "--input", given, "--id", run_id, "--json", env=env)]
    done.append(await asyncio.to_thread(project.cli, "audit", run_id, "--json"))
    assert [each.returncode for each in done] == [1, 0]
    printed = "".join(each.stdout + each.stderr for each in done).encode()
    for kept in (printed, blob_bytes(project), await history_bytes(project.runs.client, run_id)):
        assert b"[redacted]" in kept and leaks(kept) == []


async def test_a_waiting_run_shows_no_credential(project, ledger, monkeypatch):
    monkeypatch.setenv("MAIL_TOKEN", "canary-mail-7f3a9")
    record = await project.run(flow(ledger, call("write", "create", id=1, note="${MAIL_TOKEN}"), writes="ask"))
    assert record.waiting[0].calls[0]["arguments"]["note"] == "[redacted]"
    assert leaks(await history_bytes(project.runs.client, record.id) + blob_bytes(project)) == []
    await project.decide(record.id, "approve")
    assert ledger.calls()[0]["arguments"]["note"] == "canary-mail-7f3a9"


async def test_a_credential_is_not_passed_to_a_sub_flow(project, monkeypatch):
    monkeypatch.setenv("MAIL_TOKEN", "canary-mail-7f3a9")
    project.write(flow(None, value("a", x=1)), "inner")
    record = await project.run(
        flow(None, {"id": "sub", "type": "flow", "flow": "inner", "input": {"k": "${MAIL_TOKEN}"}})
    )
    assert record.error.code == "blocked"
    assert leaks(await history_bytes(project.runs.client, record.id) + blob_bytes(project)) == []


async def test_ordinary_data_is_never_redacted(project, ledger, monkeypatch):
    monkeypatch.setenv("AUTH_PROVIDER", "google")
    data = {"page_token": "Cg8xMjM0NTY3ODkwYWJjZGVm", "key": "PROJ-1234", "token": "bitcoin", "id": UUID}
    data |= {"path": "/srv/a1b2c3d4e5f6a7b8c9d0/report.csv", "hint": "Your password: expired", "by": "${AUTH_PROVIDER}"}
    headers = {"X-Tenant-Id": UUID, "Idempotency-Key": "order-1234"}
    record = await project.run(flow(ledger, call("a", "inspect", q=data), connection={"headers": headers}))
    assert record.output["result"]["q"] == data | {"by": "google"}


@pytest.mark.parametrize(
    ("written", "found"),
    [
        ({"url": "https://ann:hunter22@h.example/mcp"}, ["hunter22"]),
        ({"url": "http://auth:8080/a:b?x=1&api_key=hunter22"}, ["hunter22"]),
        ({"url": "https://h.example/?x=${ACME_KEY:-hunter22}&y=${secret:0a1b2c3d}"}, ["${ACME_KEY:-hunter22}"]),
        ({"args": ["Server=db;Password=hunter22", "--config=token=hunter33"]}, ["hunter22", "hunter33"]),
        ({"url": f"https://h.example/s/{UUID}/mcp"}, [UUID]),
        ({"url": f"https://h.example/workspaces/{UUID}/mcp?page_token=abcdefgh"}, []),
        ({"args": ["postgres://postgres@localhost/shop", "/srv/a1b2c3d4e5f6a7b8c9d0"]}, []),
        ({"args": ["--header", "Authorization: Bearer hunter22", "--api-key=hunter33"]}, ["hunter22", "hunter33"]),
        ({"args": ["ghp_abcdefghijklmnopqrst"]}, ["ghp_abcdefghijklmnopqrst"]),
        ({"env": {"PROJECT_ID": UUID, "KEY_FILE": "/etc/key.pem", "TOKEN_URL": "https://h.example/token"}}, []),
        ({"env": {"ACME": UUID}, "oauth": {"client_id": "public-id", "client_secret": "hunter22"}}, [UUID, "hunter22"]),
    ],
)
def test_what_counts_as_a_credential(written, found):
    assert [secret for _, secret in find_credentials({"connections": {"acme": written}})] == found


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text("abcXYZ019+/=&\"' é", min_size=4, max_size=20), st.text("user:", max_size=5))
def test_an_echo_is_recognised_however_it_is_spelt(tmp_path_factory, tail, before):
    secrets, secret = Secrets(tmp_path_factory.getbasetemp()), f"canary-{tail}"
    secrets.keep(secret)
    encoded = b64encode(f"{before}{secret}!".encode()).decode()
    for echo in (secret, quote(secret), json.dumps(secret, ensure_ascii=False), encoded, shorten(f"{secret}!!", 9)):
        assert "[redacted]" in secrets.redact(echo) and "canary" not in secrets.redact(echo)


async def test_any_librarys_log_lines_and_tracebacks_are_redacted(project, caplog):
    await project.run(flow(None, value("a", x=1)))
    project.runs.runtime.secrets.keep(secret := CANARIES["token"])
    try:
        raise ValueError(secret)
    except ValueError:
        logging.getLogger("some.library").exception("GET /?key=%s", secret)
    assert "key=[redacted]" in caplog.text and "ValueError: [redacted]" in caplog.text
    assert secret not in caplog.text


async def test_progress_is_redacted_in_heartbeats(project, ledger):
    chain = flow(ledger, call("a", "progress", steps=1, seconds=20), connection={"headers": {"X-Key": "step 1"}})
    run = await project.start(chain)

    async def progress():
        step = (await run.view()).record.steps.get("a")
        return step and (step.progress or {}).get("call")

    assert (await until(progress))["message"] == "[redacted]"
    await run.cancel()
    await project.wait(run.id)


async def test_a_stdio_server_gets_only_its_own_variables_and_whole_arguments(project, monkeypatch):
    monkeypatch.setenv("OTHER_SETTING", "private")
    with Ledger(project.directory, "stdio") as stdio:
        connection = {"env": {"MINE": "{{ input }}"}, "args": [*stdio.command[1:], "--token={{ input }}"]}
        data = "a b; --handshake $(id) ${OTHER_SETTING}"
        seen = (await project.run(flow(stdio, call("a", "environment"), connection=connection), data)).output["result"]
    assert seen.pop("MINE") == data
    assert {name for name in seen if not name.startswith(("LC_", "__CF"))} <= {
        "HOME",
        "LOGNAME",
        "PATH",
        "SHELL",
        "TERM",
        "USER",
    }


async def test_data_cannot_send_a_credential_elsewhere(project, ledger):
    port = {
        "port": ledger.port,
        "url": ledger.url,
        "rest": f":{ledger.port}/mcp",
        "line": "a\r\nX-Other: b",
        "run": "true",
    }
    token = {"token": "hunter22"}
    for connection, code in [
        ({"url": "{{ input.url }}", **token}, "blocked"),
        ({"url": "http://127.0.0.1:{{ input.port }}/mcp", **token}, "blocked"),
        ({"url": "http://127.0.0.1{{ input.rest }}", "headers": {"X-Api-Key": "hunter22"}}, "blocked"),
        ({"url": "{{ input.url }}?api_key=hunter22"}, "blocked"),
        ({"command": "{{ input.run }}", "env": {"API_KEY": "hunter22"}}, "blocked"),
        ({"url": ledger.url, "headers": {"X-Note": "{{ input.line }}"}}, "invalid_arguments"),
    ]:
        steps = [call("a", "get", id=1) | {"connection": connection}]
        steps += [{"id": "a", "type": "http", **connection}] if connection.keys() <= {"url", "headers"} else []
        for step in steps:
            assert (await project.run({"steps": [step]}, port)).error.code == code
    assert ledger.calls() == []


async def test_data_in_a_url_stays_one_value(project, ledger):
    step = {"id": "a", "type": "http", "url": f"{ledger.url}/{{{{ input }}}}?q={{{{ input }}}}", "accept_errors": True}
    [line] = await project.audit((await project.run({"steps": [step]}, "../x?y=1&z#")).id)
    assert line["arguments"]["url"] == f"{ledger.url}/..%2Fx%3Fy%3D1%26z%23?q=..%2Fx%3Fy%3D1%26z%23"


async def test_local_state_is_its_owners_alone_even_in_a_loose_home(idle_project, ledger):
    home = idle_project.settings.home
    folders = [home, home / "blobs", home / "secrets"]
    for folder in folders:
        folder.mkdir(exist_ok=True)
        folder.chmod(0o755)
    async with idle_project.worker():
        await idle_project.run(flow(ledger, call("a", "get", id=1), connection={"token": "hunter22"}))
    [lifted] = (home / "secrets").iterdir()
    assert [stat.S_IMODE(path.stat().st_mode) for path in (*folders, lifted)] == [0o700, 0o700, 0o700, 0o600]
