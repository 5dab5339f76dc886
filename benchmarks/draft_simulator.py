"""One stream with a draft model, on the real scheduler and a simulated ring. Recorded traces say which guesses hit."""

import heapq
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from simulator import HOP_SECONDS, PAGE, ROUTER_STEP_SECONDS, Device, Link, Model, Resource, message_bytes
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.cost_model import Work
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import DrafterKind, SchedulerLimits, Step
from stagewise_router.settings import RouterSettings
from stagewise_router.telemetry.timeline import Timeline
from stagewise_router.telemetry.trips import Departure, Trip, Visit
from stagewise_stage.drafting.chain import Chain
from traces import Trace

_WRONG_TOKEN = 2**30
_CACHE_PAGES = 1024
_Guesses = tuple[int, int, list[int], list[float]]  # The arguments of `Scheduler.receive_guesses`.


@dataclass(frozen=True)
class Setup:
    """A simulated ring."""

    model: Model
    device: Device
    split: Sequence[int]
    link: Link
    pass_seconds: float  # What the drafter takes for a guess.
    shared_device: bool = False  # Whether the stages take turns on one device.
    router_beside_first: bool = False  # Whether the link into the first stage has no delay.

    def stage_seconds(self, rank: int, work: Work, samples: int) -> float:
        is_last = rank == len(self.split) - 1
        return self.device.seconds(self.model, self.split[rank], work, samples if is_last else 0)

    def delay(self, link: int) -> float:
        """Return the time that an empty message takes on a link. Link 0 leads to the first stage."""
        return HOP_SECONDS + (0 if link == 0 and self.router_beside_first else self.link.delay)

    def activation_bytes(self, tokens: float) -> int:
        return int(tokens * self.model.hidden * self.link.activation_bits / 8)


@dataclass
class _Journey:
    """A step on its way round the ring."""

    step: Step
    tokens: list[int]
    departure: Departure
    visits: list[Visit] = field(default_factory=list)
    is_skipped: bool = False
    passes: int = 0
    guesses: _Guesses | None = None


class _ReplayedDrafter:
    """Makes the guesses that a trace has recorded. After a wrong one, all are wrong, but as confident as recorded."""

    def __init__(self, trace: Trace) -> None:
        self.text = trace.prompt + trace.reply
        self.chain: Chain | None = None
        self._trace = trace
        self._has_missed = False

    def is_stale(self, journey: _Journey) -> bool:
        """Say whether a step continues guesses that have missed."""
        if not journey.step.is_ahead:
            return False
        self._has_missed |= journey.tokens[0] != self.text[journey.step.chunks[0].start]
        return self._has_missed and bool(journey.step.guess_requests)

    def answer(self, journey: _Journey) -> None:
        """Check a step's guesses, and make those that its result waits for."""
        request, start, end, _ = journey.step.chunks[0]
        wrong = (at for at, token in enumerate(journey.tokens, start) if token != self.text[at])
        position = next(wrong, end)
        self._has_missed = position < end
        earlier, self.chain = self.chain, None
        if ask := journey.step.guess_requests.get(request):
            chain = self.chain = Chain(ask, None, None, ask.end, journey.step.number, self.text[position], position)
            kept = position - earlier.position if earlier else 0
            if earlier and earlier.guesses[:kept] == self.text[earlier.position + 1 : position + 1]:
                chain.guesses, chain.probabilities = earlier.guesses[kept:], earlier.probabilities[kept:]
            while chain.wants_more(ask.before_result):
                self.extend()
                journey.passes += 1
            journey.guesses = self.guesses()

    def extend(self) -> None:
        """Add one guess to the chain."""
        chain, trace = self.chain, self._trace
        index = chain.last_position + 1 - len(trace.prompt)
        is_right = trace.ranks[index] == 0 and _WRONG_TOKEN not in chain.guesses
        chain.guesses.append(trace.reply[index] if is_right else _WRONG_TOKEN)
        chain.probabilities.append(trace.probabilities[index][0])

    def guesses(self) -> _Guesses:
        chain = self.chain
        return chain.request.stream, chain.position + 1, chain.guesses[:], chain.probabilities[:]


