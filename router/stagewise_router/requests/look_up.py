"""Guesses a request's next tokens by prompt look-up, for speculative decoding.

The text so far is searched for an earlier use of its own last few tokens, and what followed them there is the draft.
"""

from array import array

from stagewise_router.requests.drafter import Guess

_SUFFIX_LENGTHS = 2, 3, 6  # How many last tokens to search for. The longest suffix that is found wins.
_DECAY = 0.95  # Each guess multiplies the weight of all earlier ones by this, so accuracy follows the last 20 or so.
_ASSUMED_MISSES = 0.75  # Added to the misses, so that one lucky hit does not count as perfect accuracy.
_LEAST_ACCURACY = 0.2  # Up to this, a draft could hardly pay for itself, and none is made.
_SEARCH_INTERVAL = 3  # While no drafts are made, only one token in this many starts a search, to save time.


class LookUp:
    """Drafts for one request. It scores a guess at every token, sent or not, so it learns at no cost to the ring."""

    def __init__(self) -> None:
        self._source = 0  # The position of the earlier token that is the guess at the next one, or 0 for no guess.
        self._scored = 0  # How many leading tokens have been compared with their guesses.
        self._hits = 0.0
        self._misses = 0.0

    @property
    def accuracy(self) -> float:
        """The share of recent guesses that were right."""
        return self._hits / (self._hits + self._misses + _ASSUMED_MISSES)

    def guess(self, tokens: "array[int]", count: int) -> list[Guess]:
        """Return guesses at the `count` tokens after `tokens`, or none if there are no good ones."""
        self._score_guesses(tokens)
        is_accurate = self.accuracy > _LEAST_ACCURACY
        if not self._source and (is_accurate or len(tokens) % _SEARCH_INTERVAL == 0):
            self._source = _look_up(tokens)
        if not (self._source and is_accurate):
            return []
        draft = tokens[self._source : self._source + count]
        if len(draft) < count:  # The source is close to the end of the text, which is therefore repeating itself.
            draft = (draft * count)[:count]
        accuracy = self.accuracy
        return [Guess(token, accuracy) for token in draft]

    def _score_guesses(self, tokens: "array[int]") -> None:
        """Compare the new tokens with the guesses at them, up to the first miss."""
        while self._source and self._scored < len(tokens):
            self._hits *= _DECAY
            self._misses *= _DECAY
            if tokens[self._source] == tokens[self._scored]:
                self._hits += 1
                self._source += 1
            else:
                self._misses += 1
                self._source = 0
            self._scored += 1
        self._scored = len(tokens)


def _look_up(tokens: "array[int]") -> int:
    """Return the position after the latest earlier use of the longest suffix, or 0 if no suffix was used before.

    It searches the tokens' bytes, because `bytes.rfind` runs in C.
    """
    text, token_bytes = tokens.tobytes(), tokens.itemsize
    search_end = len(text) - token_bytes  # A suffix must not find itself.
    position = 0
    for length in _SUFFIX_LENGTHS:
        suffix = text[-length * token_bytes :]
        found = text.rfind(suffix, 0, search_end)
        while found > 0 and found % token_bytes:  # These bytes begin in the middle of a token, so look further back.
            found = text.rfind(suffix, 0, found + len(suffix) - 1)
        if found < 0:
            break
        search_end = found + len(suffix)  # A longer suffix can only end where this one does, or earlier.
        position = search_end // token_bytes
    return position
