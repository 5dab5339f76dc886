"""Refuses a text that is too long before it is tokenized whole, which takes about 100 bytes for each byte of text."""

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.prompt_checks import context_exceeded
from stagewise_router.text.tokenizer import Tokenizer

_SLICE_CHARACTERS = 1 << 15
# Prose and code have 3 to 6 bytes to a token. Only runs of white space and the like have more than this.
_MAX_BYTES_PER_TOKEN = 16
_BYTES_ALWAYS_ALLOWED = 2 << 20
# Each cut between two slices can add a few tokens, so a count refuses a text only if it is well past the limit.
_MARGIN_FACTOR = 1.25
_MARGIN_TOKENS = 1024
# Counting stops once the text cannot have more than this many times the limit. So most prompts are tokenized only once.
_AFFORDABLE_FACTOR = 3
_TOKENS_ALWAYS_MEASURED = 1 << 18


class TokenBudget:
    """The most tokens that one text may have.

    That is the model's context length. But a text that is only to be measured or cut `may_overflow` the context.
    """

    def __init__(self, tokenizer: Tokenizer, max_model_len: int, may_overflow: bool = False) -> None:
        self._tokenizer = tokenizer
        self._max_model_len = max_model_len
        self._limit = max(max_model_len, _TOKENS_ALWAYS_MEASURED) if may_overflow else max_model_len
        # A higher limit allows no more bytes, because the bytes decide how much memory tokenizing takes.
        self._max_bytes = max(_BYTES_ALWAYS_ALLOWED, _MAX_BYTES_PER_TOKEN * max_model_len)

    def check(self, text: str) -> None:
        """Refuse a text that is far over the limit. One that passes is safe to tokenize, and may still be too long.

        The text is tokenized in slices, only to count. Their ids are not used, since they can differ at each cut.
        """
        uncounted_bytes = len(text[: self._max_bytes + 1].encode())  # A longer text is refused, so it is not copied.
        if uncounted_bytes > self._max_bytes:
            raise self._refusal(f"The prompt is over the limit of {self._max_bytes} bytes.")
        tokens = 0
        for start in range(0, len(text), _SLICE_CHARACTERS):
            most_tokens = tokens + uncounted_bytes  # Every token has at least one byte.
            if most_tokens <= _AFFORDABLE_FACTOR * self._limit + _SLICE_CHARACTERS:
                return
            piece = text[start : start + _SLICE_CHARACTERS]
            tokens += len(self._tokenizer.encode(piece, add_special_tokens=False))
            uncounted_bytes -= len(piece.encode())
            if tokens > _MARGIN_FACTOR * self._limit + _MARGIN_TOKENS:
                raise self._refusal(f"The prompt's {len(text)} characters make over {self._limit} tokens.")

    def _refusal(self, problem: str) -> ApiError:
        return context_exceeded(self._max_model_len, f"{problem} Shorten it.")
