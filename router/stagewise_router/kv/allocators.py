"""Hands out the pages of one cache group to requests. There is an allocator for each kind of group.

A "hit" is the number of a request's leading pages that come from the prefix cache.
"""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence

from stagewise_proto.arithmetic import ceil_div
from stagewise_proto.group_kinds import first_visible
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.kv.pages import PagePool
from stagewise_router.requests.request import Request
from stagewise_router.requests.states import ZERO_STATE, Backup, Holding, Restore

_NO_COPY = ()


def peak_pages(group: pb.CacheGroup, page_size: int, tokens_in_flight: int) -> int:
    """Return the most pages that one request ever holds in a window or chunk group."""
    return ceil_div(group.span + tokens_in_flight, page_size) + 1  # The span may begin in the middle of a page.


class Allocator(ABC):
    """Decides which pages of its pool each request holds."""

    def __init__(self, group: pb.CacheGroup, pages: int, page_size: int) -> None:
        self.group = group
        self.pool = PagePool(pages)
        self._page_size = page_size

    @abstractmethod
    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        """Return the most leading pages, up to `limit`, after which this group has what it needs to go on."""

    @abstractmethod
    def needs(self, request: Request, hit: int) -> tuple[list[int], int]:
        """Return the cached pages that the request would share if it were admitted, and how many new ones it needs."""

    @abstractmethod
    def admit(self, request: Request, hit: int, branch: int) -> Holding:
        """Take the pages that `needs` named. The prompt has its first `branch` pages in common with an earlier one."""

    @abstractmethod
    def advance(self, request: Request, holding: Holding, before: int) -> None:
        """Publish what is newly complete and release what is left behind, now that more than `before` is computed."""

    @abstractmethod
    def page_table(self, holding: Holding, start: int, end: int) -> "tuple[array[int], Sequence[int]]":
        """Return the pages that a step over these positions uses, and the source and target of any copy before it."""

    def grow(self, holding: Holding, tokens: int) -> bool:
        """Take the pages for a sequence of this many tokens. Return False if there are too few."""
        return True

    def allow_rewind(self, holding: Holding, position: int) -> bool:
        """Make sure that the step from `position` can be undone. Return False if there are too few pages for that."""
        return True

    def release(self, holding: Holding) -> None:
        self.pool.release(holding.all_pages())

    def _likely_hits(self, request: Request, branch: int) -> list[int]:
        """List the hits that later requests are likely to get from this one, the most valuable first.

        They are where it parts from an earlier prompt, where the same prompt would resume, since its last token is
        always computed, and where another question about its images would.
        """
        last_token = len(request.tokens) - 1
        hits = [branch, last_token // self._page_size]
        if request.images:
            hits.append(min(request.images[-1].end, last_token) // self._page_size)
        return hits


class PagedAllocator(Allocator):
    """Allocates for full, window and chunk groups. A full group is the case in which no page is ever left behind."""

    def __init__(self, group: pb.CacheGroup, pages: int, page_size: int, tokens_in_flight: int) -> None:
        super().__init__(group, pages, page_size)
        self._is_full = not group.span
        self._peak = peak_pages(group, page_size, tokens_in_flight)

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        best = 0
        cached_from = 0  # Every page from this one up to the one in hand is cached.
        for page in range(limit):
            if not self.pool.has(hashes[page]):
                if self._is_full:
                    break
                cached_from = page + 1
            if self._first_visible_page((page + 1) * self._page_size) >= cached_from:
                best = page + 1
        return best

    def needs(self, request: Request, hit: int) -> tuple[list[int], int]:
        first = self._first_visible_page(hit * self._page_size)
        return self.pool.find(request.kv.hashes[first:hit]), self._hold_until(len(request.tokens), first) - hit

    def admit(self, request: Request, hit: int, branch: int) -> Holding:
        likely_hits = hit, *self._likely_hits(request, branch)
        return Holding(
            pages=array("i", self.pool.acquire(*self.needs(request, hit))),
            first=self._first_visible_page(hit * self._page_size),
            worth_keeping=[range(self._first_visible_page(page * self._page_size), page) for page in likely_hits],
        )

    def advance(self, request: Request, holding: Holding, before: int) -> None:
        computed = request.kv.computed
        for page in range(before // self._page_size, computed // self._page_size):
            self.pool.publish(holding.pages[page - holding.first], request.kv.hashes[page])
        if not self._is_full:
            # Steps still in flight start at `computed` or later, so none of them reads an earlier page.
            self._release_before(holding, self._first_visible_page(computed))

    def grow(self, holding: Holding, tokens: int) -> bool:
        missing = self._hold_until(tokens, holding.first) - holding.first - len(holding.pages)
        if missing <= 0:  # It is negative if a rejected draft has left pages over.
            return True
        if missing > self.pool.available:
            return False
        holding.pages.extend(self.pool.acquire((), missing))
        return True

    def page_table(self, holding: Holding, start: int, end: int) -> "tuple[array[int], Sequence[int]]":
        first, stop = self._first_visible_page(start), ceil_div(end, self._page_size)
        return holding.pages[first - holding.first : stop - holding.first], _NO_COPY

    def _first_visible_page(self, position: int) -> int:
        """Return the earliest of the sequence's pages that the token at `position` attends to."""
        return 0 if self._is_full else first_visible(self.group, position) // self._page_size

    def _hold_until(self, tokens: int, first: int) -> int:
        """Return the page before which the holding for so many tokens should end, if it begins at page `first`.

        In a window or chunk group it takes its peak at once. Each page that then falls behind pays for one ahead.
        """
        every_token = ceil_div(tokens, self._page_size)
        return every_token if self._is_full else min(every_token, first + self._peak)

    def _release_before(self, holding: Holding, first: int) -> None:
        behind = first - holding.first
        for index, page in enumerate(holding.pages[:behind], holding.first):
            # The others are evicted first. Otherwise one long prompt would flush every other out of a small pool.
            worth_keeping = any(index in pages for pages in holding.worth_keeping)
            self.pool.release([page], evict_first=not worth_keeping)
        del holding.pages[:behind]
        holding.first = first


class RecurrentAllocator(Allocator):
    """Allocates for recurrent groups, in which a page is one sequence's whole state.

    A state cannot be rewound, so a request can resume only from a snapshot taken at exactly that position. A snapshot
    is a copy of a state, cached under the hash of the page of tokens that it follows.

    A step with a draft first copies the state to a backup. If part of the draft is rejected, the next step copies it
    back, and computes the accepted tokens again.
    """

    def longest_hit(self, hashes: Sequence[bytes], limit: int) -> int:
        for hit in range(limit, 0, -1):
            if self.pool.has(hashes[hit - 1]):
                return hit
        return 0

    def needs(self, request: Request, hit: int) -> tuple[list[int], int]:
        snapshot = self.pool.find([request.kv.hashes[hit - 1]]) if hit else []
        return snapshot, 1

    def admit(self, request: Request, hit: int, branch: int) -> Holding:
        *snapshot, state = self.pool.acquire(*self.needs(request, hit))
        restore = Restore(hit * self._page_size, snapshot[0] if snapshot else ZERO_STATE)
        holding = Holding(array("i", [state]), restore=restore)
        # Plan snapshots where later requests are likely to resume, as long as there are pages to spare.
        for page in self._likely_hits(request, branch):
            position = page * self._page_size
            if page > hit and position not in holding.snapshots and self.pool.available:
                (holding.snapshots[position],) = self.pool.acquire((), 1)
        return holding

    def advance(self, request: Request, holding: Holding, before: int) -> None:
        if holding.restore:
            self.pool.release(holding.restore_pages())
            holding.restore = None
        if before in holding.snapshots:  # The step that has just come back began by taking this snapshot.
            snapshot = holding.snapshots.pop(before)
            self.pool.publish(snapshot, request.kv.hashes[before // self._page_size - 1])
            self.pool.release([snapshot])
        if backup := holding.backup:
            if request.kv.computed == backup.position:
                holding.backup = backup._replace(is_saved=True)
            else:
                self.pool.release([backup.page])
                holding.backup = None

    def allow_rewind(self, holding: Holding, position: int) -> bool:
        if holding.backup is None and self.pool.available:  # One that is left from a rejected draft serves again.
            (page,) = self.pool.acquire((), 1)
            holding.backup = Backup(page, position, is_saved=False)
        return holding.backup is not None

    def page_table(self, holding: Holding, start: int, end: int) -> "tuple[array[int], Sequence[int]]":
        (state,) = holding.pages
        if holding.restore and holding.restore.position == start:
            return holding.pages, (holding.restore.source, state)
        if start in holding.snapshots:
            return holding.pages, (state, holding.snapshots[start])
        if (backup := holding.backup) and backup.position == start:
            return holding.pages, (backup.page, state) if backup.is_saved else (state, backup.page)
        return holding.pages, _NO_COPY
