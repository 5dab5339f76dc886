"""The settings that say how a request's tokens are sampled."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class SamplingParams:
    """A request's sampling options, after checks and defaults. docs/api.md explains each."""

    max_tokens: int
    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    top_logprobs: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    prompt_logprobs: int | None = None  # If the prompt is to be scored, how many alternatives each token gets.
    min_tokens: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # From `bad_words`: the tokens that may not follow each of these runs of generated tokens.
    bad_endings: Mapping[tuple[int, ...], frozenset[int]] = field(default_factory=dict)
    priority: int = 0  # A request with a lower one is served first.

    @property
    def adjusts_logits(self) -> bool:
        """Whether the logits must be changed before each token is sampled."""
        if self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1:
            return True
        return bool(self.min_tokens or self.min_p or self.logit_bias or self.bad_endings)
