"""Decides which guesses go into the ring, and how many the drafter on the last stage is asked for.

One rule does most of it: a guess is sent if its chance, times the seconds that a token is worth, exceeds the seconds
that it adds to the step. Load makes a guess dearer, since every request of a step sends some, and so ends drafting.
"""

import contextlib
import math
import statistics
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

from stagewise_proto.limits import MAX_DRAFT_TOKENS, MAX_DRAFTING_REQUESTS
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.kv.cache import Cache
from stagewise_router.requests.remote_drafter import Agreement, RemoteDrafter
from stagewise_router.requests.request import Request
from stagewise_router.scheduling.cost_model import CostModel
from stagewise_router.scheduling.draft_prices import DraftPrices
from stagewise_router.scheduling.guess_merging import MergedGuess, Window, merged_guesses
from stagewise_router.scheduling.step import SchedulerLimits

_LEAST_GAIN = 0.05  # Chances and prices are estimates, so a draft must promise to save this share of a token's time.
_TRIP_DECAY = 0.9  # Each trip multiplies the weight of a request's earlier ones by this.

# Windows that are sent ahead.
_LEAST_DEPTH_TO_SEND_AHEAD = 1.5  # In a shallower ring, a window would only queue behind the one before.
_WORTH_WHEN_SENDING_AHEAD = 0.55  # A guess that is left out of a window can follow in the next, so it matters less.
_HARM_OF_A_WINDOW_AHEAD = 0.15  # It holds up the stream's other windows, by about this share of a step.

# The drafter on the last stage.
_TIMED_PASSES = 15  # Its time is the median of so many, since a pass that catches up with a prompt takes longer.
_FEWEST_TIMED_PASSES = 5
_GOOD_AGREEMENT = 0.8  # A drafter that agrees too seldom is still tried now and then, if this would be enough.
_TOKENS_BETWEEN_TRIES = 8
_TOKENS_BETWEEN_TIMINGS = 32  # One that is too slow is tried less often, since that costs more.
_TIMED_GUESSES = 3  # Only the first of them has to catch up with the tokens since the last try.
_SURE_CHANCE = 0.9  # If look-up is as sure as this, the drafter could add nothing.


