"""The real scheduler, driven against stages and links that exist only as a cost model. Its figures are simulated."""

import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.cost_model import Work
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import SchedulerLimits, Step
from stagewise_router.telemetry.timeline import Timeline
from stagewise_router.telemetry.trips import Departure, Trip, Visit
from workloads import Prompts, Timing

PAGE = 16
HOP_SECONDS = 0.0002  # Python gRPC's, for each message.
ROUTER_STEP_SECONDS, _ROUTER_TOKEN_SECONDS = 0.0001, 0.00003
_JITTER = 0.03  # The standard deviation of a stage's time, as a share of it.


@dataclass(frozen=True)
class Model:
    hidden: int
    layer_parameters: float
    head_parameters: float  # Always in 16 bits.
    weight_bits: float
    cache_bytes: int  # For one token in one layer.


@dataclass(frozen=True)
class Device:
    bytes_per_second: float
    flops: float
    step_seconds: float  # Whatever the step holds.
    launch_seconds: float  # For each layer, when the step is not replayed from a graph. It overlaps the computing.
    step_tokens: int  # --max-num-batched-tokens

    def seconds(self, model: Model, layers: int, work: Work, samples: int) -> float:
        """Return a stage's time for a step: that of its products, and that of its attention."""
        layer = self._product(model.layer_parameters, model.weight_bits, work.tokens)
        layer += work.context * model.cache_bytes / self.bytes_per_second
        layer += (work.pairs + work.context) * 4 * model.hidden / self.flops
        head = self._product(model.head_parameters, 16, samples) if samples else 0
        return self.step_seconds + layers * max(layer, work.ragged * self.launch_seconds) + head

    def _product(self, parameters: float, bits: float, rows: float) -> float:
        """Reading the weights and the arithmetic overlap only in part.

        Where they take equally long, real products take about 1.4 times as long as either, as this formula has it.
        """
        return math.hypot(parameters * bits / 8 / self.bytes_per_second, 2 * parameters * rows / self.flops)


@dataclass(frozen=True)
class Link:
    gigabits: float
    delay: float  # Seconds, one way.
    activation_bits: float = 16

    @property
    def bytes_per_second(self) -> float:
        return min(0.94 * self.gigabits * 1e9 / 8, 700e6)  # Less TCP's headers, and no faster than Python gRPC.


@dataclass(frozen=True)
class Load:
    tokens_per_second: float  # Of output.
    stage_busy: float  # The mean over stages.
    link_busy: float  # Of the busiest.


class Resource:
    """Serves one step at a time, in order."""

    def __init__(self) -> None:
        self.free = self.used = 0.0

    def use(self, ready: float, seconds: float) -> tuple[float, float]:
        start = max(ready, self.free)
        self.free, self.used = start + seconds, self.used + seconds
        return start, self.free


def message_bytes(step: Step) -> int:
    """Return about the size of a step without its activations."""
    return int(4 * (step.work.tokens + step.work.context / PAGE) + 40 * len(step.chunks))


