"""OpenTelemetry traces. Temporal's, MCP's and Anthropic's SDKs make the spans; this sends them, redacted."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.util.types import Attributes
from temporalio.contrib.opentelemetry import OpenTelemetryInterceptor, create_tracer_provider

from chainstay.errors import ChainstayError


@contextmanager
def tracing(redact: Callable[[str], str]) -> Iterator[OpenTelemetryInterceptor]:
    """Gives the client's interceptor, and sends the last spans on the way out."""
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol and protocol != "http/protobuf":
        raise ChainstayError(
            "invalid_input",
            f"Traces cannot be sent as {protocol}. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf, and name the "
            "collector's HTTP port, which is usually 4318.",
        )
    resource = Resource.create({SERVICE_NAME: "chainstay"}).merge(OTELResourceDetector().detect())
    provider = create_tracer_provider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_Redacting(OTLPSpanExporter(), redact)))
    trace.set_tracer_provider(provider)
    try:
        # The older TracingInterceptor gives each activity a trace of its own unless the run's starter was traced.
        yield OpenTelemetryInterceptor(add_temporal_spans=True)
    finally:
        provider.shutdown()


class _Redacting(SpanExporter):
    """The SDKs put servers' error messages in spans, and a server may echo a credential."""

    def __init__(self, exporter: SpanExporter, redact: Callable[[str], str]) -> None:
        self._exporter = exporter
        self._redact = redact

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        return self._exporter.export([self._span(span) for span in spans])

    def shutdown(self) -> None:
        self._exporter.shutdown()

    def _span(self, span: ReadableSpan) -> ReadableSpan:
        return ReadableSpan(
            name=self._redact(span.name),
            context=span.context,
            parent=span.parent,
            resource=span.resource,
            attributes=self._attributes(span.attributes),
            events=[Event(event.name, self._attributes(event.attributes), event.timestamp) for event in span.events],
            links=span.links,
            kind=span.kind,
            status=trace.Status(span.status.status_code, self._value(span.status.description)),
            start_time=span.start_time,
            end_time=span.end_time,
            instrumentation_scope=span.instrumentation_scope,
        )

    def _attributes(self, attributes: Attributes) -> Attributes:
        return {name: self._value(value) for name, value in (attributes or {}).items()}

    def _value(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return [self._value(item) for item in value]
        return self._redact(value) if isinstance(value, str) else value
