"""Keeps the latest trips of one ring, and works out from them what the scheduler and the dashboard need."""

import itertools
import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from stagewise_router.telemetry.trips import Crossing, Trip, Visit

WINDOW_SECONDS = 10  # Means, rates and percentiles cover this long.
_KEPT_TRIPS = 512
_DIGITS = 6  # Moments are reported in whole microseconds.

# A link's delay is taken to be the least time that a step has lately needed to cross it. At each step that estimate
# grows by this factor and this many seconds, so that a link which has become slower is noticed.
_DELAY_GROWTH = 1.002
_DELAY_GROWTH_SECONDS = 1e-6


class StepTimes(NamedTuple):
    """The seconds that a step would have taken, had no other step been in its way."""

    bottleneck: float  # At the ring's slowest stage or link.
    trip: float  # Round the whole ring.


class Timeline:
    """The latest trips of one ring, oldest first."""

    def __init__(self) -> None:
        self.trips = deque[Trip](maxlen=_KEPT_TRIPS)
        self._link_delays: dict[int, float] = {}

    def unqueued_times(self, lanes: int, drafter_seconds: float = 0.0) -> StepTimes:
        """Return the times of the newest trip, less its waits and its drafting. Call it at most once for each trip.

        A step's time on a link has two parts. During the link's *delay*, other steps can be on the link too, so that
        is never a bottleneck. During the *transfer* of its bytes, it has the link to itself.
        """
        trip = self.trips[-1]
        previous = self.trips[-2] if len(self.trips) > 1 else trip

        computing = [visit.computed - visit.started for visit in trip.visits]
        computing[-1] -= drafter_seconds
        total = sum(computing)
        bottleneck = max(*computing, total / lanes)  # Stages that share a lane must take turns.

        ready_times = [trip.departure.at, *(visit.computed for visit in trip.visits)]
        links = zip(ready_times, trip.arrivals(), previous.arrivals(), strict=True)
        for link, (ready, arrived, previous_arrived) in enumerate(links):
            delay = self._update_delay(link, arrived - ready)
            # Its first byte could arrive only after the delay, and after the last byte of the step before.
            first_byte = max(ready + delay, previous_arrived)
            transfer = max(0.0, arrived - first_byte)
            bottleneck = max(bottleneck, transfer)
            total = total + delay + transfer
        return StepTimes(bottleneck, total)

    def latest(self, count: int) -> dict[str, Any]:
        """Describe the newest `count` trips as JSON. Moments are in seconds from now, and so negative."""
        now = time.perf_counter()

        def ago(*moments: float) -> list[float]:
            return [round(moment - now, _DIGITS) for moment in moments]

        steps = []
        for trip in list(self.trips)[-count:]:
            sent, returned = ago(trip.departure.at, trip.returned)
            steps.append(
                {
                    "number": trip.number,
                    "tokens": trip.departure.tokens,
                    "prompt_tokens": trip.departure.prompt_tokens,
                    "sent": sent,
                    "stages": [ago(each.received, each.started, each.computed, each.sent) for each in trip.visits],
                    "returned": returned,
                }
            )
        return {"steps": steps}

    def summary(self, stage_names: Sequence[str], stopped: Sequence[str]) -> dict[str, Any] | None:
        """Describe each stage's and link's mean times as JSON, over the last window in which there were steps.

        The means cover only steps that have come back. So if `stopped` names stages that no step gets past, the first
        of those is the slowest, whatever its mean.
        """
        if not self.trips:
            return None
        trips = [trip for trip in self.trips if trip.returned > self.trips[-1].returned - WINDOW_SECONDS]
        active_seconds = _seconds_with_a_step_in_flight(trips)
        stages = [
            _stage_summary(name, [trip.visits[rank] for trip in trips], active_seconds)
            for rank, name in enumerate(stage_names)
        ]
        crossings = [trip.crossings() for trip in trips]
        links = [
            _link_summary(f"the link from {source} to {target}", [each[link] for each in crossings])
            for link, (source, target) in enumerate(itertools.pairwise(["router", *stage_names, "router"]))
        ]
        return {
            "steps": len(trips),
            "seconds_ago": time.perf_counter() - trips[-1].returned,
            "stages": stages,
            "links": links,
            "slowest": stopped[0] if stopped else max(stages + links, key=lambda part: part["seconds"])["name"],
        }

    def _update_delay(self, link: int, seconds: float) -> float:
        """Return a link's delay, given that a step has just crossed it in this time."""
        earlier = self._link_delays.get(link, math.inf)
        self._link_delays[link] = min(seconds, earlier * _DELAY_GROWTH + _DELAY_GROWTH_SECONDS)
        return self._link_delays[link]


def _seconds_with_a_step_in_flight(trips: Sequence[Trip]) -> float:
    seconds = 0.0
    counted_until = -math.inf
    for trip in trips:
        seconds += trip.returned - max(trip.departure.at, counted_until)
        counted_until = trip.returned
    return seconds


def _stage_summary(name: str, visits: Sequence[Visit], active_seconds: float) -> dict[str, Any]:
    computing = [visit.computed - visit.started for visit in visits]
    return {
        "name": name,
        "busy": min(1.0, sum(computing) / active_seconds),
        "wait_seconds": statistics.fmean(visit.started - visit.received for visit in visits),
        "seconds": statistics.fmean(computing),
    }


def _link_summary(name: str, crossings: Sequence[Crossing]) -> dict[str, Any]:
    return {
        "name": name,
        "seconds": statistics.fmean(crossing.seconds for crossing in crossings),
        "bytes": round(statistics.fmean(crossing.sent_bytes for crossing in crossings)),
    }
