"""The body of a request to /v1/responses, and the chat request that means the same."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, field_validator

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Body, Json
from stagewise_router.api.json_blocks import to_json
from stagewise_router.api.messages import MAX_TOOLS, TOOL_IMAGE_FIELD
from stagewise_router.api.responses.input_items import InputItem, chat_messages
from stagewise_router.api.responses.response_tools import FlatTool, OfferedTool, echoes, flat_name
from stagewise_router.api.schemas import ChatBody, NamedSchema, ReasoningEffort, TokenLimit, TranslatedBody

_SEALED_REASONING = "reasoning.encrypted_content"
_LOGPROBS = "message.output_text.logprobs"
_MAX_METADATA_BYTES = 1 << 16  # Several events of a stream repeat it.
_OWN_NAMES = {
    "max_tokens": "max_output_tokens",
    "reasoning_effort": "reasoning.effort",
    TOOL_IMAGE_FIELD: "input.output.input_image",
}


class AnswerFormat(NamedSchema):
    """The format of the answer: plain text, any JSON object, or JSON that fits `schema`."""

    type: Literal["text", "json_object", "json_schema"]

    def echo(self) -> Json:
        """Return the format as a response repeats it."""
        if self.type != "json_schema":
            return {"type": self.type}
        return {"type": self.type, "name": self.name, "schema": self.content, "strict": True}

    def for_chat(self) -> Json:
        """Return the format as a chat request's `response_format`."""
        return {"type": self.type, "json_schema": {"schema": self.content} if self.type == "json_schema" else None}


class TextOptions(Body):
    """The options for the answer's text."""

    format: AnswerFormat = AnswerFormat(type="text")


class ReasoningOptions(Body):
    """The options for the reasoning. It comes back whole, and is never summarized."""

    effort: ReasoningEffort | None = None


class ChosenTool(Body):
    """One of the request's tools."""

    type: str = "function"
    name: str = ""
    namespace: str = ""


class ToolSelection(ChosenTool):
    """A `tool_choice` that forces one tool, or with the type `allowed_tools` offers only some."""

    mode: Literal["auto", "required"] = "auto"
    tools: list[ChosenTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)


class ResponsesBody(TranslatedBody):
    """A request to /v1/responses."""

    unsupported = TranslatedBody.unsupported | {"background", "conversation", "prompt", "top_logprobs"}
    neutral_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **TranslatedBody.neutral_values,
        "background": (False,),
        "top_logprobs": (0,),
        "truncation": ("disabled",),
    }

    input: list[InputItem] = Field([], fail_fast=True)
    instructions: str = ""
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: TokenLimit | None = None
    tools: list[OfferedTool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] | ToolSelection = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = Field([], fail_fast=True)

    @field_validator("input", mode="before", json_schema_input_type=str | list[InputItem])
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include")
    @classmethod
    def _refuse_logprobs(cls, include: list[str]) -> list[str]:
        if _LOGPROBS in include:
            raise ValueError("logprobs are not supported in this API; use /v1/chat/completions for them")
        return include

    @field_validator("metadata")
    @classmethod
    def _check_metadata_size(cls, metadata: Json) -> Json:
        if len(to_json(metadata)) > _MAX_METADATA_BYTES:
            raise ValueError(f"give at most {_MAX_METADATA_BYTES} bytes")
        return metadata

    @property
    def wants_sealed_reasoning(self) -> bool:
        """Whether reasoning items are to have `encrypted_content`."""
        return _SEALED_REASONING in self.include

    def own_name(self, chat_name: str) -> str:
        """Return this API's name for a field of a chat request."""
        return _OWN_NAMES[chat_name]

    def ignored_fields(self) -> Iterator[str]:
        """Yield also the entries of `include` that concern hosted tools."""
        yield from super().ignored_fields()
        yield from (f"include.{entry}" for entry in self.include if entry != _SEALED_REASONING)

    def as_chat(self, items: Sequence[InputItem], tools: Mapping[str, FlatTool]) -> ChatBody:
        """Return the chat request that means the same. `items` is the whole conversation, stored items included."""
        messages = chat_messages(items)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        if not messages:
            raise ApiError("The request has no input. Give a text, or a list of items.", param="input")
        fields = {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "parallel_tool_calls": self.parallel_tool_calls,
            "response_format": self.text.format.for_chat(),
            "reasoning_effort": self.reasoning.effort,
        }
        return ChatBody.from_fields(self.shared_fields() | fields | self._tool_fields(tools))

    def echo(self, defaults: Mapping[str, Any]) -> Json:
        """Return the options that a response repeats. `defaults` are the model's, for the sampling options."""
        choice = self.tool_choice
        sampling = {"temperature": self.temperature, "top_p": self.top_p}
        sampling |= {name: defaults[name] for name in sampling.keys() & defaults.keys() - self.model_fields_set}
        return sampling | {
            "instructions": self.instructions or None,
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "max_output_tokens": self.max_output_tokens,
            "tools": echoes(self.tools),
            "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
            "parallel_tool_calls": self.parallel_tool_calls,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "metadata": self.metadata,
        }

    def _tool_fields(self, tools: Mapping[str, FlatTool]) -> Json:
        """Return a chat request's `tools` and `tool_choice`."""
        selection = self.tool_choice
        choice: Json | str
        if isinstance(selection, str):
            choice = selection
        elif selection.type == "allowed_tools":
            choice = selection.mode
            allowed = {flat_name(tool.namespace, tool.name) for tool in selection.tools}
            whole_namespaces = {tool.name for tool in selection.tools if tool.type == "namespace"}
            tools = {
                name: tool for name, tool in tools.items() if name in allowed or tool.namespace in whole_namespaces
            }
        elif selection.type in ("function", "custom"):
            choice = {"function": {"name": flat_name(selection.namespace, selection.name)}}
        else:
            raise ApiError("tool_choice can force only a function or a custom tool. Name one.", param="tool_choice")
        return {"tools": [{"function": tool.function} for tool in tools.values()], "tool_choice": choice}
