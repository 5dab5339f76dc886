"""Compiles grammars with llguidance, into matchers that say which tokens may come next."""

import copy
import re
from collections.abc import Collection, Iterable

import llguidance
import numpy as np

from stagewise_router.requests.drafter import Guess
from stagewise_router.text.grammar_error import GrammarError
from stagewise_router.text.grammar_trial import MAX_COMPILE_SECONDS, TrialCompiler
from stagewise_router.text.lark_builder import LarkBuilder
from stagewise_router.text.tokenizer import Tokenizer

_MAX_ERROR_CHARACTERS = 300  # llguidance's errors can quote the grammar at any length.
_SCHEMA_ERROR = "failed to compile JSON schema: "
_MOST_FORCED_TOKENS = 16  # Forced text allows one token for each of its prefixes. Checking more would seldom pay.
_CHANCE_OF_THE_LONGEST = 0.85  # That the model spells forced text with the longest token, rather than a shorter one.


class GrammarMatcher:
    """Follows one reply through its grammar. `mask` has a bit set for each token that may come next.

    It sees only committed tokens, and guesses go to a copy. So preemption and recovery cannot put it out of step.
    """

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: llguidance.LLTokenizer) -> None:
        self._matcher = matcher
        self._vocabulary = vocabulary
        self.mask = matcher.compute_bitmask()

    @property
    def error(self) -> str:
        """Why the matcher cannot go on, or an empty string if it can."""
        report = self._matcher.get_error().strip()
        first_line, _, _ = report.partition("\n")
        if first_line == "NoExtensionBias":
            return "no text matches it"
        # Drop the line and column. They refer to our Lark source, which the client never sees.
        error = re.sub(r"^at \d+\(\d+\): ", "", first_line)
        if error.endswith("regex parse error:") and (cause := re.search("^error:(.*)", report, re.MULTILINE)):
            error += cause[1]
        if error.startswith(_SCHEMA_ERROR) and re.search("regex parse error|in regex /", error):
            error = f'the schema\'s keyword "pattern" has a fault: {error.removeprefix(_SCHEMA_ERROR)}'
        return error[:_MAX_ERROR_CHARACTERS]

    def accept(self, token: int) -> None:
        """Advance past a sampled token, and compute the mask for the next one."""
        self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()

    def accept_all(self, tokens: Iterable[int]) -> None:
        """Advance past the tokens that another router has generated. Only the last needs a mask."""
        for token in tokens:
            self._matcher.consume_token(token)
        self.mask = self._matcher.compute_bitmask()

    def forced(self) -> Guess | None:
        """Return the longest token that may come next, if all others that may are prefixes of it."""
        if not 0 < int.from_bytes(self.mask).bit_count() <= _MOST_FORCED_TOKENS:
            return None
        allowed = np.unpackbits(np.frombuffer(self.mask, np.uint8), bitorder="little").nonzero()[0].tolist()
        texts = {token: self._vocabulary.decode_bytes([token]) for token in allowed}
        longest = max(texts, key=lambda token: len(texts[token]))
        if not all(map(texts[longest].startswith, texts.values())):
            return None
        return Guess(longest, 1.0 if len(texts) == 1 else _CHANCE_OF_THE_LONGEST)

    def copy(self) -> "GrammarMatcher":
        """Return an independent matcher in the same state, without compiling the grammar again."""
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin


class GrammarCompiler:
    """Compiles grammars for one model's vocabulary."""

    def __init__(self, tokenizer: Tokenizer, eos_ids: Collection[int]) -> None:
        self._trial = TrialCompiler()
        self._special_tokens: dict[str, int] = {}
        self._tokenizer_error = ""  # If llguidance refuses the tokenizer, only requests with a grammar fail.
        try:
            self._vocabulary = llguidance.LLTokenizer(tokenizer.as_json(), eos_token=sorted(eos_ids) or None)
            self._special_tokens = {
                text: token for text, token in tokenizer.added.items() if self._vocabulary.is_special_token(token)
            }
        except ValueError as error:
            self._tokenizer_error = f"This model's tokenizer cannot be used for structured output ({error})."

    def new_builder(self) -> LarkBuilder:
        """Return an empty grammar that knows the model's special tokens."""
        return LarkBuilder(self._special_tokens)

    def compile(self, source: str) -> GrammarMatcher:
        """Return a matcher for a grammar in Lark. This may take a second, and releases the GIL meanwhile."""
        if self._tokenizer_error:
            raise GrammarError(self._tokenizer_error)
        if not self._trial.survives(source):
            raise GrammarError(
                f"The output format nests too deeply, or takes over {MAX_COMPILE_SECONDS} s to compile. Simplify it."
            )
        limits = llguidance.LLParserLimits(verbose_errors=False)
        compiled = llguidance.LLMatcher(self._vocabulary, source, log_level=0, limits=limits)
        matcher = GrammarMatcher(compiled, self._vocabulary)
        if matcher.error:
            raise GrammarError(f"The output format cannot be enforced: {matcher.error}. Correct or simplify it.")
        return matcher
