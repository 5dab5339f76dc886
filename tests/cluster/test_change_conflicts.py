"""A planned change meets a fault, another command or a long request while the old ring still serves."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stagewise_proto.errors import StagewiseError
from stagewise_proto.limits import working_bytes
from stagewise_stage.execution.runner import Runner
from stagewise_stage.group.own_rank import OwnRank
from stagewise_stage.rpc import stage_service
from stagewise_stage.vision.tower_loader import TowerLoader
from support import in_process, seeing
from support.host_changes import FLAGS, ask, assert_refused
from support.processes import Stage, free_port, router, wait_for
from support.reference import random_prompt


@pytest.fixture
def downloads(monkeypatch):
    """Yield a list with an entry for each download of an in-process stage. A download lasts until its event is set."""
    events = []

    def download(*_):
        events.append(done := threading.Event())
        done.wait(60)

    monkeypatch.setattr(stage_service, "fetch_files", download)
    yield events
    for done in events:
        done.set()


def ring_of(server):
    return [stage["address"] for stage in server.status()["stages"]]


def test_a_drain_cuts_no_request_short_if_the_others_have_less_memory(model, monkeypatch):
    """The stages report made-up memory, as if each had a host of its own."""
    describe, free_bytes = OwnRank.describe_device, [2**40]
    run, may_run = Runner.run, threading.Event()

    def describe_small(self, has_model):
        device = describe(self, has_model)
        device.id, device.free_bytes, device.held_bytes = str(id(self)), free_bytes[0], 0
        return device

    def run_when_allowed(self, *arguments):
        may_run.wait(60)
        return run(self, *arguments)

    monkeypatch.setattr(OwnRank, "describe_device", describe_small)
    monkeypatch.setattr(Runner, "run", run_when_allowed)
    may_run.set()
    flags = "--max-num-seqs", 2, "--stage-timeout", 100
    with in_process.stage_servers(2) as (first, last), router(model, [first, last], *flags) as server:
        before = server.ready().status()
        weights = sum(stage["weight_bytes"] for stage in before["stages"])
        free_bytes[0] = working_bytes(False) + weights // 2
        assert_refused(server, "drain", last, "The model does not fit")

        cache = sum(stage["cache"]["bytes"] for stage in before["stages"])
        free_bytes[0] = working_bytes(False) + weights + cache // 4
        body = {"prompt": random_prompt(600), "max_tokens": 1400, "ignore_eos": True, "stream": True, "n": 2}
        with server.http.stream("POST", "/v1/completions", json=body):
            refusal = assert_refused(server, "drain", last, r"would hold only (\d+) tokens a request, and an open one")
        server.wait_until_idle()
        assert server.status()["changes"] == 0

        limit = int(refusal[1])
        may_run.clear()
        with ThreadPoolExecutor() as pool:
            growing = pool.submit(server.complete, random_prompt(limit - 10), 30)
            wait_for(lambda: server.status()["requests"]["running"])
            draining = pool.submit(ask, server, "drain", last)
            server.said("Waiting for open requests")
            too_long = pool.submit(server.http.post, "/v1/completions", json={"prompt": random_prompt(limit + 1)})
            may_run.set()
            assert growing.result()["usage"]["completion_tokens"] == 30
            assert too_long.result().status_code == 400
            assert draining.result().json()["max_model_len"] < limit + 20


@pytest.mark.slow
def test_a_command_outlasts_one_fault_but_not_two(model, downloads):
    """The command may itself be what breaks the ring, and must not go on doing so for ever."""
    port = free_port()
    with (
        in_process.stage_servers(2) as (first, last),
        Stage(port=port) as middle,
        router(model, [first, middle, last], *FLAGS, "--resplit-after", 1000) as server,
        ThreadPoolExecutor() as pool,
    ):
        draining = pool.submit(ask, server.ready(), "drain", last)
        wait_for(lambda: len(downloads) == 1)
        middle.process.kill()
        server.said("The ring is broken")
        with Stage(port=port) as middle:
            wait_for(lambda: len(downloads) == 2 or draining.done())
            assert not draining.done()
            middle.process.kill()
            assert (draining.result(30).status_code, ring_of(server)[-1]) == (409, last)
            assert "broken twice" in draining.result().text


@pytest.mark.slow
def test_a_command_does_not_wait_for_a_returning_hosts_downloads(model, downloads):
    port = free_port()
    flags = *FLAGS, "--resplit-after", 0, "--regrow-after", 1
    with (
        in_process.stage_servers(1) as (first,),
        Stage(port=port) as last,
        router(model, [first, last], *flags) as server,
    ):
        server.ready()
        last.process.kill()
        server.said("Recovered in")
        with Stage(port=port) as last:
            wait_for(lambda: downloads)
            assert server.http.post("/cluster/drain", json={"address": last.address}, timeout=20).status_code == 200
            assert (ring_of(server), server.status()["changes"]) == ([first], 0)


@pytest.mark.slow
def test_a_change_does_not_lose_the_vision_tower_when_it_fails_to_load(tmp_path, monkeypatch):
    load, failing = TowerLoader.load, []

    def fussy(self, progress):
        if failing:
            raise StagewiseError(failing.pop())
        return load(self, progress)

    monkeypatch.setattr(TowerLoader, "load", fussy)
    folder = seeing.build(tmp_path, "llama4")
    with in_process.stage_servers(2) as (first, last), router(folder, [first, last]) as server:
        server.ready()
        failing.append("a bad memory chip")
        assert_refused(server, "drain", first, "could not take images.*a bad memory chip")
        server.said("Recovered in")
        assert (ring_of(server), server.status()["images_per_prompt"] > 0) == ([first, last], True)


@pytest.mark.slow
def test_a_drained_host_that_a_failed_add_leaves_in_the_ring_is_no_longer_drained(model, monkeypatch):
    allocate, victims = Runner.allocate, []

    def deadly(self, request):
        if victims:
            victims.pop().process.kill()
            wait_for(lambda: "has failed" in server.output)
        return allocate(self, request)

    monkeypatch.setattr(Runner, "allocate", deadly)
    with Stage() as first, in_process.stage_servers(1) as (last,), router(model, [first, last], *FLAGS) as server:
        assert ask(server.ready(), "drain", last).status_code == 200
        victims.append(first)
        assert ask(server, "add", last).status_code == 409
        server.said("Recovered in")
        assert (ring_of(server), server.status()["drained"]) == ([last], [])
