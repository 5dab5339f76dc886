"""What every source of guesses looks like to the scheduler.

A sampled token depends only on the logits, the seed and the position. So a guess is right exactly when it equals the
token that is sampled, and no drafter can change the text.
"""

from array import array
from typing import NamedTuple, Protocol


class Guess(NamedTuple):
    """A token that may come next."""

    token: int
    chance: float  # That it is right, if all guesses before it are.


class Drafter(Protocol):
    """Guesses one request's next tokens."""

    def guess(self, tokens: "array[int]", count: int) -> list[Guess]:
        """Return guesses at the tokens after `tokens`, in order. There may be fewer than `count`, or none."""
