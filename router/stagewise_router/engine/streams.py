"""What a request's client gets from the engine: its tokens, or the reason why there are none."""

import asyncio
import logging
import re
import time
import uuid
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from stagewise_router.engine.wire import Token
from stagewise_router.keys.caller import Caller
from stagewise_router.requests.request import Request
from stagewise_router.telemetry.recent_log import REQUEST_LOG

_log = logging.getLogger(REQUEST_LOG)
_SAFE_ID = re.compile(r"[\w.:=+/-]{1,128}", re.ASCII)
_MOST_TOKENS_TAKEN = 128  # Turning this many into text and JSON takes the event loop a few milliseconds at most.

Batch = list[tuple[Request, Token]]  # Some tokens of one reply's choices, in the order in which they came.


def request_id(given: str | None) -> str:
    """Return the caller's own id for a request if that is safe in a header and a log, and otherwise a random one."""
    return given if given and _SAFE_ID.fullmatch(given) else uuid.uuid4().hex


class Unavailable(Exception):
    """The ring cannot serve."""


class Overloaded(Exception):
    """The queue is full."""


class GenerationFailed(Exception):
    """One request went wrong, and no other."""


class TokenSource(Protocol):
    """Gives a reply its tokens and its time, which are all that it depends on once it has begun."""

    async def take(self) -> Batch:
        """Wait for tokens. An empty batch means that none has come for a while."""

    def clock(self) -> float:
        """Return the time in seconds, from any start."""


class TokenStream:
    """Carries the tokens of all choices of one reply from the engine to the API.

    Only `max_tokens` bounds what it holds, so that a slow client never holds up the ring.
    """

    def __init__(self, request_id: str, caller: Caller | None = None) -> None:
        self.request_id = request_id
        self.caller = caller or Caller()
        self.trace_id: str | None = None
        self.started = time.perf_counter()
        self.first_token_at: float | None = None
        self.last_token_at: dict[Request, float] = {}
        self.outcomes: set[str] = set()  # How its requests have ended.
        self._tokens: deque[tuple[Request, Token]] = deque()
        self.error: Exception | None = None
        self._changed = asyncio.Event()
        self._quiet_since_tick = False

    def put(self, request: Request, token: Token) -> None:
        self._tokens.append((request, token))
        self._quiet_since_tick = False
        self._changed.set()

    def fail(self, error: Exception) -> None:
        """Make `take` raise this error, once the tokens before it have been taken."""
        self.error = error
        self._changed.set()

    def tick(self) -> None:
        """Wake the reader if no token has come since the last tick. One clock for all is cheaper than a timer each."""
        if self._quiet_since_tick:
            self._changed.set()
        self._quiet_since_tick = True

    def clock(self) -> float:
        return time.monotonic()

    async def take(self) -> Batch:
        """Wait for tokens, and return the oldest ones. An empty list means that the stream has been quiet."""
        if self._tokens:
            await asyncio.sleep(0)  # A reader that has fallen behind must not keep the event loop to itself.
        elif not self.error:
            self._changed.clear()
            await self._changed.wait()
        if self.error and not self._tokens:
            raise self.error
        return [self._tokens.popleft() for _ in range(min(len(self._tokens), _MOST_TOKENS_TAKEN))]

    def facts(self, requests: Sequence[Request]) -> dict[str, Any]:
        """Describe the finished reply, with none of the user's text."""
        facts = {
            "request_id": self.request_id,
            "outcome": "+".join(sorted(self.outcomes)),
            "prompt_tokens": sum(each.prompt_tokens for each in requests),
            "cached_tokens": sum(each.cached_tokens or 0 for each in requests),
            "output_tokens": sum(len(each.tokens) - each.prompt_tokens for each in requests),
            "first_token_seconds": round(self.first_token_at - self.started, 3) if self.first_token_at else None,
            "seconds": round(time.perf_counter() - self.started, 3),
        }
        if self.caller.key_name:
            facts["key"] = self.caller.key_name
        if self.trace_id:
            facts["trace_id"] = self.trace_id
        return facts

    def log(self, requests: Sequence[Request]) -> None:
        """Log one line for the finished reply."""
        facts = self.facts(requests)
        if self.error:
            _log.warning("Request failed: %s", self.error, extra={"facts": facts})
        else:
            _log.info("Request", extra={"facts": facts})
