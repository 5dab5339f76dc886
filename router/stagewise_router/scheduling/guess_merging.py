"""Makes one chain of guesses for a request out of those of all its drafters, and its grammar."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

from stagewise_router.requests.drafter import Guess
from stagewise_router.requests.request import Request


class MergedGuess(NamedTuple):
    """A guess that may go into a window."""

    guess: Guess
    mask: bytes  # The tokens that the request's grammar allows after it. It is empty if there is no grammar.


class Window(NamedTuple):
    """The guesses that might go into one step."""

    guesses: list[MergedGuess]
    right_guesses: float  # How many are expected to be right.
    chance: float  # That all are.

    @classmethod
    def of(cls, offers: Iterable[MergedGuess], least_chance: float) -> Self:
        """Take guesses while the chance that all so far are right stays above `least_chance`."""
        guesses = []
        right_guesses, chance = 0.0, 1.0
        for offer in offers:
            if chance * offer.guess.chance <= least_chance:
                break
            guesses.append(offer)
            chance *= offer.guess.chance
            right_guesses += chance
        return cls(guesses, right_guesses, chance)


def merged_guesses(request: Request, count: int) -> Iterator[MergedGuess]:
    """Yield up to `count` guesses that continue those in flight. Each is the likeliest that any drafter offers.

    A request with a grammar must have none in flight. Each of its masks takes time, so take only what is needed.
    """
    in_flight = [guess.token for guess in request.draft.guesses]
    chains = []
    for drafter in filter(None, (request.look_up, request.remote_drafter)):
        chain = drafter.guess(request.tokens, len(in_flight) + count)
        if [guess.token for guess in chain[: len(in_flight)]] == in_flight:
            chains.append(chain[len(in_flight) :])

    grammar = request.grammar
    for index in range(count):
        offers = [chain[index] for chain in chains if index < len(chain)]
        if grammar:
            offers = [guess for guess in offers if _is_allowed(guess.token, grammar.mask)]
            offers += filter(None, [grammar.forced()])
        best = max(offers, key=lambda guess: guess.chance, default=None)
        if best is None or best.token in request.sampling.stop_token_ids:  # Nothing is sampled after a stop token.
            return
        if grammar:
            if grammar is request.grammar:
                grammar = grammar.copy()
            grammar.accept(best.token)
            if grammar.error:
                return
        yield MergedGuess(best, grammar.mask if grammar else b"")
        chains = [chain for chain in chains if index < len(chain) and chain[index].token == best.token]


def _is_allowed(token: int, mask: bytes) -> bool:
    index, bit = divmod(token, 8)
    return index < len(mask) and bool(mask[index] & (1 << bit))
