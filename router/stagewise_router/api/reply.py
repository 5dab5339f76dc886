"""Sends a generation, whole or as server-sent events, and cancels it if the client goes away."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator

import pydantic_core
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from stagewise_router.api.errors import translate
from stagewise_router.api.formats import Format, Json
from stagewise_router.api.generation import Generation, Piece
from stagewise_router.api.schemas import GenerationBody

_EVENT_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
)


def _event(payload: Json) -> bytes:
    return b"data: " + pydantic_core.to_json(payload) + b"\n\n"


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class Reply(Response):
    def __init__(self, generation: Generation, spelling: Format, body: GenerationBody, model: str) -> None:
        super().__init__()
        self._generation, self._spelling, self._request = generation, spelling, body
        self._envelope = {
            "id": f"{spelling.id_prefix}-{uuid.uuid4().hex}",
            "object": spelling.chunk_object if body.stream else spelling.whole_object,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as tasks:
            answering = tasks.create_task(self._answer(scope, receive, send))
            watching = tasks.create_task(_disconnected(receive))
            answering.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: answering.cancel())

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        try:
            with generation.engine.generate(generation.request) as stream:
                if self._request.stream:
                    await self._stream(generation.pieces(stream), send)
                    return
                whole = Piece.join([piece async for piece in generation.pieces(stream)])
            choice = self._spelling.choice(whole, streamed=False, first=True)
            response = JSONResponse(self._envelope | {"choices": [choice], "usage": generation.usage()})
        except Exception as error:
            response = translate(error).response()
        await response(scope, receive, send)

    async def _stream(self, pieces: AsyncIterator[Piece], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        ending, first = b"", True
        try:
            async for piece in pieces:
                if not piece.tokens:  # Proxies and clients give up on a connection that stays silent.
                    await send({"type": "http.response.body", "body": b": keep-alive\n\n", "more_body": True})
                    continue
                chunk = self._envelope | {"choices": [self._spelling.choice(piece, streamed=True, first=first)]}
                await send({"type": "http.response.body", "body": _event(chunk), "more_body": True})
                first = False
            if self._request.stream_options.include_usage:
                ending = _event(self._envelope | {"choices": [], "usage": self._generation.usage()})
        except Exception as error:  # The status has been sent, so the error travels as an event.
            ending = _event(translate(error).body)
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})
