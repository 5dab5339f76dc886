"""Puts the choices of completions and chat completions in OpenAI's JSON."""

import itertools
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stagewise_router.api.body import Json
from stagewise_router.api.choice import Choice, Piece
from stagewise_router.api.reply_identity import ReplyIdentity
from stagewise_router.api.schemas import ChatBody, CompletionBody, GenerationBody
from stagewise_router.engine.wire import Token
from stagewise_router.requests.request import Request, ScoredToken
from stagewise_router.text.detokenizer import Detokenizer
from stagewise_router.text.model_text import ModelText

_MIN_LOGPROB = -9999.0  # This stands for minus infinity, which JSON cannot express.
_CHARACTERS_PER_ENTRY = 1024  # This much plain text takes about as long to serialize as one logprob.


class Serializer(ABC):
    """Serializes the choices of one request, as a whole reply or as the chunks of a stream.

    Every array with an entry for each token is a generator, for `json_blocks` to write.
    """

    id_prefix: str  # The start of the reply's `id`.
    whole_object: str  # The `object` of a whole reply.
    chunk_object: str  # The `object` of a chunk.

    def __init__(self, text: ModelText, body: GenerationBody, alternatives: int | None, echo: bool) -> None:
        self.alternatives = alternatives  # How many each token has in `logprobs`, or None if there is no such field.
        self.needs_tokens = alternatives is not None or body.return_token_ids  # Otherwise a piece's text is enough.
        self._echo = echo
        self._returns_ids = body.return_token_ids
        self._text = text
        self._prompt_alternatives = body.prompt_logprobs
        self._tokens_as_ids = body.return_tokens_as_token_ids
        self._started_choices: set[int] = set()

    def entries(self, choice: Choice, piece: Piece) -> int:
        """Estimate the work of serializing a choice's next piece, as a number of logprobs."""
        per_token = 1 + (self.alternatives or 0)
        characters = sum(len(event.text) for event in piece.events)
        entries = len(piece.tokens) * per_token + characters // _CHARACTERS_PER_ENTRY
        if (self._echo or self._returns_ids) and choice.index not in self._started_choices:
            entries += choice.request.prompt_tokens * per_token
        if self._prompt_alternatives is not None:
            entries += choice.request.prompt_tokens * (1 + self._prompt_alternatives)
        return entries

    def serialize(self, choice: Choice, piece: Piece, streamed: bool) -> Json:
        """Return an entry of `choices`. Call it with each of a choice's pieces in order."""
        is_first = choice.index not in self._started_choices
        self._started_choices.add(choice.index)
        entry = {
            "index": choice.index,
            **self._choice_fields(choice, piece, streamed, is_first),
            "finish_reason": self._finish_reason(piece),
        }
        if self._returns_ids:
            entry["token_ids"] = [token.id for token in piece.tokens]
        return entry

    def chunk_fields(self, choice: Choice) -> Json:
        """Return the fields that a choice's next chunk has beside `choices` and `usage`. Call it before `serialize`."""
        return {}

    def top_level_fields(self, choices: Sequence[Choice]) -> Json:
        """Return the fields that a whole reply has beside `choices` and `usage`."""
        return {}

    @abstractmethod
    def _choice_fields(self, choice: Choice, piece: Piece, streamed: bool, is_first: bool) -> Json:
        """Return the fields that hold a piece's text and logprobs. `is_first` marks a choice's first piece."""

    def _finish_reason(self, piece: Piece) -> str | None:
        return piece.finish_reason

    def _prompt_ids(self, choice: Choice) -> Json:
        """Return the field `prompt_token_ids`, or no field if the request did not ask for it."""
        if not self._returns_ids:
            return {}
        return {"prompt_token_ids": choice.request.tokens[: choice.request.prompt_tokens].tolist()}

    def _token_name(self, token_id: int) -> str:
        if self._tokens_as_ids:
            return f"token_id:{token_id}"
        return self._text.token_bytes(token_id).decode(errors="backslashreplace")

    def _prompt_logprobs(self, choice: Choice) -> Json:
        """Return the field `prompt_logprobs` as vLLM writes it, or no field if the request did not ask for it."""
        if self._prompt_alternatives is None:
            return {}
        return {"prompt_logprobs": self._ranked_positions(choice.request)}

    def _ranked_positions(self, request: Request) -> Iterator[Json | None]:
        yield None  # Nothing predicts the first token.
        for score in request.shared.scores:
            entries = {str(score.id): self._ranked_entry(score.id, score.logprob, score.rank)}
            for rank, (token_id, logprob) in enumerate(score.alternatives[: self._prompt_alternatives], 1):
                entries[str(token_id)] = self._ranked_entry(token_id, logprob, rank)
            yield entries

    def _ranked_entry(self, token_id: int, logprob: float, rank: int) -> Json:
        return {"logprob": max(logprob, _MIN_LOGPROB), "rank": rank, "decoded_token": self._token_name(token_id)}


