"""The nodes that are not MCP's or Claude's."""

import json

import pytest

from tests.support.flows import QUICK_RETRY, flow, ids, value


def request(method, url, **fields):
    return {"id": "ask", "type": "http", "method": method, "url": url, "retry": QUICK_RETRY, **fields}


async def test_http_sends_data_as_values(project, web):
    step = request(
        "post", web.url + "/a/{{ input.x }}", headers={"X-Tag": "{{ input.x }}"}, body={"x": "{{ input.x }}"}
    )
    output = (await project.run(flow(None, step), {"x": 'b/"c'})).output
    assert (output["status"], output["body"]["path"], output["body"]["tag"]) == (200, "/a/b%2F%22c", 'b/"c')
    assert json.loads(output["body"]["body"]) == {"x": 'b/"c'}
    assert (await project.run(None, {"x": "a\r\nX-Other: 1"})).error.code == "invalid_arguments"


@pytest.mark.parametrize(
    ("method", "code", "sent"), [("GET", "connection", 3), ("PUT", "connection", 3), ("POST", "outcome_unknown", 1)]
)
async def test_the_method_decides_what_is_sent_again(project, web, method, code, sent):
    record = await project.run(flow(None, request(method, web.url + "/503")))
    assert (record.error.code, len(web.seen)) == (code, sent)


async def test_http_per_row(project, web):
    step = request("GET", web.url + "/{{ row.id }}", select="path", for_each="{{ rows }}")
    assert [row["ask"] for row in (await project.run(flow(None, step), rows=ids(3))).output["rows"]] == [
        "/0",
        "/1",
        "/2",
    ]


async def test_runaway_scripts_and_templates_fail_while_other_runs_go_on(project, monkeypatch):
    monkeypatch.setattr("chainstay.limits.TEMPLATE_SECONDS", 1.5)
    spin = {"id": "spin", "type": "script", "javascript": "for (;;) {}", "timeout": "3s"}
    loop = value("loop", x="{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")
    stuck = [await project.start(flow(None, step), name=step["id"]) for step in (spin, loop)]
    other = await project.run(
        flow(None, {"id": "add", "type": "script", "javascript": "return `${a + 1}`", "with": {"a": 1}})
    )
    assert (other.output, (await stuck[0].view()).record.status) == ({"result": "2"}, "running")
    assert [(await project.wait(handle.id)).error.code for handle in stuck] == ["script_error", "too_large"]


async def test_log_wait_and_fail(project):
    steps = [
        {"id": "say", "type": "log", "message": "Hello {{ input.name }}"},
        {"id": "nap", "type": "wait", "duration": "{{ input.nap }}"},
        {"id": "stop", "type": "fail", "message": "{{ steps.say.message }} after {{ steps.nap.seconds }}"},
    ]
    handle = await project.start(flow(None, *steps), {"name": "you", "nap": "200ms"})
    said = [line["text"] async for _, lines in handle.follow() for line in lines]
    record = await project.wait(handle.id)
    assert (said, record.error.code, record.steps["nap"].seconds >= 0.2) == (["Hello you"], "failed", True)
    assert record.error.message.endswith("step stop: Hello you after 0.2")


async def test_data_that_looks_like_a_handle_stays_data(project):
    forged = {"$table": "runs/other/values/x", "rows": 3}
    chain = flow(None, value("both", real="{{ rows }}", forged="{{ input.forged }}"), output="{{ steps.both }}")
    assert (await project.run(chain, {"forged": forged}, rows=ids(1))).output == {
        "real": [{"id": "0"}],
        "forged": forged,
    }


async def test_large_and_deep_values_never_wedge_a_run(project):
    project.write(flow(None, value("size", n="{{ input.text | length }}")))
    assert (await project.run(None, {"text": "x" * 5_000_000})).output == {"n": 5_000_000}
    deep = []
    for _ in range(195):
        deep = [deep]
    assert (await project.run(None, {"text": deep})).status in ("completed", "failed")
    nest = {"id": "nest", "type": "script", "javascript": "let a = []; for (let i = 0; i < 190; i++) a = [a]; return a"}
    assert (await project.run(flow(None, nest))).error.code == "too_large"


async def test_the_workflow_result_is_the_output_and_a_large_table_is_a_handle(project):
    project.write(flow(None, value("mark", seen=True) | {"for_each": "{{ rows }}"}))
    small, large = [(await project.run(None, {"rows": ids(count)})).id for count in (2, 3000)]
    results = [await project.runs.client.get_workflow_handle(each).result() for each in (small, large)]
    assert results[0]["rows"] == [{**row, "seen": True, "_success": True} for row in ids(2)]
    assert (results[1]["succeeded"], set(results[1]["rows"])) == (3000, {"$table", "rows"})
