"""The parts of a request's state that change while it runs. Each has one owner, and others only read it."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stagewise_router.requests.drafter import Guess

ZERO_STATE = -1  # As the source of a copy, this page id stands for a recurrent state of all zeros.


@dataclass(slots=True)
class SchedulingState:
    """Where a request stands with the scheduler. The scheduler and its batcher own it."""

    arrival: int = 0  # Its place in the order of arrival.
    key_name: str = ""  # The named API key whose share it takes. All other requests have one share together.
    scheduled: int = 0  # How many leading tokens are computed, or on their way round the ring. Guesses count too.
    in_flight: int = 0  # How many steps in the ring hold a chunk of it.
    decoding: bool = False  # Whether all of its prompt has been scheduled. Its first token may be yet to come.
    last_step: int = 0  # The number of the latest step that has come back with a chunk of it.
    newest_step: int = 0  # The number of the latest that was sent with one.
    failure: Exception | None = None  # What went wrong with it, if the scheduler has ended it for that.
    lacks_pages: bool = False  # Whether it must get more pages before its next step.


@dataclass(slots=True)
class DraftState:
    """A request's guesses in flight. The `scheduling` package owns it."""

    guesses: list[Guess] = field(default_factory=list)  # Those of all its windows. They follow its last token.
    masks: list[bytes] = field(default_factory=list)  # If it has a grammar, the mask after each guess.
    # How many of its steps in flight are behind a miss, and so worthless. They are always its oldest.
    stale_steps: int = 0

    # These two say what its drafts have lately gained. Older trips count less.
    recent_tokens: float = 1.0
    recent_cost: float = 1.0  # The time of the trips that gave those tokens, in trips without a draft.


class Restore(NamedTuple):
    """Says how a recurrent state begins: the step that starts at `position` first copies page `source` into it."""

    position: int
    source: int


class Backup(NamedTuple):
    """A copy of a recurrent state as it was at `position`, to go back to if a draft from there is rejected."""

    page: int
    position: int
    is_saved: bool  # If so, the next step from there copies it back. Otherwise that step makes the copy.


@dataclass(slots=True)
class Holding:
    """The pages that a request holds in one cache group."""

    pages: "array[int]"  # In a recurrent group, this is the one page that holds its state.

    # These two matter in window and chunk groups, which release pages as the request moves on.
    first: int = 0  # How many of the sequence's pages come before `pages[0]`.
    worth_keeping: Sequence[range] = ()  # The sequence's pages from which a later request is likely to resume.

    # These three matter in recurrent groups.
    restore: Restore | None = None  # Set until its first step has come back.
    snapshots: dict[int, int] = field(default_factory=dict)  # The page set aside for each one to come, by position.
    backup: Backup | None = None

    def restore_pages(self) -> list[int]:
        """List the cached snapshot that it holds until its first step has copied it, if there is one."""
        if self.restore is None or self.restore.source == ZERO_STATE:
            return []
        return [self.restore.source]

    def all_pages(self) -> list[int]:
        pages = [*self.pages, *self.restore_pages(), *self.snapshots.values()]
        if self.backup:
            pages.append(self.backup.page)
        return pages


@dataclass(slots=True)
class KvState:
    """What a request has in the cache. The `kv` package owns it."""

    hashes: list[bytes] = field(default_factory=list)  # One for each full page of its tokens.
    holdings: list[Holding] = field(default_factory=list)  # One for each cache group, while it is admitted.
    computed: int = 0  # How many leading tokens are in the cache.
    awaited_pages: list[int] = field(default_factory=list)  # What it needed of each group when admission last failed.


@dataclass(slots=True)
class BlameState:
    """The evidence that a request is what breaks the ring. `scheduling/blame.py` owns it."""

    furthest: int = 0  # The most tokens that it has ever had computed.
    losses: int = 0  # How many losses of a stage in a row have found the positions of `place` in flight.
    place: range = range(0)
    lost_encodings: int = 0  # How often the first stage has been lost while it encoded one of its images.
    suspect_until: int = 0  # If not 0, it is a suspect, and runs alone until this many tokens are computed.
