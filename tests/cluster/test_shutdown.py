"""A router's shutdown gives slow readers their time, and ends by a deadline whatever is stuck."""

import json
import signal
import sys
import time

import httpx
import pytest

from support.processes import Process, router
from support.raw_http import RawClient, post
from support.reference import random_prompt

# The real command, with a start-up that gets stuck and a shorter deadline.
STUCK_ROUTER = """
import asyncio, contextlib, time
from stagewise import cli
cli._keep_torch_out()
from stagewise_router import server
from stagewise_router.control import stop_signals

async def swallows_cancellations():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(100)

async def has_a_busy_thread():
    await asyncio.to_thread(time.sleep, 100)

async def blocks_the_loop():
    time.sleep(100)

async def start(self):
    print("stuck", flush=True)
    await {}()

server.Router.start = start
server.STOP_SECONDS = stop_signals.STOP_SECONDS = 2
server.STOP_STEP_SECONDS = 0.1
cli.main()
"""
LOCKED_INTERPRETER = """
import ctypes
from stagewise_router.control import watchdog
watchdog._BACKSTOP_SECONDS = 0.1
watchdog.Watchdog().exit_within(0.3)
ctypes.PyDLL(None).sleep(100)  # A call through PyDLL keeps the interpreter's lock.
"""


def ask_for_a_large_reply(server, megabytes):
    body = {"prompt": random_prompt(800, 0), "n": megabytes, "max_tokens": 1, "prompt_logprobs": 20}
    request = post("/v1/completions", json.dumps(body).encode())
    return RawClient(httpx.URL(server.ready().url).port, request, window=65536)


def test_a_finished_reply_that_is_read_slowly_gets_the_drain_timeout(model, stages):
    with router(model, stages[:1]) as server, ask_for_a_large_reply(server, 9) as client:
        response = client.response()
        server.process.send_signal(signal.SIGTERM)
        body = b""
        for _ in range(30):
            body += response.read(50_000)
            time.sleep(0.1)
        for refusal in server.http.get("/health"), server.http.post("/v1/completions", json={"prompt": [5]}):
            assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
        body += response.read()
        assert (len(body) > 9_000_000, len(json.loads(body)["choices"])) == (True, 9)
        assert server.process.wait(10) == 0
        assert "deadline" not in server.output


@pytest.mark.slow
@pytest.mark.parametrize(("drain_timeout", "signals"), [(1, 1), (1000, 2)])
def test_an_unread_reply_is_waited_for_until_the_timeout_or_a_second_signal(model, stages, drain_timeout, signals):
    flags = "--drain-timeout", drain_timeout, "--grpc-port", 0
    with router(model, stages[:1], *flags) as server, ask_for_a_large_reply(server, 1) as client:
        client.response()
        for _ in range(signals):
            server.process.send_signal(signal.SIGTERM)
            server.said("Finishing open requests")
        assert server.process.wait(10) == 0
        assert "deadline" not in server.output
        assert "Traceback" not in server.output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "drain_timeout", "signals", "status"),
    [
        ("swallows_cancellations", 1000, 1, 0),
        ("has_a_busy_thread", 1000, 1, 0),
        ("blocks_the_loop", 0, 1, 1),
        ("blocks_the_loop", 1000, 2, 1),
    ],
)
def test_a_stuck_router_still_exits(model, stages, fault, drain_timeout, signals, status):
    command = sys.executable, "-P", "-c", STUCK_ROUTER.format(fault)
    with router(model, stages[:1], "--drain-timeout", drain_timeout, command=command) as server:
        server.said("stuck")
        for _ in range(signals):
            time.sleep(0.2)  # Two signals that are pending together count as one.
            server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(15) == status


def test_the_deadline_holds_when_no_python_code_can_run():
    with Process("-c", LOCKED_INTERPRETER, command=(sys.executable, "-P")) as process:
        assert process.process.wait(15) == 1
        assert 'File "<string>", line 6' in process.output
