"""Decides what each step holds. No I/O, clock or randomness: events in, steps out."""

import bisect
import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise_router.pages import PagePool, PrefixHasher
from stagewise_router.request import Request


@dataclass(frozen=True)
class SchedulerLimits:
    stages: int
    lanes: int  # Stages that can compute at once. Two that share a GPU are one lane.
    tokens: int  # In a step.
    sequences: int  # Running at once. No more than `tokens`.


class Chunk(NamedTuple):
    request: Request
    start: int
    end: int
    samples: bool


@dataclass(frozen=True)
class Step:
    number: int
    chunks: list[Chunk]  # Decodes first.
    has_decodes: bool


class Scheduler:
    """The pool must hold the longest request by itself. The oldest request can then always advance."""

    def __init__(self, limits: SchedulerLimits, pool: PagePool, hasher: PrefixHasher) -> None:
        self.pool = pool
        self.running: list[Request] = []  # Oldest first.
        self.in_flight: deque[Step] = deque()
        self.preemptions = 0
        self._limits, self._hasher, self._page_size = limits, hasher, hasher.page_size
        self._live: set[Request] = set()
        self._queue: list[Request] = []  # A heap by arrival. Cancelled entries are dropped when they surface.
        self._computing: dict[bytes, Request] = {}  # Pages that a running prefill will publish.
        self._arrivals = self._steps = 0

    @property
    def waiting(self) -> int:
        return len(self._live) - len(self.running)

    def add(self, request: Request) -> None:
        request.arrival = self._arrivals
        self._arrivals += 1
        self._live.add(request)
        heapq.heappush(self._queue, request)

    def cancel(self, request: Request) -> None:
        """Harmless on a request that has ended. Steps in flight keep its pages until they return."""
        if request in self._live:
            self._live.remove(request)
            if request.pages:
                self._stop_running(request)

    def schedule(self) -> Step | None:
        """The next step, if the ring has room for one and there is work. Call until it gives None."""
        decoding = [request for request in self.running if request.decoding]
        # A spare step hides the trip through the router, but would add to every token gap.
        if len(self.in_flight) >= self._limits.stages + (not decoding):
            return None
        decodes, short_of_pages = self._decodes(decoding)
        if not short_of_pages:
            self._admit()
        # When pages are short the newest request is left to drain, so that it can be preempted.
        candidates = self.running[:-1] if short_of_pages and self.in_flight else self.running
        chunks = decodes + self._prefills(candidates, self._limits.tokens - len(decodes))
        if not chunks:
            return None
        self.in_flight.append(Step(self._steps, chunks, bool(decodes)))
        self._steps += 1
        return self.in_flight[-1]

    def complete(self, sampled: Sequence[int]) -> list[tuple[int, Request]]:
        """Take the oldest step's tokens. Return (index into `sampled`, request) for those still wanted."""
        advanced, row = [], 0
        for request, _, end, samples in self.in_flight.popleft().chunks:
            request.in_flight -= 1
            self._publish(request, end)
            if request not in self._live:
                self._release(request)
            elif samples:
                request.append(sampled[row])
                advanced.append((row, request))
                if request.finish_reason:
                    self.cancel(request)
            row += samples
        return advanced

    def _decodes(self, decoding: list[Request]) -> tuple[list[Chunk], bool]:
        """Spread decodes evenly over the lanes. More steps than lanes would only read the weights more often."""
        chunks: list[Chunk] = []
        if sum(step.has_decodes for step in self.in_flight) >= self._limits.lanes:
            return chunks, False
        share, preemptions = -(-len(decoding) // self._limits.lanes), self.preemptions
        for request in decoding:
            if len(chunks) == share or not request.decoding:  # Preempted just now, like all after it.
                break
            if not request.in_flight:
                if not self._grow(request):
                    return chunks, True
                chunks.append(self._take(request, 1))
        return chunks, self.preemptions > preemptions

    def _grow(self, request: Request) -> bool:
        """Find a page for the next token, preempting the newest requests if need be."""
        while len(request.pages) * self._page_size < len(request.tokens):
            if pages := self.pool.acquire((), 1):
                request.pages.extend(pages)
                break
            victim = self.running[-1]
            if victim.in_flight:
                return False
            self._stop_running(victim)
            heapq.heappush(self._queue, victim)
            self.preemptions += 1
            if victim is request:
                return False
        return True

    def _admit(self) -> None:
        """Strictly by arrival, and with pages for the whole prompt, so that a prefill never runs short."""
        limits = self._limits
        backlog = sum(len(request.tokens) - request.scheduled for request in self.running if not request.decoding)
        while self._queue and len(self.running) < limits.sequences and backlog < limits.stages * limits.tokens:
            request = self._queue[0]
            if request in self._live:
                self._hasher.extend(request)
                # The last token is always computed, for its logits.
                reusable = request.hashes[: (len(request.tokens) - 1) // self._page_size]
                hits = self.pool.match(reusable)
                if len(hits) < len(reusable) and (leader := self._computing.get(reusable[len(hits)])):
                    leader.followers.append(request)
                elif self._start_running(request, hits):
                    backlog += len(request.tokens) - request.scheduled
                else:
                    return
            heapq.heappop(self._queue)

    def _prefills(self, candidates: list[Request], room: int) -> list[Chunk]:
        """Cut the backlog so that every stage gets some, but not so fine that steps stop being efficient."""
        pending = [request for request in candidates if not request.decoding]
        backlog = sum(len(request.tokens) - request.scheduled for request in pending)
        budget = min(room, max(-(-backlog // self._limits.stages), self._limits.tokens // 4))
        chunks = []
        for request in pending:
            if not budget:
                break
            count = min(budget, len(request.tokens) - request.scheduled)
            chunks.append(self._take(request, count))
            budget -= count
        return chunks

    def _take(self, request: Request, count: int) -> Chunk:
        request.scheduled += count
        request.in_flight += 1
        request.decoding = request.scheduled == len(request.tokens)
        return Chunk(request, request.scheduled - count, request.scheduled, samples=request.decoding)

    def _start_running(self, request: Request, hits: list[int]) -> bool:
        pages = self.pool.acquire(hits, -(-len(request.tokens) // self._page_size) - len(hits))
        if pages is None:
            return False
        request.pages.extend(pages)
        request.published, request.scheduled = len(hits), len(hits) * self._page_size
        if request.cached_tokens is None:
            request.cached_tokens = request.scheduled
        for page_hash in request.hashes[len(hits) :]:
            self._computing.setdefault(page_hash, request)
        bisect.insort(self.running, request)
        return True

    def _stop_running(self, request: Request) -> None:
        self.running.remove(request)
        request.decoding = False
        self._stop_leading(request, request.hashes[request.published :])
        self._release(request)

    def _release(self, request: Request) -> None:
        if not request.in_flight:
            self.pool.release(request.pages)
            del request.pages[:]

    def _publish(self, request: Request, computed: int) -> None:
        first, end = request.published, computed // self._page_size
        if first < end:
            self._hasher.extend(request)
            for index in range(first, end):
                self.pool.publish(request.pages[index], request.hashes[index])
            request.published = end
            self._stop_leading(request, request.hashes[first:end])

    def _stop_leading(self, request: Request, hashes: Sequence[bytes]) -> None:
        """These pages are now cached, or never will be. Whoever waited for them looks again."""
        for page_hash in hashes:
            if self._computing.get(page_hash) is request:
                del self._computing[page_hash]
        while request.followers:
            heapq.heappush(self._queue, request.followers.pop())
