"""One request's connection to one router, which is broken off if that router falls silent."""

import asyncio
import contextlib
import time

import aiohttp

from stagewise_router.api.relay.relay_frames import FRAMES_TYPE, JOURNAL_HEADER, FrameReader
from stagewise_router.gateway.forwarded_request import ForwardedRequest, PlainAnswer, cors_headers
from stagewise_router.gateway.replica import Replica

# One connection can die unnoticed, as when a firewall forgets it, while the router still answers probes.
_ACCEPT_SECONDS = 180  # A router may wait a minute for room for a body, and then fetch images and tokenize.
_FRAME_SECONDS = 2  # A router sends some frame at least this often. It has the router timeout on top of that.


class RouterUnreachable(Exception):
    """The request could not even be sent."""


class RouterLost(Exception):
    """The router may have begun on the request, but its answer has broken off."""

    def __init__(self, is_silent: bool) -> None:
        super().__init__()
        self.reason = "silent" if is_silent else "lost"


class Leg:
    """The part of a request's way that one router carries. It counts as that router's load until it is closed."""

    def __init__(self, replica: Replica) -> None:
        self.replica = replica
        self.router_id = replica.id
        self.period = replica.period
        self.cors_headers: list[tuple[bytes, bytes]] = []
        self._reader = FrameReader()
        self._opening: asyncio.Timeout | None = None
        self._response: aiohttp.ClientResponse | None = None
        self._waiting_since: float | None = None  # It is None while the client, not the router, keeps us waiting.
        self._is_silent = False
        replica.usage.own_requests += 1
        replica.watchers.add(self._check)

    def close(self) -> None:
        """Let go of the connection. If the router is still at work, that cancels the request there."""
        self.replica.usage.own_requests -= 1
        self.replica.watchers.remove(self._check)
        if self._response:
            self._response.close()

    async def open(self, request: ForwardedRequest, journal: bytes) -> PlainAnswer | None:
        """Send the request. Return the router's answer, or None if it has begun to answer in frames."""
        headers = *request.headers, (JOURNAL_HEADER, str(len(journal)))
        try:
            async with asyncio.timeout(_ACCEPT_SECONDS) as self._opening:
                response = await self.replica.request(request.method, request.target, headers, journal + request.body)
                self._response = response
                if response.headers.get("content-type") != FRAMES_TYPE:
                    return await PlainAnswer.read(response)
        except aiohttp.ClientConnectorError as error:
            raise RouterUnreachable from error
        except (aiohttp.ClientError, TimeoutError) as error:
            raise RouterLost(is_silent=isinstance(error, TimeoutError)) from error
        finally:
            self._opening = None
        self.cors_headers = cors_headers(response)
        return None

    async def read(self) -> list[tuple[int, bytearray]]:
        """Wait for more of the answer, and return the frames that it completes."""
        data = b""
        self._waiting_since = time.monotonic()
        if self._response:
            with contextlib.suppress(aiohttp.ClientError):
                data = await self._response.content.readany()
        self._waiting_since = None
        if not data:
            raise RouterLost(self._is_silent)
        return self._reader.feed(data)

    def _check(self) -> None:
        """Break off the wait for a router that is silent, or whose frames have stopped."""
        since = self._waiting_since
        has_stalled = since is not None and time.monotonic() > since + _FRAME_SECONDS + self.replica.timeout
        if self._is_silent or not (has_stalled or self.replica.is_silent):
            return
        self._is_silent = True
        if self._opening and not self._opening.expired():
            self._opening.reschedule(asyncio.get_running_loop().time())
        elif self._response:
            self._response.close()
