"""The gateway's metrics for Prometheus. docs/metrics.md lists them."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Metric, ProcessCollector
from prometheus_client.registry import Collector

from stagewise_router.gateway.fleet import Fleet
from stagewise_router.gateway.replica import Replica, ReplicaState
from stagewise_router.telemetry.metric_families import family


class GatewayMetrics(Collector):
    """Counts what happens to requests, and reports on each router when Prometheus asks."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.registry = CollectorRegistry()
        self.requests = self._counter("requests", "Requests sent to each router, resumed ones included.", "router")
        self.moves = self._counter("moves", "Requests that left a router before their end.", "reason")
        self.failures = self._counter("failures", "Requests that no router could finish.")
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics of each router."""
        replicas = self._fleet.replicas
        serving = [(each.url, _model_name(each), each.state is ReplicaState.SERVING) for each in replicas]
        yield family("stagewise_gateway_router_up", "1 while a router serves.", ["router", "model_name"], serving)
        open_requests = [(each.url, each.usage.own_requests) for each in replicas]
        yield family("stagewise_gateway_open_requests", "Requests open on each router.", ["router"], open_requests)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"stagewise_gateway_{name}", meaning, labels, registry=self.registry)


def _model_name(replica: Replica) -> str:
    """Return the first name of a router's model, or an empty one if the router has never answered."""
    return replica.models[0] if replica.models else ""
