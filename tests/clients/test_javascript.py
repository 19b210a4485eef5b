import asyncio
import sys

import psutil
import pytest

from chainstay import limits
from chainstay.clients.javascript import JavaScript
from chainstay.errors import ChainstayError


@pytest.fixture
async def js():
    javascript = JavaScript()
    yield javascript
    await javascript.close()
    assert not children()


def children(pid=None):
    found = []
    for child in psutil.Process(pid).children():
        try:
            if any("javascript_child" in word for word in child.cmdline()):
                found.append(child)
        except psutil.Error:
            continue
    return found


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.02)


async def failure(js, body, variables=None, code="script_error", **options):
    with pytest.raises(ChainstayError) as caught:
        await js.run(body, variables or {}, **options)
    assert caught.value.code == code
    return caught.value.message


async def test_variables_go_in_and_json_comes_out(js):
    value = {"text": "é😀\0\u2028`${x}`", "list": [1, 0.1, None, True], "__proto__": {"a": 1}}
    assert await js.run("console.log(row); return [row, n + 1] // end", {"row": value, "n": 1}) == [value, 2]
    assert await js.run("", {}) is None
    assert await js.run("return new Date(0)", {}) == "1970-01-01T00:00:00.000Z"


async def test_long_integers_pass_through_exactly(js):
    row = {"id": 2**53 + 1, "debt": -(10**30), "safe": 2**53 - 1}
    body = "return [{...row}, String(row.id), JSON.stringify([row.id]), row.safe - 1]"
    assert await js.run(body, {"row": row}) == [row, str(2**53 + 1), f"[{2**53 + 1}]", 2**53 - 2]
    assert "bigint" in (await failure(js, "return row.id + 1", {"row": row})).lower()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("const a = 1;\nreturn a.b.c", "Line 2 of the script: TypeError"),
        ("\n\nthrow new Error('no good')", "Line 3 of the script: Error: no good"),
        ("JSON.parse('\\n\\n\\nx');\n\n\n1", "Line 1 of the script: SyntaxError"),
        ("throw 'plain'", "plain"),
        ("throw {message: 'from an object'}", "from an object"),
        ("throw null", "threw null"),
        ("if (true) {", "Line 1 of the script: SyntaxError"),
        ("return {f() {}}", 'a function at "f"'),
        ("const a = {}; a.a = a; return a", "circular"),
        ("return 1n", "BigInt"),
        ("return {total: 0 / 0}", 'NaN at "total"'),
        ("return new Set([1])", "Array.from"),
        ("return Promise.resolve(1)", "synchronous"),
        ("function f() { f() } f()", "call stack"),
        ("return require('fs')", "require is not defined"),
    ],
)
async def test_failures_say_what_and_where(js, body, words):
    assert words in await failure(js, body)
    assert await js.run("return 1", {}) == 1


async def test_a_variable_needs_a_javascript_name(js):
    assert "'first name'" in await failure(js, "return 1", {"first name": 1})
    assert "class" in await failure(js, "return 1", {"class": 1})


async def test_calls_share_a_process_and_nothing_else(js):
    await js.run("globalThis.left = 1; Array.prototype.map = null", {})
    body = "return [typeof left, typeof std, typeof os, typeof fetch].map(String)"
    assert await js.run(body, {}) == ["undefined"] * 4
    [child] = children()
    assert "PATH" not in child.environ()


async def test_syntax_is_checked_without_running(js):
    assert await js.syntax_error("while (true) {}") is None
    assert await js.syntax_error("}); while (true) {} (function () {") is None
    assert "Line 2" in await js.syntax_error("1;\nlet = = 2")


@pytest.mark.parametrize("body", ["while (true) {}", "return /(a+)+$/.test('a'.repeat(60) + 'b')"])
async def test_time_limit(js, body):
    assert "stopped after 0.2 s" in await failure(js, body, seconds=0.2)
    await until(lambda: not children())


@pytest.mark.parametrize("item", ["'x'.repeat(1e6) + a.length", "{a: {}}"])
async def test_memory_limit(js, monkeypatch, item):
    monkeypatch.setattr(limits, "SCRIPT_MEMORY", 16 * limits.MB)
    assert "16 MB of memory" in await failure(js, f"const a = []; for (;;) a.push({item})")


async def test_result_limit_counts_bytes(js, monkeypatch):
    monkeypatch.setattr(limits, "RESULT_BYTES", limits.MB)
    assert "1 MB" in await failure(js, "return '€'.repeat(400000)", code="too_large")


async def test_a_large_table(js):
    rows = [{"id": at, "name": f"n{at}"} for at in range(100_000)]
    assert await js.run("return rows.filter(row => row.id % 2)", {"rows": rows}) == rows[1::2]


async def test_runaways_hold_up_nobody_and_die_when_cancelled(js):
    runaways = [asyncio.create_task(js.run("while (true) {}", {}, seconds=120)) for _ in range(100)]
    await until(lambda: len(children()) >= 8)
    spinning = children()
    assert await asyncio.gather(*(js.run("return n", {"n": n}) for n in range(50))) == list(range(50))
    assert not any(task.done() for task in runaways)
    for task in runaways:
        task.cancel()
    await asyncio.gather(*runaways, return_exceptions=True)
    await until(lambda: not any(map(alive, spinning)))


async def test_a_child_that_dies_is_replaced(js):
    await js.run("", {})
    [child] = children()
    call = asyncio.create_task(failure(js, "while (true) {}"))
    await asyncio.sleep(0.05)
    child.kill()
    assert "ended without an answer" in await call
    assert await js.run("return 1", {}) == 1


async def test_a_spinning_child_dies_with_its_parent():
    program = (
        "import asyncio; from chainstay.clients.javascript import JavaScript\n"
        "asyncio.run(JavaScript().run('while (true) {}', {}, seconds=120))"
    )
    parent = await asyncio.create_subprocess_exec(sys.executable, "-c", program)
    try:
        await until(lambda: any(child.cpu_times().user > 0.2 for child in children(parent.pid)))
        [child] = children(parent.pid)
    finally:
        parent.kill()
        await parent.wait()
    await until(lambda: not alive(child))
