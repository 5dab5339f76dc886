"""The body of each route. The names and docstrings of these classes appear in /openapi.json."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from stagewise_proto.limits import MAX_TOP_LOGPROBS
from stagewise_router.api.body import UNCOPIED, Body, Json, ModelBody
from stagewise_router.api.messages import MAX_TOOLS, ChatFields, Function, FunctionName, Message, NamedChoice, Tool
from stagewise_router.api.prompt_checks import IDS_PER_SLICE

# These limits bound the work that one request can add to each step.
MAX_CHOICES = 256
_MAX_LOGIT_BIASES = 4096
MAX_STOP_STRINGS = 64
_MAX_STOP_CHARACTERS = 1024
_MAX_STOP_TOKENS = 1024
_MAX_BAD_WORDS = 1024
_MAX_BAD_WORD_CHARACTERS = 64

NO_LIMIT = -1  # As `max_tokens` or `truncate_prompt_tokens`, this leaves it to the context length.

TokenLimit = Annotated[int, Field(ge=NO_LIMIT)]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Count = Annotated[int, Field(ge=0)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_TokenIdText = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_Bias = Annotated[float, Field(ge=-100, le=100)]
_StopString = Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]
StopList = Annotated[list[_StopString], Field(max_length=MAX_STOP_STRINGS, fail_fast=True)]
_BadWord = Annotated[str, Field(min_length=1, max_length=_MAX_BAD_WORD_CHARACTERS)]
_Choices = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=1, fail_fast=True)]


class StreamOptions(Body):
    """Whether a stream reports its usage: in a last chunk of its own, or in every chunk."""

    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False

    def ignored_fields(self) -> Iterator[str]:
        """Yield `include_obfuscation` too if it is set, since events are never padded."""
        yield from super().ignored_fields()
        if self.include_obfuscation:
            yield "include_obfuscation"


class NamedSchema(Body):
    """The JSON schema of a `response_format`. It is enforced whether or not `strict` is set."""

    name: str = ""
    description: str = ""
    content: Annotated[Json, UNCOPIED] = Field(default={}, alias="schema")
    strict: bool = True


class ResponseFormat(Body):
    """OpenAI's way to give an output format: plain text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_schema_matches_type(self) -> Self:
        if (self.type == "json_schema") != bool(self.json_schema):
            raise ValueError('give the field json_schema if the type is "json_schema", and only then')
        return self


class StructuredOutputs(Body):
    """vLLM's way to give an output format: a JSON schema, any JSON object, a pattern, a list of texts or a grammar."""

    unsupported = frozenset(["structural_tag", "whitespace_pattern", "disable_additional_properties"])
    neutral_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {"disable_additional_properties": (False,)}

    content: Annotated[Json | str | None, UNCOPIED] = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: _Choices | None = None
    grammar: str | None = None


class SamplingFields(ModelBody):
    """The options that have the same name and meaning in every API that generates."""

    # Where these five are absent, the model's generation_config.json decides.
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: dict[_TokenIdText, _Bias] = Field({}, max_length=_MAX_LOGIT_BIASES)
    bad_words: list[_BadWord] = Field([], max_length=_MAX_BAD_WORDS, fail_fast=True)
    seed: int | None = None
    min_tokens: _Count = 0
    ignore_eos: bool = False
    priority: int = 0
    stream: bool = False
    cache_salt: str = ""
    # These four are labels for the caller's own records, and have no effect.
    user: str = ""
    safety_identifier: str = ""
    prompt_cache_key: str = ""
    metadata: Annotated[Json, UNCOPIED] = Field(default={})

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_bias_count(cls, biases: Any) -> Any:
        """Apply the limit before the entries are checked. Pydantic applies it only afterwards."""
        if isinstance(biases, dict) and len(biases) > _MAX_LOGIT_BIASES:
            raise ValueError(f"give at most {_MAX_LOGIT_BIASES} items, not {len(biases)}")
        return biases


