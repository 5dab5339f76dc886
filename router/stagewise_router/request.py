"""A request as the scheduler sees it."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    top_logprobs: int = 0
    stop_token_ids: frozenset[int] = frozenset()


class Request:
    def __init__(self, prompt: Iterable[int], sampling: Sampling, cache_salt: str = "") -> None:
        self.tokens = array("i", prompt)  # The prompt, then what was generated. Enough to rebuild everything else.
        self.prompt_tokens = len(self.tokens)
        self.sampling = sampling
        self.cache_salt = cache_salt
        self.cached_tokens: int | None = None  # Of the prompt, at its first admission.
        self.finish_reason: FinishReason | None = None

        # The rest belongs to the scheduler.
        self.arrival = 0
        self.hashes: list[bytes] = []  # One for each full page of tokens.
        self.pages = array("i")
        self.published = 0  # Leading pages already offered to the prefix cache.
        self.scheduled = 0  # Leading tokens that are cached or on their way through the ring.
        self.in_flight = 0  # Steps that hold its pages.
        self.decoding = False
        self.followers: list[Request] = []  # They wait for a page that this one is computing.

    def __lt__(self, other: "Request") -> bool:
        return self.arrival < other.arrival

    def append(self, token: int) -> None:
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - self.prompt_tokens >= self.sampling.max_tokens:
            self.finish_reason = "length"
