"""One client's HTTP connection: uvicorn's protocol, with the deadlines and size limits that it lacks."""

import asyncio
import contextlib
import enum
import logging
import socket
import struct
import time
from http import HTTPStatus

import httptools
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle
from uvicorn.server import ServerState

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.connections.client_limits import ClientLimits
from stagewise_router.api.connections.delivery import Delivery
from stagewise_router.api.connections.metered_input import MeteredInput

_log = logging.getLogger(__name__)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # With this SO_LINGER, the kernel drops the bytes that it has not sent.


class _Expecting(enum.Enum):
    """What the client is to send next."""

    FIRST_REQUEST = enum.auto()
    HEADERS = enum.auto()
    BODY = enum.auto()
    NEXT_REQUEST = enum.auto()


class HttpConnection(HttpToolsProtocol):
    """Serves one accepted socket. It has no timers: the server calls `check_deadlines` now and then.

    Three attributes come from uvicorn. A "cycle" is one request with its reply, and `cycle` is the one parsed last.
    `pipeline` holds the cycles that wait for an earlier reply, newest first. `flow` pauses reading and writing.
    """

    def __init__(self, client: socket.socket, config: uvicorn.Config, state: ServerState, limits: ClientLimits) -> None:
        super().__init__(config, state, app_state={})
        self.closed = asyncio.Event()
        self.waiting_since = time.monotonic()  # When our present wait for the client began.
        self._socket = client
        self._limits = limits
        self._delivery = Delivery(client)
        self._input: MeteredInput | None = None  # None until any TLS handshake is over.
        self._expecting = _Expecting.FIRST_REQUEST
        self._header_bytes = 0  # Since the last byte of a body, so that trailers and chunk sizes count too.
        self._unanswered: list[RequestResponseCycle] = []  # There are several if the client pipelines its requests.
        self._takes_more_requests = True

    # The server calls these.

    @property
    def is_waiting_for_client(self) -> bool:
        """Whether the client owes us bytes and we owe it none, so that closing the connection loses no work."""
        if self._delivery.is_underway or self.pipeline:
            return False
        return self._expecting is _Expecting.BODY or not self._unanswered

    def owes_reply(self) -> bool:
        """Say whether the client has sent a whole request, and has not yet taken the whole reply."""
        self._delivery.update()
        return not self.closed.is_set() and not self.is_waiting_for_client

    def close_after_next_request(self) -> None:
        """Make the next request, if one comes, the last on this connection. Its reply tells the client so."""
        self._takes_more_requests = False

    def check_deadlines(self) -> None:
        """Close the connection if the client has kept us waiting for too long. `uploads` times the bodies."""
        if self._input is None or self.closed.is_set():
            return
        limits = self._limits
        self._delivery.update()
        waited = time.monotonic() - self.waiting_since
        if self._delivery.stalled_seconds > limits.unread_seconds:
            _log.warning("Dropped a client that had read none of its reply for %g s.", limits.unread_seconds)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            self.abort()
        elif self._delivery.is_underway:
            self.waiting_since = time.monotonic()
        elif self.transport.is_closing():  # TLS would wait for the client to say goodbye.
            self.abort()
        elif self._unanswered:
            return
        elif self._expecting is _Expecting.HEADERS:
            if waited > limits.header_seconds:
                self._refuse(f"The headers took over {limits.header_seconds:g} s to arrive. Send them at once.", 408)
        elif self._expecting is _Expecting.FIRST_REQUEST:
            if waited > limits.header_seconds:
                self.transport.close()
        elif waited > limits.idle_seconds:  # This also ends a body that goes on after its request was refused.
            self.transport.close()

    def abort(self) -> None:
        """Close the connection at once, which cancels its request."""
        if self._input:
            self.transport.abort()
            return
        with contextlib.suppress(OSError):  # The client may have gone already.
            self._socket.shutdown(socket.SHUT_RDWR)  # There is no transport yet. This makes the handshake fail.

    # The event loop calls these.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.flow = self._input = MeteredInput(transport, self._parse, self._can_parse)

    def data_received(self, data: bytes) -> None:
        if self._input:
            self._input.add(data)

    def connection_lost(self, exc: Exception | None) -> None:
        for cycle in self._unanswered:  # uvicorn tells only the last, which may not be the one that is running.
            cycle.disconnected = True
            cycle.message_event.set()
        self._discard_input()
        self.closed.set()
        super().connection_lost(exc)

    # The parser and uvicorn call these.

    def on_message_begin(self) -> None:
        self._expecting = _Expecting.HEADERS
        self.waiting_since = time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self.parser.should_upgrade():  # `_decline_upgrade` will parse this request again.
            return
        super().on_headers_complete()
        self._expecting = _Expecting.BODY
        self._unanswered.append(self.cycle)
        if not self._takes_more_requests:
            self.cycle.keep_alive = False

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._expecting is _Expecting.HEADERS:  # A trailer, which follows a chunked body, must not pose as a header.
            super().on_header(name, value)

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if self._unanswered:
            self.waiting_since = time.monotonic()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        if self._expecting is _Expecting.BODY:
            self._expecting = _Expecting.NEXT_REQUEST
            super().on_message_complete()

    def on_response_complete(self) -> None:
        del self._unanswered[0]
        self._delivery.is_underway = True
        self.waiting_since = time.monotonic()
        super().on_response_complete()
        self._unset_keepalive_if_required()  # uvicorn's timer would start before the client has read the reply.

    def _can_parse(self) -> bool:
        return not self.pipeline and not self.transport.is_closing()

    def _parse(self, data: bytes) -> None:
        self._header_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            (end_of_headers,) = upgrade.args
            self._decline_upgrade(data[end_of_headers:])
        except httptools.HttpParserError as error:
            self._refuse(f"The request is not valid HTTP/1.1 ({error}). Check the URL's scheme and port.", 400)
        else:
            if self._header_bytes > self._limits.header_bytes:
                self._refuse(f"The headers are over the limit of {self._limits.header_bytes} bytes. Shorten them.", 431)

    def _decline_upgrade(self, rest: bytes) -> None:
        """Parse the request again without its Upgrade header, which made the parser skip its body.

        Java's client and `curl --http2` offer an upgrade to HTTP/2 in this way, and go on in HTTP/1.1 if it is ignored.
        """
        method = self.parser.get_method()
        headers = [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        if len(headers) == len(self.headers):  # The parser takes CONNECT for an upgrade too.
            self._refuse("This server is not a proxy. Send it requests directly.", 400)
            return
        request_line = b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())
        self.parser = httptools.HttpRequestParser(self)
        self._parse(b"\r\n".join([request_line, *headers, b"", rest]))

    def _refuse(self, message: str, status: int) -> None:
        """Answer a request that cannot be read to its end, and close the connection."""
        self._discard_input()
        if self._expecting is _Expecting.BODY and self.pipeline:  # The request is queued, and must never start.
            self.pipeline.popleft()
            self._unanswered.pop()
            self._expecting = _Expecting.NEXT_REQUEST
        in_body = self._expecting is _Expecting.BODY
        if self._unanswered and not in_body:  # Earlier requests still get their replies.
            self._unanswered[-1].keep_alive = False
            return
        if not (in_body and self.cycle.response_started):
            response = ApiError(message, status).response()
            response.headers["connection"] = "close"
            status_line = f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()
            headers = [name + b": " + value for name, value in response.raw_headers]
            self.transport.write(b"\r\n".join([status_line, *headers, b"", response.body]))
        self.transport.close()

    def _discard_input(self) -> None:
        if self._input:
            self._input.discard()
