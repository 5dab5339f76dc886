"""What /metrics reports. No label ever holds a user's text."""

from collections.abc import Callable, Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.scheduler import Scheduler

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._up = self._gauge("up", "1 while the whole ring can serve.")
        self.recoveries = self._counter("recoveries", "Times that the ring broke and was made whole again.")
        self.requests = self._counter("requests", "Requests ended, or refused for a full queue.", "outcome")
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of requests that reached a first token.")
        self.cached_tokens = self._counter("prefix_cache_hits", "Of those, the tokens found in the prefix cache.")
        self.generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        self.preemptions = self._counter("num_preemptions", "Requests set aside for lack of pages.")
        self.first_token = Histogram(
            "stagewise_time_to_first_token_seconds", "From arrival.", buckets=_SECONDS, registry=self.registry
        )
        self._steps = self._counter("steps", "Steps that came back.")
        self._stage_seconds = self._counter("stage_seconds", "Time that steps spent on each stage.", "stage", "phase")
        self._by_rank: list[list[Counter]] = []

    def watch(self, scheduler: Scheduler, is_up: Callable[[], bool]) -> None:
        self._up.set_function(is_up)
        self._gauge("num_requests_running", "Requests that hold pages.").set_function(lambda: len(scheduler.running))
        self._gauge("num_requests_waiting", "Requests in the queue.").set_function(lambda: scheduler.waiting)
        usage = self._gauge("kv_cache_usage_perc", "Share of pages held, in the fullest cache group.")
        usage.set_function(lambda: max(1 - each.pool.available / each.pool.size for each in scheduler.cache.groups))

    def record_step(self, timings: Iterable[pb.Timing]) -> None:
        self._steps.inc()
        for rank, timing in enumerate(timings):
            if rank == len(self._by_rank):
                self._by_rank.append([self._stage_seconds.labels(rank, each) for each in ("queue", "compute", "send")])
            queue, compute, send = self._by_rank[rank]
            queue.inc(timing.queue_seconds)
            compute.inc(timing.compute_seconds)
            send.inc(timing.send_seconds)

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(f"stagewise_{name}", meaning, labels, registry=self.registry)

    def _gauge(self, name: str, meaning: str) -> Gauge:
        return Gauge(f"stagewise_{name}", meaning, registry=self.registry)
