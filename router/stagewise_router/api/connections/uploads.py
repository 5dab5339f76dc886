"""Receives the body of an HTTP request, within limits on its size and its time."""

import asyncio
import contextlib
import io
import time
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.types import Message

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.connections.body_budget import BodyBudget, BodyShare

_CHECKS_PER_LAG = 5  # A stalled upload wakes this often in `crowded_lag_seconds`, to see whether others wait for it.


@contextlib.asynccontextmanager
async def receive_within(budget: BodyBudget, request: Request, extra_bytes: int = 0) -> AsyncIterator[bytes]:
    """Yield a request's body, and hold its share of the budget meanwhile. It may be `extra_bytes` over the limit."""
    with budget.share() as share:
        yield await _Upload(request, budget, share, budget.limits.body_bytes + extra_bytes).receive()


class _Upload:
    """A body on its way in. It must keep up a minimum rate, since it holds memory that others may need."""

    def __init__(self, request: Request, budget: BodyBudget, share: BodyShare, most_bytes: int) -> None:
        self._request = request
        self._budget = budget
        self._limits = budget.limits
        self._share = share
        self._most_bytes = most_bytes
        self._lag_seconds = 0.0  # How far it is behind the minimum rate. Being fast earns no credit for a later stall.

    async def receive(self) -> bytes:
        """Return the whole body."""
        full_length = int(self._request.headers.get("content-length", self._most_bytes))
        self._check_size(full_length)
        with io.BytesIO() as data:  # Its `getvalue` makes no copy, and closing it frees a refused body at once.
            while True:
                message = await self._next_message()
                if message["type"] == "http.disconnect":
                    raise ApiError("The connection closed before the whole body had arrived.")
                data.write(message["body"])
                self._check_size(data.tell())
                if not message["more_body"]:
                    await self._budget.grow(self._share, data.tell(), data.tell())
                    return data.getvalue()
                await self._budget.grow(self._share, data.tell(), full_length)

    async def _next_message(self) -> Message:
        """Wait for more of the body, or raise a 408 once it has fallen too far behind."""
        limits = self._limits
        message = None
        while message is None:
            is_in_the_way = self._share.size > 0 and self._budget.waiters > 0
            allowed = limits.crowded_lag_seconds if is_in_the_way else limits.body_lag_seconds
            if self._lag_seconds > allowed:
                raise ApiError(
                    f"The body fell {allowed:g} s behind the minimum of {limits.body_bytes_per_second} bytes a second. "
                    "Send it again.",
                    408,
                )
            started = time.monotonic()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limits.crowded_lag_seconds / _CHECKS_PER_LAG):
                    message = await self._request.receive()
            self._lag_seconds += time.monotonic() - started
        earned_seconds = len(message.get("body", b"")) / limits.body_bytes_per_second
        self._lag_seconds = max(0, self._lag_seconds - earned_seconds)
        return message

    def _check_size(self, size: int) -> None:
        if size > self._most_bytes:
            raise ApiError(f"The body is over the limit of {self._limits.body_bytes} bytes. Shorten it.", 413)
