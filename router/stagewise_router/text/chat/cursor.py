"""Reads text that is still arriving.

A parser is a generator that yields whenever it needs more text. It calls the cursor with `yield from`, much as
asynchronous code uses `await`. It never sees where the text was cut, so no cut can change its result.
"""

from collections.abc import Callable, Generator
from typing import TypeVar

from stagewise_router.text.stop_strings import partial_match

_T = TypeVar("_T")
Parsing = Generator[None, None, _T]  # A parser that is under way, and returns a _T when it is done.
Sink = Callable[[str], object]  # Receives text as soon as it is read.


class MalformedCall(Exception):
    """What looked like a tool call is not one."""


class Cursor:
    """A position in a reply's text. A method that returns `Parsing` waits until it has enough text to answer."""

    def __init__(self) -> None:
        self.ended = False  # Whether the reply is complete, so that waiting would bring no more text.
        self._unread = ""
        self._recorded: list[str] | None = None

    def feed(self, text: str) -> None:
        """Add text that has just arrived."""
        self._unread += text

    def give_back(self, text: str) -> None:
        """Undo the taking of `text`, which is what was taken last."""
        self._unread = text + self._unread
        remaining = len(text)
        while self._recorded and remaining > 0:
            last = self._recorded.pop()
            if len(last) > remaining:
                self._recorded.append(last[:-remaining])
            remaining -= len(last)

    def start_recording(self) -> None:
        """Keep the text that is taken from now on, and forget any that was kept before."""
        self._recorded = []

    def stop_recording(self) -> str:
        """Return the text that was taken since `start_recording`."""
        text = "".join(self._recorded or ())
        self._recorded = None
        return text

    def take(self, count: int) -> str:
        """Take up to `count` of the characters that have already arrived."""
        text = self._unread[:count]
        self._unread = self._unread[count:]
        if self._recorded is not None:
            self._recorded.append(text)
        return text

    def peek(self, count: int = 1) -> Parsing[str]:
        """Return the next `count` characters without taking them. There are fewer only at the end of the reply."""
        while len(self._unread) < count and not self.ended:
            yield
        return self._unread[:count]

    def read(self, count: int) -> Parsing[str]:
        """Take the next `count` characters. There are fewer only at the end of the reply."""
        yield from self.peek(count)
        return self.take(count)

    def sees(self, literal: str) -> Parsing[bool]:
        """Say whether `literal` comes next, without taking it."""
        while len(self._unread) < len(literal) and literal.startswith(self._unread) and not self.ended:
            yield
        return self._unread.startswith(literal)

    def sees_any(self, *literals: str) -> Parsing[str]:
        """Return the first of the literals that comes next, without taking it, or else an empty string."""
        for literal in literals:
            if (yield from self.sees(literal)):
                return literal
        return ""

    def accept_any(self, *literals: str) -> Parsing[str]:
        """Take and return the first of the literals that comes next, or else return an empty string."""
        found = yield from self.sees_any(*literals)
        return self.take(len(found))

    def accept(self, literal: str) -> Parsing[bool]:
        """Take `literal` if it comes next, and say whether it did."""
        found = yield from self.sees(literal)
        if found:
            self.take(len(literal))
        return found

    def expect(self, literal: str) -> Parsing[None]:
        """Take any white space and then `literal`, or raise `MalformedCall`."""
        yield from self.read_spaces()
        if not (yield from self.accept(literal)):
            raise MalformedCall

    def read_spaces(self) -> Parsing[str]:
        """Take any white space that comes next, and return it."""
        spaces = ""
        while (yield from self.peek()).isspace():
            spaces += self.take(1)
        return spaces

    def read_word(self) -> Parsing[str]:
        """Take any white space, and then the name of a tool or an argument. It is empty if something else comes."""
        yield from self.read_spaces()
        word = ""
        while (character := (yield from self.peek())) and (character.isalnum() or character in "_-.:/"):
            word += self.take(1)
        return word

    def stream_until(self, *markers: str, sink: Sink) -> Parsing[str]:
        """Pass text to `sink` up to the first of the markers, and return that marker without taking it.

        If the reply ends before any marker, return an empty string.
        """
        while True:
            unread = self._unread
            matches = [(start, marker) for marker in markers if (start := unread.find(marker)) >= 0]
            marker_start, marker = min(matches, default=(len(unread), ""))
            safe = marker_start
            if not self.ended:  # Hold back text that more text could turn into a marker.
                for each in markers:
                    safe = min(safe, partial_match(unread, each))
            if safe:
                sink(self.take(safe))
            if self.ended or (marker and safe == marker_start):
                return marker
            yield

    def read_until(self, *markers: str) -> Parsing[str]:
        """Take the text before the first of the markers, or raise `MalformedCall` if none of them comes."""
        parts: list[str] = []
        if not (yield from self.stream_until(*markers, sink=parts.append)):
            raise MalformedCall
        return "".join(parts)
