"""The reply of completions and chat completions: some choices, sent as chunks or whole."""

from collections.abc import AsyncIterator, Iterator, Sequence

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json
from stagewise_router.api.choice import Choice, Piece, PieceCollector
from stagewise_router.api.connections.responding import KEEP_ALIVE, more_body
from stagewise_router.api.generation import Generation
from stagewise_router.api.json_blocks import json_fragments, next_block, to_json
from stagewise_router.api.reply import Reply
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.api.schemas import ChatBody, CompletionBody
from stagewise_router.api.serializers import ChatSerializer, CompletionSerializer, Serializer
from stagewise_router.engine.streams import TokenSource

_Pieces = Sequence[tuple[Choice, Piece]]

_EVENT_START, _EVENT_END = b"data: ", b"\n\n"
_DONE = b"data: [DONE]\n\n"
_MOST_ENTRIES_ON_LOOP = 1024  # This many logprobs take about 2 ms to serialize. More are left to a thread.


class ChoicesReply(Reply):
    """Sends what a `Serializer` makes of a generation's choices."""

    def __init__(
        self, generation: Generation, body: ChatBody | CompletionBody, model: str, identity: ReplyIdentity
    ) -> None:
        super().__init__(generation, body.stream, identity)
        self._serializer: Serializer
        if isinstance(body, ChatBody):
            self._serializer = ChatSerializer(generation.text, body, identity)
        else:
            self._serializer = CompletionSerializer(generation.text, body)
        self._stream_options = body.stream_options
        # The fields that a whole reply and every chunk of a stream begin with.
        self._envelope = {
            "id": f"{self._serializer.id_prefix}-{identity.request_id}",
            "object": self._serializer.chunk_object if body.stream else self._serializer.whole_object,
            "created": identity.created,
            "model": model,
        }

    async def _collect(self, stream: TokenSource) -> _Pieces:
        """Wait for every choice to finish, and return all the output of each as one piece."""
        choices = self.generation.choices
        collectors = [self._new_collector() for _ in choices]
        async for pieces in self.generation.pieces(stream):
            for choice, piece in pieces:
                collectors[choice.index].add(piece)
        return [(choice, collectors[choice.index].joined()) for choice in choices]

    async def _whole_response(self, stream: TokenSource) -> Response:
        """Return the response to a request that is not streamed. A long one is serialized while it is being sent."""
        outputs = await self._collect(stream)
        choices = (self._serializer.serialize(choice, output, streamed=False) for choice, output in outputs)
        extra_fields = self._serializer.top_level_fields(self.generation.choices)
        reply = self._envelope | {"choices": choices, "usage": self.generation.usage()} | extra_fields
        if self._is_long(outputs):
            return _BlockResponse(self._blocks(json_fragments(reply)), media_type="application/json")
        return Response(to_json(reply), media_type="application/json")

    async def _send_events(self, stream: TokenSource, send: Send) -> bytes:
        """Send each piece as a server-sent event as soon as it is ready."""
        async for pieces in self._sendable_pieces(stream):
            await self._send_chunks(pieces, send)
        if self._stream_options.include_usage:
            return _event(self._envelope | {"choices": [], "usage": self.generation.usage()}) + _DONE
        return _DONE

    def _error_events(self, error: ApiError) -> bytes:
        return _event(error.body) + _DONE

    def _sendable_pieces(self, stream: TokenSource) -> AsyncIterator[_Pieces]:
        pieces = self.generation.pieces(stream)
        if any(map(self.generation.awaits_scores, self.generation.choices)):
            return self._held_until_scored(pieces)
        return pieces

    async def _held_until_scored(self, arriving: AsyncIterator[_Pieces]) -> AsyncIterator[_Pieces]:
        """Hold back each choice's pieces until its prompt has been scored, since its first chunk has the scores."""
        held: dict[int, PieceCollector] = {}
        async for pieces in arriving:
            ready = []
            for choice, piece in pieces:
                if choice.index in held or self.generation.awaits_scores(choice):
                    held.setdefault(choice.index, self._new_collector()).add(piece)
                else:
                    ready.append((choice, piece))
            for choice in [self.generation.choices[index] for index in held]:
                if not self.generation.awaits_scores(choice):
                    ready.append((choice, held.pop(choice.index).joined()))
            yield ready

    async def _send_chunks(self, pieces: _Pieces, send: Send) -> None:
        """Send one event for each piece, or a comment if there is none."""
        serialize, chunk_fields = self._serializer.serialize, self._serializer.chunk_fields
        common = self._envelope | self._chunk_usage()
        if self._is_long(pieces):
            chunks = (
                common | chunk_fields(choice) | {"choices": self._lazy_choices(choice, piece)}
                for choice, piece in pieces
            )
            async for block in self._blocks(_event_fragments(chunks)):
                await send(more_body(block))
            return
        events = [
            _event(common | chunk_fields(choice) | {"choices": [serialize(choice, piece, streamed=True)]})
            for choice, piece in pieces
        ]
        await send(more_body(b"".join(events) or KEEP_ALIVE))

    def _chunk_usage(self) -> Json:
        """Return the field `usage` of a chunk that has a choice. It is null if only the last chunk is to have it."""
        if self._stream_options.continuous_usage_stats:
            return {"usage": self.generation.usage()}
        return {"usage": None} if self._stream_options.include_usage else {}

    def _lazy_choices(self, choice: Choice, piece: Piece) -> Iterator[Json]:
        """Yield a chunk's one choice. As a generator, this puts off the work until a thread writes the chunk."""
        yield self._serializer.serialize(choice, piece, streamed=True)

    async def _blocks(self, fragments: Iterator[bytes]) -> AsyncIterator[bytes]:
        """Yield a long text, which a thread makes block by block and no faster than the client reads it."""
        while block := await self.generation.text.threads.write(lambda: next_block(fragments)):
            yield block

    def _is_long(self, pieces: _Pieces) -> bool:
        return sum(self._serializer.entries(choice, piece) for choice, piece in pieces) > _MOST_ENTRIES_ON_LOOP

    def _new_collector(self) -> PieceCollector:
        return PieceCollector(keep_tokens=self._serializer.needs_tokens)


class _BlockResponse(StreamingResponse):
    """A response that is sent block by block. It leaves watching for a disconnect to the `Reply`."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.stream_response(send)


def _event(payload: Json) -> bytes:
    return _EVENT_START + to_json(payload) + _EVENT_END


def _event_fragments(payloads: Iterator[Json]) -> Iterator[bytes]:
    for payload in payloads:
        yield _EVENT_START
        yield from json_fragments(payload)
        yield _EVENT_END
