"""Collects the times of one request's steps, in memory that its length cannot raise, and describes them as spans."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise_router.telemetry.trips import Trip

# A request gets spans for this many of its first steps, and for this many of the slowest among the rest.
FIRST_STEPS = 8
SLOWEST_STEPS = 8

Attributes = Mapping[str, str | int | float]


class TimedSpan(NamedTuple):
    """A span that has yet to be exported. Its moments are on the router's clock."""

    name: str
    start: float
    end: float
    attributes: Attributes
    children: Sequence["TimedSpan"] = ()


class TracedStep(NamedTuple):
    """One step that held some of a request's tokens."""

    trip: Trip
    addresses: Sequence[str]  # Of the stages that it visited.
    epoch: int
    own_tokens: int  # The rest of the step's tokens are those of other requests.


@dataclass(slots=True)
class _StageTotals:
    """What all of a request's steps spent on one stage."""

    first_received: float = 0.0
    last_sent: float = 0.0
    steps: int = 0
    wait: float = 0.0
    compute: float = 0.0
    send: float = 0.0


class RequestTrace:
    """The times of one API request, with all of its choices."""

    def __init__(self, arrived_at: float, queued_at: float) -> None:
        self.steps = 0
        self._arrived_at = arrived_at
        self._queued_at = queued_at
        self._first: list[tuple[int, TracedStep]] = []  # Each with its index among the request's steps.
        self._slowest: list[tuple[float, int, TracedStep]] = []  # A heap by the trip's seconds.
        self._totals = defaultdict[tuple[int, str], _StageTotals](_StageTotals)  # By rank and address.

    def add(self, step: TracedStep) -> None:
        """Note a step that has come back."""
        trip = step.trip
        entry = trip.returned - trip.departure.at, self.steps, step
        if self.steps < FIRST_STEPS:
            self._first.append((self.steps, step))
        elif len(self._slowest) < SLOWEST_STEPS:
            heapq.heappush(self._slowest, entry)
        else:
            heapq.heappushpop(self._slowest, entry)
        self.steps += 1
        for stage, visit in zip(enumerate(step.addresses), trip.visits, strict=True):
            totals = self._totals[stage]
            totals.first_received = totals.first_received or visit.received
            totals.last_sent = visit.sent
            totals.steps += 1
            totals.wait += visit.started - visit.received
            totals.compute += visit.computed - visit.started
            totals.send += visit.sent - visit.computed

    def spans(self, ended_at: float) -> Iterator[TimedSpan]:
        """Yield the children of the request's own span."""
        yield TimedSpan("prepare", self._arrived_at, self._queued_at, {})
        first_sent = self._first[0][1].trip.departure.at if self._first else ended_at
        yield TimedSpan("queue", self._queued_at, first_sent, {})
        for index, step in self._first + sorted((index, step) for _, index, step in self._slowest):
            yield _step_span(index, step)
        for (rank, address), totals in self._totals.items():
            attributes = _stage_attributes(rank, address, totals.wait, totals.compute, totals.send)
            attributes["stagewise.steps"] = totals.steps
            yield TimedSpan(f"stage {rank}, all steps", totals.first_received, totals.last_sent, attributes)


def _step_span(index: int, step: TracedStep) -> TimedSpan:
    trip = step.trip
    stages = []
    for rank, (address, visit) in enumerate(zip(step.addresses, trip.visits, strict=True)):
        phases = visit.started - visit.received, visit.computed - visit.started, visit.sent - visit.computed
        stages.append(TimedSpan(f"stage {rank}", visit.received, visit.sent, _stage_attributes(rank, address, *phases)))
    attributes = {
        "stagewise.step.index": index,
        "stagewise.step.epoch": step.epoch,
        "stagewise.step.number": trip.number,
        "stagewise.step.tokens": trip.departure.tokens,
        "stagewise.step.prompt_tokens": trip.departure.prompt_tokens,
        "stagewise.step.own_tokens": step.own_tokens,
    }
    return TimedSpan("step", trip.departure.at, trip.returned, attributes, stages)


def _stage_attributes(
    rank: int, address: str, wait: float, compute: float, send: float
) -> dict[str, str | int | float]:
    return {
        "stagewise.stage.rank": rank,
        "stagewise.stage.address": address,
        "stagewise.stage.wait_seconds": wait,
        "stagewise.stage.compute_seconds": compute,
        "stagewise.stage.send_seconds": send,
    }
