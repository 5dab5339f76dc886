"""Sends traces to an OpenTelemetry collector. This module is imported only if tracing is on.

The event loop only starts a request's span. One thread makes the rest when the request has ended, and the SDK's own
thread sends them. Both have bounded queues that drop what does not fit, so no request ever waits for the collector.
"""

import logging
import queue
import threading
import time
from dataclasses import dataclass, field

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from stagewise_proto import VERSION
from stagewise_router.telemetry.request_trace import Attributes, RequestTrace, TimedSpan
from stagewise_router.telemetry.trace_endpoint import TraceEndpoint

_MOST_QUEUED_REQUESTS = 1024
_MOST_QUEUED_SPANS = 16384  # The SDK's default would not hold the spans of a few dozen requests that end together.
_FLUSH_SECONDS = 0.8  # What a collector that does not answer can add to a shutdown.
_NANOSECONDS = 1_000_000_000
_HEADER_PARSER_LOG = "opentelemetry.util.re"


@dataclass
class OpenTrace:
    """The trace of a request that is being served."""

    span: trace.Span
    times: RequestTrace
    clock_offset: float  # Adding this to a moment on the router's clock gives a Unix time.
    ended_at: float = field(default=0.0, init=False)

    @property
    def trace_id(self) -> str:
        """The id by which a collector knows it."""
        return trace.format_trace_id(self.span.get_span_context().trace_id)


class OtlpTracer:
    """Makes and exports the spans of requests, with a provider of its own rather than OpenTelemetry's global one."""

    def __init__(self, endpoint: TraceEndpoint, model_name: str) -> None:
        logging.getLogger(_HEADER_PARSER_LOG).addFilter(_hide_header)
        exporter = GrpcExporter(endpoint.url) if endpoint.is_grpc else HttpExporter(endpoint.url)
        defaults = Resource.create({"service.name": "stagewise", "service.version": VERSION})
        resource = defaults.merge(OTELResourceDetector().detect())  # OTEL_SERVICE_NAME and the like take precedence.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=_MOST_QUEUED_SPANS))
        self._tracer = self._provider.get_tracer("stagewise", VERSION)
        self._model_name = model_name
        self._ended = queue.SimpleQueue[OpenTrace | None]()  # None tells the thread to stop.
        self._thread = threading.Thread(target=self._export_ended, name="traces", daemon=True)
        self._thread.start()

    def begin(self, traceparent: str, arrived_at: float, queued_at: float) -> OpenTrace | None:
        """Start a request's trace, within the caller's if `traceparent` is valid. Return None if it is not sampled."""
        parent = TraceContextTextMapPropagator().extract({"traceparent": traceparent}, Context())
        offset = time.time() - time.perf_counter()
        span = self._tracer.start_span(
            "llm_request",
            parent,
            trace.SpanKind.SERVER,
            {"gen_ai.request.model": self._model_name},
            start_time=_unix_nanoseconds(arrived_at, offset),
        )
        return OpenTrace(span, RequestTrace(arrived_at, queued_at), offset) if span.is_recording() else None

    def end(self, ended: OpenTrace, attributes: Attributes, error: Exception | None) -> None:
        """Finish a request's trace. An error's message may quote the user, so only its type is recorded."""
        ended.ended_at = time.perf_counter()
        ended.span.set_attributes({**attributes, "stagewise.steps": ended.times.steps})
        if error:
            ended.span.set_attribute("error.type", type(error).__name__)
            ended.span.set_status(trace.StatusCode.ERROR)
        if self._ended.qsize() < _MOST_QUEUED_REQUESTS:
            self._ended.put(ended)

    def close(self) -> None:
        """Send what is left, as far as the collector takes it within a moment."""
        self._ended.put(None)
        self._thread.join(_FLUSH_SECONDS)

    def _export_ended(self) -> None:
        while ended := self._ended.get():
            for child in ended.times.spans(ended.ended_at):
                self._export(child, ended.span, ended.clock_offset)
            ended.span.end(_unix_nanoseconds(ended.ended_at, ended.clock_offset))
        self._provider.shutdown()

    def _export(self, timed: TimedSpan, parent: trace.Span, offset: float) -> None:
        context = trace.set_span_in_context(parent, Context())
        start = _unix_nanoseconds(timed.start, offset)
        span = self._tracer.start_span(timed.name, context, attributes=timed.attributes, start_time=start)
        for child in timed.children:
            self._export(child, span, offset)
        span.end(_unix_nanoseconds(timed.end, offset))


def _hide_header(record: logging.LogRecord) -> bool:
    """Reword the SDK's warning about a malformed header. It quotes the header, which usually holds a secret."""
    record.msg = (
        "A header in OTEL_EXPORTER_OTLP_HEADERS or OTEL_EXPORTER_OTLP_TRACES_HEADERS is malformed, and is not sent. "
        "Write them like name=value,name=value."
    )
    record.args = ()
    return True


def _unix_nanoseconds(moment: float, clock_offset: float) -> int:
    return round(moment * _NANOSECONDS) + round(clock_offset * _NANOSECONDS)
