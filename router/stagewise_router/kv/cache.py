"""The cache of the whole ring. A request takes and gives back its pages in every cache group together."""

from collections.abc import Sequence
from typing import NamedTuple

from stagewise_proto.group_kinds import full_group_index, is_recurrent
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.kv.allocators import Allocator, PagedAllocator, RecurrentAllocator
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.request import Request


class Match(NamedTuple):
    """What the prefix cache has of a request, in leading pages."""

    hit: int  # Every group has what it needs to go on after this many, so the request can skip them.
    branch: int  # Some group has this many, so the prompt parts from an earlier one here. It is at least `hit`.


class Cache:
    """Gives requests their pages, through one allocator for each cache group."""

    def __init__(
        self, groups: Sequence[pb.CacheGroup], pages: Sequence[int], hasher: PrefixHasher, tokens_in_flight: int
    ) -> None:
        """Make a cache with `pages[i]` pages in group i. No request may have more than `tokens_in_flight` under way."""
        self.page_size = hasher.page_size
        self.has_recurrent_group = any(map(is_recurrent, groups))
        self.full_group = full_group_index(groups)  # A drafter's cache has the page ids of this group.
        self.allocators: list[Allocator] = []
        for group, count in zip(groups, pages, strict=True):
            if is_recurrent(group):
                self.allocators.append(RecurrentAllocator(group, count, self.page_size))
            else:
                self.allocators.append(PagedAllocator(group, count, self.page_size, tokens_in_flight))
        self.hasher = hasher

    def match(self, request: Request, groups: Sequence[int] = ()) -> Match:
        """Look a request up in the prefix cache: in the groups with these indices, or by default in all."""
        self.hasher.extend(request)
        allocators = [self.allocators[index] for index in groups] or self.allocators

        def longest_hits(limit: int) -> list[int]:
            return [allocator.longest_hit(request.kv.hashes, limit) for allocator in allocators]

        hits = longest_hits(request.reusable_tokens // self.page_size)
        branch = max(hits)
        # A window or recurrent group that can resume at one page may be unable to at an earlier one, so ask again
        # until all agree.
        while min(hits) < max(hits):
            hits = longest_hits(min(hits))
        return Match(hits[0], branch)

    def is_blocked(self, request: Request) -> bool:
        """Say whether the pages that a request lacked at its last try are still missing. It is cheaper than `match`."""
        awaited = zip(self.allocators, request.kv.awaited_pages, strict=False)  # It is empty before the first try.
        return any(allocator.pool.available < pages for allocator, pages in awaited)

    def admit(self, request: Request, match: Match) -> bool:
        """Give a request its pages in every group. If some group has too few, give it none and return False."""
        state = request.kv
        state.awaited_pages = [each.pool.cost(*each.needs(request, match.hit)) for each in self.allocators]
        if self.is_blocked(request):
            return False
        state.awaited_pages = []
        state.holdings = [allocator.admit(request, match.hit, match.branch) for allocator in self.allocators]
        state.computed = match.hit * self.page_size
        return True

    def advance(self, request: Request, computed: int) -> None:
        """Note that a request's first `computed` tokens are now in the cache, and publish its new full pages."""
        state = request.kv
        before = state.computed
        state.computed = computed
        self.hasher.extend(request)
        for index, holding in enumerate(state.holdings):
            self.allocators[index].advance(request, holding, before)

    def grow(self, request: Request, guesses: int = 0) -> bool:
        """Give a request the pages for its tokens and so many guesses. Return False if some group has too few."""
        tokens = len(request.tokens) + guesses
        for index, holding in enumerate(request.kv.holdings):  # noqa: SIM110 (`all` costs more, at every token)
            if not self.allocators[index].grow(holding, tokens):
                return False
        return True

    def allow_rewind(self, request: Request) -> bool:
        """Make sure that a request's next step can be undone. Return False if some group has too few pages for that."""
        groups = zip(self.allocators, request.kv.holdings, strict=True)
        return all(allocator.allow_rewind(holding, request.scheduling.scheduled) for allocator, holding in groups)

    def chunk_limit(self, request: Request) -> int:
        """Return the position at which a request's next chunk must end, since snapshots are taken between steps."""
        snapshots = (position for holding in request.kv.holdings for position in holding.snapshots)
        ahead = (position for position in snapshots if position > request.scheduling.scheduled)
        return min(ahead, default=len(request.tokens))

    def release(self, request: Request) -> None:
        """Take back all of a request's pages."""
        for allocator, holding in zip(self.allocators, request.kv.holdings, strict=True):
            allocator.release(holding)
        request.kv.holdings = []

    def adopt(self, request: Request) -> None:
        """Take over a waiting request from an earlier cache, whose hashes and page counts mean nothing here."""
        request.kv.hashes = []
        request.kv.awaited_pages = []
