"""Settles a request's guesses against the tokens that were sampled.

A *window* is one step's share of a request's draft. The first window also holds the request's last token. Those that
are sent *ahead*, before the first is back, hold only guesses. A miss makes all windows behind it *stale*: they still
come back, but nothing in their results counts.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise_router.requests.request import Chunk, FinishReason, Request

NOT_FINITE = -1  # Among a step's sampled tokens, this stands for a row whose logits were NaN or infinite.


class LogitsNotFinite(Exception):
    """No token can be sampled for a request, because the model's output has overflowed or is NaN."""


class NewToken(NamedTuple):
    """Says that a request has gained a token, or that it has failed if its `scheduling.failure` is set."""

    row: int  # Its index among the tokens that its step sampled.
    request: Request
    finish_reason: FinishReason | None


@dataclass(slots=True)
class DraftCounts:
    """What speculation has done so far. /status gives these fields under the same names."""

    drafted: int = 0  # The guesses that were sent.
    accepted: int = 0  # Those that were right.
    windows: int = 0  # The windows that were sent with guesses.
    windows_ahead: int = 0  # Those that were sent while an earlier one was in flight.
    stale_windows: int = 0  # The windows that were in flight at a miss before them, or at their request's end.

    def count_window(self, samples: int, is_ahead: bool) -> None:
        """Count a decoding request's chunk that samples so many tokens, if it has any guesses."""
        guesses = samples if is_ahead else samples - 1
        if guesses:
            self.drafted += guesses
            self.windows += 1
        if is_ahead:
            self.windows_ahead += 1


def keep_tokens(chunk: Chunk, sampled: Sequence[int], first_row: int, counts: DraftCounts) -> list[NewToken]:
    """Give a request the tokens sampled for its chunk, up to and including the first that no guess foresaw."""
    request = chunk.request
    guesses = request.draft.guesses
    kept = []
    for row in range(first_row, first_row + chunk.samples):
        token = sampled[row]
        try:
            if token == NOT_FINITE:
                raise LogitsNotFinite
            request.append(token)
        except Exception as error:  # Its grammar may fail in any way, and that must end no other request.
            request.scheduling.failure = error
        kept.append(NewToken(row, request, request.finish_reason))
        if not guesses:
            break
        if token != guesses[0].token or request.scheduling.failure or request.finish_reason:
            drop_guesses(request)
            break
        del guesses[0]
        counts.accepted += 1
    return kept


def drop_guesses(request: Request) -> None:
    """Give up on a request's guesses, if it has any. All its steps in flight are then stale."""
    if request.draft.guesses:
        request.draft.guesses.clear()
        request.draft.stale_steps = request.scheduling.in_flight


def give_up_skipped(chunk: Chunk) -> None:
    """Make sure that a window which the stages have skipped counts as stale, with all behind it.

    It does already, unless a stage was wrong to skip it. The request then goes on from its last token.
    """
    request = chunk.request
    if not request.draft.stale_steps:
        request.draft.guesses.clear()
        request.draft.stale_steps = request.scheduling.in_flight
        request.scheduling.scheduled = chunk.start


def forget_windows(request: Request) -> None:
    """Note that none of a request's steps will come back."""
    request.draft.guesses.clear()
    request.draft.stale_steps = 0
