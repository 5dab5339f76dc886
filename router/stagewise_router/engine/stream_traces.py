"""Connects the engine's streams and steps to the tracer."""

from collections import Counter
from collections.abc import Mapping, Sequence

from stagewise_router.engine.streams import TokenStream
from stagewise_router.requests.request import Request
from stagewise_router.scheduling.step import Step
from stagewise_router.telemetry.request_trace import TracedStep
from stagewise_router.telemetry.trace_endpoint import TraceEndpoint
from stagewise_router.telemetry.trips import Trip

# The attribute of a request's span for each fact of its log line. Those under gen_ai have the names that vLLM uses.
_ATTRIBUTE_OF_FACT = {
    "request_id": "gen_ai.request.id",
    "prompt_tokens": "gen_ai.usage.prompt_tokens",
    "output_tokens": "gen_ai.usage.completion_tokens",
    "first_token_seconds": "gen_ai.latency.time_to_first_token",
    "seconds": "gen_ai.latency.e2e",
    "cached_tokens": "stagewise.cached_tokens",
    "outcome": "stagewise.outcome",
    "key": "stagewise.key",
}


class StreamTraces:
    """Keeps a trace for each open stream that is sampled. A router has one of these only if tracing is on."""

    def __init__(self, endpoint: TraceEndpoint, model_name: str) -> None:
        from stagewise_router.telemetry import otlp_export  # A router without tracing never loads the SDK.

        self._tracer = otlp_export.OtlpTracer(endpoint, model_name)
        self._open: dict[TokenStream, otlp_export.OpenTrace] = {}

    def begin(self, stream: TokenStream) -> None:
        """Start the trace of a stream that has just joined the queue."""
        if trace := self._tracer.begin(stream.caller.traceparent, stream.caller.arrived_at, stream.started):
            self._open[stream] = trace
            stream.trace_id = trace.trace_id

    def record(self, step: Step, trip: Trip, addresses: Sequence[str], streams: Mapping[Request, TokenStream]) -> None:
        """Add a step that has come back to the trace of each stream that had tokens in it."""
        tokens = Counter[TokenStream]()
        for request, start, end, _ in step.chunks:
            stream = streams.get(request)
            if stream in self._open:
                tokens[stream] += end - start
        for stream, own_tokens in tokens.items():
            self._open[stream].times.add(TracedStep(trip, addresses, step.epoch, own_tokens))

    def end(self, stream: TokenStream, requests: Sequence[Request]) -> None:
        """Hand over the trace of a stream that has ended."""
        if trace := self._open.pop(stream, None):
            facts = stream.facts(requests)
            attributes = {name: facts[fact] for fact, name in _ATTRIBUTE_OF_FACT.items() if facts.get(fact) is not None}
            self._tracer.end(trace, attributes, stream.error)

    def close(self) -> None:
        """Send the last traces. This blocks for a moment at most."""
        self._tracer.close()
