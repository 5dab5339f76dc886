"""Sends a generation, whole or as server-sent events, and cancels it if the client goes away."""

import asyncio
from abc import ABC, abstractmethod

from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from stagewise_router.api.api_errors import ApiError, translate
from stagewise_router.api.generation import Generation
from stagewise_router.engine.streams import TokenStream

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # This stops nginx from holding events back.
)


class Reply(Response, ABC):
    """The HTTP response to a request that generates. The generation runs while the response is being sent.

    A subclass puts the output in the form of one API.
    """

    def __init__(self, generation: Generation, is_streamed: bool, request_id: str) -> None:
        super().__init__()
        self.generation = generation
        self.extra_headers = {"x-request-id": request_id}  # These go with a stream, a whole reply and an error alike.
        self._is_streamed = is_streamed
        self._request_id = request_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer the request, and watch for a disconnect meanwhile. Whichever ends first cancels the other."""
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(_wait_for_disconnect(receive))
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    @abstractmethod
    async def _whole_response(self, stream: TokenStream) -> Response:
        """Wait for all the output, and return the response to a request that is not streamed."""

    @abstractmethod
    async def _send_events(self, stream: TokenStream, send: Send) -> bytes:
        """Send the output as events while it comes, and return the events that end the stream."""

    @abstractmethod
    def _error_events(self, error: ApiError) -> bytes:
        """Return the events that end a stream which has failed."""

    def _error_response(self, error: ApiError) -> Response:
        """Return the response to a request that has failed before anything was sent."""
        return error.response()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Hand the choices to the engine, and send their output or the error that ends them."""
        requests = [choice.request for choice in self.generation.choices]
        try:
            with self.generation.engine.generate(requests, self._request_id, self.generation.caller) as stream:
                if self._is_streamed:
                    await self._stream(stream, send)
                    return
                response = await self._whole_response(stream)
        except Exception as error:
            response = self._error_response(translate(error))
        response.headers.update(self.extra_headers)
        await response(scope, receive, send)

    async def _stream(self, stream: TokenStream, send: Send) -> None:
        headers = [(name.encode(), value.encode()) for name, value in self.extra_headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": (*_EVENT_HEADERS, *headers)})
        try:
            last_events = await self._send_events(stream, send)
        except Exception as error:  # The status has been sent, so the error travels as an event.
            last_events = self._error_events(translate(error))
        await send({"type": "http.response.body", "body": last_events})


def more_body(data: bytes) -> Message:
    """Return the ASGI message that sends some of a response's body, and leaves the response open."""
    return {"type": "http.response.body", "body": data, "more_body": True}


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
