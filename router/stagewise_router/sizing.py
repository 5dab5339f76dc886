"""How many pages each cache group gets. Pure arithmetic.

One number, the cache's size in tokens, sets every pool. It is then raised until some device is full.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise_proto.errors import StagewiseError, gib
from stagewise_proto.groups import is_recurrent
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.groups import peak_pages
from stagewise_router.scheduler import SchedulerLimits

_HOST_CACHE_SHARE = 0.25  # The host's memory is everyone's, so by default the cache takes only this of what is left.
_FEWEST_STATES = 4  # A request's own, the snapshot that it resumes from, and the two that it may take.
_SPARE = 2  # Bounded groups get this many times what running requests can hold. The rest keeps prefixes.


@dataclass(frozen=True)
class Sizing:
    model: pb.ModelDescription
    split: Sequence[range]
    limits: SchedulerLimits
    page_size: int

    def pools(self, tokens: int) -> list[int]:
        """The pages of each group in a cache of this many tokens."""
        pages, limits = -(-tokens // self.page_size), self.limits
        token_bytes = sum(layer.cache_bytes_per_token for layer in self.model.layers)
        pools = []
        for rule in self.model.groups:
            if is_recurrent(rule):  # States get as much memory as pages do.
                states = tokens * token_bytes // sum(layer.state_bytes for layer in self.model.layers)
                pools.append(max(_FEWEST_STATES, min(states, _SPARE * limits.sequences)))
            elif rule.span:
                decoding = limits.sequences * peak_pages(rule, self.page_size, 1)
                prefilling = peak_pages(rule, self.page_size, limits.tokens_in_flight)
                pools.append(min(pages, _SPARE * (decoding + prefilling)))
            else:
                pools.append(pages)
        return pools

    def _bytes(self, ranks: Sequence[int], tokens: int) -> int:
        pools, layers = self.pools(tokens), (self.model.layers[i] for rank in ranks for i in self.split[rank])
        return sum(
            pools[each.group] * (each.cache_bytes_per_token * self.page_size + each.state_bytes) for each in layers
        )

    def fit(
        self, devices: Sequence[pb.Device], used_bytes: Sequence[int], gpu_share: float, least: int, most: int
    ) -> int:
        """The largest cache, in tokens, that fits beside each stage's `used_bytes`. Raises if `least` does not."""
        for identity in dict.fromkeys(device.id for device in devices):
            ranks = [rank for rank, device in enumerate(devices) if device.id == identity]
            device = devices[ranks[0]]
            usable = min(devices[rank].free_bytes for rank in ranks) + sum(devices[rank].held_bytes for rank in ranks)
            if device.accelerator:
                usable = min(usable, int(device.total_bytes * gpu_share))
            used, needed = sum(used_bytes[rank] for rank in ranks), self._bytes(ranks, least)
            if used + needed > usable:
                who = f"stage {ranks[0]}" if len(ranks) == 1 else f"stages {', '.join(map(str, ranks))}"
                raise StagewiseError(
                    f"The model does not fit: {device.name} of {who} has {gib(usable)} usable, but needs {gib(used)} "
                    f"for the layers and {gib(needed)} to cache {least} tokens. "
                    "Add hosts, change --split, or lower --max-model-len or --kv-cache-tokens."
                )
            budget = (usable - used) * (1 if device.accelerator else _HOST_CACHE_SHARE)
            most = self._largest(ranks, max(budget, needed), most)
        return max(least, most)

    def _largest(self, ranks: Sequence[int], budget: float, most: int) -> int:
        return bisect.bisect_right(range(most + 1), budget, key=lambda tokens: self._bytes(ranks, tokens)) - 1
