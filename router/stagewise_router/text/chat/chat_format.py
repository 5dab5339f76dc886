"""The interface of a chat format: how a model family marks the reasoning and the tool calls in its replies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from stagewise_router.text.chat.cursor import Parsing
from stagewise_router.text.chat.parse_state import ParseState
from stagewise_router.text.lark_builder import LarkBuilder

# Where the prompt leaves the model: inside its reasoning, free to reason or not, or in its answer.
ReplyStart = Literal["reasoning", "undecided", "answer"]


class ToolRule(NamedTuple):
    """A tool that may be called, and the JSON schema that its arguments must fit."""

    name: str
    schema: dict[str, Any]


@dataclass(frozen=True)
class AllowedReply:
    """What a request allows the model to write after its reasoning."""

    tools: Sequence[ToolRule]
    parallel_calls: bool  # Whether there may be more than one call.
    may_answer: bool  # If not, the model must call a tool.
    answer_rule: str | None  # The Lark expression that an answer must match, or None for any text.

    @property
    def free_text(self) -> bool:
        """Whether the model may write any text, which it may then also do before its calls."""
        return self.may_answer and self.answer_rule is None


class ChatFormat(ABC):
    """The markers in one family's replies.

    A format both parses them and writes the grammar that forces them, so a forced call is parsed like any other.
    """

    markers: tuple[str, ...]  # The special tokens that must stay in a reply's text, for `parse` to see.
    stop_markers: tuple[str, ...] = ()  # These end a reply, even if the model's configs do not list them.
    non_stop_markers: tuple[str, ...] = ()  # These do not end a reply, even if the model's configs list them.

    @abstractmethod
    def start_after_prompt(self, prompt_tail: str) -> ReplyStart:
        """Return where a new reply starts, given the last few tokens of its prompt as text."""

    def start_after_message(self, content: str) -> ReplyStart:
        """Return where a reply starts that continues a message with this content."""
        return "answer"

    @abstractmethod
    def parse(self, state: ParseState, start: ReplyStart) -> Parsing[None]:
        """Read a whole reply from the state's cursor, and report its reasoning, content and calls to the state."""

    @abstractmethod
    def grammar(self, lark: LarkBuilder, start: ReplyStart, allowed: AllowedReply) -> str:
        """Return the Lark expression for a whole reply: any reasoning, then an allowed answer or allowed calls."""

    def for_template(self, messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Rearrange a conversation's messages, if the family's chat template needs that."""
        return messages
