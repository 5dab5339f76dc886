"""Seeing inside a running cluster: grpcurl, status, metrics and logs."""

import json
import os
import re
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from delay import delayed
from stagewise import _status
from stagewise_proto.v1 import router_pb2
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.router_pb2_grpc import RouterStub
from stagewise_router.telemetry import trips
from support import tiny
from support.metric_names import OF_A_GATEWAY, OF_KEYS, documented_names, names_of
from support.processes import Process, Stage, free_port, router, wait_for
from support.programs import ROOT, program
from support.reference import random_prompt, token_ids

SECRETS = {"STAGEWISE_TOKEN": "of the cluster", "STAGEWISE_API_KEY": "of the API"}
BEARER = {"authorization": f"Bearer {SECRETS['STAGEWISE_API_KEY']}"}
PROMPT = "Each host runs a stage, and one router keeps the prefix cache for all of them."


@pytest.fixture(scope="module")
def cluster(model):
    env = SECRETS | {"STAGEWISE_LOG_FORMAT": "json"}
    with ExitStack() as stack:
        stages = [stack.enter_context(Stage("--metrics-port", 0, env=env)) for _ in range(2)]
        server = stack.enter_context(router(model, stages, "--grpc-port", 0, "--split", "2,4", env=env))
        server.ready().http.headers.update(BEARER)
        yield server, stages


def grpc_address(server):
    return server.said(r"gRPC at ([\d.:]+)")[1]


def messages(printed):
    """Whether grpcurl spells a field in camel case depends on its version."""
    keys = re.sub(r'"\w+":', lambda key: re.sub("([A-Z])", r"_\1", key[0]).lower(), printed)
    return json.loads("[" + keys.replace("}\n{", "},{") + "]")


def cookbook(server, stages, secrets):
    """What each command printed, by its comment."""
    script = (ROOT / "docs/operating.md").read_text().partition("## grpcurl cookbook")[2].split("```")[1]
    prelude, *recipes = re.split(r"^# (.*)\n", script.removeprefix("sh"), flags=re.MULTILINE)
    env = secrets | {"STAGE": stages[0].address, "NEXT": stages[1].address, "ROUTER": grpc_address(server)}
    env["PATH"] = f"{Path(program('grpcurl')).parent}:{os.environ['PATH']}"
    return {
        title: subprocess.run(["bash", "-ec", prelude + command], env=env, capture_output=True, text=True, check=False)
        for title, command in zip(recipes[::2], recipes[1::2], strict=True)
    }


def test_the_cookbook_with_the_secrets(cluster, model):
    server, stages = cluster
    expected = server.complete(PROMPT, ignore_eos=False)
    runs = cookbook(server, stages, SECRETS)
    assert {title: run.stderr for title, run in runs.items() if run.returncode} == {}
    calls, *rest = (run.stdout for run in runs.values())
    (alive,), (info,), (inside,), (link,), (status,), completion, chat, (cached,) = map(messages, rest)

    assert "stagewise.v1.Stage.Inspect" in calls
    assert (alive["status"], info["device"]["name"]) == ("SERVING", "cpu")
    assert (inside["state"], inside["layers"], inside["next_stage"]) == ("serving", "0:2", stages[1].address)
    assert inside["backends"] == server.status()["stages"][0]["backends"]
    (pool,) = inside["pools"]
    assert (pool["kind"], pool["layers"]) == ("full", [0, 1])
    assert int(pool["bytes"]) == pool["pages"] * 16 * 2 * (2 * 2 * 32 * 4) == status["stages"][0]["cache"]["bytes"]
    assert int(inside["counters"]["sent_bytes"]) == int(inside["counters"]["tokens"]) * 120 * 4 > 0
    assert (inside["recent_steps"][-1]["tokens"], inside["recent_steps"][-1]["sent_bytes"]) == (1, "480")
    assert link["bytes_per_second"] > 0 < link["round_trip_seconds"]
    assert [stage["layers"] for stage in status["stages"]] == [[0, 2], [2, 6]]
    assert [token for each in completion for token in each["token_ids"]] == token_ids(expected)
    assert "".join(each.get("text", "") for each in completion) == expected["choices"][0]["text"]
    assert chat[-1]["finish_reason"] in ("stop", "length")
    shared = len(AutoTokenizer.from_pretrained(model).encode(PROMPT.partition(" for all")[0])) // 16 * 16
    assert [each["cached_tokens"] for each in (cached, *cached["groups"], *cached["ranks"])] == [shared] * 4 != [0] * 4


def test_the_cookbook_without_them(cluster, model, stages):
    refused = cookbook(*cluster, {})
    assert all(run.returncode and "Unauthenticated" in run.stderr for run in refused.values())
    with router(model, stages[:2], "--grpc-port", 0) as server:
        assert [run.stderr for run in cookbook(server.ready(), stages, {}).values() if run.returncode] == []


def test_a_look_up_shows_which_group_and_rank_cut_a_hit_short(tmp_path, stages):
    """The first layer is recurrent, and a state can resume only where it has a snapshot."""
    model, prompt = tiny.build(tmp_path, family="qwen3_next"), random_prompt(70)
    with router(model, stages[:3], "--grpc-port", 0, "--split", "0:3,3:4,4:8") as server:
        server.ready().complete(prompt)
        with grpc.insecure_channel(grpc_address(server)) as channel:
            stub = RouterStub(channel)
            same, parting = (stub.LookUp(router_pb2.Prompt(token_ids=x)) for x in (prompt, prompt[:40] + prompt))
            with pytest.raises(grpc.RpcError) as error:
                stub.LookUp(router_pb2.Prompt(token_ids=[10**6]))
        assert (error.value.code(), "vocabulary" in error.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)
        assert (same.cached_tokens, parting.cached_tokens) == (64, 0)
        assert {group.kind: group.cached_tokens for group in parting.groups} == {"recurrent": 0, "full": 32}
        assert [rank.cached_tokens for rank in parting.ranks] == [0, 32, 0]