class _PromptText(NamedTuple):
    """A prompt's text and, if the request wants logprobs, where each of its tokens starts."""

    text: str
    offsets: Sequence[int]


class CompletionSerializer(Serializer):
    """Serializes the choices of /v1/completions."""

    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, text: ModelText, body: CompletionBody) -> None:
        super().__init__(text, body, body.logprobs, body.echo)
        self._choices_per_prompt = body.n
        # The prompts that are to be echoed just as they were given, by their index.
        echoes_whole = body.echo and body.truncate_prompt_tokens is None
        self._given = {index: each for index, each in enumerate(body.prompt) if echoes_whole and isinstance(each, str)}
        self._echoes: dict[int, _PromptText] = {}  # By the prompt's index.

    def _choice_fields(self, choice: Choice, piece: Piece, streamed: bool, is_first: bool) -> Json:
        text = piece.text()
        echo = self._echo_of(choice) if self._echo else None
        if echo and is_first:
            text = echo.text + text
        logprobs = None if self.alternatives is None else self._logprobs(choice.request, piece, echo, is_first)
        prompt_ids = self._prompt_ids(choice) if is_first else {}
        return {"text": text, "logprobs": logprobs} | self._prompt_logprobs(choice) | prompt_ids

    def _echo_of(self, choice: Choice) -> _PromptText:
        index = choice.index // self._choices_per_prompt
        if index not in self._echoes:
            ids = choice.request.tokens[: choice.request.prompt_tokens]
            self._echoes[index] = self._new_echo(self._given.get(index), ids)
        return self._echoes[index]

    def _new_echo(self, given: str | None, ids: Sequence[int]) -> _PromptText:
        detokenizer = Detokenizer(self._text.tokenizer.decode)
        if self.alternatives is None:
            return _PromptText(detokenizer.decode_rest(ids) if given is None else given, ())
        texts = [detokenizer.push(token) for token in ids]
        offsets = array("q", itertools.accumulate(map(len, texts[:-1]), initial=0))
        return _PromptText("".join(texts) + detokenizer.unsent_text() if given is None else given, offsets)

    def _logprobs(self, request: Request, piece: Piece, echo: _PromptText | None, is_first: bool) -> Json:
        """Return the four arrays of a completion's `logprobs`. In a first piece, they start with any echoed prompt."""
        has_prompt = echo is not None and is_first

        def tokens() -> Iterator[ScoredToken | Token | None]:
            if has_prompt:
                yield None  # Nothing predicts the prompt's first token, so it has a name and no logprobs.
                yield from request.shared.scores
            yield from piece.tokens

        def offsets() -> Iterator[int]:
            if echo and has_prompt:
                yield from echo.offsets
            shift = len(echo.text) if echo else 0
            yield from (shift + offset for offset in piece.offsets)

        return {
            "tokens": (self._token_name(token.id if token else request.tokens[0]) for token in tokens()),
            "token_logprobs": (max(token.logprob, _MIN_LOGPROB) if token else None for token in tokens()),
            "top_logprobs": (self._top_logprobs(token) if token else None for token in tokens()),
            "text_offset": offsets(),
        }

    def _top_logprobs(self, token: ScoredToken | Token) -> dict[str, float]:
        top = *token.alternatives[: self.alternatives], (token.id, token.logprob)
        return {self._token_name(token_id): max(logprob, _MIN_LOGPROB) for token_id, logprob in top}


