"""Counts what /metrics reports. Where vLLM has a metric of the same meaning, ours has its name and labels."""

import collections
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric
from prometheus_client.registry import Collector

from stagewise_router.telemetry.metric_families import family, from_status
from stagewise_router.telemetry.percentiles import RecentPercentiles
from stagewise_router.telemetry.timeline import WINDOW_SECONDS
from stagewise_router.telemetry.trips import Trip

_BUCKET_SECONDS = (0.005, 0.01, 0.02, 0.04, 0.06, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 80, 160, 640)
_OUTCOMES = "stop", "length", "cancelled", "error", "refused"


class Latency:
    """Records one kind of latency. Prometheus gets all values so far, and /status only the recent ones."""

    def __init__(self, histogram: Histogram) -> None:
        self._histogram = histogram
        self.recent = RecentPercentiles()

    def observe(self, seconds: float) -> None:
        self._histogram.observe(seconds)
        self.recent.add(seconds, time.perf_counter())


@dataclass(slots=True)
class _StageSeconds:
    """The time that all steps have spent on one stage, by phase."""

    wait: float = 0.0
    compute: float = 0.0
    send: float = 0.0


@dataclass(slots=True)
class _LinkTotals:
    seconds: float = 0.0
    sent_bytes: int = 0


class _StepTraffic(NamedTuple):
    returned: float
    prompt_tokens: int
    output_tokens: int
    waiting_streams: int


class Metrics(Collector):
    """All of the router's metrics. No label ever holds a user's text."""

    def __init__(self, model: str, status: Callable[[], dict[str, Any]]) -> None:
        self.registry = CollectorRegistry()
        self._model = model
        self._status = status

        self._prompt_tokens = self._counter("prompt_tokens", "Prompt tokens of requests that reached a first token.")
        self._cache_queries = self._counter("prefix_cache_queries", "Prompt tokens looked up in the prefix cache.")
        self._cache_hits = self._counter("prefix_cache_hits", "Prompt tokens found in the prefix cache.")
        self._generation_tokens = self._counter("generation_tokens", "Tokens generated.")
        self._images = Counter("stagewise_images_encoded", "Images through the vision tower.", registry=self.registry)
        self._image_seconds = Counter(
            "stagewise_image_encoding_seconds", "The time that those images took there.", registry=self.registry
        )
        self.preemptions = self._counter("num_preemptions", "Requests set aside for lack of pages.")
        self.first_token = self._latency("time_to_first_token", "The time from arrival to the first token.")
        self.token_gap = self._latency("inter_token_latency", "The time between a request's deliveries of tokens.")
        self.whole_request = self._latency("e2e_request_latency", "The time from arrival to the last token.")
        self.recoveries = Counter("stagewise_recoveries", "Times that a broken ring recovered.", registry=self.registry)
        self.outcomes = collections.Counter(dict.fromkeys(_OUTCOMES, 0))

        self._steps = 0
        self._stream_trips = 0
        self._stages = defaultdict[tuple[int, str], _StageSeconds](_StageSeconds)  # By rank and address.
        self._links = defaultdict[tuple[str, str], _LinkTotals](_LinkTotals)  # By source and target.
        self._recent_traffic = deque[_StepTraffic]()
        self.registry.register(self)

    def record_image(self, seconds: float) -> None:
        """Count an image that the first stage has encoded."""
        self._images.inc()
        self._image_seconds.inc(seconds)

    def record_first_token(self, seconds: float, prompt_tokens: int, cached_tokens: int) -> None:
        """Count a request's prompt, now that its first token has come."""
        self.first_token.observe(seconds)
        self._prompt_tokens.inc(prompt_tokens)
        self._cache_queries.inc(prompt_tokens)
        self._cache_hits.inc(cached_tokens)

    def record_trip(self, trip: Trip, addresses: Sequence[str], generated: int, waiting_streams: int) -> None:
        """Count a step that has come back from these stages, its new tokens, and the streams that waited for it."""
        self._steps += 1
        self._stream_trips += waiting_streams
        self._generation_tokens.inc(generated)
        for rank, visit in enumerate(trip.visits):
            seconds = self._stages[rank, addresses[rank]]
            seconds.wait += visit.started - visit.received
            seconds.compute += visit.computed - visit.started
            seconds.send += visit.sent - visit.computed
        links = itertools.pairwise(["router", *addresses, "router"])
        for link, crossing in zip(links, trip.crossings(), strict=True):
            totals = self._links[link]
            totals.seconds += crossing.seconds
            totals.sent_bytes += crossing.sent_bytes
        traffic = _StepTraffic(trip.returned, trip.departure.prompt_tokens, generated, waiting_streams)
        self._recent_traffic.append(traffic)
        while self._recent_traffic[0].returned < trip.returned - WINDOW_SECONDS:
            self._recent_traffic.popleft()

    def traffic(self) -> dict[str, Any]:
        """Describe the throughput and latencies of the last `window_seconds` as JSON, for /status."""
        now = time.perf_counter()
        steps = [step for step in self._recent_traffic if step.returned > now - WINDOW_SECONDS]
        output_tokens = sum(step.output_tokens for step in steps)
        stream_trips = sum(step.waiting_streams for step in steps)
        return {
            "window_seconds": WINDOW_SECONDS,
            "prompt_tokens_per_second": sum(step.prompt_tokens for step in steps) / WINDOW_SECONDS,
            "output_tokens_per_second": output_tokens / WINDOW_SECONDS,
            "tokens_per_trip": output_tokens / stream_trips if stream_trips else None,
            "first_token_seconds": self.first_token.recent.summary(now),
            "token_gap_seconds": self.token_gap.recent.summary(now),
        }

    def collect(self) -> Iterator[Metric]:
        """Yield the metrics that are built only when Prometheus asks."""
        yield from from_status(self._status())

        finished = [(self._model, reason, self.outcomes[reason]) for reason in ("stop", "length")]
        labels = ["model_name", "finished_reason"]
        yield family("vllm:request_success_total", "Requests that finished.", labels, finished)
        yield family("stagewise_requests_total", "Requests ended or refused.", ["outcome"], self.outcomes.items())
        yield family("stagewise_steps_total", "Steps that came back.", [], [(self._steps,)])
        meaning = "Trips round the ring that a stream waited for."
        yield family("stagewise_stream_trips_total", meaning, [], [(self._stream_trips,)])

        phases = [
            (rank, address, phase, seconds)
            for (rank, address), totals in self._stages.items()
            for phase, seconds in asdict(totals).items()
        ]
        labels = ["rank", "address", "phase"]
        yield family("stagewise_ring_seconds_total", "Time that steps spent on a stage.", labels, phases)

        link_seconds = [(*link, totals.seconds) for link, totals in self._links.items()]
        link_bytes = [(*link, totals.sent_bytes) for link, totals in self._links.items()]
        labels = ["source", "target"]
        yield family("stagewise_link_seconds_total", "Time that steps spent on a link.", labels, link_seconds)
        yield family("stagewise_link_bytes_total", "Bytes that steps carried over a link.", labels, link_bytes)

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"vllm:{name}", meaning, ["model_name"], registry=self.registry).labels(self._model)

    def _latency(self, name: str, meaning: str) -> Latency:
        histogram = Histogram(
            f"vllm:{name}_seconds", meaning, ["model_name"], buckets=_BUCKET_SECONDS, registry=self.registry
        )
        return Latency(histogram.labels(self._model))
