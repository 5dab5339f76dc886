"""Turns the text of one reply into reasoning, content and tool calls as it arrives."""

from collections.abc import Mapping
from typing import Any

from stagewise_router.text.chat.chat_format import ChatFormat, ReplyStart
from stagewise_router.text.chat.parse_state import ParseState, ReplyEvent

# The cursor searches and copies all its unread text at each marker. Giving it a long text in pieces keeps that linear.
_PIECE_CHARACTERS = 1024


class ReplyParser:
    """Runs a chat format's parsers over one reply. `tools` has the schema of each callable tool's arguments."""

    def __init__(self, chat_format: ChatFormat, start: ReplyStart, tools: Mapping[str, dict[str, Any]]) -> None:
        self._state = ParseState(tools)
        self._parsing = chat_format.parse(self._state, start)

    def push(self, text: str, final: bool = False) -> list[ReplyEvent]:
        """Add text, and return the events that it completes. `final` says that no more will come."""
        state = self._state
        for start in range(0, len(text), _PIECE_CHARACTERS):
            state.cursor.feed(text[start : start + _PIECE_CHARACTERS])
            next(self._parsing, None)  # The parser runs until it needs more text.
        if final:
            state.cursor.ended = True
            next(self._parsing, None)
            state.finish()
        events = state.events
        state.events = []
        return events