class ChatSerializer(Serializer):
    """Serializes the choices of /v1/chat/completions."""

    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, text: ModelText, body: ChatBody, identity: ReplyIdentity) -> None:
        super().__init__(text, body, body.top_logprobs if body.logprobs else None, echo=False)
        self._identity = identity
        self._include_reasoning = body.include_reasoning
        self._uses_functions = bool(body.functions)  # If so, a call has OpenAI's older form.
        self._calls_started = Counter[int]()  # By choice, in a stream.

    def top_level_fields(self, choices: Sequence[Choice]) -> Json:
        """Return the prompt's logprobs and ids, which a chat completion has once because its choices share it."""
        return self._prompt_logprobs(choices[0]) | self._prompt_ids(choices[0])

    def chunk_fields(self, choice: Choice) -> Json:
        """Return the prompt's ids for a choice's first chunk."""
        return {} if choice.index in self._started_choices else self._prompt_ids(choice)

    def _finish_reason(self, piece: Piece) -> str | None:
        return "function_call" if self._uses_functions and piece.finish_reason == "tool_calls" else piece.finish_reason

    def _choice_fields(self, choice: Choice, piece: Piece, streamed: bool, is_first: bool) -> Json:
        content = piece.text()
        reasoning = piece.text("reasoning") if self._include_reasoning else ""
        calls = self._call_deltas(choice, piece) if streamed else _complete_calls(piece, self._identity)
        message: Json = {"role": "assistant"} if is_first else {}
        if content or not (calls or reasoning):
            message["content"] = content
        elif not streamed:
            message["content"] = None
        if reasoning:
            message["reasoning"] = reasoning
            message["reasoning_content"] = reasoning  # vLLM's older name, which many clients still read.
        if not streamed:
            message["refusal"] = None
        if calls and self._uses_functions:
            message["function_call"] = calls[-1]["function"]
        elif calls:
            message["tool_calls"] = calls
        logprobs = None
        if self.alternatives is not None:
            logprobs = {"content": (self._logprobs(token) for token in piece.tokens), "refusal": None}
        return {"delta" if streamed else "message": message, "logprobs": logprobs}

    def _call_deltas(self, choice: Choice, piece: Piece) -> list[Json]:
        """Return what a piece adds to each tool call. A stream cannot take back a call that turns out malformed."""
        deltas: list[Json] = []
        for kind, text in piece.events:
            if kind == "call_start":
                deltas.append({"index": self._calls_started[choice.index]} | _new_call(text, self._identity))
                self._calls_started[choice.index] += 1
            elif kind == "arguments":
                if not deltas:  # The call started in an earlier piece.
                    deltas.append({"index": self._calls_started[choice.index] - 1, "function": {"arguments": ""}})
                deltas[-1]["function"]["arguments"] += text
        return deltas

    def _logprobs(self, token: ScoredToken | Token) -> Json:
        alternatives = [self._logprob_entry(token_id, logprob) for token_id, logprob in token.alternatives]
        return self._logprob_entry(token.id, token.logprob) | {"top_logprobs": alternatives}

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        token_bytes = list(self._text.token_bytes(token_id))
        return {"token": self._token_name(token_id), "logprob": max(logprob, _MIN_LOGPROB), "bytes": token_bytes}


def _complete_calls(piece: Piece, identity: ReplyIdentity) -> list[Json]:
    """Return the tool calls of a whole reply, leaving out any that did not reach its end."""
    complete = []
    call: Json = {}
    for kind, text in piece.events:
        if kind == "call_start":
            call = _new_call(text, identity)
        elif kind == "arguments":
            call["function"]["arguments"] += text
        elif kind == "call_end":
            complete.append(call)
    return complete


def _new_call(name: str, identity: ReplyIdentity) -> Json:
    return {"id": identity.new_id("call"), "type": "function", "function": {"name": name, "arguments": ""}}
