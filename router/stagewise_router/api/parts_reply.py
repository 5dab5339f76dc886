"""The reply of the Responses API and of the Messages API: one choice, sent as named events or whole."""

from collections.abc import AsyncIterator, Iterable

from starlette.responses import Response
from starlette.types import Send

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json
from stagewise_router.api.connections.responding import more_body
from stagewise_router.api.generation import Generation
from stagewise_router.api.json_blocks import to_json
from stagewise_router.api.parts import PartSplitter, PartWriter
from stagewise_router.api.reply import Reply
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.engine.streams import TokenSource

# Agents give up on a stream that has no events for a while, as when a long call is held back. Comments do not count.
_MOST_SILENT_SECONDS = 5


class PartsReply(Reply):
    """Sends what a `PartWriter` makes of a generation. A whole reply is thus the same as a stream's last state."""

    def __init__(self, generation: Generation, writer: PartWriter, is_streamed: bool, identity: ReplyIdentity) -> None:
        super().__init__(generation, is_streamed, identity)
        self._writer = writer
        self._splitter = PartSplitter(writer)
        self._has_begun = False

    async def _whole_response(self, stream: TokenSource) -> Response:
        async for _ in self._events(stream):
            pass
        return Response(to_json(self._writer.whole()), media_type="application/json")

    async def _send_events(self, stream: TokenSource, send: Send) -> bytes:
        last_sent = stream.clock()
        async for events in self._events(stream):
            if not events and stream.clock() - last_sent > _MOST_SILENT_SECONDS:
                events += self._writer.keep_alive()
            if events:
                await send(more_body(_named_events(events)))
                last_sent = stream.clock()
        return b""

    def _error_events(self, error: ApiError) -> bytes:
        return _named_events([*self._begin(), *self._writer.fail(error)])

    def _error_response(self, error: ApiError) -> Response:
        return error.response(self._writer.error_body(error))

    async def _events(self, stream: TokenSource) -> AsyncIterator[list[Json]]:
        """Yield the new events whenever tokens arrive, or none have for a while."""
        async for pieces in self.generation.pieces(stream):
            events = self._begin()  # This waits until now, so that it can say how much of the prompt was cached.
            for _, piece in pieces:
                events += self._splitter.push(piece)
            yield events

    def _begin(self) -> list[Json]:
        """Return the events that start the reply, unless they have been returned before."""
        if self._has_begun:
            return []
        self._has_begun = True
        return list(self._writer.begin())


def _named_events(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %s\ndata: %s\n\n" % (event["type"].encode(), to_json(event)) for event in events)
