"""One stream's guesses, and what the drafter needs to add to them."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.step.packed_arrays import Ints


class Sampler(NamedTuple):
    """How a stream's tokens are sampled. With the same settings and noise, the drafter picks the same more often."""

    temperature: float
    top_p: float
    top_k: int
    seed: int


@dataclass
class Chain:
    """The guesses that follow a stream's newest certain token."""

    request: pb.GuessRequest
    sampler: Sampler
    pages: Ints  # All of the sequence's in the full group, with those that the drafter may write.
    end: int  # The drafter writes no position from this one on.
    step: int  # The number of the stream's latest step on this stage.
    token: int  # The newest certain token.
    position: int  # That token's.
    guesses: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)

    cached: int = 0  # With a draft model, how many leading positions its cache has, guesses included.
    hidden: Tensor | None = None  # With a prediction layer, the state from which the latest or first guess comes.

    @property
    def last_position(self) -> int:
        """The position of its last token, whether that is a guess or the certain one."""
        return self.position + len(self.guesses)

    def wants_more(self, limit: pb.GuessLimit) -> bool:
        """Say whether it should get another guess, under one of its request's two limits."""
        if len(self.guesses) >= limit.length or self.last_position >= self.end:
            return False
        base, slope = self.request.base_chance, self.request.chance_per_probability
        return math.prod(min(1.0, base + slope * each) for each in self.probabilities) > limit.chance

    def message(self) -> pb.GuessChain:
        """Return the guesses as the router gets them."""
        return pb.GuessChain(
            stream=self.request.stream,
            position=self.position + 1,
            token_ids=np.array(self.guesses, np.int32).tobytes(),
            probabilities=np.array(self.probabilities, np.float32).tobytes(),
        )
