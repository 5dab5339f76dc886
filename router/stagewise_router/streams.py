"""What a request's client hears from the engine: tokens, or why there are none."""

import asyncio
import time

from stagewise_router.request import Request
from stagewise_router.wire import Token


class Unavailable(Exception):
    """The ring cannot serve."""


class Overloaded(Exception):
    """The queue is full."""


class GenerationFailed(Exception):
    """One request went wrong, and no other."""


class TokenStream:
    """For all choices of one reply. Only `max_tokens` bounds it, so that a slow client never holds up the ring."""

    def __init__(self) -> None:
        self.started = time.monotonic()
        self._tokens: list[tuple[Request, Token]] = []
        self._error: Exception | None = None
        self._changed = asyncio.Event()
        self._quiet = False

    def put(self, request: Request, token: Token) -> None:
        self._tokens.append((request, token))
        self._quiet = False
        self._changed.set()

    def fail(self, error: Exception) -> None:
        self._error = error
        self._changed.set()

    def tick(self) -> None:
        """Wake the reader if no token has come since the last tick. One clock for all is cheaper than a timer each."""
        if self._quiet:
            self._changed.set()
        self._quiet = True

    async def take(self) -> list[tuple[Request, Token]]:
        """Every token since the last call. None at all means that the stream has been quiet for a while."""
        if not self._tokens and not self._error:
            self._changed.clear()
            await self._changed.wait()
        if self._error and not self._tokens:
            raise self._error
        tokens, self._tokens = self._tokens, []
        return tokens
