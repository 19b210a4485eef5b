"""Chainstay on a worker that has its own workflows, and calls from those workflows."""

import json
import uuid
from contextlib import asynccontextmanager

import pytest
from temporalio.api.common.v1 import Payload
from temporalio.client import Client, WorkflowFailureError
from temporalio.converter import (
    CompositePayloadConverter,
    DataConverter,
    DefaultPayloadConverter,
    EncodingPayloadConverter,
    PayloadCodec,
)
from temporalio.exceptions import CancelledError
from temporalio.worker import Replayer, Worker

import chainstay
from chainstay import ChainstayPlugin, Runs
from tests.support.claude_script import reply, tool_use
from tests.support.claude_server import FakeClaude
from tests.support.flows import each, flow, ids
from tests.support.own_workflows import Asking, Calling, Doubling, Money, double
from tests.support.project import until


class MoneyEncoding(EncodingPayloadConverter):
    encoding = "text/money"

    def to_payload(self, value):
        if isinstance(value, Money):
            return Payload(metadata={"encoding": b"text/money"}, data=b"%d" % value.cents)
        return None

    def from_payload(self, payload, type_hint=None):
        return Money(int(payload.data))


class OwnConverter(CompositePayloadConverter):
    def __init__(self):
        super().__init__(MoneyEncoding(), *DefaultPayloadConverter.default_encoding_payload_converters)


class Reversing(PayloadCodec):
    async def encode(self, payloads):
        return [Payload(metadata={"encoding": b"reversed"}, data=each.SerializeToString()[::-1]) for each in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(each.data[::-1]) for each in payloads]


@asynccontextmanager
async def own_worker(project, **options):
    """Gives a function that starts one of the user's workflows."""
    client = await Client.connect(project.address, plugins=[ChainstayPlugin(project.settings)], **options)
    project.runs, queue = Runs(client), project.settings.task_queue
    async with Worker(client, task_queue=queue, workflows=[Doubling, Calling, Asking], activities=[double]):
        yield lambda kind, *args: client.start_workflow(kind.run, args=args, id=uuid.uuid4().hex, task_queue=queue)


@pytest.fixture
async def start(idle_project, ledger):
    idle_project.connections({"acme": ledger.connection(read_only=["slow"])})
    async with own_worker(idle_project) as start:
        yield start


async def waiting_call(project, parent):
    """As a person finds it, in the list of runs."""

    async def found():
        listed = [record async for record in project.runs.recent() if record.id.startswith(f"{parent.id}.")]
        return next((record for record in listed if record.status == "waiting"), None)

    return await until(found)


def test_every_export_resolves():
    assert [getattr(chainstay, name).__name__ for name in dir(chainstay)] == dir(chainstay)


@pytest.mark.filterwarnings("error::DeprecationWarning:temporalio")
async def test_the_owners_converter_and_codec_stay_in_force(idle_project, ledger):
    converter = DataConverter(payload_converter_class=OwnConverter, payload_codec=Reversing())
    async with own_worker(idle_project, data_converter=converter) as start:
        own = await start(Doubling, Money(21))
        assert await own.result() == Money(42)
        given = (await own.fetch_history()).events[0].workflow_execution_started_event_attributes.input.payloads[0]
        assert Payload.FromString(given.data[::-1]).data == b"21"
        idle_project.write(flow(ledger, each("save", "create"), writes="ask"))
        record = await idle_project.run(None, {"rows": ids(3)})
        assert (await idle_project.decide(record.id, "approve")).output["succeeded"] == 3


async def test_a_write_waits_for_a_person_is_sent_once_and_replays(idle_project, start, ledger):
    arguments = {"id": "4", "note": "{{ 1 + 1 }} ${HOME}"}
    parent = await start(Calling, "create", arguments)
    record = await waiting_call(idle_project, parent)
    assert ledger.calls() == []
    await idle_project.decide(record.id, "approve")
    assert await parent.result() == arguments | {"id": 4}
    assert len(ledger.calls()) == 1
    replayer = Replayer(workflows=[Calling], plugins=[ChainstayPlugin(idle_project.settings)])
    await replayer.replay_workflow(await parent.fetch_history())


async def test_a_failure_has_its_code_as_its_type(start):
    with pytest.raises(WorkflowFailureError) as raised:
        await (await start(Calling, "fail", {"message": "quota"})).result()
    assert (raised.value.cause.type, "quota" in raised.value.cause.message) == ("tool_error", True)


async def test_a_large_result_arrives_whole_and_stays_out_of_history(start, ledger):
    parent = await start(Calling, "big", {"size": 3_000_000})
    assert await parent.result() == 3_000_000
    assert len(ledger.calls()) == 1
    assert sum(event.ByteSize() for event in (await parent.fetch_history()).events) < 20_000


@pytest.mark.parametrize("end", ["cancel", "terminate"])
async def test_ending_the_workflow_records_the_write_in_flight(idle_project, start, ledger, end):
    ledger.fault(hold=True)
    parent = await start(Calling, "create", {"id": 1})
    record = await waiting_call(idle_project, parent)
    await idle_project.runs.get(record.id).decide(chainstay.Decision(action="approve"))
    await until(ledger.calls)
    await getattr(parent, end)()
    with pytest.raises(WorkflowFailureError) as raised:
        await parent.result()
    assert isinstance(raised.value.cause, CancelledError) == (end == "cancel")
    record = await idle_project.wait(record.id, for_people=True)
    assert (record.status, record.steps["mcp_call"].error.code) == ("cancelled", "outcome_unknown")


async def test_an_agents_write_waits_for_a_person_and_its_answer_is_data(idle_project, start, ledger, monkeypatch):
    schema = {"type": "object", "properties": {"saved": {"type": "integer"}}, "required": ["saved"]}

    def create(request):
        name = next(tool["name"] for tool in request["tools"] if tool["name"].rpartition("__")[2] == "create")
        return reply(tool_use(name, {"id": 5}))

    with FakeClaude([create, json.dumps({"saved": 5})]) as claude:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", claude.url)
        parent = await start(Asking, "Save 5.", schema)
        await idle_project.decide((await waiting_call(idle_project, parent)).id, "approve")
        assert await parent.result() == {"saved": 5}
    assert [call["arguments"] for call in ledger.calls()] == [{"id": 5}]
