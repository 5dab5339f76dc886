"""The events that parsers find in a reply, and the state that they share while they read it."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from stagewise_router.text.chat.cursor import Cursor, MalformedCall, Parsing


class ReplyEvent(NamedTuple):
    """One thing that a parser found in a reply.

    A tool call is a `call_start` whose text is the tool's name, then `arguments` in any number of parts, then a
    `call_end`. A call that turns out to be malformed has no `call_end`, and its text follows as `content`.
    """

    kind: Literal["content", "reasoning", "call_start", "arguments", "call_end"]
    text: str = ""


class ParseState:
    """Holds the cursor that a reply's parsers read from, and collects the events that they report.

    White space around reasoning and calls is dropped. So white space is held back until more text of the same kind
    shows that it belongs in the reply.
    """

    def __init__(self, tools: Mapping[str, dict[str, Any]]) -> None:
        self.tools = tools  # The schema of each tool's arguments. Without tools, nothing is parsed as a call.
        self.cursor = Cursor()
        self.events: list[ReplyEvent] = []
        self.has_reasoned = False
        # What came last. A boundary is the end of the reasoning or of a call.
        self._previous: Literal["nothing", "content", "reasoning", "boundary"] = "nothing"
        self._held_spaces: list[str] = []  # In parts, so that a long run is not copied again for each token.

    def add_content(self, text: str) -> None:
        """Report more of the answer."""
        self._add_text("content", text)

    def add_reasoning(self, text: str) -> None:
        """Report more of the reasoning."""
        self._add_text("reasoning", text)

    def end_reasoning(self) -> None:
        """Note that the reasoning is over, so that the white space after it is dropped even if it was empty."""
        self.has_reasoned = True
        self._mark_boundary()

    def start_call(self, name: object) -> None:
        """Report that a call of the tool `name` begins."""
        if not isinstance(name, str) or not name:
            raise MalformedCall
        self.events.append(ReplyEvent("call_start", name))

    def add_arguments(self, text: str) -> None:
        """Report more of the current call's arguments, as JSON text."""
        self.events.append(ReplyEvent("arguments", text))

    def end_call(self) -> None:
        """Report that the current call is complete. It then stands, even if a later one is malformed."""
        self.events.append(ReplyEvent("call_end"))
        self._mark_boundary()
        self.cursor.start_recording()

    def try_calls(self, parser: Parsing[None]) -> Parsing[None]:
        """Run a parser of tool calls. If it fails, report the text since its last complete call as content."""
        self.cursor.start_recording()
        try:
            yield from parser
        except MalformedCall:
            self.add_content(self.cursor.stop_recording())
        else:
            self.cursor.stop_recording()

    def finish(self) -> None:
        """Release the white space at the end of the reply, unless it follows reasoning or a call."""
        spaces = "".join(self._held_spaces)
        if spaces and self._previous in ("nothing", "content"):
            self.events.append(ReplyEvent("content", spaces))

    def _mark_boundary(self) -> None:
        self._previous = "boundary"
        self._held_spaces = []

    def _add_text(self, kind: Literal["content", "reasoning"], text: str) -> None:
        # Content at the very start of a reply counts as continued, so it keeps its leading white space.
        continues = self._previous == kind or (self._previous == "nothing" and kind == "content")
        trimmed = text.rstrip()
        if trimmed:
            reported = "".join(self._held_spaces) + trimmed if continues else trimmed.lstrip()
            self.events.append(ReplyEvent(kind, reported))
            self._previous = kind
            self._held_spaces = [text[len(trimmed) :]]
        elif continues:
            self._held_spaces.append(text)


class TrialState(ParseState):
    """Reads on from another state's cursor, and keeps apart the events of calls that may turn out not to count."""

    def __init__(self, state: ParseState) -> None:
        super().__init__(state.tools)
        self.cursor = state.cursor

    def end_call(self) -> None:
        """Report that the current call is complete, but keep the cursor's record of its text."""
        self.events.append(ReplyEvent("call_end"))
