"""A conversation, and the interface that renders one as a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


class ChatFormatError(Exception):
    """The messages cannot be put in the model's chat format."""


@dataclass(frozen=True)
class Conversation:
    """Everything in a chat request that can change its prompt."""

    messages: Sequence[dict[str, Any]]
    tools: Sequence[dict[str, Any]] = ()
    tool_choice: str = "auto"  # "auto", "none" or "required". A request that names its tool has "required".
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None  # A value that `Renderer.nearest_effort` returned.
    add_generation_prompt: bool = True  # Whether the prompt ends by opening a new message of the assistant's.
    continue_final_message: bool = False  # Whether the last message is left open instead.
    response_format: str = "text"
    schema: Any = None  # The JSON schema, if `response_format` is "json_schema".
    # Makes a last change to each message, once all have been fitted to the template. Until then, contents are strings.
    finish_message: Callable[[dict[str, Any]], dict[str, Any]] | None = None


@dataclass(frozen=True)
class SpecialToken:
    """A special token in a prompt, as opposed to a user's text that reads the same."""

    name: str

    def __str__(self) -> str:
        return self.name


PromptPart = str | SpecialToken


class Renderer(ABC):
    """Turns a conversation into a prompt. It takes two calls, so that a huge prompt can be refused untokenized."""

    @abstractmethod
    def nearest_effort(self, effort: str) -> str | None:
        """Return the reasoning effort that the model applies for a requested one, or None if it has no effect."""

    @abstractmethod
    def render(self, chat: Conversation) -> Iterable[PromptPart]:
        """Return the prompt as text and special tokens."""

    @abstractmethod
    def encode(self, parts: Iterable[PromptPart]) -> list[int]:
        """Return the token ids of a prompt that `render` returned."""
