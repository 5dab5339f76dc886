"""The body of a request to /v1/messages or /v1/messages/count_tokens."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from stagewise_router.api.anthropic.content_blocks import AnyBlock, AnyTool, TextBlocks, text_or_list
from stagewise_router.api.body import UNCOPIED, Body, Json
from stagewise_router.api.messages import TOOL_IMAGE_FIELD
from stagewise_router.api.schemas import ReasoningEffort, StopList, TokenLimit, TranslatedBody

_MAX_OFFERED_TOOLS = 10_000  # Most may be deferred. The usual limit applies to those that the model hears of.


class Turn(Body):
    """One message of a conversation. If the last is the assistant's, the reply continues it."""

    role: Literal["user", "assistant", "system"]
    content: Annotated[list[AnyBlock], Field(fail_fast=True), text_or_list(AnyBlock)] = Field(default=[])


class ThinkingOptions(Body):
    """Whether the model reasons, which it does with any type but `disabled`, and whether the reply shows that."""

    type: str
    display: str = "summarized"


class OutputSchema(Body):
    """The JSON schema that the answer must fit."""

    type: Literal["json_schema"]
    content: Annotated[Json, UNCOPIED] = Field(alias="schema")


class OutputOptions(Body):
    """How hard the model is to reason, and the format of its answer."""

    effort: ReasoningEffort | None = None
    format: OutputSchema | None = None


class ToolPolicy(Body):
    """Whether the model may call a tool, must call `any`, must call the `tool` of this name, or may call `none`."""

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class MessagesBody(TranslatedBody):
    """A request to /v1/messages, or to /v1/messages/count_tokens."""

    unsupported = TranslatedBody.unsupported | {"mcp_servers", "container", "thread"}
    neutral_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {**TranslatedBody.neutral_values, "mcp_servers": ([],)}

    messages: list[Turn] = Field(min_length=1, fail_fast=True)
    system: TextBlocks = Field(default=[])
    max_tokens: TokenLimit | None = None
    stop_sequences: StopList = Field(default=[])
    tools: list[AnyTool] = Field([], max_length=_MAX_OFFERED_TOOLS, fail_fast=True)
    tool_choice: ToolPolicy = ToolPolicy(type="auto")
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputOptions = OutputOptions()
    output_format: OutputSchema | None = None  # The older name of `output_config.format`.

    @property
    def wants_reasoning(self) -> bool:
        """Whether the model is to reason."""
        return self.thinking.type != "disabled"

    def ignored_fields(self) -> Iterator[str]:
        """Yield also an effort that comes without reasoning."""
        yield from super().ignored_fields()
        if self.output_config.effort and not self.wants_reasoning:
            yield "output_config.effort"

    def own_name(self, chat_name: str) -> str:
        """Return this API's name for a field of a chat request."""
        if chat_name == TOOL_IMAGE_FIELD:
            return "messages.content.content.image"
        if chat_name != "reasoning_effort":
            return chat_name
        return "output_config.effort" if self.wants_reasoning and self.output_config.effort else "thinking"
