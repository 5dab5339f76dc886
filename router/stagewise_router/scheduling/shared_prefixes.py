"""Lets a request wait for pages that another is already computing, so that a burst computes its shared prefix once."""

from collections.abc import Iterable

from stagewise_router.kv.cache import Match
from stagewise_router.requests.request import Request


class SharedPrefixes:
    """Knows which running request, the leader, will publish each page, and which requests, its followers, wait for it.

    Pages are named by their hashes. A follower is out of the queue meanwhile, so it holds up nobody.
    Each API key has leaders of its own, because another key could keep its leader waiting for ever.
    """

    def __init__(self) -> None:
        self.leaders: dict[tuple[str, bytes], Request] = {}  # By the key's name and the page's hash.
        self._followers: dict[tuple[str, bytes], list[Request]] = {}

    def lead(self, request: Request, hashes: Iterable[bytes]) -> None:
        """Note that a request is going to compute these pages."""
        for page_hash in hashes:
            self.leaders.setdefault((request.scheduling.key_name, page_hash), request)

    def follow(self, request: Request, match: Match, page_size: int) -> bool:
        """Make a request wait, and return True, if others are computing the pages that it needs next."""
        hashes = request.kv.hashes[: request.reusable_tokens // page_size]
        key_name = request.scheduling.key_name
        end = match.branch
        while end < len(hashes) and (key_name, hashes[end]) in self.leaders:
            end += 1
        for page_hash in reversed(hashes[match.hit : end]):  # It waits for the last of them, and so wakes only once.
            if (key_name, page_hash) in self.leaders:
                self._followers.setdefault((key_name, page_hash), []).append(request)
                return True
        return False

    def stop_leading(self, request: Request, hashes: Iterable[bytes]) -> list[Request]:
        """Note that a request has published these pages, or never will, and return the followers that waited."""
        woken: list[Request] = []
        for page_hash in hashes:
            page = request.scheduling.key_name, page_hash
            if self.leaders.get(page) is request:
                del self.leaders[page]
                woken += self._followers.pop(page, [])
        return woken
