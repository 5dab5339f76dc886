"""Stands between a reply and its connection to a gateway, and journals the tokens that the reply is given."""

import asyncio
import math
import time

from starlette.types import Message, Send

from stagewise_proto.v1.journal_pb2 import Journal
from stagewise_router.api.generation import Generation
from stagewise_router.api.json_blocks import to_json
from stagewise_router.api.relay.journals import read_batches, write_batch
from stagewise_router.api.relay.relay_frames import FRAMES_TYPE, FrameKind, frame
from stagewise_router.api.relay.resumption import first_note
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.engine.streams import Batch, TokenStream

_HEADERS = (b"content-type", FRAMES_TYPE.encode()), (b"x-accel-buffering", b"no")
_MOST_BUFFERED_BYTES = 1 << 18
# A reply that is sent whole has only its journal to send meanwhile. So it can save up this much work between writes.
_WRITE_SECONDS = 0.5
_EMPTY_NOTE = frame(FrameKind.NOTE)


class RelayedReply:
    """Takes the place of both a reply's `TokenStream` and its ASGI `send`.

    A reply asks for the next batch only when it has sent all that the last one caused. That is when the last one enters
    the journal. So the gateway always holds a journal that matches exactly what its client has been sent.
    """

    def __init__(
        self, generation: Generation, identity: ReplyIdentity, is_streamed: bool, stream: TokenStream, send: Send
    ) -> None:
        requests = [choice.request for choice in generation.choices]
        self._choice_of = {request: index for index, request in enumerate(requests)}
        self._is_streamed = is_streamed
        # A whole reply needs every prompt's scores at its end. A journal has none, so such a reply must start over.
        self._journals_tokens = is_streamed or not generation.scores_prompts
        self._stream = stream
        self._send = send

        journal = identity.journal or Journal()
        self._replay = read_batches(journal, requests)
        self._is_replaying = bool(journal.secret)
        self._next_note = b"" if self._is_replaying else frame(FrameKind.NOTE, first_note(identity, generation))
        self._milliseconds = 0  # The time of the latest batch.
        self._clock_start = time.monotonic() - (journal.batch_milliseconds[-1] / 1000 if journal.batch_sizes else 0)
        self._buffer = bytearray()
        self._last_write = time.monotonic() if self._is_replaying else -math.inf  # The first note must not wait.

    async def open(self) -> None:
        """Start the response to the gateway."""
        await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS})

    def clock(self) -> float:
        """Return the time of the latest batch, in seconds. A replay sees the same times as the first run."""
        return self._milliseconds / 1000

    async def take(self) -> Batch:
        """Return the next batch: from the journal while that lasts, and then from the engine."""
        if self._is_replaying:
            await asyncio.sleep(0)  # A long replay must not keep the event loop to itself.
            if replayed := next(self._replay, None):
                batch, self._milliseconds = replayed
                if time.monotonic() > self._last_write + _WRITE_SECONDS:  # Silence would make the gateway leave.
                    self._buffer += _EMPTY_NOTE
                    await self._write()
                return batch
            self._is_replaying = False
        self._buffer += self._next_note
        if self._is_streamed or time.monotonic() > self._last_write + _WRITE_SECONDS:
            await self._write()
        self._next_note = b""
        batch = await self._stream.take()
        self._milliseconds = int(1000 * (time.monotonic() - self._clock_start))
        if self._journals_tokens:
            kind = FrameKind.TOKENS if batch else FrameKind.NOTE
            self._next_note = frame(kind, write_batch(batch, self._milliseconds, self._choice_of))
        else:
            self._next_note = _EMPTY_NOTE
        return batch

    async def send(self, message: Message) -> None:
        """Take an ASGI message that is meant for the client. What a replay sends again is dropped."""
        if message["type"] == "http.response.start":
            headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in message["headers"]]
            self._buffer += frame(FrameKind.HEAD, to_json({"status": message["status"], "headers": headers}))
        elif not message.get("more_body"):
            self._buffer += frame(FrameKind.BODY, message["body"]) + frame(FrameKind.END)
            await self._write(is_last=True)
        elif not (self._is_replaying and self._is_streamed):
            self._buffer += frame(FrameKind.BODY, message["body"])
            if len(self._buffer) > _MOST_BUFFERED_BYTES:
                await self._write()

    async def give_up(self, reason: str) -> None:
        """End the response, and leave the rest of the reply to another router."""
        self._buffer += frame(FrameKind.GIVE_UP, reason.encode())
        await self._write(is_last=True)

    async def _write(self, is_last: bool = False) -> None:
        data = bytes(self._buffer)
        self._buffer.clear()
        self._last_write = time.monotonic()
        await self._send({"type": "http.response.body", "body": data, "more_body": not is_last})