class DraftingRing:
    """Replays traces one after another. Steps can be cancelled on their way, so this needs a queue of events."""

    def __init__(self, setup: Setup, draft_tokens: int = RouterSettings.speculative_tokens) -> None:
        self._setup = setup
        stages = len(setup.split)
        self._lanes = 1 if setup.shared_device else stages
        limits = SchedulerLimits(
            stages, self._lanes, setup.device.step_tokens, 8, draft_tokens, DrafterKind.DRAFT_MODEL
        )
        groups, hasher = [pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL)], PrefixHasher([], PAGE)
        self.scheduler = Scheduler(limits, Cache(groups, [_CACHE_PAGES], hasher, limits.tokens_in_flight))
        self._devices = [Resource()] * stages if setup.shared_device else [Resource() for _ in range(stages)]
        self._links = [Resource() for _ in range(stages + 1)]
        self._timeline = Timeline()
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now = 0.0
        self._cancelled_at: dict[int, float] = {}  # When the stages hear that they may skip each step.
        self._token_times: list[float] = []
        self.trips = 0

    def tokens_per_second(self, traces: Sequence[Trace]) -> float:
        """Return the decoding speed over these replies, from each one's first token to its last."""
        seconds = 0.0
        for trace in traces:
            self._drafter, self._token_times = _ReplayedDrafter(trace), []
            request = Request(trace.prompt, SamplingParams(len(trace.reply)))
            self.scheduler.add(request)
            self._feed()
            while self._events:
                self._now, _, handle = heapq.heappop(self._events)
                handle()
            assert list(request.tokens) == self._drafter.text
            seconds += self._token_times[-1] - self._token_times[0]
        return sum(len(trace.reply) - 1 for trace in traces) / seconds

    def _at(self, time: float, handle: Callable[[], None]) -> None:
        heapq.heappush(self._events, (time, next(self._order), handle))

    def _cross(self, link: int, size: int, arrive: Callable[[], None]) -> None:
        _, sent = self._links[link].use(self._now, size / self._setup.link.bytes_per_second)
        self._at(sent + self._setup.delay(link), arrive)

    # The router.

    def _feed(self) -> None:
        for step in iter(self.scheduler.schedule, None):
            departure = Departure(self._now, message_bytes(step), int(step.work.tokens), step.prompt_tokens)
            request, start, end, _ = step.chunks[0]
            tokens = [*request.tokens, *(guess.token for guess in request.draft.guesses)][start:end]
            self._cross(0, departure.sent_bytes, partial(self._visit, _Journey(step, tokens, departure)))
        for number in self.scheduler.newly_stale:
            self._cancelled_at[number] = self._now + self._setup.delay(1)
        self.scheduler.newly_stale.clear()

    def _complete(self, journey: _Journey) -> None:
        scheduler, step = self.scheduler, journey.step
        _, _, end, samples = step.chunks[0]
        self._timeline.trips.append(Trip(step.number, journey.departure, journey.visits, self._now))
        self._now += ROUTER_STEP_SECONDS
        self._token_times += [self._now] * len(scheduler.complete(self._drafter.text[end + 1 - samples : end + 1]))
        self.trips += step.waiting_streams
        scheduler.draft_policy.time_drafter([self._setup.pass_seconds] * journey.passes)
        self._receive(journey.guesses)
        if not journey.is_skipped:
            drafter_seconds = journey.passes * self._setup.pass_seconds
            scheduler.observe(step, *self._timeline.unqueued_times(self._lanes, drafter_seconds))

    def _receive(self, guesses: _Guesses | None) -> None:
        if guesses:
            self.scheduler.receive_guesses(*guesses)
        self._feed()

    # The stages.

    def _visit(self, journey: _Journey) -> None:
        step, rank = journey.step, len(journey.visits)
        device, is_last = self._devices[rank], rank == len(self._devices) - 1
        is_cancelled = self._cancelled_at.get(step.number, math.inf) <= max(self._now, device.free)
        journey.is_skipped |= is_cancelled or (is_last and self._drafter.is_stale(journey))
        seconds = 0.0
        if not journey.is_skipped:
            seconds = self._setup.stage_seconds(rank, step.work, step.chunks[0].samples)
            if is_last:
                self._drafter.answer(journey)
                seconds += journey.passes * self._setup.pass_seconds
        started, computed = device.use(self._now, seconds)
        size = 0 if is_last or journey.is_skipped else self._setup.activation_bytes(step.work.tokens)
        journey.visits.append(Visit(self._now, started, computed, computed, size))
        self._at(
            computed, partial(self._cross, rank + 1, size, partial(self._complete if is_last else self._visit, journey))
        )
        if is_last and journey.guesses:
            self._at(computed, partial(self._guess_late, self._drafter.chain, is_first_pass=True))

    def _guess_late(self, chain: Chain, is_first_pass: bool = False) -> None:
        if chain is not self._drafter.chain:  # Another step has come.
            return
        if chain.wants_more(chain.request.after_result):
            _, done = self._devices[-1].use(self._now, self._setup.pass_seconds)
            self._drafter.extend()
            self._at(done, partial(self._guess_late, chain))
        elif not is_first_pass:
            self._cross(len(self._devices), 0, partial(self._receive, self._drafter.guesses()))
