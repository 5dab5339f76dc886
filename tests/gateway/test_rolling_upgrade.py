"""Every process behind a load balancer is killed, frozen or replaced in turn, and no client notices."""

import json
import re
import signal
from contextlib import ExitStack, contextmanager

import pytest

from support import scripted
from support.processes import Stage, free_port, gateway, router, wait_for
from support.slow_link import SlowLink
from support.traffic_loop import TOOL_SCRIPTS, TrafficLoop, completion_clients, tool_call_clients

FLAGS = "--served-model-name", "m", "--speculative-tokens", 0, "--kv-cache-tokens", 4096, "--regrow-after", 1
LINK_SECONDS = 0.004  # With this delay the streams leave the processor mostly idle.
CRAWLING_SECONDS = 0.15


class Deployment(ExitStack):
    """Two replicas, of two stages and of one. Clients reach the present gateway through `http`, as if by a balancer."""

    def start(self, model):
        self._model = model
        self._stage_ports = [free_port() for _ in range(3)]
        self._router_ports = [free_port() for _ in range(2)]
        self.stages = [self.new_stage(index) for index in range(3)]
        links = [self.enter_context(SlowLink(port, LINK_SECONDS)) for port in self._stage_ports]
        self._rings = links[:2], links[2:]
        self.routers = [self.new_router(index) for index in range(2)]
        self.new_gateway()

    def new_stage(self, index):
        return self.enter_context(Stage(port=self._stage_ports[index]))

    def new_router(self, index):
        addresses = [link.address for link in self._rings[index]]
        return self.enter_context(router(self._model, addresses, *FLAGS, port=self._router_ports[index]))

    def new_gateway(self):
        routers = [each.ready() for each in self.routers]
        self.gateway = self.enter_context(gateway(routers, "--router-timeout", 2)).ready()
        self.http = self.gateway.http

    def status(self):
        return self.gateway.status()

    def wait_until_whole(self):
        def is_whole():
            rings = [each.ready().status() for each in self.routers]
            states = [each["state"] for each in rings + self.status()["routers"]]
            return states == ["serving"] * 4 and [len(each["stages"]) for each in rings] == [2, 1]

        wait_for(is_whole, 90)

    @contextmanager
    def with_open_streams(self, index):
        """Yield a router that has streams open. Its ring crawls during the block, so that they cannot end first."""
        for link in self._rings[index]:
            link.delay = CRAWLING_SECONDS
        server = self.routers[index]
        wait_for(lambda: server.status()["requests"]["running"])
        yield server
        for link in self._rings[index]:
            link.delay = LINK_SECONDS

    def moves(self):
        return re.findall(r'moves_total{reason="(\w+)"}', self.http.get("/metrics").text)


def stop(server):
    server.process.send_signal(signal.SIGTERM)
    assert server.process.wait(25) == 0


@pytest.mark.slow
@pytest.mark.parametrize("uses_tools", [False, True])
def test_no_client_notices(model, tmp_path, uses_tools):
    with Deployment() as deployment:
        deployment.start(scripted.build(tmp_path, TOOL_SCRIPTS) if uses_tools else model)
        clients = tool_call_clients(deployment) if uses_tools else completion_clients(deployment)
        with TrafficLoop(deployment, clients) as traffic:
            with deployment.with_open_streams(0) as frozen:
                frozen.process.send_signal(signal.SIGSTOP)
                wait_for(lambda: "silent" in deployment.moves())
            frozen.process.send_signal(signal.SIGCONT)
            deployment.wait_until_whole()

            for index, end in (1, lambda server: server.process.kill()), (0, stop), (1, stop):
                with deployment.with_open_streams(index) as server:
                    end(server)
                server.process.wait()
                deployment.routers[index] = deployment.new_router(index)
                deployment.wait_until_whole()
            for index in range(3):
                stop(deployment.stages[index])
                deployment.stages[index] = deployment.new_stage(index)
                deployment.wait_until_whole()
            assert {"lost", "draining"} <= set(deployment.moves())

            old = deployment.gateway
            deployment.new_gateway()
            wait_for(lambda: any(each["own_requests"] for each in deployment.status()["routers"]))
            stop(old)
    if uses_tools:
        assert json.loads(traffic.expected[0][1]["arguments"]) == {"city": "Zürich"}
