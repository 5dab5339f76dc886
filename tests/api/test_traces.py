"""OpenTelemetry traces, from a ring of real processes to a collector on loopback."""

import contextlib
import signal
import socket
import time

import grpc
import pytest
from opentelemetry import trace
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from prometheus_client.parser import text_string_to_metric_families

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import router_pb2 as pb
from stagewise_proto.v1.router_pb2_grpc import RouterStub
from stagewise_router.telemetry import otlp_export
from stagewise_router.telemetry.request_trace import FIRST_STEPS, SLOWEST_STEPS, RequestTrace, TracedStep
from stagewise_router.telemetry.trace_endpoint import parse_trace_endpoint
from stagewise_router.telemetry.trips import Departure, Trip, Visit
from support.otlp_receiver import OtlpReceiver, attributes
from support.processes import COMMAND, router

TRACE_ID, PARENT_ID = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"
TRACEPARENT = f"00-{TRACE_ID}-{PARENT_ID}-01"
PRIVATE = "my private words"
HELLO = [{"role": "user", "content": PRIVATE}]


@pytest.fixture(scope="module")
def receiver():
    with OtlpReceiver() as receiver:
        yield receiver


class TestOnARing:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, model, stages, receiver, tmp_path_factory):
        keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
        keys.write_text("team: {secrets: hush}")
        flags = "--otlp-traces-endpoint", receiver.grpc_url, "--api-keys-file", keys, "--grpc-port", 0
        variables = {"OTEL_BSP_SCHEDULE_DELAY": "20", "OTEL_SERVICE_NAME": "llm-a"}
        with router(model, stages[:2], *flags, "--speculative-tokens", 0, env=variables) as server:
            server.http.headers["authorization"] = "Bearer hush"
            yield server.ready()
            sent = b"".join(export.SerializeToString() for export in receiver.exports)
            assert b"private" not in sent
            assert b"hush" not in sent
            assert "Traceback" not in server.output

    def complete(self, server, request_id, max_tokens=3, traceparent=None, **options):
        body = {"prompt": PRIVATE, "max_tokens": max_tokens, "ignore_eos": True, "user": PRIVATE} | options
        headers = {"x-request-id": request_id} | ({"traceparent": traceparent} if traceparent else {})
        return server.http.post("/v1/completions", json=body, headers=headers).raise_for_status().json()

    def test_a_request_has_a_span_for_each_stage_of_each_step(self, server, receiver, stages):
        before = time.time_ns()
        usage = self.complete(server, "plain", traceparent=TRACEPARENT)["usage"]
        after = time.time_ns()
        root, children = receiver.trace_of("plain")
        assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)
        assert (root.name, root.kind, root.status.code) == ("llm_request", Span.SPAN_KIND_SERVER, 0)
        assert before < root.start_time_unix_nano < root.end_time_unix_nano < after
        expected = {
            "gen_ai.usage.prompt_tokens": usage["prompt_tokens"],
            "gen_ai.usage.completion_tokens": 3,
            "stagewise.outcome": "length",
            "stagewise.key": "team",
            "stagewise.steps": 3,
        }
        assert expected.items() <= attributes(root).items()
        names = ["prepare", "queue", "step", "step", "step", "stage 0, all steps", "stage 1, all steps"]
        assert [span.name for span in children(root)] == names

        steps = children(root)[2:5]
        assert [attributes(step)["stagewise.step.own_tokens"] for step in steps] == [usage["prompt_tokens"], 1, 1]
        moments = [root.start_time_unix_nano]
        for step in steps:
            visits = children(step)
            assert [span.name for span in visits] == ["stage 0", "stage 1"]
            assert [attributes(span)["stagewise.stage.address"] for span in visits] == [s.address for s in stages[:2]]
            inner = [moment for span in visits for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
            moments += [step.start_time_unix_nano, *inner, step.end_time_unix_nano]
        moments.append(root.end_time_unix_nano)
        assert moments == sorted(moments)
        assert attributes(receiver.exports[-1].resource_spans[0].resource)["service.name"] == "llm-a"
        server.said(f"request_id=plain .* trace_id={TRACE_ID}")

    def test_a_long_request_has_few_spans_whose_totals_agree_with_the_metrics(self, server, receiver):
        def compute_seconds():
            families = text_string_to_metric_families(server.http.get("/metrics").text)
            samples = [s for f in families for s in f.samples if s.name == "stagewise_ring_seconds_total"]
            return [sample.value for sample in samples if sample.labels["phase"] == "compute"] or [0, 0]

        before = compute_seconds()
        self.complete(server, "long", max_tokens=60)
        root, children = receiver.trace_of("long")
        assert len([span for span in children(root) if span.name == "step"]) == FIRST_STEPS + SLOWEST_STEPS
        totals = [attributes(span) for span in children(root)[-2:]]
        assert [each["stagewise.steps"] for each in totals] == [60, 60]
        expected = [after - earlier for earlier, after in zip(before, compute_seconds(), strict=True)]
        assert [each["stagewise.stage.compute_seconds"] for each in totals] == pytest.approx(expected)

    def test_the_choices_of_a_request_make_one_trace(self, server, receiver):
        self.complete(server, "choices", n=3)
        root, children = receiver.trace_of("choices")
        steps = [attributes(span) for span in children(root) if span.name == "step"]
        assert len({step["stagewise.step.number"] for step in steps}) == len(steps)
        assert attributes(root)["gen_ai.usage.completion_tokens"] == 9

    def test_every_api_continues_the_caller_s_trace(self, server, receiver):
        bodies = {
            "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2, "stream": True},
            "/v1/responses": {"input": PRIVATE, "max_output_tokens": 2},
            "/v1/messages": {"messages": HELLO, "max_tokens": 2},
        }
        for route, body in bodies.items():
            headers = {"traceparent": TRACEPARENT, "x-request-id": route}
            server.http.post(route, json=body, headers=headers).raise_for_status()
        with grpc.insecure_channel(server.said(r"gRPC at (\S+)")[1], [("grpc.enable_http_proxy", 0)]) as channel:
            metadata = ("authorization", "Bearer hush"), ("traceparent", TRACEPARENT), ("x-request-id", "rpc")
            request = pb.GenerateRequest(prompt=pb.Prompt(text=PRIVATE), max_tokens=2)
            list(RouterStub(channel).Generate(request, metadata=metadata))
        for request_id in *bodies, "rpc":
            root, _ = receiver.trace_of(request_id)
            assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE_ID, PARENT_ID)

    def test_a_caller_that_does_not_sample_gets_no_spans_and_a_bad_header_starts_a_new_trace(self, server, receiver):
        self.complete(server, "unsampled", traceparent=f"00-{'1' * 32}-{PARENT_ID}-00")
        for number, header in enumerate([PRIVATE, f"00-{'0' * 32}-{PARENT_ID}-01", TRACEPARENT[:-4], b"\xff"]):
            self.complete(server, f"bad-{number}", traceparent=header)
            root, _ = receiver.trace_of(f"bad-{number}")
            assert not root.parent_span_id
            assert root.trace_id.hex() not in (TRACE_ID, "0" * 32)
        assert not [span for span in receiver.spans() if span.trace_id.hex() == "1" * 32]

    def test_a_request_whose_client_leaves_has_a_trace(self, server, receiver):
        body = {"prompt": PRIVATE, "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body, headers={"x-request-id": "left"}) as reply:
            next(reply.iter_lines())
        assert attributes(receiver.trace_of("left")[0])["stagewise.outcome"] == "cancelled"


def test_a_request_that_a_shutdown_ends_is_exported_over_http_before_the_exit(model, stages, receiver):
    with router(model, stages[:1], "--otlp-traces-endpoint", receiver.http_url, "--drain-timeout", 0) as server:
        body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "stream": True}
        with server.ready().http.stream("POST", "/v1/completions", json=body, headers={"x-request-id": "cut"}) as reply:
            server.process.send_signal(signal.SIGTERM)
            assert b"shutting down" in reply.read()
        assert server.process.wait(60) == 0
    root, _ = receiver.trace_of("cut")
    assert (root.status.code, root.status.message) == (Status.STATUS_CODE_ERROR, "")
    assert attributes(root)["error.type"] == "Unavailable"
    assert attributes(receiver.exports[-1].resource_spans[0].resource)["service.name"] == "stagewise"


