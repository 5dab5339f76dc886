"""Each route's body."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from stagewise_proto.limits import MAX_TOP_LOGPROBS
from stagewise_router.api.body import Body, Json, ModelBody
from stagewise_router.api.messages import ChatFields, Message, NamedChoice

MAX_CHOICES = 256
_Count = Annotated[int, Field(ge=0)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1)]


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class NamedSchema(Body):
    name: str = ""
    description: str = ""
    content: Json = Field({}, alias="schema")
    strict: bool = True  # A schema is enforced either way.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError("the type json_schema and the field json_schema go together")
        return self


class StructuredOutputs(Body):
    content: Json | str | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None


class GenerationBody(ModelBody):
    max_tokens: _Count | None = None
    min_tokens: _Count = 0
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    # Where these five are absent, the model's generation_config.json decides.
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=4096
    )
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    stop_token_ids: list[_Count] = Field([], max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: _Alternatives | None = None
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    cache_salt: str = ""
    # Labels for the caller's own records.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: Json = Field(default={})

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(GenerationBody):
    prompt: list[str] | list[list[int]]
    max_tokens: _Count | None = 16
    logprobs: _Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _several(cls, prompt: Any) -> Any:
        def are_ids(items: Any) -> bool:
            return isinstance(items, list) and {*map(type, items)} <= {int}

        prompts = [prompt] if isinstance(prompt, str) or are_ids(prompt) else prompt
        if isinstance(prompts, list) and ({*map(type, prompts)} == {str} or all(map(are_ids, prompts))):
            return prompts
        raise ValueError("give a string or a list of token ids, or a list of either")


class ChatBody(GenerationBody, ChatFields):
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    include_reasoning: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False


class TokenizeBody(ChatFields):
    prompt: str | None = None
    messages: list[Message] = Field(default=[])
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("Give either prompt or messages")
        if self.messages and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            raise ValueError("add_special_tokens is for a prompt: the chat template decides for messages")
        return self


class DetokenizeBody(ModelBody):
    tokens: list[_Count]