def test_cancelling_generate_cancels_its_request(cluster):
    server, _ = cluster
    request = router_pb2.GenerateRequest(prompt={"token_ids": [5]}, max_tokens=2000, ignore_eos=True)
    with grpc.insecure_channel(grpc_address(server)) as channel:
        call = RouterStub(channel).Generate(request, metadata=[*BEARER.items(), ("x-request-id", "by-grpc")])
        next(call)
        call.cancel()
    server.wait_until_idle()
    assert json.loads(server.said(r".*by-grpc.*")[0])["outcome"] == "cancelled"


def test_logs_are_json_and_carry_the_request_id(cluster):
    server, stages = cluster
    for given, stream in ("trace-7", False), ("trace-8", True), ('" injected=1', False):
        body = {"prompt": "a secret fox", "max_tokens": 3, "ignore_eos": True, "stream": stream}
        response = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": given})
        used = response.headers["x-request-id"]
        assert (used == given, f'"cmpl-{used}"' in response.text) == (given.startswith("trace"), True)
        line = json.loads(server.said(f".*{used}.*")[0])
        assert (line["request_id"], line["outcome"], line["output_tokens"]) == (used, "length", 3)
    lines = [json.loads(line) for each in (server, *stages) for line in each.output.splitlines()]
    assert all({"time", "level", "message"} <= line.keys() for line in lines)
    assert "secret fox" not in server.output


def test_an_error_at_start_up_is_json_too():
    with Process("router", "model", "--stage", "a:b:c/d", "--log-format", "json", "--swap-space", 1) as process:
        assert process.process.wait(60) == 1
        assert [json.loads(line)["level"] for line in process.output.splitlines()] == ["warning", "critical"]


def test_stages_and_router_count_the_same_and_the_reference_lists_every_metric(cluster):
    server, stages = cluster
    server.complete(random_prompt(30))
    urls = [f"{server.url}/metrics", *(each.said(r"Metrics at ([\w:/.]+)")[1] for each in stages)]
    ours, first, last = pages = [list(text_string_to_metric_families(httpx.get(url).text)) for url in urls]

    def value(page, name, **labels):
        (found,) = (s.value for f in page for s in f.samples if s.name == name and labels.items() <= s.labels.items())
        return found

    assert (
        value(ours, "stagewise_link_bytes_total", source=stages[0].address)
        == value(first, "stagewise_stage_bytes_total", direction="sent")
        == value(last, "stagewise_stage_bytes_total", direction="received")
        > 0
    )
    assert value(ours, "stagewise_ring_seconds_total", rank="1", phase="compute") == pytest.approx(
        value(last, "stagewise_stage_seconds_total", phase="compute")
    )
    names = names_of(family for page in pages for family in page)
    assert names == documented_names() - documented_names(OF_A_GATEWAY) - documented_names(OF_KEYS)


def test_status_names_a_slow_link_and_then_a_dead_stage(model, stages):
    def status():
        with Process("status", "--url", server.url) as process:
            return process.process.wait(60), process.output

    with (
        delayed(port := free_port(), 0.15) as detour,
        Stage("--advertise", f"127.0.0.1:{detour}", port=port) as distant,
        router(model, [stages[0], distant, stages[1]], "--split", "2,2,2") as server,
    ):
        server.ready().complete([5], 6)
        code, printed = status()
        (slowest,) = (line for line in printed.splitlines() if "slowest" in line)
        assert slowest.startswith(f"the link from stage 0 ({stages[0].address}) to stage 1 ({distant.address})")
        assert code == 0
        assert re.search(rf"1 +{distant.address} +serving +cpu .* 2-3 \(2 of 6\) +2 cpu", printed)
        assert re.search(r"Tokens/s, last 10 s: [\d.]+ out", printed)
        distant.process.kill()
        wait_for(lambda: server.status()["stages"][1]["state"] == "failed")
        code, printed = status()
        assert (code, "recovering" in printed, f"{distant.address} is lost" in printed) == (1, True, True)


def test_status_shows_a_stalled_stage(model, stages, capsys):
    def stalled_status():
        status = server.status()
        return status if status["stages"][1]["holdup"] else None

    with router(model, stages[:2], "--stage-timeout", 60) as server:
        server.ready()
        stages[1].process.send_signal(signal.SIGSTOP)
        try:
            _status.show(wait_for(stalled_status))
        finally:
            stages[1].process.send_signal(signal.SIGCONT)
    printed = capsys.readouterr().out
    assert printed.splitlines()[0].endswith(": stalled")
    assert re.search(rf"0 +{stages[0].address} +serving .*\n1 +{stages[1].address} +stalled ", printed)
    assert re.search(rf"{stages[1].address} has stopped answering \(\d+ s so far\)", printed)


def test_a_trip_is_traced_whatever_the_stages_clocks_say():
    clocks = [trips.RemoteClock(), trips.RemoteClock()]
    for clock, skew in zip(clocks, (1000, -7), strict=True):
        clock.observe(0, skew + 5, 6)  # A heartbeat that was held up on its way there.
        clock.observe(10, skew + 10.5, 11)
    timings = [
        pb.Timing(received_at=1021, wait_seconds=1, compute_seconds=2, sent_bytes=64),
        pb.Timing(received_at=22, compute_seconds=3, send_seconds=1, sent_bytes=8),
    ]
    trip = trips.trace(pb.Result(timings=timings), trips.Departure(20, 16, 1, 0), clocks, 35)
    assert trip.crossings() == [(1, 16), (5, 64), (2, 8)]
