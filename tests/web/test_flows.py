"""The flows, and starting one from its form."""

import asyncio

from tests.support.flows import called, each, flow, loop, value

INPUTS = {
    "zip": {"type": "string"},
    "count": {"type": "integer", "default": 3},
    "rate": {"type": "number", "default": 1.5},
    "fast": {"type": "boolean", "default": True},
    "size": {"enum": [1, "big"]},
    "tags": {"type": "array", "items": {"enum": ["a", "b"]}, "default": ["a"]},
    "filter": {"type": "object", "default": {"x": 1}},
    "note": {"type": "string", "default": "one\ntwo"},
    "maybe": {"type": ["integer", "null"], "default": None},
}


def run_id(page):
    return page.url.path.removeprefix("/runs/")


async def test_a_form_is_made_from_the_inputs(idle_project, console):
    idle_project.write(
        {"description": "Echoes.", "inputs": INPUTS, "steps": [value("x", x=1)], "output": "{{ input }}"}
    )
    page = await console.follow(await console.sees("/flows", "Echoes."), "flow")
    defaults = {name: schema["default"] for name, schema in INPUTS.items() if "default" in schema}
    given = {"field.zip": "00123", "field.size": "1", "do": "start"}
    started = await console.submit(page, given)
    assert (await idle_project.wait(run_id(started))).output == defaults | {"zip": "00123", "size": 1}

    changed = {
        "count": "4",
        "fast": "false",
        "tags": ["a", "b"],
        "filter": '{"y": [2]}',
        "note": "",
        "maybe": "7",
        "rate": "",
    }
    started = await console.submit(page, given | {f"field.{name}": typed for name, typed in changed.items()})
    expected = {
        "count": 4,
        "fast": False,
        "tags": ["a", "b"],
        "filter": {"y": [2]},
        "note": "",
        "maybe": 7,
        "rate": 1.5,
    }
    assert (await idle_project.wait(run_id(started))).output == expected | {"zip": "00123", "size": 1}
    for name, typed, said in (
        ("count", "many", "expected an integer"),
        ("filter", "{", "not valid JSON"),
        ("zip", "", "zip"),
    ):
        assert said in (await console.submit(page, given | {f"field.{name}": typed}, status=400)).text


async def test_a_flows_problems_are_shown_and_keep_it_from_starting(idle_project, console):
    idle_project.write("steps:\n  - id: a\n    type: sett\n", "broken")
    idle_project.write({"steps": [{"id": "code", "type": "script", "javascript": "return ("}]}, "script")
    assert "1 problem" in (await console.get("/flows")).text
    for name, said in (("broken", "broken.yaml:3"), ("script", "SyntaxError")):
        page = await console.get(f"/flows/{name}")
        assert said in page.text and "Start now" not in page.text
        assert (await console.http.post(f"/flows/{name}", data={"do": "start"})).status_code == 400
    await console.get("/flows/..%2Fconnections", 404)


async def test_a_bad_upload_is_refused_by_its_own_name(idle_project, console, ledger):
    idle_project.write(flow(ledger, each("write", "create"), columns={"id": "integer"}))
    page = await console.get("/flows/flow")
    assert "Choose its file" in (await console.submit(page, do="start", status=400)).text
    uploads = {"../../a.csv": b"id\n1\nx\n", "b.pdf": b"%PDF", "c.csv": b"", "d.xlsx": b"not a workbook"}
    for name, content in uploads.items():
        said = (await console.submit(page, do="start", files={"rows": (name, content)}, status=400)).text
        assert name[-5:] in said and "/tmp" not in said
    assert ledger.calls("create") == []


async def test_a_form_or_a_dry_run_starts_one_run_and_only_as_it_was_shown(idle_project, console, ledger):
    idle_project.write(flow(ledger, each("write", "create")))
    page, files = await console.get("/flows/flow"), {"rows": ("people.csv", b"id\n1\n2\n3\n")}
    twice = await asyncio.gather(*(console.submit(page, do="dry", limit="2", files=files) for _ in range(2)))
    assert twice[0].url == twice[1].url
    dry = await console.sees(twice[0].url, "Start the real run")
    assert "write would make 2 calls: create on acme" in dry.text and ledger.calls("create") == []
    withheld = await console.get(dry.url, step="write", outcome="withheld")
    assert withheld.rows == ['1 Withheld {"id":1} 1', '2 Withheld {"id":2} 2']

    idle_project.write(flow(ledger, each("write", "put")))
    assert "Make a new dry run" in (await console.submit(dry, do="start", status=400)).text
    idle_project.write(flow(ledger, each("write", "create")))
    (real,) = {run_id(each) for each in await asyncio.gather(*(console.submit(dry, do="start") for _ in range(3)))}
    await idle_project.wait(real)
    assert called(ledger, "create") == [1, 2]
    assert run_id(await console.follow(await console.get(dry.url), "See the real run")) == real
    assert (await console.http.post(f"/runs/{real}", data={"do": "start"})).status_code == 400


async def test_the_form_asks_for_what_only_steps_in_place_read(idle_project, console):
    inner = value("count", rows="{{ rows | length }}", given="{{ input }}")
    idle_project.write({"description": "Counts.", "steps": [loop(inner, over="[1]")]})
    page = await console.follow(await console.sees("/flows", "Counts."), "flow")
    assert "How to read the table" in page.text
    assert "it takes any value" in page.text
