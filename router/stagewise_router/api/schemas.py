"""Request bodies. An option that we cannot honour is refused, never ignored."""

from typing import Annotated, Any, Final, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from stagewise_proto.limits import MAX_TOP_LOGPROBS
from stagewise_router.api.errors import ApiError

# Clients send these unasked. At these values they ask for nothing.
_NEUTRAL: Final[dict[str, tuple[Any, ...]]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "store": (False,),
    "metadata": ({},),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "logit_bias": ({},),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (False, True),
    "response_format": ({"type": "text"},),
}

_TokenCount = Annotated[int, Field(ge=1)]
_TopLogprobs = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    include_usage: bool | None = None
    continuous_usage_stats: Literal[False] | None = None


class GenerationBody(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    model: str | None = None
    max_tokens: _TokenCount | None = None
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    seed: int | None = None
    stop: list[Annotated[str, Field(max_length=1024)]] = Field([], max_length=64)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    ignore_eos: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str = ""
    user: str | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            fields = pydantic_core.from_json(body, allow_inf_nan=False)
        except ValueError as error:
            if "recursion limit" in str(error):
                raise ApiError("The body nests more than 200 levels of JSON. Flatten it.") from error
            raise ApiError(f"The body is not valid JSON: {error}.") from error
        if not isinstance(fields, dict):
            raise ApiError("The body must be a JSON object.")
        try:
            return cls.model_validate({k: v for k, v in fields.items() if v not in (None, *_NEUTRAL.get(k, ()))})
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            param = ".".join(map(str, fault["loc"]))
            if fault["type"] == "extra_forbidden":
                raise ApiError(f"{param} is not supported. Leave it out.", param=param) from error
            raise ApiError(f"{param}: {fault['msg'].removeprefix('Value error, ')}.", param=param) from error


class CompletionBody(GenerationBody):
    prompt: str | list[int]
    max_tokens: _TokenCount | None = 16
    logprobs: _TopLogprobs | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and len(prompt) == 1 and isinstance(prompt[0], str | list):
            prompt = prompt[0]
        if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(each) is int for each in prompt)):
            return prompt
        raise ValueError("give one prompt for each request, as a string or a list of token ids")


class Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")  # Templates read name, tool_calls and the like.

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""

    @field_validator("content", mode="before")
    @classmethod
    def _text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return "" if content is None else content
        if not all(isinstance(p, dict) and p.get("type") == "text" and isinstance(p.get("text"), str) for p in content):
            raise ValueError(
                'images and other media are not supported; send only text parts, as in {"type": "text", "text": "..."}'
            )
        return "\n".join(part["text"] for part in content)

    def for_template(self) -> dict[str, Any]:
        """Templates test whether a key is there, so the nulls that clients echo back must go."""
        return {key: value for key, value in self.model_dump().items() if value is not None and value != []}


class ChatBody(GenerationBody):
    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: _TokenCount | None = None
    logprobs: bool = False
    top_logprobs: _TopLogprobs = 0