@pytest.mark.parametrize(("url", "listens"), [("grpc://{}", False), ("http://{}/v1/traces", True)])
def test_a_collector_that_is_gone_or_frozen_harms_no_request_and_no_shutdown(model, stages, reference, url, listens):
    with socket.socket() as collector:
        collector.bind(("127.0.0.1", 0))
        if listens:
            collector.listen()
        url = url.format(f"127.0.0.1:{collector.getsockname()[1]}")
        with router(model, stages[:1], "--otlp-traces-endpoint", url) as server:
            # These have more spans than a batch, so an export is under way when the next request and the signal come.
            server.ready().complete_all([[5 + i] for i in range(20)], max_tokens=16)
            reference.check([5], server.complete([5]))
            server.process.send_signal(signal.SIGTERM)
            assert server.process.wait(60) == 0
            assert "reached its deadline" not in server.output
            assert "Traceback" not in server.output


@pytest.mark.slow
def test_without_the_flag_the_sdk_is_not_even_loaded(model, stages, receiver):
    command = COMMAND[0], "-X", "importtime", *COMMAND[1:]
    with router(model, stages[:1], command=command, env={"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.grpc_url}) as server:
        server.ready().complete([5])
        assert "stagewise_router.engine.stream_traces" in server.output
        assert "opentelemetry.sdk" not in server.output
        assert "trace_id" not in server.output


def test_the_tracer_leaves_the_global_provider_alone(receiver):
    before = trace.get_tracer_provider()
    with contextlib.closing(otlp_export.OtlpTracer(parse_trace_endpoint(receiver.http_url), "m")):
        assert trace.get_tracer_provider() is before


@pytest.mark.parametrize("url", ["grpc_url", "http_url"])
def test_a_malformed_header_for_the_collector_is_reported_without_its_secret(receiver, url, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer hush")
    otlp_export.OtlpTracer(parse_trace_endpoint(getattr(receiver, url)), "m").close()
    assert "hush" not in caplog.text
    assert "OTEL_EXPORTER_OTLP_HEADERS" in caplog.text


def test_the_steps_that_are_kept_are_the_first_and_the_slowest():
    times, now = RequestTrace(0, 0), 1
    slow = {20, 21, 150, 400, 401, 777, 998, 999}
    for number in range(1000):
        seconds = 50 if number in slow else 1 + number % 7
        trip = Trip(number, Departure(now, 0, 1, 0), [Visit(now, now, now + seconds, now + seconds, 0)], now + seconds)
        times.add(TracedStep(trip, ["a"], 1, 1))
        now += seconds
    *spans, total = times.spans(now)
    kept = [span.attributes["stagewise.step.index"] for span in spans if span.name == "step"]
    assert kept == [*range(FIRST_STEPS), *sorted(slow)]
    assert (total.start, total.end, total.attributes["stagewise.stage.compute_seconds"]) == (1, now, now - 1)


@pytest.mark.parametrize(
    ("text", "url", "is_grpc"),
    [
        ("jaeger:4317", "http://jaeger:4317", True),
        ("grpc://[::1]:4317", "http://[::1]:4317", True),
        ("https://otel.example:4317/", "https://otel.example:4317/", True),
        ("http://otel:4318/v1/traces", "http://otel:4318/v1/traces", False),
    ],
)
def test_an_endpoint_says_which_protocol_to_use(text, url, is_grpc):
    assert parse_trace_endpoint(text) == (url, is_grpc)


@pytest.mark.parametrize(
    "text", ["http://", "a:port", "a b", "ftp://a", "a:4318/v1/traces", "http://[", "http://u:hush@a"]
)
def test_a_bad_endpoint_is_refused(text):
    with pytest.raises(StagewiseError, match="--otlp-traces-endpoint") as caught:
        parse_trace_endpoint(text)
    assert "hush" not in str(caught.value)
