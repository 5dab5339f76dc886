"""Describes the API's replies for OpenAPI.

No reply is built from these classes, which would be slow. The tests check real replies against them instead.
"""

from typing import Literal

from fastapi import FastAPI
from pydantic import BaseModel, Field
from pydantic.json_schema import models_json_schema

from stagewise_router.api.body import Json

_REFERENCE = "#/components/schemas/{model}"
_FinishReason = Literal["stop", "length", "tool_calls", "function_call"]
_EVENTS = (
    "With `stream`, the reply is server-sent events. The `text/event-stream` schema is that of each event's `data`, "
    "except the last, which is `[DONE]`."
)


class ErrorDetail(BaseModel):
    """What went wrong, and what to do about it."""

    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None = Field(description="The field of the request that is at fault.")
    code: str | None


class ErrorReply(BaseModel):
    """A failure, in the same shape as OpenAI's."""

    error: ErrorDetail


class PromptTokensDetails(BaseModel):
    """Where the prompt's tokens came from."""

    cached_tokens: int = Field(description="The tokens that the prefix cache already held.")


class TokenUsage(BaseModel):
    """Token counts over all choices. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class RankedLogprob(BaseModel):
    """A token that could stand at one position of the prompt."""

    logprob: float
    rank: int = Field(description="1 for the likeliest token.")
    decoded_token: str


_PromptLogprobs = list[dict[str, RankedLogprob] | None]
_PROMPT_LOGPROBS = "Present if asked for. Each position maps token ids to their logprobs, and the first is null."
_TOKEN_IDS = "Present with `return_token_ids`. In a stream, only a choice's first chunk has those of the prompt."


class ReplyEnvelope(BaseModel):
    """The fields that a whole reply and every chunk of a stream begin with."""

    id: str = Field(description="It ends with the request's id, which is also in the header `x-request-id`.")
    created: int = Field(description="Seconds since 1970.")
    model: str


class CompletionLogprobs(BaseModel):
    """Four lists with an entry for each token. The first token of an echoed prompt has no logprobs."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int] = Field(description="Where each token starts in the choice's text, in characters.")


class CompletionChoice(BaseModel):
    """One continuation of a prompt or, in a stream, its next piece."""

    index: int
    text: str
    logprobs: CompletionLogprobs | None
    prompt_logprobs: _PromptLogprobs = Field(default_factory=list, description=_PROMPT_LOGPROBS)
    prompt_token_ids: list[int] = Field(default_factory=list, description=_TOKEN_IDS)
    token_ids: list[int] = Field(default_factory=list, description=_TOKEN_IDS)
    finish_reason: Literal["stop", "length"] | None = Field(description="In a stream, null until the last piece.")


class CompletionReply(ReplyEnvelope):
    """A whole completion."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: TokenUsage


class CompletionChunk(ReplyEnvelope):
    """One event of a streamed completion."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]
    usage: TokenUsage | None = Field(None, description="Present if `stream_options` asks for it.")


class AlternativeLogprob(BaseModel):
    """A token and its logprob."""

    token: str
    logprob: float
    bytes: list[int] = Field(description="The token's bytes in UTF-8, which may be only part of a character.")


class TokenLogprob(AlternativeLogprob):
    """A generated token, with the likeliest tokens at its position."""

    top_logprobs: list[AlternativeLogprob]


class ChatLogprobs(BaseModel):
    """The logprobs of a message's tokens."""

    content: list[TokenLogprob]
    refusal: None


class ReplyFunction(BaseModel):
    """The function that a tool call names."""

    name: str
    arguments: str = Field(description="A JSON object, as text.")


class ReplyToolCall(BaseModel):
    """A call that the model asks the client to make."""

    id: str
    type: Literal["function"]
    function: ReplyFunction


class ReplyMessage(BaseModel):
    """The assistant's message."""

    role: Literal["assistant"]
    content: str | None = Field(description="Null if the message has only reasoning or tool calls.")
    reasoning: str | None = None
    reasoning_content: str | None = Field(None, description="The same as `reasoning`, under vLLM's older name.")
    refusal: None
    tool_calls: list[ReplyToolCall] = Field(default_factory=list)
    function_call: ReplyFunction | None = Field(None, description="The call, if the request gave `functions`.")


class ChatChoice(BaseModel):
    """One answer to the conversation."""

    index: int
    message: ReplyMessage
    logprobs: ChatLogprobs | None
    token_ids: list[int] = Field(default_factory=list, description=_TOKEN_IDS)
    finish_reason: _FinishReason


class ChatReply(ReplyEnvelope):
    """A whole chat completion."""

    object: Literal["chat.completion"]
    choices: list[ChatChoice]
    usage: TokenUsage
    prompt_logprobs: _PromptLogprobs = Field(default_factory=list, description=_PROMPT_LOGPROBS)
    prompt_token_ids: list[int] = Field(default_factory=list, description=_TOKEN_IDS)


