import json

import pytest

from chainstay import ChainstayError
from chainstay.testing import FlowTester
from tests.support.flows import create
from tests.support.senders import SECRET, signed


async def test_a_webhook_is_delivered_with_or_without_its_signature(tmp_path, monkeypatch):
    webhook = {"verify": "stripe", "secret": "${HOOK}", "when": "body.type == 'paid'", "input": "{{ body.data }}"}
    connections = {"acme": {"url": "http://127.0.0.1:9/mcp", "writes": "allow"}}
    steps = [create("make", "{{ input.n }}", delay_before="3d")]
    (tmp_path / "paid.json").write_text(json.dumps({"webhook": webhook, "connections": connections, "steps": steps}))
    event = {"id": "evt_1", "type": "paid", "data": {"n": 1}}
    async with FlowTester(tmp_path, connections=tmp_path / "connections.yaml") as flows:
        flows.tool("acme", "create", {"saved": True})
        assert await flows.webhook("paid", {"type": "refunded"}) is None
        run = await flows.webhook("paid", event)
        assert run.output["result"] == {"saved": True}

        monkeypatch.setenv("HOOK", SECRET)
        content = json.dumps(event).encode()
        assert (await flows.webhook("paid", content, headers=signed("stripe", content), verify=True)).id == run.id
        with pytest.raises(ChainstayError, match="Stripe-Signature is missing"):
            await flows.webhook("paid", event | {"id": "evt_2"}, verify=True)
        assert [call.arguments for call in flows.calls] == [{"id": 1}]
