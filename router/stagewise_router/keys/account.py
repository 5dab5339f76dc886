"""Counts what one key uses, and holds it to its limits. The caller gives the time, so nothing here has a clock."""

import math
from collections import Counter

from stagewise_router.keys.key_file import NamedKey

_SECONDS_A_MINUTE = 60
_RETRY_SECONDS_WHEN_BUSY = 1  # Nobody knows when an open request will end.


class OverLimit(Exception):
    """A key may not start another request now."""

    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.retry_seconds = retry_seconds


class KeyAccount:
    """The use of one key's name, under all of its secrets. It outlives every change to the key file.

    Tokens are limited as by a leaky bucket. Each token used adds to a level, which drains by `tokens_per_minute` in a
    minute, and a request may start while the level is below that number. A request that has started is never cut off,
    so the level can rise above the limit. The key then waits longer.
    """

    def __init__(self, key: NamedKey) -> None:
        self.key = key
        self.open_requests = 0
        self.outcomes = Counter[str]()  # Of each choice, like the router's own count.
        self.refusals = Counter(dict.fromkeys(("concurrency", "tokens", "queue"), 0))
        self.tokens = Counter(dict.fromkeys(("prompt", "output"), 0))
        self._level = 0.0
        self._drained_at = 0.0

    def update(self, key: NamedKey, now: float) -> None:
        """Apply a key's new limits from now on. What it has used still counts."""
        self._drain(now)
        self.key = key

    def check(self, now: float) -> None:
        """Raise OverLimit unless the key may start a request."""
        self._drain(now)
        key = self.key
        if key.tokens_per_minute and self._level >= key.tokens_per_minute:
            self.refusals["tokens"] += 1
            minutes = (self._level - key.tokens_per_minute) / key.tokens_per_minute
            seconds = math.floor(minutes * _SECONDS_A_MINUTE) + 1  # The first whole second at which it is below.
            message = f"The key {key.name} is over its limit of {key.tokens_per_minute} tokens a minute."
            raise OverLimit(f"{message} Try again in {seconds} s.", seconds)
        if key.max_concurrent_requests and self.open_requests >= key.max_concurrent_requests:
            self.refusals["concurrency"] += 1
            message = f"The key {key.name} is at its limit of {key.max_concurrent_requests} concurrent requests."
            raise OverLimit(f"{message} Try again when one has ended.", _RETRY_SECONDS_WHEN_BUSY)

    def charge(self, kind: str, tokens: int, now: float) -> None:
        """Count tokens of a "prompt" or of "output"."""
        self.tokens[kind] += tokens
        if self.key.tokens_per_minute:
            self._drain(now)
            self._level += tokens

    def _drain(self, now: float) -> None:
        if now <= self._drained_at:  # Output is charged a moment after the time at which it came.
            return
        if limit := self.key.tokens_per_minute:
            self._level = max(0.0, self._level - limit * (now - self._drained_at) / _SECONDS_A_MINUTE)
        else:
            self._level = 0.0
        self._drained_at = now
