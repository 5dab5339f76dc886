"""Puts requests in order, so that API keys get equal shares however many requests each of them sends.

Within one key, requests go by priority and then by arrival. Between keys, neither counts: the key with the fewest
running requests goes first. Keys with equally many stand in a line, and go to its end when a running request ends.
"""

import bisect
import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from stagewise_router.requests.request import Request


@dataclass(slots=True)
class _KeyRequests:
    """The requests of one key. Both lists are in order of priority and arrival."""

    queued: list[Request] = field(default_factory=list)
    running: list[Request] = field(default_factory=list)
    live: int = 0  # These, and those that have left the queue to wait for a shared prefix.
    prompt_turn: int = 0  # When one of its prompts last came first in a step.

    def running_tokens(self) -> int:
        return sum(len(request.tokens) for request in self.running)


class FairQueue:
    """Holds the waiting and the running requests of every key."""

    def __init__(self) -> None:
        # Each key's first running request, then each key's second, and so on. The last is the first to be preempted.
        self.running: list[Request] = []
        self._keys: dict[str, _KeyRequests] = {}  # Those with live requests, in the order that breaks ties.
        self._prompt_turns = 0

    def waiting_of(self, key_name: str) -> int:
        """Count the requests of one key that wait to be admitted."""
        key = self._keys.get(key_name)
        return key.live - len(key.running) if key else 0

    def equal_share(self, total: int, key_name: str) -> int:
        """Divide something equally between this key and all others that have requests, and return one part."""
        return max(1, total // len(self._keys.keys() | {key_name}))

    def add(self, request: Request) -> None:
        """Put a new request in its key's queue."""
        name = request.scheduling.key_name
        if name not in self._keys:
            self._keys[name] = _KeyRequests(prompt_turn=self._prompt_turns)
        self._keys[name].live += 1
        self.requeue(request)

    def remove(self, request: Request) -> None:
        """Forget a request that has ended and is not running."""
        self.dequeue(request)
        key = self._key_of(request)
        key.live -= 1
        if not key.live:
            del self._keys[request.scheduling.key_name]

    def end_turn(self, request: Request) -> None:
        """Send a key to the end of the line, since this request of its has run and ended.

        One that ends while it waits must not cost a turn, or a key whose clients time out would never get one.
        """
        name = request.scheduling.key_name
        self._keys[name] = self._keys.pop(name)
        self._order_running()

    def requeue(self, request: Request) -> None:
        """Put a request back at its place in its key's queue."""
        bisect.insort(self._key_of(request).queued, request)

    def dequeue(self, request: Request) -> None:
        """Take a request out of its key's queue, if it is there."""
        queued = self._key_of(request).queued
        index = bisect.bisect_left(queued, request)
        if index < len(queued) and queued[index] is request:
            del queued[index]

    def next_to_admit(self, passed_over: Collection[str]) -> Request | None:
        """Return the first queued request of the key whose turn it is, leaving out the keys with these names."""
        keys = [key for name, key in self._keys.items() if key.queued and name not in passed_over]
        return min(keys, key=lambda key: len(key.running)).queued[0] if keys else None

    def start(self, request: Request) -> None:
        """Move a request from its queue to the running ones."""
        self.dequeue(request)
        bisect.insort(self._key_of(request).running, request)
        self._order_running()

    def stop(self, request: Request) -> None:
        """Take a request out of the running ones."""
        self._key_of(request).running.remove(request)
        self._order_running()

    def running_beside(self, request: Request) -> Sequence[Request]:
        """Return the running requests of this request's key."""
        return self._key_of(request).running

    def may_take_slot(self, request: Request) -> bool:
        """Say whether the last running request must give its slot to this waiting one.

        It must if its key would still run as many requests as this one's. So the slot is never claimed back.
        """
        if not self.running:
            return False
        return len(self._key_of(self.running[-1]).running) - 1 >= len(self._key_of(request).running) + 1

    def may_take_pages(self, request: Request) -> bool:
        """Say whether the last running request must give its pages to this waiting one.

        It must if its key would still have as many requests and as many tokens running as this one's. So a huge prompt
        cannot push out the many small requests of another key.
        """
        if not self.may_take_slot(request):
            return False
        last = self.running[-1]
        tokens_left = self._key_of(last).running_tokens() - len(last.tokens)
        return tokens_left >= self._key_of(request).running_tokens() + len(request.tokens)

    def keys_held_up_by(self, request: Request) -> set[str]:
        """Name the keys that must wait while this request lacks pages: all with as many tokens running as its own.

        So the huge prompts of one key leave the free pages to the small ones of another. The request still gets its
        turn, since it holds up every key once its own has nothing running.
        """
        tokens = {name: key.running_tokens() for name, key in self._keys.items()}
        return {name for name in tokens if tokens[name] >= tokens[request.scheduling.key_name]}

    def in_prompt_order(self, requests: list[Request]) -> list[Request]:
        """Sort running requests so that keys take turns at having their prompts computed."""
        if len(self._keys) == 1:
            return requests
        return sorted(requests, key=lambda request: self._key_of(request).prompt_turn)

    def end_prompt_turn(self, request: Request) -> None:
        """Note that this request's prompt has come first in a step, so that another key's does in the next."""
        self._prompt_turns += 1
        self._key_of(request).prompt_turn = self._prompt_turns

    def _key_of(self, request: Request) -> _KeyRequests:
        return self._keys[request.scheduling.key_name]

    def _order_running(self) -> None:
        """Rebuild `running`, in place, because the scheduler preempts its last request while it walks through it."""
        lists = [key.running for key in self._keys.values() if key.running]
        if len(lists) == 1:
            self.running[:] = lists[0]
        else:
            self.running[:] = [request for row in itertools.zip_longest(*lists) for request in row if request]
