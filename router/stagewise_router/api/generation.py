"""Runs one API request as one scheduler request for each of its choices."""

import functools
import hashlib
import secrets
from collections.abc import AsyncIterator, Sequence
from typing import Any

from stagewise_router.api.choice import Choice, Piece
from stagewise_router.api.prompt_checks import packed_prompt
from stagewise_router.api.prompts import Prepared
from stagewise_router.api.sampling_options import sampling_params
from stagewise_router.api.schemas import ChatBody, CompletionBody
from stagewise_router.engine.streams import TokenSource
from stagewise_router.engine.wire import Token
from stagewise_router.keys.caller import Caller
from stagewise_router.requests.request import Request
from stagewise_router.router import Serving
from stagewise_router.text.detokenizer import Detokenizer
from stagewise_router.text.model_text import ModelText
from stagewise_router.text.stop_strings import StopStrings

# The seeds of a prompt's choices lie this far apart. With a stride of 1, the second choice of seed 5 would repeat the
# first choice of seed 6.
_SEED_STRIDE = 0xD1B54A32D192ED03


class Generation:
    """The choices of one API request: `n` for its first prompt, then `n` for the next, and so on.

    Making one takes time in proportion to the prompts, so do that on a thread. It keeps no hold on the body.
    """

    def __init__(
        self,
        serving: Serving,
        body: ChatBody | CompletionBody,
        prepared: Prepared,
        share_prefixes: bool,
        caller: Caller,
    ) -> None:
        self.engine = serving.engine
        self.text = serving.text
        self.caller = caller
        self.choices: list[Choice] = []
        self._choices_per_prompt = body.n
        self._grammar = prepared.grammar
        vocab_size = self.engine.pipeline.plan.model.vocab_size
        sampling = sampling_params(body, self.text, vocab_size, has_grammar=prepared.grammar is not None)
        # A random salt keeps this request's pages from matching those of any other.
        cache_salt = _digest(caller.cache_salt(body.cache_salt)) if share_prefixes else secrets.token_hex(8)
        stops = [stop for stop in body.stop if stop]
        for prompt in prepared.prompts:
            first = Request(packed_prompt(prompt, vocab_size), sampling, cache_salt, images=prepared.images)
            self.engine.scheduler.cache.hasher.hash_prompt(first)
            for number in range(body.n):
                choice = Choice(
                    index=len(self.choices),
                    request=first.sibling((sampling.seed + number * _SEED_STRIDE) % 2**64) if number else first,
                    detokenizer=_new_detokenizer(body, self.text, prompt),
                    stop_strings=StopStrings(stops, body.include_stop_str_in_output),
                    parser=prepared.new_parser() if prepared.new_parser else None,
                    wants_tokens=body.output_limit != 0,
                    stops_after_call=isinstance(body, ChatBody) and not body.parallel_tool_calls,
                )
                self.choices.append(choice)

    async def compile_grammar(self) -> None:
        """Compile the request's grammar, if it has one, and give each choice a matcher. Do it before they run."""
        if source := self._grammar:
            await self.text.threads.compile(functools.partial(self._give_matchers, source))

    def _give_matchers(self, source: str) -> None:
        matcher = self.text.grammars.compile(source)
        matchers = [matcher, *(matcher.copy() for _ in self.choices[1:])]
        for choice, own_matcher in zip(self.choices, matchers, strict=True):
            request = choice.request
            request.grammar = own_matcher
            if len(request.tokens) > request.prompt_tokens and not request.finish_reason:  # It has been resumed.
                own_matcher.accept_all(request.tokens[request.prompt_tokens :])

    @property
    def scores_prompts(self) -> bool:
        """Whether the reply has logprobs for its prompts."""
        return self.choices[0].request.sampling.prompt_logprobs is not None

    def score_prompts_again(self) -> None:
        """Have each choice that is yet to begin score its own prompt. The one that did so may have finished."""
        alternatives = self.choices[0].request.sampling.prompt_logprobs
        for choice in self.choices:
            if alternatives is not None and len(choice.request.tokens) == choice.request.prompt_tokens:
                choice.request.score_prompt(alternatives)

    def awaits_scores(self, choice: Choice) -> bool:
        """Say whether the choice's prompt is still being scored. Its first choice does that for all of them."""
        scorer = self.choices[choice.index - choice.index % self._choices_per_prompt]
        return scorer.request.sampling.prompt_logprobs is not None and not (scorer.generated or scorer.finished)

    async def pieces(self, stream: TokenSource) -> AsyncIterator[list[tuple[Choice, Piece]]]:
        """Yield the choices' new pieces whenever tokens arrive, until every choice has finished.

        A slow reader gets fewer and longer pieces. An empty list means that no token has come for a while.
        """
        choice_of = {choice.request: choice for choice in self.choices}
        unfinished = len(self.choices)
        while unfinished:
            new_tokens: dict[Request, list[Token]] = {}
            for request, token in await stream.take():
                if not choice_of[request].finished:  # More tokens can arrive after a stop string.
                    new_tokens.setdefault(request, []).append(token)
            pieces = []
            for request, tokens in new_tokens.items():
                choice = choice_of[request]
                piece = choice.push(tokens)
                pieces.append((choice, piece))
                if choice.finished:
                    unfinished -= 1
                    self.engine.finish(request, "length" if piece.finish_reason == "length" else "stop")
            yield pieces

    def usage(self) -> dict[str, Any]:
        """Return the token counts so far, as OpenAI's `usage`. A prompt counts once, however many choices it has."""
        one_per_prompt = [choice.request for choice in self.choices[:: self._choices_per_prompt]]
        prompt_tokens = sum(request.prompt_tokens for request in one_per_prompt)
        completion_tokens = sum(choice.generated for choice in self.choices)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(request.cached_tokens or 0 for request in one_per_prompt)},
        }


def _digest(cache_salt: str) -> str:
    """Return a short stand-in for a salt, which may have any length and is hashed again for each prompt."""
    return hashlib.sha256(cache_salt.encode()).hexdigest()


def _new_detokenizer(body: ChatBody | CompletionBody, text: ModelText, prompt: Sequence[int]) -> Detokenizer:
    """Return the detokenizer for one choice. It has the prompt as context only if the reply continues that text."""
    kept = text.marker_ids if isinstance(body, ChatBody) else ()
    decode = functools.partial(text.tokenizer.decode, skip_special_tokens=body.skip_special_tokens, keep=kept)
    starts_new_message = isinstance(body, ChatBody) and not body.continue_final_message
    return Detokenizer(decode, () if starts_new_message else prompt)
