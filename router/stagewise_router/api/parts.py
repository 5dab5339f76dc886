"""Cuts a choice's output into parts: runs of reasoning, runs of text, and tool calls.

The Responses API calls these items, and the Messages API blocks. Each has a `PartWriter` that makes its events.
"""

import io
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Literal

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Json
from stagewise_router.api.choice import Piece

TextKind = Literal["content", "reasoning"]


class PartWriter(ABC):
    """Writes one reply in the form of one API. Its methods yield events, each of which has its name under "type"."""

    @abstractmethod
    def begin(self) -> Iterator[Json]:
        """Start the reply."""

    @abstractmethod
    def open_text(self, kind: TextKind) -> Iterator[Json]:
        """Start a run of reasoning or of text."""

    @abstractmethod
    def add_text(self, kind: TextKind, text: str) -> Iterator[Json]:
        """Add to the open run."""

    @abstractmethod
    def close_text(self, kind: TextKind, whole_text: str, is_cut_short: bool) -> Iterator[Json]:
        """End the open run."""

    @abstractmethod
    def add_call(self, name: str, arguments: str) -> Iterator[Json]:
        """Add a complete tool call, whose arguments are the text of a JSON object."""

    @abstractmethod
    def end(self, finish_reason: str) -> Iterator[Json]:
        """End the reply."""

    @abstractmethod
    def keep_alive(self) -> Iterator[Json]:
        """Show that the reply is still under way."""

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Json]:
        """End a stream with an error."""

    @abstractmethod
    def whole(self) -> Json:
        """Return the reply, once it has ended, as a request that is not streamed gets it."""

    def error_body(self, error: ApiError) -> Json:
        """Return the body of a response that reports an error."""
        return error.body


class PartSplitter:
    """Passes the pieces of one choice to a writer, as parts.

    A call is held back until it is complete. Agents run every call that they are sent, and a stream could not take
    back one that turns out to be malformed or is cut short.
    """

    def __init__(self, writer: PartWriter) -> None:
        self._writer = writer
        self._open_kind: TextKind | None = None
        self._open_text = io.StringIO()
        self._call_name = ""
        self._call_arguments = io.StringIO()
        self._has_answer = False  # Whether there has been any text or call.

    def push(self, piece: Piece) -> Iterator[Json]:
        """Yield the events for the next piece."""
        for kind, text in piece.events:
            if kind == "content" or kind == "reasoning":
                yield from self._add_text(kind, text)
            elif kind == "call_start":
                self._call_name, self._call_arguments = text, io.StringIO()
            elif kind == "arguments":
                self._call_arguments.write(text)
            else:
                yield from self._close_text()
                yield from self._writer.add_call(self._call_name, self._call_arguments.getvalue())
                self._has_answer = True
        if piece.finish_reason:
            is_cut_short = piece.finish_reason == "length"
            if not self._has_answer and not is_cut_short:  # Clients expect an answer, even if it is empty.
                yield from self._add_text("content", "")
            yield from self._close_text(is_cut_short)
            yield from self._writer.end(piece.finish_reason)

    def _add_text(self, kind: TextKind, text: str) -> Iterator[Json]:
        if kind != self._open_kind:
            yield from self._close_text()
            self._open_kind, self._open_text = kind, io.StringIO()
            yield from self._writer.open_text(kind)
        if kind == "content":
            self._has_answer = True
        if text:
            self._open_text.write(text)
            yield from self._writer.add_text(kind, text)

    def _close_text(self, is_cut_short: bool = False) -> Iterator[Json]:
        if self._open_kind:
            yield from self._writer.close_text(self._open_kind, self._open_text.getvalue(), is_cut_short)
            self._open_kind = None
