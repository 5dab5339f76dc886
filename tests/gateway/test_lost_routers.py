"""Streams outlive routers that are killed, frozen, drained and restarted."""

import contextlib
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.processes import Stage, free_port, gateway, router, wait_for
from support.streams import BODIES, Streams

TOKENS = 400
UNSEEDED = {name: value for name, value in BODIES[1].items() if name != "seed"}
FLAGS = "--served-model-name", "m", "--speculative-tokens", 0, "--stage-timeout", 2


class Replicas(contextlib.ExitStack):
    """Some routers with a stage each, behind a gateway."""

    def __init__(self, model, stages, *gateway_flags):
        super().__init__()
        self._model, self._stages = model, stages
        self._ports = [free_port() for _ in stages]
        self.routers = [None] * len(stages)
        for index in range(len(stages)):
            self.start(index)
        self.gateway = self.enter_context(gateway([each.ready() for each in self.routers], *gateway_flags)).ready()

    def start(self, index, *flags):
        process = router(self._model, [self._stages[index]], *FLAGS, *flags, port=self._ports[index])
        self.routers[index] = self.enter_context(process)

    def states(self):
        by_url = {each["url"]: each for each in self.gateway.status()["routers"]}
        return [by_url[each.url] for each in self.routers]

    def busiest(self):
        loads = [each["own_requests"] for each in self.states()]
        assert max(loads)
        return loads.index(max(loads))

    def wait_until_all_serve(self):
        wait_for(lambda: all(each["state"] == "serving" for each in self.states()), 90)

    def moves(self, reason):
        prefix = f'stagewise_gateway_moves_total{{reason="{reason}"}} '
        lines = self.gateway.http.get("/metrics").text.splitlines()
        return sum(float(line.removeprefix(prefix)) for line in lines if line.startswith(prefix))

    @contextlib.contextmanager
    def streaming(self, expected):
        """Keep greedy, seeded and unseeded streams open at the start of the block, and check them after it."""
        streams = Streams(self.gateway, [*BODIES, UNSEEDED], max_tokens=TOKENS).underway()
        yield streams
        *seeded, (_, unseeded_tokens) = streams.results()
        assert seeded == expected
        assert len(unseeded_tokens) == TOKENS


@pytest.fixture(scope="module")
def expected(model, stages):
    with router(model, stages[:1], *FLAGS) as server:
        return Streams(server.ready(), max_tokens=TOKENS).results()


def test_streams_move_to_a_replica(model, stages, expected):
    with Replicas(model, stages[:2], "--router-timeout", 2) as replicas:
        with replicas.streaming(expected):
            frozen = replicas.routers[replicas.busiest()]
            frozen.process.send_signal(signal.SIGSTOP)
            assert replicas.gateway.http.get("/v1/models").json()["data"][0]["id"] == "m"
        assert replicas.moves("silent")
        frozen.process.send_signal(signal.SIGCONT)
        replicas.wait_until_all_serve()
        frozen.wait_until_idle()

        with replicas.streaming(expected):
            killed = replicas.busiest()
            replicas.routers[killed].process.kill()
        assert replicas.moves("lost")
        replicas.start(killed)
        replicas.wait_until_all_serve()

        with replicas.streaming(expected):
            drained = replicas.routers[replicas.busiest()]
            drained.process.send_signal(signal.SIGTERM)
            assert replicas.gateway.complete([5, 6, 7])["usage"]["completion_tokens"] == 8
            assert drained.process.wait() == 0
        assert replicas.moves("draining")
        assert "ERROR" not in replicas.gateway.output


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_requests_wait_for_the_only_router_to_restart(model, stages, expected, how):
    with Replicas(model, stages[:1]) as replicas, ThreadPoolExecutor(1) as pool:
        with replicas.streaming(expected) as streams:
            replicas.routers[0].process.send_signal(how)
            replicas.routers[0].process.wait()
            wait_for(lambda: replicas.gateway.http.get("/health").status_code == 503)
            newcomer = pool.submit(replicas.gateway.complete, [5, 6, 7])
            wait_for(lambda: all(stream.comments for stream in streams.each))
            replicas.start(0)
        assert newcomer.result()["usage"]["completion_tokens"] == 8
        assert replicas.moves("lost" if how == signal.SIGKILL else "gave_up") == len(streams.each)


def test_streams_leave_a_router_whose_ring_stays_broken(model, expected):
    with Stage() as first, Stage() as second, Replicas(model, [first, second]) as replicas:
        with replicas.streaming(expected):
            (first, second)[replicas.busiest()].process.kill()
        assert replicas.moves("recovering")


def test_each_api_is_told_when_no_router_comes_back(model, stages):
    messages = [{"role": "user", "content": "Hello"}]
    bodies = {
        "/v1/chat/completions": {"messages": messages},
        "/v1/responses": {"input": messages},
        "/v1/messages": {"messages": messages, "max_tokens": 1000},
    }
    with Replicas(model, stages[:1], "--recovery-timeout", 1) as replicas, contextlib.ExitStack() as stack:
        http, lines = replicas.gateway.http, []
        for route, body in bodies.items():
            response = stack.enter_context(http.stream("POST", route, json=body | {"stream": True, "ignore_eos": True}))
            lines.append(line for line in response.iter_lines() if line.startswith("data: {"))
            next(lines[-1])
        replicas.routers[0].process.kill()
        chat, responses, anthropic = ([json.loads(line[6:]) for line in each] for each in lines)
        assert "No router can serve" in chat[-1]["error"]["message"]
        assert (responses[-1]["type"], responses[-1]["sequence_number"]) == ("error", len(responses))
        assert anthropic[-1]["error"]["type"] == "overloaded_error"
        refused = http.post("/v1/completions", json={"prompt": "a"})
        assert (refused.status_code, replicas.routers[0].url in refused.text) == (503, True)


def test_a_gateway_finishes_its_streams_after_sigterm(model, stages, expected):
    with Replicas(model, stages[:1]) as replicas:
        with replicas.streaming(expected):
            replicas.routers[0].process.send_signal(signal.SIGSTOP)  # So that they outlast the next lines.
            replicas.gateway.process.terminate()
            replicas.gateway.said("Finishing open requests")
            assert replicas.gateway.http.post("/v1/completions", json={"prompt": "a"}).status_code == 503
            replicas.routers[0].process.send_signal(signal.SIGCONT)
        assert replicas.gateway.process.wait(30) == 0
