"""CHAINSTAY_ENCRYPTION_KEY."""

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.converter import DataConverter, PayloadCodec

from chainstay.errors import ChainstayError
from chainstay.protocol.decisions import Decision
from chainstay.storage.blobs import Blobs
from chainstay.storage.cipher import Cipher
from chainstay.storage.payloads import data_converter
from tests.support.flows import call, called, each, flow
from tests.support.project import until
from tests.support.stored import blob_bytes, history_bytes

OLD, NEW = "o" * 32, "n" * 32
PRIVATE = "private-detail"


async def test_payloads_failures_memo_and_blobs_are_encrypted(idle_project, ledger):
    project = idle_project
    project.write(flow(ledger, call("ask", "create", id=1, note="{{ input.note }}"), writes="ask"), "inner")
    steps = [
        each("rows", "get"),
        {"id": "say", "type": "log", "message": "{{ input.note }}"},
        {"id": "sub", "type": "flow", "flow": "inner", "input": {"note": "{{ input.note }}"}},
        call("last", "fail", message="{{ input.note }}"),
    ]
    async with project.worker(encryption_key=OLD):
        given = {"note": PRIVATE, "large": PRIVATE * 50_000, "rows": [{"id": 1, "note": PRIVATE}]}
        record = await project.run(flow(ledger, *steps), given)
        assert PRIVATE in record.waiting[0].message
        record = await project.decide(record.id, "approve", reason=PRIVATE)
    assert PRIVATE in record.error.message
    assert PRIVATE.encode() not in await history_bytes(project.runs.client, record.id) + blob_bytes(project)


async def test_a_run_waits_for_a_worker_with_its_key_and_survives_rotation(idle_project, ledger):
    project = idle_project
    async with project.worker(encryption_key=OLD):
        record = await project.run(flow(ledger, call("write", "create", id=1), writes="ask"))
    run = project.runs.get(record.id)
    await run.decide(Decision(action="approve"))

    async def refused():
        history = await project.runs.client.get_workflow_handle(record.id).fetch_history()
        return any(event.HasField("workflow_task_failed_event_attributes") for event in history.events)

    async with project.worker(encryption_key=NEW):
        await until(refused)
        with pytest.raises(OSError, match="CHAINSTAY_ENCRYPTION_KEY"):
            await project.wait(record.id)
    assert ledger.calls() == []
    async with project.worker(encryption_key=f"{NEW},{OLD}"):
        assert (await project.wait(record.id, for_people=True)).status == "completed"
        later = await project.run(flow(ledger, call("read", "get", id=2)))
    await project.connect(encryption_key=NEW)
    assert ((await project.wait(later.id)).output["result"]["id"], called(ledger, "create")) == (2, [1])


async def test_an_owners_codec_does_not_turn_encryption_off(tmp_path):
    class Wrapping(PayloadCodec):
        async def encode(self, payloads):
            return [Payload(metadata={"encoding": b"wrapped"}, data=each.SerializeToString()) for each in payloads]

        async def decode(self, payloads):
            return [Payload.FromString(each.data) for each in payloads]

    converter = data_converter(Blobs(str(tmp_path), Cipher(OLD)), DataConverter(payload_codec=Wrapping()))
    [payload] = await converter.encode([PRIVATE])
    assert PRIVATE.encode() not in payload.data
    assert await converter.decode([payload]) == [PRIVATE]


def test_a_short_key_is_refused():
    with pytest.raises(ChainstayError, match="openssl rand"):
        Cipher(f"{NEW},password")
