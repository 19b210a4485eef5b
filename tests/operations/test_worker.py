import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from temporalio.runtime import MetricBuffer, Runtime, TelemetryConfig

from chainstay.engine import metrics
from tests.support.flows import call, each, flow, ids, value
from tests.support.project import until
from tests.support.workers import Deployed


@pytest.fixture
def collector():
    """An OTLP endpoint, and the spans that it has received."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            spans.extend(span for each in request.resource_spans for scope in each.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}", spans
        server.shutdown()


async def test_files_are_picked_up_and_a_broken_one_stops_only_itself(idle_project):
    project = idle_project
    project.write(flow(None, value("say", word="one")), "good")
    broken = project.write("steps: [{id: x, type: nonsense}]", "broken")
    worker = await Deployed(project).ready()
    await worker.said(r"Not serving broken.yaml:\n.*nonsense")
    await worker.said("Serving good from good.json")
    assert (await project.run(None, name="broken")).error.code == "invalid_flow"
    assert (await project.run(None, name="good")).output == {"word": "one"}

    assert (await project.run(flow(None, value("say", word="three")), name="good")).output == {"word": "three"}
    assert (await project.run(flow(None, value("say", word="new")), name="added")).output == {"word": "new"}
    broken.unlink()
    project.settings.connections.write_text("connections: [")
    for news in ("Serving added", "broken.yaml is gone", "connections.yaml"):
        await worker.said(news)
    await worker.drain()


async def test_metrics_count_calls_and_know_the_waiting_runs_after_a_restart(idle_project, ledger):
    project = idle_project
    worker = await Deployed(project).ready()
    assert worker.address.startswith("127.0.0.1:")
    assert [worker.get(path)[0] for path in ("/healthz", "/readyz", "/other")] == [200, 200, 404]
    assert worker.metric("chainstay_waiting_runs") == 0
    ledger.fault(error="no such id", tool="get", where={"id": 2})
    ask = {"id": "ask", "type": "approval", "message": "Go?"}
    record = await project.run(flow(ledger, each("read", "get", continue_on_error=True), ask), rows=ids(5))
    labels = {"connection": "acme", "tool": "get"}
    assert worker.metric("chainstay_calls_total", **labels) == 5
    assert worker.metric("chainstay_call_errors_total", code="tool_error", **labels) == 1
    assert worker.metric("chainstay_call_seconds_bucket", le="300", **labels) == 5

    clash = Deployed(project, "--monitor", worker.address)
    assert await clash.exit_status() == 2
    await clash.said("Give --monitor a free PORT")
    await worker.drain()
    stranger = Deployed(project, env={"CHAINSTAY_BLOBS": str(project.directory / "other")})
    assert await stranger.exit_status() == 2
    await stranger.said("is not the one that the other workers")

    worker = await Deployed(project).ready()
    assert worker.metric("chainstay_waiting_runs") == 1
    await project.decide(record.id, "approve")
    await until(lambda: worker.metric("chainstay_waiting_runs") == 0)


def test_tokens_are_counted_by_flow_and_kind(monkeypatch):
    buffer = MetricBuffer(100)
    monkeypatch.setattr(metrics, "_meter", Runtime(telemetry=TelemetryConfig(metrics=buffer)).metric_meter)
    metrics.record_tokens("triage", {"input_tokens": 7, "output_tokens": 3, "requests": 1})
    counted = {(each.attributes["flow"], each.attributes["kind"]): each.value for each in buffer.retrieve_updates()}
    assert counted == {("triage", "input"): 7, ("triage", "output"): 3}


async def test_a_run_is_one_trace_and_no_credential_is_in_spans_or_logs(idle_project, ledger, collector):
    url, spans = collector
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": url, "ACME_TOKEN": "a-secret-token"}
    worker = await Deployed(idle_project, env=env).ready()
    ledger.fault(rpc_error=-32602, message="bad token a-secret-token", tool="create")
    record = await idle_project.run(flow(ledger, call("write", "create", id=1), connection={"token": "${ACME_TOKEN}"}))
    assert record.status == "failed"
    await worker.drain()
    named = {span.name: span for span in spans}
    sent = named["MCP send tools/call create"]
    assert sent.status.message == "bad token [redacted]"
    assert sent.trace_id == named["RunActivity:mcp_call"].trace_id == named["RunWorkflow:flow"].trace_id
    assert "a-secret-token" not in str(spans) + worker.log.read_text()
