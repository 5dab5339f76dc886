"""The reasoning parsers that a `TaggedFormat` can have, and the code that reads a reply's reasoning."""

from dataclasses import dataclass
from typing import Final

from stagewise_router.text.chat.cursor import MalformedCall, Parsing
from stagewise_router.text.chat.parse_state import ParseState, TrialState
from stagewise_router.text.chat.tool_parsers import ToolParser


@dataclass(frozen=True)
class ReasoningTags:
    """The markers around one family's reasoning. If there are several spellings, a grammar uses the first."""

    starts: tuple[str, ...]
    ends: tuple[str, ...]
    space_before: str = ""  # What the model writes before it opens its reasoning.
    answer_tags: tuple[str, ...] = ()  # These stand around the answer, and are not part of it.
    # Whether past reasoning goes into a message's text, if the template ignores the field for it. Mistral's templates
    # take it only as a part of the content. SmolLM3 answers worse if it is shown its past reasoning.
    goes_in_content: bool = False


THINK_TAGS: Final = ReasoningTags(("<think>",), ("</think>",))
GLM_THINK_TAGS: Final = ReasoningTags(("<think>",), ("</think>",), space_before="\n")
MISTRAL_THINK_TAGS: Final = ReasoningTags(("[THINK]",), ("[/THINK]",), goes_in_content=True)
GRANITE_33_TAGS: Final = ReasoningTags(("<think>",), ("</think>",), answer_tags=("<response>", "</response>"))
GRANITE_32_PHRASES: Final = ReasoningTags(
    ("Here is my thought process:", "Here's my thought process:"), ("Here is my response:", "Here's my response:")
)


def parse_reasoning(tags: ReasoningTags, tool_parser: ToolParser, state: ParseState, is_open: bool) -> Parsing[None]:
    """Read the reasoning at the start of a reply, if there is any. `is_open` says that the prompt has opened it."""
    cursor = state.cursor
    spaces = yield from cursor.read_spaces()
    has_tag = yield from cursor.accept_any(*tags.starts)
    if not has_tag and not is_open:
        state.add_content(spaces)
        return
    call_starts = tool_parser.start_markers if state.tools else ()
    while (yield from cursor.stream_until(*tags.ends, *call_starts, sink=state.add_reasoning)) in call_starts:
        yield from _parse_calls_in_reasoning(tags, tool_parser, state)
    while (yield from cursor.accept_any(*tags.ends)):  # SmolLM3 often closes its reasoning twice.
        yield from cursor.read_spaces()
    state.end_reasoning()


def _parse_calls_in_reasoning(tags: ReasoningTags, tool_parser: ToolParser, state: ParseState) -> Parsing[None]:
    """Read what looks like calls in reasoning that is still open.

    If the reply ends with them, the model has forgotten to close its reasoning, and they are calls. If anything
    follows, the model was only thinking about them. They are held back until that is known.
    """
    cursor = state.cursor
    trial = TrialState(state)
    cursor.start_recording()
    try:
        while (yield from cursor.sees_any(*tool_parser.start_markers)):
            yield from tool_parser.parse_calls(trial)
            yield from cursor.read_spaces()
        ends_reply = not (yield from cursor.peek())
    except MalformedCall:
        ends_reply = False
    text = cursor.stop_recording()
    # An unfinished call may have run past the end of the reasoning, and even into a real call.
    end = min((text.index(tag) for tag in tags.ends if tag in text), default=len(text))
    if ends_reply and end == len(text):
        state.events += trial.events
        return
    state.add_reasoning(text[:end])
    cursor.give_back(text[end:])
