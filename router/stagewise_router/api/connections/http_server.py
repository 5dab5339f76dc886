"""Accepts HTTP connections, keeps their number within the limit, and closes them at shutdown.

uvicorn's own server accepts one connection in each turn of the loop, however many wait and however few descriptors are
left, and knows nothing of a connection until its TLS handshake is over.
"""

import asyncio
import contextlib
import heapq
import logging
import math
import socket
import time
from email.utils import formatdate
from pathlib import Path
from typing import NoReturn

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.server import ServerState

from stagewise_proto.channels import Address
from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.api.connections.http_connection import HttpConnection
from stagewise_router.api.connections.turnstile import Turnstile
from stagewise_router.transport.tasks import together

_log = logging.getLogger(__name__)

_MAX_CHECK_SECONDS = 1  # Deadlines are checked this often, and the Date header is renewed.
_CHECKS_PER_DEADLINE = 10  # A short deadline is checked more often.
_CHECKS_PER_TURN = 256  # Each takes two system calls.
_POLL_SECONDS = 0.05  # For what is rare and has no event: room for a connection, and the last replies at shutdown.
_EVICTION_AGE_SECONDS = 1  # A client that has just connected needs a round trip or two to send its request.
_EVICTED_SHARE = 0.02  # Finding the idlest connections takes a look at all of them, so several are closed each time.
_WARNING_INTERVAL_SECONDS = 60
# The kernel would take megabytes. A connection that is closed after its reply would then be out of a drain's sight,
# long before a slow client has it all.
_KERNEL_UNSENT_BYTES = 128 << 10
# asyncio's own limit on closing a TLS connection would cut off a reply that is being read slowly.
_TLS_CLOSE_SECONDS = 24 * 3600


def listening_url(host: str, listener: socket.socket, certificate: Path | None) -> str:
    """Return a server's URL. The port is the socket's, since --port may be 0."""
    scheme = "https" if certificate else "http"
    _, port, *_ = listener.getsockname()
    return f"{scheme}://{Address(host, port)}"


class HttpServer:
    """Serves an ASGI application on a listening socket, from when it is made until it is closed."""

    def __init__(
        self,
        app: ASGIApp,
        listener: socket.socket,
        limits: ClientLimits,
        certificate: Path | None = None,
        key: Path | None = None,
    ) -> None:
        self._app = app
        self._listener = listener
        self._limits = limits
        self._config = uvicorn.Config(
            self._answer_in_turn,
            interface="asgi3",
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            ssl_certfile=certificate,
            ssl_keyfile=key,
        )
        self._config.load()
        self._state = ServerState()
        self._connections: dict[HttpConnection, asyncio.Task[None]] = {}
        self._accepts = Turnstile()
        self._requests = Turnstile()
        self._last_warning = -math.inf
        listener.setblocking(False)
        # This ends only if it fails, or when the server is closed.
        self.running = asyncio.create_task(together([self._check_deadlines(), self._accept()]))

    async def drain(self) -> None:
        """Wait until the clients have taken the replies that they are owed now. New requests are still answered."""
        owed = list(self._connections)
        for connection in owed:  # Otherwise a client that keeps asking would always be owed a reply.
            connection.close_after_next_request()
        while owed := [connection for connection in owed if connection.owes_reply()]:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_SECONDS)

    async def close(self, grace_seconds: float) -> None:
        """Stop listening, give the open replies a moment to go out, and close every connection."""
        self.running.cancel()
        await asyncio.wait([self.running])
        asyncio.get_running_loop().remove_reader(self._listener.fileno())  # `_wait_for_client` may have left one.
        self._listener.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace_seconds):
                await self.drain()
        for connection in list(self._connections):
            connection.abort()
        if tasks := [*self._connections.values(), *self._state.tasks]:
            await asyncio.wait(tasks, timeout=_POLL_SECONDS)

    async def _answer_in_turn(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._requests.enter()
        await self._app(scope, receive, send)

    async def _accept(self) -> NoReturn:
        while True:
            await self._wait_for_client()
            if len(self._connections) >= self._limits.http_connections:
                await self._make_room(f"All {self._limits.http_connections} HTTP connections are in use")
                continue
            try:
                await self._accept_waiting_clients()
            except OSError as error:
                await self._make_room(f"Cannot accept a connection ({error.strerror})")

    async def _wait_for_client(self) -> None:
        loop = asyncio.get_running_loop()
        has_client = asyncio.Event()
        loop.add_reader(self._listener.fileno(), has_client.set)
        await has_client.wait()
        loop.remove_reader(self._listener.fileno())

    async def _accept_waiting_clients(self) -> None:
        while len(self._connections) < self._limits.http_connections:
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            connection = HttpConnection(client, self._config, self._state, self._limits)
            self._connections[connection] = asyncio.create_task(self._serve(client, connection))
            await self._accepts.enter()

    async def _serve(self, client: socket.socket, connection: HttpConnection) -> None:
        tls = self._config.ssl
        try:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _KERNEL_UNSENT_BYTES)
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: connection,
                client,
                ssl=tls,
                ssl_handshake_timeout=self._limits.header_seconds if tls else None,
                ssl_shutdown_timeout=_TLS_CLOSE_SECONDS if tls else None,
            )
            await connection.closed.wait()
        except OSError:  # The TLS handshake failed or timed out.
            pass
        finally:
            del self._connections[connection]

    async def _make_room(self, shortage: str) -> None:
        """Close the connections that have kept us waiting longest. If all are busy, new clients have to wait."""
        now = time.monotonic()
        if now - self._last_warning > _WARNING_INTERVAL_SECONDS:
            self._last_warning = now
            _log.warning(
                "%s, so the idlest are being closed. Look for a client that leaks them. To allow more, raise "
                "--max-queued-requests, and `ulimit -Hn` if the router has warned of too few files.",
                shortage,
            )
        idle = [
            connection
            for connection in self._connections
            if connection.is_waiting_for_client and now - connection.waiting_since > _EVICTION_AGE_SECONDS
        ]
        count = math.ceil(_EVICTED_SHARE * len(self._connections))
        evicted = heapq.nsmallest(count, idle, key=lambda connection: connection.waiting_since)
        for connection in evicted:
            connection.abort()
        if evicted:
            await asyncio.wait([self._connections[connection] for connection in evicted], timeout=_POLL_SECONDS)
        else:
            await asyncio.sleep(_POLL_SECONDS)

    async def _check_deadlines(self) -> NoReturn:
        limits = self._limits
        shortest = min(limits.header_seconds, limits.idle_seconds, limits.unread_seconds)
        while True:
            self._state.default_headers = [(b"date", formatdate(usegmt=True).encode()), *self._config.encoded_headers]
            await asyncio.sleep(min(_MAX_CHECK_SECONDS, shortest / _CHECKS_PER_DEADLINE))
            for number, connection in enumerate(list(self._connections), 1):
                connection.check_deadlines()
                if number % _CHECKS_PER_TURN == 0:
                    await asyncio.sleep(0)
