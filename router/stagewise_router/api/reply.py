"""Sends a generation, whole or as server-sent events, and cancels it if the client goes away."""

from abc import ABC, abstractmethod

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from stagewise_router.api.api_errors import ApiError, translate
from stagewise_router.api.connections.responding import until_disconnect
from stagewise_router.api.generation import Generation
from stagewise_router.api.relay.relayed_reply import RelayedReply
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.engine.streams import TokenSource, Unavailable

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # This stops nginx from holding events back.
)


class Reply(Response, ABC):
    """The HTTP response to a request that generates. The generation runs while the response is being sent.

    A subclass puts the output in the form of one API.
    """

    def __init__(self, generation: Generation, is_streamed: bool, identity: ReplyIdentity) -> None:
        super().__init__()
        self.generation = generation
        # These go with a stream, a whole reply and an error alike.
        self.extra_headers = {"x-request-id": identity.request_id}
        self._is_streamed = is_streamed
        self._identity = identity

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer the request, unless its client goes away first."""
        await until_disconnect(receive, self._answer(scope, receive, send))

    @abstractmethod
    async def _whole_response(self, stream: TokenSource) -> Response:
        """Wait for all the output, and return the response to a request that is not streamed."""

    @abstractmethod
    async def _send_events(self, stream: TokenSource, send: Send) -> bytes:
        """Send the output as events while it comes, and return the events that end the stream."""

    @abstractmethod
    def _error_events(self, error: ApiError) -> bytes:
        """Return the events that end a stream which has failed."""

    def _error_response(self, error: ApiError) -> Response:
        """Return the response to a request that has failed before anything was sent."""
        return error.response()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Hand the choices to the engine, and send their output or the error that ends them."""
        generation = self.generation
        requests = [choice.request for choice in generation.choices if not choice.request.finish_reason]
        relayed = None
        try:
            with generation.engine.generate(requests, self._identity.request_id, generation.caller) as stream:
                if self._identity.journal is not None:
                    relayed = RelayedReply(generation, self._identity, self._is_streamed, stream, send)
                    await relayed.open()
                    send = relayed.send
                if self._is_streamed:
                    await self._stream(relayed or stream, send)
                    return
                response = await self._whole_response(relayed or stream)
        except Exception as error:
            if relayed and isinstance(error, Unavailable):
                await relayed.give_up(str(error))
                return
            response = self._error_response(translate(error))
        response.headers.update(self.extra_headers)
        await response(scope, receive, send)

    async def _stream(self, stream: TokenSource, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self.extra_headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": (*_EVENT_HEADERS, *headers)})
        try:
            last_events = await self._send_events(stream, send)
        except Exception as error:  # The status has been sent, so the error travels as an event.
            if self._identity.journal is not None and isinstance(error, Unavailable):
                raise  # The gateway can take the stream elsewhere.
            last_events = self._error_events(translate(error))
        await send({"type": "http.response.body", "body": last_events})
