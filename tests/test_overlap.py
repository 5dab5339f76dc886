"""Stages must work at the same time. Shown by a rendezvous, which no clock can fake."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from stagewise_proto.channels import SERVER_OPTIONS, Address
from stagewise_proto.v1.stage_pb2_grpc import add_StageServicer_to_server
from stagewise_stage.runner import Runner
from stagewise_stage.service import StageService, StageSettings
from support.processes import router
from support.reference import random_prompt


@pytest.fixture
def three_stages():
    servers, addresses = [grpc.server(ThreadPoolExecutor(4), options=SERVER_OPTIONS) for _ in range(3)], []
    for server in servers:
        add_StageServicer_to_server(StageService(StageSettings(Address("127.0.0.1", 0), "cpu", threads=1)), server)
        addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        server.start()
    yield addresses
    for server in servers:
        server.stop(0)


@pytest.mark.parametrize("phase", ["prefill", "decode"])
def test_all_stages_are_busy_at_once(model, three_stages, monkeypatch, phase):
    run, together, met = Runner.run, threading.Barrier(3), threading.Event()

    def delayed(self, step, received):
        if not met.is_set() and (step.query_lens == 1).all() == (phase == "decode"):
            with contextlib.suppress(threading.BrokenBarrierError):
                together.wait(0.2)
                met.set()
            together.reset()
        return run(self, step, received)

    with router(model, three_stages, "--max-num-batched-tokens", 32) as server:
        server.ready()
        monkeypatch.setattr(Runner, "run", delayed)
        server.complete_all([random_prompt(600)] if phase == "prefill" else [[5 + i] for i in range(9)], 30)
    assert met.is_set()
