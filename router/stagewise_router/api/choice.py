"""Turns the tokens of one choice into pieces of text, reasoning and tool calls."""

import io
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise_router.engine.wire import Token
from stagewise_router.requests.request import Request, ScoredToken, ScoreTable
from stagewise_router.text.chat.parse_state import ReplyEvent
from stagewise_router.text.chat.reply_parser import ReplyParser
from stagewise_router.text.detokenizer import Detokenizer
from stagewise_router.text.stop_strings import StopStrings

_RUNNING_TEXT = "content", "reasoning", "arguments"  # Two such events in a row mean the same as one with both texts.


@dataclass
class Piece:
    """What some consecutive tokens add to a choice: one chunk of a stream, or all of a whole reply."""

    events: list[ReplyEvent]
    tokens: Sequence[Token] | ScoreTable
    offsets: Sequence[int]  # Where each token's text starts in the whole output.
    finish_reason: str | None

    def text(self, kind: str = "content") -> str:
        """Return the text of the events of one kind."""
        return "".join(event.text for event in self.events if event.kind == kind)


class PieceCollector:
    """Joins the pieces of one choice that cannot be sent yet. It keeps no Python object for each token."""

    def __init__(self, keep_tokens: bool) -> None:
        self._keep_tokens = keep_tokens
        # For each run of events of one kind, its first event and all its text.
        self._runs: list[tuple[ReplyEvent, io.StringIO]] = []
        self._tokens = ScoreTable()
        self._offsets = array("q")
        self._finish_reason: str | None = None

    def add(self, piece: Piece) -> None:
        """Append the next piece."""
        for event in piece.events:
            continues_run = self._runs and event.kind == self._runs[-1][0].kind and event.kind in _RUNNING_TEXT
            if not continues_run:
                self._runs.append((event, io.StringIO()))
            self._runs[-1][1].write(event.text)
        if self._keep_tokens:
            for token in piece.tokens:
                self._tokens.append(ScoredToken(token.id, token.logprob, rank=0, alternatives=token.alternatives))
            self._offsets.extend(piece.offsets)
        self._finish_reason = piece.finish_reason

    def joined(self) -> Piece:
        """Return all the pieces so far as one."""
        events = [ReplyEvent(first.kind, text.getvalue()) for first, text in self._runs]
        return Piece(events, self._tokens, self._offsets, self._finish_reason)


@dataclass
class Choice:
    """One of a request's `n` replies to a prompt. Its tokens pass the detokenizer, the stop strings and the parser."""

    index: int
    request: Request
    detokenizer: Detokenizer
    stop_strings: StopStrings
    parser: ReplyParser | None  # A plain completion has none, and all its text is content.
    wants_tokens: bool  # False with max_tokens 0. Every request samples one token, which is then dropped.
    stops_after_call: bool  # Whether the first complete tool call ends the choice.
    generated: int = 0
    reasoning_tokens: int = 0  # How many had been generated when the last reasoning was found.
    finished: bool = False
    _characters: int = 0
    _has_call: bool = False

    def push(self, tokens: Sequence[Token]) -> Piece:
        """Return what these tokens add to the choice. Any that come after its end are ignored."""
        if not self.wants_tokens:
            self.finished = True
            return Piece([], [], [], "length")
        events: list[ReplyEvent] = []
        offsets = []
        finish_reason = None
        for token in tokens:
            offsets.append(self._characters)
            if finish_reason := self._add_token(token, events):
                self.finished = True
                break
        if self._has_call and finish_reason == "stop":
            finish_reason = "tool_calls"
        return Piece(events, tokens[: len(offsets)], offsets, finish_reason)

    def _add_token(self, token: Token, events: list[ReplyEvent]) -> str | None:
        """Add a token's events to `events`. If the choice ends with it, return the reason."""
        self.generated += 1
        is_last = token.finish_reason is not None
        is_hidden = token.finish_reason == "stop" and not self.stop_strings.inclusive
        text = "" if is_hidden else self.detokenizer.push(token.id)
        if is_last:
            text += self.detokenizer.unsent_text()
        self._characters += len(text)

        if self.generated > self.request.sampling.min_tokens:
            text = self.stop_strings.push(text, final=is_last)
        finish_reason = "stop" if self.stop_strings.stopped else token.finish_reason

        if not self.parser:
            events.append(ReplyEvent("content", text))
            return finish_reason
        for event in self.parser.push(text, final=finish_reason is not None):
            events.append(event)
            if event.kind == "reasoning":
                self.reasoning_tokens = self.generated
            elif event.kind == "call_end":
                self._has_call = True
                if self.stops_after_call:
                    return "stop"
        return finish_reason
