"""Refuses prompts that are too long for the model, and token ids that it does not have."""

from array import array
from collections.abc import Sequence

from stagewise_router.api.api_errors import ApiError

IDS_PER_SLICE = 1 << 14  # A built-in function holds the GIL for under a millisecond on this many.
_MAX_MESSAGES = 20_000  # This bounds the time that goes into the chat template.


def context_exceeded(max_model_len: int, problem: str, param: str = "prompt") -> ApiError:
    """Return the error for any prompt that is too long.

    It has OpenAI's code and opening words, by which clients such as LiteLLM know to shorten their history.
    """
    message = f"This model's maximum context length is {max_model_len} tokens. {problem}"
    return ApiError(message, param=param, code="context_length_exceeded")


def check_message_count(messages: int, max_model_len: int) -> None:
    """Refuse a conversation with too many messages."""
    if messages > _MAX_MESSAGES:
        problem = f"The conversation has {messages} messages, over the limit of {_MAX_MESSAGES}. Shorten it."
        raise context_exceeded(max_model_len, problem, "messages")


def check_prompt_length(tokens: int, max_model_len: int) -> None:
    """Refuse a prompt of this many tokens if it is empty, or leaves no room for any output."""
    if not tokens:
        raise ApiError("The prompt is empty. It needs at least one token.", param="prompt")
    if tokens >= max_model_len:
        problem = f"The prompt has {tokens} tokens, which leaves no room for output. Shorten it."
        raise context_exceeded(max_model_len, problem)


def check_output_room(tokens: int, max_tokens: int | None, max_model_len: int) -> None:
    """Refuse a prompt of this many tokens if `max_tokens` more do not fit the context."""
    room = max_model_len - tokens
    if max_tokens and max_tokens > room:
        problem = (
            f"The prompt has {tokens} tokens and {max_tokens} more are asked for. "
            f"Shorten the prompt, or ask for {room} tokens at most."
        )
        raise context_exceeded(max_model_len, problem, "max_tokens")


def check_token_ids(ids: Sequence[int], vocab_size: int, param: str) -> None:
    """Refuse ids that are outside the vocabulary. `param` names the request's field that holds them."""
    for start in range(0, len(ids), IDS_PER_SLICE):
        some = ids[start : start + IDS_PER_SLICE]
        for token in min(some), max(some):
            if not 0 <= token < vocab_size:
                message = f"Token id {token} is outside the vocabulary: ids run from 0 to {vocab_size - 1}."
                raise ApiError(message, param=param)


def packed_prompt(ids: Sequence[int], vocab_size: int) -> "array[int]":
    """Check a prompt's ids, and return them as an array."""
    check_token_ids(ids, vocab_size, "prompt")
    packed = array("i")
    for start in range(0, len(ids), IDS_PER_SLICE):
        packed.extend(ids[start : start + IDS_PER_SLICE])
    return packed
