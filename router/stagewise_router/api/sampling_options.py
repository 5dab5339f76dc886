"""Turns a request's options, and the model's defaults, into sampling parameters."""

from typing import Any

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.prompt_checks import check_token_ids
from stagewise_router.api.schemas import NO_LIMIT, ChatBody, CompletionBody
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.text.model_text import ModelText

_MIN_TEMPERATURE = 1e-5  # Below this, sampling is greedy. Dividing by less would overflow, and pick the same token.
_UNLIMITED_TOKENS = 1 << 30  # With this as max_tokens, only the context length limits a reply.


def sampling_params(
    body: ChatBody | CompletionBody, text: ModelText, vocab_size: int, has_grammar: bool
) -> SamplingParams:
    """Return a request's sampling parameters, or raise a 400 if its options are out of range or in conflict."""
    logit_bias = {int(token): bias for token, bias in body.logit_bias.items()}
    check_token_ids(list(logit_bias), vocab_size, "logit_bias")
    check_token_ids(body.stop_token_ids, vocab_size, "stop_token_ids")
    _check_conflicts(body, has_grammar)

    def option(name: str) -> Any:
        """Return the request's value if it gave one, or else the model's default, or else the API's."""
        if name not in body.model_fields_set and name in text.defaults:
            return text.defaults[name]
        return getattr(body, name)

    if body.max_tokens == NO_LIMIT:
        max_tokens = _UNLIMITED_TOKENS
    elif body.output_limit is None:
        max_tokens = text.defaults.get("max_new_tokens", _UNLIMITED_TOKENS)
    else:
        max_tokens = max(1, body.output_limit)  # Every request samples a token. If it asked for none, that is dropped.
    stop_token_ids = set(body.stop_token_ids)
    if not body.ignore_eos:
        fills_in = isinstance(body, CompletionBody) and body.suffix
        eos_ids = text.eos_ids | text.fill_in_stop_ids if fills_in else text.eos_ids
        stop_token_ids.update(token for token in eos_ids if 0 <= token < vocab_size)
    temperature = option("temperature")
    top_logprobs = body.top_logprobs if isinstance(body, ChatBody) else body.logprobs
    return SamplingParams(
        max_tokens=max_tokens,
        seed=text.seeds.getrandbits(64) if body.seed is None else body.seed % 2**64,
        temperature=temperature if temperature >= _MIN_TEMPERATURE else 0.0,
        top_p=option("top_p"),
        top_k=min(max(option("top_k"), 0), vocab_size),  # Both -1 and 0 turn it off.
        top_logprobs=top_logprobs or 0,
        stop_token_ids=frozenset(stop_token_ids),
        prompt_logprobs=_prompt_alternatives(body),
        min_tokens=body.min_tokens,
        min_p=option("min_p"),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        repetition_penalty=option("repetition_penalty"),
        logit_bias=logit_bias,
        bad_endings=_bad_endings(body.bad_words, text, vocab_size),
        priority=body.priority,
    )


def _bad_endings(words: list[str], text: ModelText, vocab_size: int) -> dict[tuple[int, ...], frozenset[int]]:
    """Map the first tokens of each bad word to the last ones, which may not follow them.

    A word has other tokens after a space than without one, so both spellings count.
    """
    endings: dict[tuple[int, ...], set[int]] = {}
    for word in words:
        bare = word.lstrip(" ")
        for spelling in (bare, f" {bare}") if bare.strip() else (word,):
            ids = text.tokenizer.encode(spelling, add_special_tokens=False)
            if ids and ids[-1] < vocab_size:
                endings.setdefault(tuple(ids[:-1]), set()).add(ids[-1])
    return {start: frozenset(last_tokens) for start, last_tokens in endings.items()}


def _check_conflicts(body: ChatBody | CompletionBody, has_grammar: bool) -> None:
    if body.output_limit is not None and body.min_tokens > body.output_limit:
        raise ApiError(f"min_tokens is over max_tokens, which is {body.output_limit}. Lower it.", param="min_tokens")
    if has_grammar and body.ignore_eos:
        raise ApiError("A structured output must be able to end. Leave out ignore_eos.", param="ignore_eos")
    if body.prompt_logprobs is not None and body.stream:
        message = "prompt_logprobs cannot be streamed. Leave out prompt_logprobs or stream."
        raise ApiError(message, param="prompt_logprobs")


def _prompt_alternatives(body: ChatBody | CompletionBody) -> int | None:
    """Return how many alternatives to report for each token of the prompt, or None if the prompt is not scored."""
    if isinstance(body, CompletionBody) and body.echo and body.logprobs is not None:
        return max(body.logprobs, body.prompt_logprobs or 0)
    return body.prompt_logprobs
