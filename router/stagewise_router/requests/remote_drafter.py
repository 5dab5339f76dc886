"""Holds the guesses of the drafter on the last stage, and learns how far to trust them.

That drafter is a draft model or a prediction layer. The router need not know which.
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from stagewise_router.requests.drafter import Guess

_DECAY = 0.99  # Each guess multiplies the weight of all earlier ones by this, so the fit follows the last 100 or so.
# The fit always includes these made-up guesses, each a probability and a share of hits. They take the drafter at its
# word until real ones outweigh them.
_ASSUMED_GUESSES = (0.3, 0.4), (0.5, 0.6), (0.7, 0.8), (0.9, 0.95)
_HIGHEST_CHANCE = 0.98


class ChanceLine(NamedTuple):
    """Turns the probability that the drafter gives a guess into the chance that the target agrees."""

    base: float
    per_probability: float

    def at(self, probability: float) -> float:
        return min(max(self.base + self.per_probability * probability, 0.0), _HIGHEST_CHANCE)


class Agreement:
    """Fits a straight line through the drafter's recent hits and misses, by least squares."""

    def __init__(self) -> None:
        self._sums = [0.0] * 5  # The sums of `_terms`, over the real guesses.
        self._assumed_sums = [sum(each) for each in zip(*(_terms(*guess) for guess in _ASSUMED_GUESSES), strict=True)]
        self._fit()

    def record(self, probability: float, was_right: bool) -> None:
        """Learn from one guess."""
        terms = _terms(probability, 1.0 if was_right else 0.0)
        self._sums = [_DECAY * total + term for total, term in zip(self._sums, terms, strict=True)]
        self._fit()

    def _fit(self) -> None:
        count, *sums = (real + assumed for real, assumed in zip(self._sums, self._assumed_sums, strict=True))
        probability, square, hit, product = (total / count for total in sums)
        slope = max(0.0, (product - probability * hit) / (square - probability**2))
        self.mean = hit  # The share of recent guesses that were right.
        self.line = ChanceLine(hit - slope * probability, slope)


def _terms(probability: float, hit: float) -> tuple[float, ...]:
    return 1.0, probability, probability**2, hit, probability * hit


class RemoteDrafter:
    """The latest chain of guesses that the last stage has sent for one request."""

    def __init__(self, agreement: Agreement) -> None:
        self._agreement = agreement
        self._position = 0  # That of the first guess.
        self._tokens: Sequence[int] = ()
        self._probabilities: Sequence[float] = ()

    def receive(self, tokens: "array[int]", guesses: Sequence[int], probabilities: Sequence[float]) -> None:
        """Take a new chain, which follows `tokens`."""
        self._catch_up(tokens)
        self._tokens, self._probabilities = guesses, probabilities

    def guess(self, tokens: "array[int]", count: int) -> list[Guess]:
        """Return up to `count` of the guesses that follow `tokens`."""
        self._catch_up(tokens)
        chances = map(self._agreement.line.at, self._probabilities[:count])
        return list(map(Guess, self._tokens, chances))

    def _catch_up(self, tokens: "array[int]") -> None:
        """Score the guesses whose tokens have come, whether they were sent or not. A miss ends the chain."""
        for token in tokens[self._position : self._position + len(self._tokens)]:
            was_right = token == self._tokens[0]
            self._agreement.record(self._probabilities[0], was_right)
            if not was_right:
                self._tokens, self._probabilities = (), ()
                break
            self._tokens, self._probabilities = self._tokens[1:], self._probabilities[1:]
        self._position = len(tokens)