class FunctionDelta(BaseModel):
    """The next piece of a call's arguments. The first piece also names the function."""

    name: str | None = None
    arguments: str


class ToolCallDelta(BaseModel):
    """What an event adds to the tool call at `index`. Only a call's first piece has an id and a type."""

    index: int
    id: str | None = None
    type: Literal["function"] | None = None
    function: FunctionDelta


class MessageDelta(BaseModel):
    """What an event adds to the assistant's message. Only the first has a role."""

    role: Literal["assistant"] | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = Field(None, description="The same as `reasoning`, under vLLM's older name.")
    tool_calls: list[ToolCallDelta] = Field(default_factory=list)
    function_call: FunctionDelta | None = Field(None, description="The call, if the request gave `functions`.")


class ChatChunkChoice(BaseModel):
    """The next piece of one answer."""

    index: int
    delta: MessageDelta
    logprobs: ChatLogprobs | None
    token_ids: list[int] = Field(default_factory=list, description=_TOKEN_IDS)
    finish_reason: _FinishReason | None = Field(description="Null until the answer's last piece.")


class ChatChunk(ReplyEnvelope):
    """One event of a streamed chat completion."""

    object: Literal["chat.completion.chunk"]
    choices: list[ChatChunkChoice]
    prompt_token_ids: list[int] = Field(default_factory=list, description=_TOKEN_IDS)
    usage: TokenUsage | None = Field(None, description="Present if `stream_options` asks for it.")


class TokenizeReply(BaseModel):
    """The tokens of a prompt."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None = Field(description="Null unless `return_token_strs` is set.")


class DetokenizeReply(BaseModel):
    """The text of some tokens."""

    prompt: str


class ModelCard(BaseModel):
    """The served model, under one of its names."""

    id: str
    object: Literal["model"]
    created: int = Field(description="When the router started, in seconds since 1970.")
    owned_by: str
    max_model_len: int = Field(description="The most tokens that a prompt and its output may have together.")


class ModelList(BaseModel):
    """The served model, once under each of its names."""

    object: Literal["list"]
    data: list[ModelCard]


class HealthReply(BaseModel):
    """The answer while the whole ring can serve."""

    status: Literal["ok"]


class VersionReply(BaseModel):
    """The router's version."""

    version: str


_WHOLE_REPLIES: dict[str, type[BaseModel]] = {
    "/v1/completions": CompletionReply,
    "/v1/chat/completions": ChatReply,
    "/tokenize": TokenizeReply,
    "/detokenize": DetokenizeReply,
    "/v1/models": ModelList,
    "/v1/models/{name}": ModelCard,
    "/health": HealthReply,
    "/version": VersionReply,
}
_STREAM_CHUNKS: dict[str, type[BaseModel]] = {"/v1/completions": CompletionChunk, "/v1/chat/completions": ChatChunk}
# These routes answer as another API's own specification says, which is too long to repeat.
_SPECIFIED_BY = {"/v1/responses": "OpenAI's Responses API", "/v1/messages": "Anthropic's Messages API"}


def add_reply_schemas(app: FastAPI) -> None:
    """Add the replies to the app's OpenAPI document. FastAPI caches that, so call this after all routes are added."""
    document = app.openapi()
    models: list[type[BaseModel]] = [ErrorReply, *_WHOLE_REPLIES.values(), *_STREAM_CHUNKS.values()]
    _, schemas = models_json_schema([(model, "validation") for model in models], ref_template=_REFERENCE)
    document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])

    for path, whole in _WHOLE_REPLIES.items():
        success = _response("The reply.", whole)
        if chunk := _STREAM_CHUNKS.get(path):
            success["description"] = _EVENTS
            success["content"]["text/event-stream"] = {"schema": {"anyOf": [_reference(chunk), _reference(ErrorReply)]}}
        (operation,) = document["paths"][path].values()  # Each of these paths has one method.
        operation["responses"] = {
            "200": success,
            "4XX": _response("The request was refused. A 429 may be tried again after `Retry-After`.", ErrorReply),
            "5XX": _response("The server failed. A 503 may be tried again after `Retry-After`.", ErrorReply),
        }

    for path, operations in document["paths"].items():
        for prefix, api in _SPECIFIED_BY.items():
            if path.startswith(prefix):
                for operation in operations.values():
                    reply = {"description": f"The reply, its events and any error are as in {api}."}
                    operation["responses"] = {"200": reply | {"content": {"application/json": {"schema": {}}}}}


def _response(description: str, model: type[BaseModel]) -> Json:
    return {"description": description, "content": {"application/json": {"schema": _reference(model)}}}


def _reference(model: type[BaseModel]) -> Json:
    return {"$ref": _REFERENCE.format(model=model.__name__)}