class GenerationBody(SamplingFields):
    """The options that completions and chat completions share."""

    unsupported = frozenset(
        [
            *("best_of", "use_beam_search", "length_penalty", "allowed_token_ids", "logits_processors"),
            *("logprob_token_ids", "prompt_embeds", "structural_tag", "guided_whitespace_pattern"),
            *("grammar", "json_schema", "regex", "ebnf"),  # The output formats of llama.cpp and SGLang.
        ]
    )
    neutral_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "suffix": ("",),
        "grammar": ("",),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "modalities": (["text"],),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "tools": ([],),
        "tool_choice": ("auto",),
    }

    max_tokens: TokenLimit | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: StopList = Field(default=[])
    stop_token_ids: list[_Count] = Field([], max_length=_MAX_STOP_TOKENS, fail_fast=True)
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: TokenLimit | None = None
    truncation_side: Literal["left", "right"] = "left"
    prompt_logprobs: _Alternatives | None = None
    return_tokens_as_token_ids: bool = False
    return_token_ids: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    guided_json: Annotated[Json | str | None, UNCOPIED] = None
    guided_regex: str | None = None
    guided_choice: _Choices | None = None
    guided_grammar: str | None = None

    @property
    def output_limit(self) -> int | None:
        """The most tokens that the request wants in each choice, or None if it sets no limit."""
        return None if self.max_tokens == NO_LIMIT else self.max_tokens

    @field_validator("stop", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop


class CompletionBody(GenerationBody):
    """A request to /v1/completions."""

    unsupported = GenerationBody.unsupported | {"tools", "tool_choice", "functions", "messages"}

    prompt: list[str] | list[list[int]]
    suffix: str = ""
    max_tokens: TokenLimit | None = 16
    logprobs: _Alternatives | None = None
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="plain", json_schema_input_type=str | list[str] | list[int] | list[list[int]])
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        if isinstance(prompt, str) or _is_list_of(int, prompt):
            return [prompt]
        if _is_list_of(str, prompt):
            return prompt
        if isinstance(prompt, list) and all(_is_list_of(int, each) for each in prompt):
            return prompt
        raise ValueError("give a string or a list of token ids, or a list of either")


def _is_list_of(kind: type, value: Any) -> bool:
    """Say whether `value` is a list whose items all have exactly this type, so that True is not an int."""
    if not isinstance(value, list):
        return False
    slices = (value[start : start + IDS_PER_SLICE] for start in range(0, len(value), IDS_PER_SLICE))
    return all(set(map(type, items)) == {kind} for items in slices)


class ChatBody(GenerationBody, ChatFields):
    """A request to /v1/chat/completions."""

    unsupported = (
        GenerationBody.unsupported
        | ChatFields.unsupported
        | {"audio", "modalities", "moderation", "web_search_options", "suffix"}
    )

    max_completion_tokens: TokenLimit | None = None
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    # These two are OpenAI's older forms of `tools` and `tool_choice`.
    functions: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: Literal["auto", "none"] | FunctionName = "auto"
    reasoning_effort: ReasoningEffort | None = None
    include_reasoning: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False

    @model_validator(mode="after")
    def _merge_older_forms(self) -> Self:
        if self.max_completion_tokens is not None:
            self.max_tokens = self.max_completion_tokens
        if self.functions:
            if self.tools:
                raise ValueError("Give either tools or functions")
            self.tools = [Tool(function=function) for function in self.functions]
            self.parallel_tool_calls = False  # The older form of a reply has room for one call.
        if isinstance(self.function_call, FunctionName):
            self.tool_choice = NamedChoice(function=self.function_call)
        elif self.function_call == "none":
            self.tool_choice = "none"
        return self


class TranslatedBody(SamplingFields):
    """A request to another API. It refuses the fields of chat completions that it would otherwise ignore."""

    unsupported = ChatBody.unsupported | {
        *("n", "stop", "stop_token_ids", "response_format", "structured_outputs", "truncate_prompt_tokens"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
    }
    neutral_values: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "n": (1,),
        "stop": ([],),
        "service_tier": ("auto", "default"),
    }

    chat_template_kwargs: Annotated[Json, UNCOPIED] = Field(default={})

    def shared_fields(self) -> Json:
        """Return the options that the request gives and that a chat request has under the same name."""
        return {name: getattr(self, name) for name in TranslatedBody.model_fields.keys() & self.model_fields_set}


class TokenizeBody(ChatFields):
    """A request to /tokenize, with either a `prompt` or `messages`."""

    prompt: str | None = None
    messages: list[Message] = Field(default=[], fail_fast=True)
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _check_input(self) -> Self:
        has_prompt = self.prompt is not None
        if has_prompt == bool(self.messages):
            raise ValueError("Give either prompt or messages")
        if self.messages and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            raise ValueError("Leave out add_special_tokens with messages, whose chat template adds the special tokens")
        return self


class DetokenizeBody(ModelBody):
    """A request to /detokenize."""

    tokens: list[_Count] = Field(fail_fast=True)
