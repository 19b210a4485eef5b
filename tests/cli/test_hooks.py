"""Webhooks and callbacks through `worker --hooks` and `chainstay ui`, as processes."""

import asyncio
import signal

from tests.support.console import TOKEN, Visitor, open_ui
from tests.support.flows import call, called, create, flow
from tests.support.project import until
from tests.support.servers import free_port
from tests.support.workers import Deployed
from tests.test_patterns import example


async def address_from(ledger, number):
    return (await until(lambda: ledger.calls("create")[number:]))[0]["arguments"]["note"]


async def test_the_example_takes_a_webhook_and_after_a_restart_its_callback(idle_project, ledger):
    idle_project.write(example("paid_orders"), "paid_orders")
    env = {"SHOP_WEBHOOK_TOKEN": "made-up-shop-token", "PAYMENTS_MCP_URL": ledger.url, "WAREHOUSE_MCP_URL": ledger.url}
    env |= {"CHAINSTAY_WEB_TOKEN": TOKEN}
    port = free_port()
    order = {"json": {"order": 7, "shop": "a"}, "headers": {"Authorization": "Bearer made-up-shop-token"}}
    async with Visitor(f"http://127.0.0.1:{port}", TOKEN) as sender:
        worker = await Deployed(idle_project, "--hooks", port, "--web", free_port(), env=env).ready()
        for path in ("/", "/flows", "/sign-in", "/static/console.css", "/wait/any", "/hooks/../flows", "/hooks"):
            assert (await sender.http.get(path)).status_code == 404
        run = (await sender.http.post("/hooks/paid_orders", **order)).json()
        address = await address_from(ledger, 0)
        assert address.startswith(f"{sender.url}/callbacks/")
        await worker.drain()

        env |= {"CHAINSTAY_HOOKS_URL": "https://hooks.example", "CHAINSTAY_WEB_URL": "https://console.example"}
        await Deployed(idle_project, "--hooks", port, env=env).ready()
        assert (await sender.http.post("/hooks/paid_orders", **order)).json() == run
        assert (await sender.http.post(address, data={"status": "paid"})).status_code == 202
        assert (await idle_project.wait(run["id"])).output == {"order": 7, "payment": "paid"}
        assert called(ledger, "create") == called(ledger, "put") == [7]
        await sender.http.post("/hooks/paid_orders", **order | {"json": {"order": 8}})
        assert (await address_from(ledger, 1)).startswith("https://hooks.example/callbacks/")


async def test_ui_runs_a_webhook_and_carries_on_a_stopped_run_at_its_callback(idle_project, ledger):
    steps = call("ask", "create", id=1, note="{{ run.callback_url }}"), {"id": "w", "type": "wait_for", "event": "e"}
    path = idle_project.write(flow(ledger, *steps, create("after", 2), webhook={"verify": "none"}))
    _, found = await open_ui(idle_project, "--port", 0)
    url, run_id = found["console"].partition("/?")[0], idle_project.settings.task_queue
    command = idle_project.spawn("run", path, "--id", run_id, env={"CHAINSTAY_WEB_URL": url})
    address = await address_from(ledger, 0)
    command.send_signal(signal.SIGINT)
    await asyncio.to_thread(command.wait, 60)
    async with Visitor(url) as sender:
        assert (await sender.http.post(f"{address}/e")).status_code == 202
        assert (await idle_project.wait(run_id)).status == "completed"
        started = (await sender.http.post("/hooks/flow")).json()["id"]
        await sender.http.post(f"{await address_from(ledger, 2)}/e")
        assert (await idle_project.wait(started)).status == "completed"
    assert called(ledger, "create") == [1, 1, 2, 2]
