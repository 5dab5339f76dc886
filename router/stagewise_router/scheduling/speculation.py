"""Decides which guesses go into the ring, and how many the drafter on the last stage is asked for.

One rule does most of it: a guess is sent if its chance, times the seconds that a token is worth, exceeds the seconds
that it adds to the step. Load makes a guess dearer, since every request of a step sends some, and so ends drafting.
"""

import contextlib
import math
import statistics
from collections import deque
from collections.abc import Iterator, Sequence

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
_GOOD_AGREEMENT = 0.8  # A drafter that agrees too seldom is still tried now and then, if this would be enough.
_STEPS_BETWEEN_TRIES = 8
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

    def time_drafter(self, seconds_a_pass: float) -> None:
        """Learn how long the drafter takes for a guess."""
        self._pass_seconds.append(seconds_a_pass)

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
            worth = self._worth(request, prices)
            window = Window.of(self._offers(request, share), least_chance=prices.guess / worth)
            right_guesses = window.right_guesses
            seconds = prices.draft + len(window.guesses) * prices.guess
            if self._cache.has_recurrent_group:  # After a miss, the step's right tokens are computed once more.
                seconds += (1 - window.chance) * (request.unscheduled_tokens + right_guesses) * prices.guess
            if right_guesses * worth - seconds <= _LEAST_GAIN * worth or not self._send(request, window.guesses):
                right_guesses = seconds = 0
            elif request.remote_drafter:
                seconds += len(window.guesses) * self._drafter_seconds()
            draft = request.draft
            draft.recent_tokens = _TRIP_DECAY * draft.recent_tokens + 1 + right_guesses
            draft.recent_cost = _TRIP_DECAY * draft.recent_cost + 1 + seconds / prices.trip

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
        if gain <= _HARM_OF_A_WINDOW_AHEAD * prices.bottleneck or not self._send(request, [first, *rest.guesses]):
            return 0
        return 1 + len(rest.guesses)

    def guess_requests(self, requests: Sequence[Request], streams: int) -> dict[Request, pb.GuessRequest]:
        """Say what to ask the drafter for in a step of these requests. `streams` are decoding in all."""
        if not self.has_drafter or not (prices := self._prices(requests)):
            return {}
        # If the ring holds other microbatches, a stream waits for their drafting too.
        drafter_seconds = self._drafter_seconds() * min(streams / len(requests), self._cost_model.depth)
        asks = {request: self._guess_request(request, prices, drafter_seconds, len(requests)) for request in requests}
        return {request: ask for request, ask in asks.items() if ask}

    def _guess_request(
        self, request: Request, prices: DraftPrices, drafter_seconds: float, requests: int
    ) -> pb.GuessRequest | None:
        look_up = request.look_up.guess(request.tokens, 1)
        if not _can_draft(request) or (look_up and look_up[0].chance > _SURE_CHANCE):
            return None
        agreement = self._agreement(request)
        longest = min(self._limits.draft_tokens, MAX_DRAFT_TOKENS // requests)
        before = after = pb.GuessLimit(length=1)
        if prices.speed_up(agreement.mean, drafter_seconds, longest) > 1:
            # The drafter decides before it sees its next guess, which will be right about as often as any.
            least_chance = (prices.guess + drafter_seconds) / (agreement.mean * self._worth(request, prices))
            before = after = pb.GuessLimit(length=longest, chance=min(least_chance, _SURE_CHANCE))
            if self._sends_ahead(request) and requests == 1:
                least_ahead = _HARM_OF_A_WINDOW_AHEAD * prices.bottleneck / prices.trip
                after = pb.GuessLimit(length=2 * longest, chance=least_ahead * before.chance)
        else:
            could_pay = prices.speed_up(_GOOD_AGREEMENT, drafter_seconds, longest) > 1
            if not (could_pay and len(request.tokens) % _STEPS_BETWEEN_TRIES == 0):
                return None

        end = min(request.scheduling.scheduled + after.length, request.token_limit - 1)
        if end <= request.scheduling.scheduled or not self._cache.grow(request, end - len(request.tokens)):
            return None
        return pb.GuessRequest(
            stream=request.scheduling.arrival,
            end=end,
            before_result=before,
            after_result=after,
            base_chance=agreement.line.base,
            chance_per_probability=agreement.line.per_probability,
        )

    def _prices(self, requests: Sequence[Request]) -> DraftPrices | None:
        """Return the prices for a step of these requests, or None if it is to have no drafts."""
        if not self._limits.draft_tokens or not 0 < len(requests) <= MAX_DRAFTING_REQUESTS:
            return None
        prices = self._cost_model.prices()
        return DraftPrices.of(requests, prices) if prices else None

    def _offers(self, request: Request, room: int) -> Iterator[MergedGuess]:
        """Yield a request's next guesses, as many as one window may have."""
        tokens_to_go = request.token_limit - len(request.tokens) - len(request.draft.guesses)
        # A grammar may fail in any way. If it does so on the real tokens too, that will end its request.
        with contextlib.suppress(Exception):
            yield from merged_guesses(request, max(0, min(room, self._limits.draft_tokens, tokens_to_go - 1)))

    def _send(self, request: Request, window: Sequence[MergedGuess]) -> bool:
        """Add a window to a request's guesses, if there are free pages. A draft is no reason to preempt anyone."""
        draft = request.draft
        if not (self._cache.grow(request, len(draft.guesses) + len(window)) and self._cache.allow_rewind(request)):
            return False
        draft.guesses += [merged.guess for merged in window]
        draft.masks = [merged.mask for merged in window]
        return True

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
        return statistics.median_low(self._pass_seconds) if self._pass_seconds else 0.0


def _can_draft(request: Request) -> bool:
    return not request.blame.suspect_until  # If a suspect's step fails, its own tokens must be the cause.
