"""What to send, and when."""

import itertools
import random
from dataclasses import dataclass
from typing import Final

# Each is one token, after a space, in the usual vocabularies.
_WORDS = """time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work night point home water room mother area money story fact
month lot right study book eye job word business issue side kind head house service friend father power hour game line
end member law car city name team minute idea body back parent face level office door health person art war history
party result change morning reason girl moment air teacher force food table river paper music light road tree field"""
# Valid in every real vocabulary, and clear of the special tokens at either end.
_TOKEN_IDS = range(1000, 30000)

Prompt = list[int] | str


@dataclass(frozen=True)
class Workload:
    requests: int  # Or conversations.
    concurrency: int
    input_tokens: int
    output_tokens: int
    rate: float | None = None  # Arrivals a second. Without one, each starts when another ends.
    prefix_tokens: int = 0  # In front of every prompt, and the same for all.
    turns: int | None = None  # With these, it uses the chat route.

    def arrivals(self, generator: random.Random) -> list[float]:
        gaps = (generator.expovariate(self.rate) if self.rate else 0.0 for _ in range(self.requests - 1))
        return list(itertools.accumulate(gaps, initial=0.0))


WORKLOADS: Final = {
    "single": Workload(3, 1, 128, 128),
    "batch": Workload(16, 16, 128, 64),
    "prefill": Workload(3, 1, 1024, 1),
    "poisson": Workload(32, 1024, 128, 64, rate=1),
    "shared-prefix": Workload(32, 8, 32, 32, prefix_tokens=1024),
    "chat": Workload(8, 8, 64, 32, turns=4),
}


def words(generator: random.Random, count: int) -> str:
    return "".join(f" {word}" for word in generator.choices(_WORDS.split(), k=count))


def token_ids(generator: random.Random, count: int) -> list[int]:
    return generator.choices(_TOKEN_IDS, k=count)
