"""Weighs the time that a guess costs against the time that it saves if it is right."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple, Self

from stagewise_router.requests.request import Request
from stagewise_router.scheduling.cost_model import FittedPrices, Work


def mean_context(requests: Sequence[Request]) -> float:
    """Return the mean number of tokens that these requests have."""
    return statistics.fmean(len(request.tokens) for request in requests)


class DraftPrices(NamedTuple):
    """The seconds that the parts of a step of decodes take, if all its requests draft alike."""

    trip: float  # Round the ring, with no draft.
    bottleneck: float  # At the ring's slowest point, with no draft.
    draft: float  # What any draft adds to the trip, since such a step takes other kernels.
    guess: float  # What each guess adds to the trip.

    @classmethod
    def of(cls, requests: Sequence[Request], prices: FittedPrices) -> Self:
        """Work out the prices for a step of these requests."""
        count, context = len(requests), mean_context(requests)
        decodes = Work(tokens=count, context=count * context)
        guess = count * (prices.trip.token + prices.trip.pair * context)
        return cls(prices.trip.seconds(decodes), prices.bottleneck.seconds(decodes), prices.trip.ragged, guess)

    def speed_up(self, agreement: float, drafter_seconds: float, longest: int) -> float:
        """Return the speed-up of the best length of draft, if each guess takes this long and is right this often."""
        best = 0.0
        tokens = 1.0
        for length in range(1, longest + 1):
            tokens += agreement**length  # A guess counts only if all before it were right too.
            seconds = self.trip + self.draft + length * (self.guess + drafter_seconds)
            best = max(best, tokens * self.trip / seconds)
        return best

    def token_worth(self, request: Request) -> float:
        """Return the seconds that a right guess saves: those that the request now needs for a token, drafts and all."""
        return self.trip * min(1.0, request.draft.recent_cost / request.draft.recent_tokens)
