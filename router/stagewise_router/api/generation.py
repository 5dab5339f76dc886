"""From a checked body to a scheduler request, and from its tokens to pieces of text."""

import secrets
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from typing import Any

from stagewise_router.api.errors import ApiError
from stagewise_router.api.schemas import GenerationBody
from stagewise_router.request import FinishReason, Request, Sampling
from stagewise_router.router import Serving
from stagewise_router.streams import TokenStream
from stagewise_router.text import Detokenizer, StopStrings
from stagewise_router.wire import Token

_GREEDY_BELOW = 1e-5  # Dividing by less overflows, and could not change the draw.


@dataclass(frozen=True)
class Piece:
    text: str
    tokens: list[Token]
    offsets: list[int]  # Where each token's text starts in the whole output.
    finish_reason: FinishReason | None

    @staticmethod
    def join(pieces: Sequence["Piece"]) -> "Piece":
        return Piece(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [offset for piece in pieces for offset in piece.offsets],
            pieces[-1].finish_reason,
        )


def check_text(characters: int, serving: Serving) -> None:
    limit = serving.engine.pipeline.max_model_len
    if serving.tokenizer.fewest_tokens(characters) > 4 * limit:  # Nearer the limit, the exact count is worth having.
        message = f"The prompt has {characters} characters, but prompt and output together may have {limit} tokens."
        raise ApiError(f"{message} Shorten it.", param="prompt", code="context_length_exceeded")


def _check_prompt(prompt: Sequence[int], max_tokens: int | None, serving: Serving) -> None:
    limit, vocab = serving.engine.pipeline.max_model_len, serving.engine.pipeline.plan.model.vocab_size
    if not prompt:
        raise ApiError("The prompt is empty. It needs at least one token.", param="prompt")
    if len(prompt) >= limit:
        message = f"The prompt has {len(prompt)} tokens, but prompt and output together may have {limit}. Shorten it."
        raise ApiError(message, param="prompt", code="context_length_exceeded")
    if max_tokens and len(prompt) + max_tokens > limit:
        message = (
            f"The prompt has {len(prompt)} tokens and {max_tokens} more are asked for, but the limit is {limit}. "
            f"Shorten the prompt, or ask for {limit - len(prompt)} tokens at most."
        )
        raise ApiError(message, param="max_tokens", code="context_length_exceeded")
    for token in min(prompt), max(prompt):
        if not 0 <= token < vocab:
            raise ApiError(
                f"Token id {token} is outside the vocabulary: ids run from 0 to {vocab - 1}.", param="prompt"
            )


class Generation:
    def __init__(
        self,
        serving: Serving,
        body: GenerationBody,
        prompt: Sequence[int],
        max_tokens: int | None,
        top_logprobs: int,
        continues_prompt: bool,
    ) -> None:
        _check_prompt(prompt, max_tokens, serving)
        pipeline = serving.engine.pipeline
        sampling = Sampling(
            max_tokens=max_tokens or pipeline.max_model_len - len(prompt),
            seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
            temperature=body.temperature if body.temperature >= _GREEDY_BELOW else 0.0,
            top_p=body.top_p,
            top_k=min(max(body.top_k, 0), pipeline.plan.model.vocab_size),
            top_logprobs=top_logprobs,
            stop_token_ids=frozenset() if body.ignore_eos else serving.tokenizer.eos_ids,
        )
        self.engine = serving.engine
        self.request = Request(prompt, sampling, body.cache_salt)
        self._detokenizer = Detokenizer(serving.tokenizer.decode, prompt if continues_prompt else ())
        self._stops = StopStrings([stop for stop in body.stop if stop])
        self._generated = self._characters = 0

    async def pieces(self, stream: TokenStream) -> AsyncIterator[Piece]:
        """One piece for each batch of tokens, and an empty one for each lull. A slow client gets fewer, longer ones."""
        reason = None
        while not reason:
            text, tokens, offsets = "", [], []
            for token in await stream.take():
                tokens.append(token)
                offsets.append(self._characters)
                text += self._text(token)
                if reason := "stop" if self._stops.stopped else token.finish_reason:
                    self.request.finish_reason = reason
                    break
            self._generated += len(tokens)
            yield Piece(text, tokens, offsets, reason)

    def usage(self) -> dict[str, Any]:
        return {
            "prompt_tokens": self.request.prompt_tokens,
            "completion_tokens": self._generated,
            "total_tokens": self.request.prompt_tokens + self._generated,
            "prompt_tokens_details": {"cached_tokens": self.request.cached_tokens or 0},
        }

    def _text(self, token: Token) -> str:
        text = "" if token.finish_reason == "stop" else self._detokenizer.push(token.id)
        if token.finish_reason:
            text += self._detokenizer.flush()
        self._characters += len(text)
        return self._stops.push(text, final=bool(token.finish_reason))