class DraftPolicy:
    """Gives requests their drafts, where those promise more tokens a second."""

    def __init__(self, limits: SchedulerLimits, cache: Cache, cost_model: CostModel) -> None:
        self.has_drafter = limits.drafter is not None  # Whether the last stage has one, and it has not failed.
        self._limits = limits
        self._cache = cache
        self._cost_model = cost_model
        self._greedy_agreement = Agreement()
        self._sampled_agreement = Agreement()  # Noise makes the drafter's probabilities mean something else.
        self._pass_seconds = deque[float](maxlen=_TIMED_PASSES)

    def time_drafter(self, pass_seconds: Iterable[float]) -> None:
        """Learn from the times of some of the drafter's passes."""
        self._pass_seconds.extend(pass_seconds)

    def receive(self, request: Request, guesses: Sequence[int], probabilities: Sequence[float]) -> None:
        """Take the drafter's guesses at what follows a request's tokens."""
        request.remote_drafter = request.remote_drafter or RemoteDrafter(self._agreement(request))
        request.remote_drafter.receive(request.tokens, guesses, probabilities)

    def add_drafts(self, requests: Sequence[Request], spare_tokens: int) -> None:
        """Give guesses to these requests, which make up the next step and leave `spare_tokens` of it unused."""
        prices = self._prices(requests)
        if prices is None:
            return
        share = min(spare_tokens, MAX_DRAFT_TOKENS) // len(requests)
        for request in filter(_can_draft, requests):
            least_chance = prices.guess / self._worth(request, prices)
            window = Window.of(self._offers(request, share), least_chance)
            if self._pays(request, window, prices) and self._take_pages(request, window.guesses):
                _add_guesses(request, window.guesses)
                drafter_seconds = len(window.guesses) * self._drafter_seconds() if request.remote_drafter else 0
                extra_trips = (self._seconds(request, window, prices) + drafter_seconds) / prices.trip
                _note_trip(request, 1 + window.right_guesses, 1 + extra_trips)
            else:
                _note_trip(request, 1, 1)

    def add_window_ahead(self, request: Request, free_tokens: int) -> int:
        """Give a request that is in flight more guesses, for a step of their own. Return how many, or 0."""
        if not self._sends_ahead(request) or not (prices := self._prices([request])):
            return 0
        offers = self._offers(request, min(free_tokens, MAX_DRAFT_TOKENS - len(request.draft.guesses)))
        first = next(offers, None)
        if first is None:
            return 0
        # The window before checks the first guess. If that is right, this window is like any other.
        chance = math.prod(guess.chance for guess in (*request.draft.guesses, first.guess))
        rest = Window.of(offers, least_chance=prices.guess / self._worth(request, prices))
        gain = chance * (1 + rest.right_guesses) * prices.token_worth(request)
        window = [first, *rest.guesses]
        if gain > _HARM_OF_A_WINDOW_AHEAD * prices.bottleneck and self._take_pages(request, window):
            _add_guesses(request, window)
            return len(window)
        return 0

    def guess_requests(self, requests: Sequence[Request], streams: int) -> dict[Request, pb.GuessRequest]:
        """Say what to ask the drafter for in a step of these requests, and take the pages that it will write.

        `streams` is how many requests are running in all.
        """
        if not self.has_drafter or not (prices := self._prices(requests)):
            return {}
        asks = {}
        for request in filter(_needs_the_drafter, requests):
            if (limits := self._guess_limits(request, prices, len(requests), streams)) is None:
                continue
            before_result, after_result = limits
            end = min(request.scheduling.scheduled + after_result.length, request.token_limit - 1)
            if end > request.scheduling.scheduled and self._cache.grow(request, end - len(request.tokens)):
                line = self._agreement(request).line
                asks[request] = pb.GuessRequest(
                    stream=request.scheduling.arrival,
                    previous_step=request.scheduling.newest_step,
                    end=end,
                    before_result=before_result,
                    after_result=after_result,
                    base_chance=line.base,
                    chance_per_probability=line.per_probability,
                )
        return asks

    def _guess_limits(
        self, request: Request, prices: DraftPrices, step_size: int, streams: int
    ) -> tuple[pb.GuessLimit, pb.GuessLimit] | None:
        """Return how far the drafter should guess before the step's result and after it, or None for not at all."""
        # If the ring holds other microbatches, a stream waits for their drafting too.
        seconds = self._drafter_seconds() * min(streams / step_size, self._cost_model.depth)
        agreement = self._agreement(request).mean
        longest = min(self._limits.draft_tokens, MAX_DRAFT_TOKENS // step_size)
        if prices.speed_up(agreement, seconds, longest) <= 1:
            # Its agreement and its time are measured only while it guesses, so it gets another try now and then.
            if prices.speed_up(_GOOD_AGREEMENT, seconds, longest) > 1:
                return _occasional_try(request, _TOKENS_BETWEEN_TRIES, guesses=1)
            if streams == 1 and prices.speed_up(_GOOD_AGREEMENT, 0, longest) > 1:
                return _occasional_try(request, _TOKENS_BETWEEN_TIMINGS, _TIMED_GUESSES)
            return None

        # The drafter decides before it sees its next guess, which will be right about as often as any.
        least_chance = (prices.guess + seconds) / (agreement * self._worth(request, prices))
        before_result = pb.GuessLimit(length=longest, chance=min(least_chance, _SURE_CHANCE))
        if step_size > 1 or not self._sends_ahead(request):
            return before_result, before_result
        least_chance_ahead = _HARM_OF_A_WINDOW_AHEAD * prices.bottleneck / prices.trip
        return before_result, pb.GuessLimit(length=2 * longest, chance=least_chance_ahead * before_result.chance)

    def _prices(self, requests: Sequence[Request]) -> DraftPrices | None:
        """Return the prices for a step of these requests, or None if it is to have no drafts."""
        if not self._limits.draft_tokens or not 0 < len(requests) <= MAX_DRAFTING_REQUESTS:
            return None
        if not (fitted := self._cost_model.prices()):
            return None
        prices = DraftPrices.of(requests, fitted)
        return prices if prices.trip > 0 else None  # A fit to a few prompts alone can make a decode seem free.

    def _offers(self, request: Request, room: int) -> Iterator[MergedGuess]:
        """Yield a request's next guesses, as many as one window may have."""
        tokens_to_go = request.token_limit - len(request.tokens) - len(request.draft.guesses)
        # A grammar may fail in any way. If it does so on the real tokens too, that will end its request.
        with contextlib.suppress(Exception):
            yield from merged_guesses(request, max(0, min(room, self._limits.draft_tokens, tokens_to_go - 1)))

    def _seconds(self, request: Request, window: Window, prices: DraftPrices) -> float:
        """Return the time that a first window is expected to add."""
        rows = float(len(window.guesses))
        if self._cache.has_recurrent_group:  # After a miss, the step's right tokens are computed once more.
            rows += (1 - window.chance) * (request.unscheduled_tokens + window.right_guesses)
        return prices.draft + rows * prices.guess

    def _pays(self, request: Request, window: Window, prices: DraftPrices) -> bool:
        saved = (window.right_guesses - _LEAST_GAIN) * self._worth(request, prices)
        return saved > self._seconds(request, window, prices)

    def _take_pages(self, request: Request, window: Sequence[MergedGuess]) -> bool:
        """Take the pages for one more window, and say whether they were free. A draft preempts nobody."""
        guesses = len(request.draft.guesses) + len(window)
        return self._cache.grow(request, guesses) and self._cache.allow_rewind(request)

    def _sends_ahead(self, request: Request) -> bool:
        """Say whether a request may have several windows in flight. A state or a grammar follows only one."""
        if self._cache.has_recurrent_group or request.grammar or not _can_draft(request):
            return False
        return self._cost_model.depth >= _LEAST_DEPTH_TO_SEND_AHEAD

    def _worth(self, request: Request, prices: DraftPrices) -> float:
        worth = prices.token_worth(request)
        return worth * _WORTH_WHEN_SENDING_AHEAD if self._sends_ahead(request) else worth

    def _agreement(self, request: Request) -> Agreement:
        return self._sampled_agreement if request.sampling.temperature else self._greedy_agreement

    def _drafter_seconds(self) -> float:
        """Return the drafter's time for a guess. Until enough passes are timed, it counts as nothing."""
        return statistics.median_low(self._pass_seconds) if len(self._pass_seconds) >= _FEWEST_TIMED_PASSES else 0.0


def _can_draft(request: Request) -> bool:
    return not request.blame.suspect_until  # If a suspect's step fails, its own tokens must be the cause.


def _needs_the_drafter(request: Request) -> bool:
    look_up = request.look_up.guess(request.tokens, 1)
    return _can_draft(request) and not (look_up and look_up[0].chance > _SURE_CHANCE)


def _occasional_try(request: Request, interval: int, guesses: int) -> tuple[pb.GuessLimit, pb.GuessLimit] | None:
    limit = pb.GuessLimit(length=guesses)
    return (limit, limit) if len(request.tokens) % interval == 0 else None


def _add_guesses(request: Request, window: Sequence[MergedGuess]) -> None:
    request.draft.guesses += [merged.guess for merged in window]
    request.draft.masks = [merged.mask for merged in window]


def _note_trip(request: Request, tokens: float, cost: float) -> None:
    """Note the tokens that a request's next trip is expected to give, and its time in trips without a draft."""
    request.draft.recent_tokens = _TRIP_DECAY * request.draft.recent_tokens + tokens
    request.draft.recent_cost = _TRIP_DECAY * request.draft.recent_cost + cost
