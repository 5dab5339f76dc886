"""How completions and chat completions spell their choices."""

from abc import ABC, abstractmethod
from typing import Any

from stagewise_router.api.generation import Piece
from stagewise_router.tokenizer import Tokenizer

Json = dict[str, Any]
_UNLIKELIEST = -9999.0  # JSON has no infinity.


class Format(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, tokenizer: Tokenizer, logprobs: bool, tokens_as_ids: bool) -> None:
        self._tokenizer, self._with_logprobs, self._tokens_as_ids = tokenizer, logprobs, tokens_as_ids

    def choice(self, piece: Piece, streamed: bool, first: bool) -> Json:
        logprobs = self._logprobs(piece) if self._with_logprobs else None
        content = self._content(piece.text, streamed, first)
        return {"index": 0, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _name(self, token_id: int) -> str:
        if self._tokens_as_ids:
            return f"token_id:{token_id}"
        return self._tokenizer.token_bytes(token_id).decode(errors="backslashreplace")

    @abstractmethod
    def _content(self, text: str, streamed: bool, first: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, piece: Piece) -> Json: ...


class CompletionFormat(Format):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def _content(self, text: str, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, piece: Piece) -> Json:
        return {
            "tokens": [self._name(token.id) for token in piece.tokens],
            "token_logprobs": [token.logprob for token in piece.tokens],
            "top_logprobs": [
                {
                    self._name(i): max(logprob, _UNLIKELIEST)
                    for i, logprob in (*token.alternatives, (token.id, token.logprob))
                }
                for token in piece.tokens
            ],
            "text_offset": piece.offsets,
        }


class ChatFormat(Format):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def _content(self, text: str, streamed: bool, first: bool) -> Json:
        message = {"role": "assistant", "content": text} if first else {"content": text}
        return {"delta" if streamed else "message": message}

    def _logprobs(self, piece: Piece) -> Json:
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*each) for each in token.alternatives]}
            for token in piece.tokens
        ]
        return {"content": content}

    def _entry(self, token_id: int, logprob: float) -> Json:
        spelled = list(self._tokenizer.token_bytes(token_id))
        return {"token": self._name(token_id), "logprob": max(logprob, _UNLIKELIEST), "bytes": spelled}
