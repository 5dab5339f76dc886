"""Turns penalties, biases, bad words and `min_tokens` into the last stage's changes to a request's logits."""

import copy
from array import array
from collections.abc import Sequence

import numpy as np

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.requests.sampling_params import SamplingParams

# The bias on the end of a bad word, and on stop tokens until `min_tokens` is reached. It is finite, so that a grammar
# which allows nothing but such a token still gets it.
_BANNED = -1e20


class _TokenSet:
    """A set of token ids, kept in both forms that a step can carry: as a list, and as a bit for each token."""

    def __init__(self, tokens: Sequence[int]) -> None:
        """Start with a prompt's tokens. A loop over them would hold up the ring, so this uses numpy."""
        is_member = np.bincount(np.asarray(tokens, np.int32)).astype(np.bool_)
        self.ids = array("i", np.flatnonzero(is_member).astype(np.int32).tobytes())
        self.bits = bytearray(np.packbits(is_member, bitorder="little").tobytes())

    def add(self, token: int) -> None:
        index, bit = divmod(token, 8)
        if index >= len(self.bits):
            self.bits.extend(bytes(index + 1 - len(self.bits)))
        if not self.bits[index] & (1 << bit):
            self.bits[index] |= 1 << bit
            self.ids.append(token)

    def copy(self) -> "_TokenSet":
        twin = copy.copy(self)
        twin.ids, twin.bits = self.ids[:], self.bits[:]
        return twin


class _Biases:
    """What is added to the logits of some tokens, kept as the two arrays that a step carries."""

    def __init__(self) -> None:
        self.ids = array("i")
        self.values = array("f")
        self._index_of: dict[int, int] = {}

    def set(self, token: int, bias: float) -> None:
        index = self._index_of.setdefault(token, len(self.ids))
        if index == len(self.ids):
            self.ids.append(token)
            self.values.append(bias)
        else:
            self.values[index] = bias

    def copy(self) -> "_Biases":
        twin = copy.copy(self)
        twin.ids, twin.values, twin._index_of = self.ids[:], self.values[:], self._index_of.copy()
        return twin


class AdjustmentBuilder:
    """Builds the adjustment for each next token. It counts tokens as they come, so no step goes through them all."""

    def __init__(self, sampling: SamplingParams, prompt_tokens: int) -> None:
        self._sampling = sampling
        self._prompt_tokens = prompt_tokens
        self._generated = 0  # How many generated tokens have been counted.
        self._repeated: _TokenSet | None = None  # Every token of the prompt and the output, if there is a penalty.
        self._occurrences: dict[int, int] = {}  # How often each token occurs in the output.
        self._biases = _Biases()
        self._stop_is_banned = sampling.min_tokens > 0
        self._longest_bad_start = max(map(len, sampling.bad_endings), default=0)
        self._latest: tuple[int, ...] = ()  # The last generated tokens, as many as the longest start of a bad word.
        self._ends_bad_word = frozenset[int]()  # The tokens that would complete a bad word after those.
        self._has_begun = False

    def build(self, tokens: Sequence[int], guesses: Sequence[int], repeated_bits: bool) -> list[pb.Adjustment]:
        """Return the adjustment that follows `tokens`, which are all of the request's, and one after each guess.

        With `repeated_bits`, the repeated tokens go in whichever of their two forms is shorter.
        """
        if not self._has_begun:
            self._begin(tokens)
        for token in tokens[self._prompt_tokens + self._generated :]:
            self._count(token)
        adjustments = [self._adjustment(repeated_bits)]
        if guesses:
            ahead = self._copy()  # A guess may be wrong, so only a copy counts it.
            for token in guesses:
                ahead._count(token)
                adjustments.append(ahead._adjustment(repeated_bits))
        return adjustments

    def _copy(self) -> "AdjustmentBuilder":
        twin = copy.copy(self)
        twin._repeated = self._repeated.copy() if self._repeated else None
        twin._occurrences = self._occurrences.copy()
        twin._biases = self._biases.copy()
        return twin

    def _adjustment(self, repeated_bits: bool) -> pb.Adjustment:
        sampling = self._sampling
        adjustment = pb.Adjustment(
            biased_ids=self._biases.ids.tobytes(),
            biases=self._biases.values.tobytes(),
            repetition_penalty=sampling.repetition_penalty,
            min_p=sampling.min_p,
        )
        if repeated := self._repeated:
            if repeated_bits and len(repeated.bits) < len(repeated.ids) * repeated.ids.itemsize:
                adjustment.repeated_bits = bytes(repeated.bits)
            else:
                adjustment.repeated_ids = repeated.ids.tobytes()
        return adjustment

    def _begin(self, tokens: Sequence[int]) -> None:
        """Take in the prompt and the fixed biases. This waits for the first step, since a request may never get one."""
        sampling = self._sampling
        if sampling.repetition_penalty != 1:
            self._repeated = _TokenSet(tokens)
        for token in sampling.logit_bias:
            self._update_bias(token)
        if self._stop_is_banned:
            for token in sampling.stop_token_ids:
                self._update_bias(token)
        self._ban_bad_endings()
        self._has_begun = True

    def _count(self, token: int) -> None:
        if self._repeated:
            self._repeated.add(token)
        if self._sampling.presence_penalty or self._sampling.frequency_penalty:
            self._occurrences[token] = self._occurrences.get(token, 0) + 1
            self._update_bias(token)
        if self._longest_bad_start:
            self._latest = (*self._latest, token)[-self._longest_bad_start :]
            self._ban_bad_endings()
        self._generated += 1
        if self._stop_is_banned and self._generated >= self._sampling.min_tokens:
            self._stop_is_banned = False
            for stop_token in self._sampling.stop_token_ids:
                self._update_bias(stop_token)

    def _ban_bad_endings(self) -> None:
        """Ban the tokens that would now complete a bad word, and allow again those that no longer would."""
        tails = (self._latest[start:] for start in range(len(self._latest) + 1))
        banned = frozenset[int]().union(*(self._sampling.bad_endings.get(tail, ()) for tail in tails))
        changed = banned ^ self._ends_bad_word
        self._ends_bad_word = banned
        for token in changed:
            self._update_bias(token)

    def _update_bias(self, token: int) -> None:
        sampling = self._sampling
        bias = sampling.logit_bias.get(token, 0.0)
        if occurrences := self._occurrences.get(token):
            bias -= sampling.presence_penalty + sampling.frequency_penalty * occurrences
        is_early_stop = self._stop_is_banned and token in sampling.stop_token_ids
        if is_early_stop or token in self._ends_bad_word:
            bias = _BANNED
        self._biases.set(token, bias)