class Ring:
    """Steps keep their order, so a step's whole trip is known when it leaves, and no event queue is needed."""

    def __init__(
        self, model: Model, device: Device, split: Sequence[int], link: Link, cache_tokens: int, sequences: int = 256
    ) -> None:
        self._model, self._device, self._split, self._link = model, device, split, link
        limits = SchedulerLimits(len(split), len(split), device.step_tokens, sequences)
        groups, hasher = [pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL)], PrefixHasher([], PAGE)
        self._scheduler = Scheduler(limits, Cache(groups, [cache_tokens // PAGE], hasher, limits.tokens_in_flight))
        self._stages, self._links = [Resource() for _ in split], [Resource() for _ in range(len(split) + 1)]
        self._timeline, self._trips = Timeline(), deque[Trip]()
        self._now, self._random = 0.0, random.Random(0)
        self._trip_seconds: list[float] = []  # For each step so far, from its departure until its tokens were handled.

    def generate(self, prompts: Prompts, output: int) -> Timing:
        start, firsts = self._now, {}
        for prompt in prompts:
            self._scheduler.add(Request(prompt, SamplingParams(output)))
        for request in self._tokens():
            firsts.setdefault(request, self._now)
        return Timing(max(firsts.values()) - start, self._now - start)

    def trips_between_tokens(self, prompts: Prompts, output: int) -> list[float]:
        """List every gap between two tokens of a stream, divided by the longest trip that ended within it."""
        for prompt in prompts:
            self._scheduler.add(Request(prompt, SamplingParams(output)))
        gaps, last_token = [], dict[Request, tuple[float, int]]()
        for request in self._tokens():
            if request in last_token:
                then, trips_until_then = last_token[request]
                gaps.append((self._now - then) / max(self._trip_seconds[trips_until_then:]))
            last_token[request] = self._now, len(self._trip_seconds)
        return gaps

    def saturate(self, clients: int, prompt: int, output: int, requests: int) -> Load:
        """Each client sends a request when its last one ends. Lengths vary by half. The first third is warm-up."""

        def add() -> None:
            length, limit = (self._random.randint(mean // 2, 3 * mean // 2) for mean in (prompt, output))
            self._scheduler.add(Request([self._random.getrandbits(30)] * length, SamplingParams(limit)))

        for _ in range(clients):
            add()
        start, finished, tokens, before = 0.0, 0, 0, self._used()
        for request in self._tokens():
            tokens += 1
            if request.finish_reason:
                add()
                finished += 1
                if finished == requests // 3:
                    start, tokens, before = self._now, 0, self._used()
                if finished == requests:
                    break
        busy, count = (self._used() - before) / (self._now - start), len(self._stages)
        return Load(tokens / (self._now - start), busy[:count].mean(), busy[count:].max())

    def _used(self) -> np.ndarray:
        """It includes the steps in flight, at both ends of a measurement alike."""
        return np.array([each.used for each in self._stages + self._links])

    def _tokens(self) -> Iterator[Request]:
        """In the engine's order: complete a step, feed the ring, and then learn from the step's times."""
        scheduler = self._scheduler
        self._feed()
        while self._trips:
            trip, step = self._trips.popleft(), scheduler.in_flight[0]
            self._now = max(self._now, trip.returned) + ROUTER_STEP_SECONDS
            new_tokens = scheduler.complete([0] * sum(chunk.samples for chunk in step.chunks))
            self._feed()
            self._timeline.trips.append(trip)
            scheduler.observe(step, *self._timeline.unqueued_times(len(self._stages)))
            self._now += _ROUTER_TOKEN_SECONDS * len(new_tokens)
            self._trip_seconds.append(self._now - trip.departure.at)
            yield from (each.request for each in new_tokens)
            self._feed()

    def _feed(self) -> None:
        self._trips.extend(map(self._travel, iter(self._scheduler.schedule, None)))

    def _travel(self, step: Step) -> Trip:
        tokens, samples = int(step.work.tokens), sum(chunk.samples for chunk in step.chunks)
        described = message_bytes(step)
        activations = int(tokens * self._model.hidden * self._link.activation_bits / 8)
        visits, arrival = [], self._cross(0, self._now, described)
        plain = {layers: self._device.seconds(self._model, layers, step.work, 0) for layers in set(self._split)}
        for rank, (stage, layers) in enumerate(zip(self._stages, self._split, strict=True), 1):
            is_last = rank == len(self._stages)
            seconds = self._device.seconds(self._model, layers, step.work, samples) if is_last else plain[layers]
            seconds *= self._random.gauss(1, _JITTER)
            (started, computed), size = stage.use(arrival, seconds), 8 * samples if is_last else described + activations
            visits.append(Visit(arrival, started, computed, computed, size))
            arrival = self._cross(rank, computed, size)
        return Trip(step.number, Departure(self._now, described, tokens, step.prompt_tokens), visits, arrival)

    def _cross(self, link: int, ready: float, size: int) -> float:
        return self._links[link].use(ready, size / self._link.bytes_per_second)[1] + HOP_SECONDS + self._link.delay
