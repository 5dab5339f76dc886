"""The plan for a ring: each stage's layers, and the limits on steps and requests. `stagewise plan` makes one too."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from stagewise_proto.errors import StagewiseError
from stagewise_proto.limits import MIN_PAGE_SIZE, working_bytes
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement import cuts, layer_split
from stagewise_router.placement.drafter_memory import PlannedDrafter
from stagewise_router.placement.layer_split import Host, RankShare, Shortfall
from stagewise_router.placement.sizing import MemoryUse, Sizing, usable_bytes
from stagewise_router.placement.tower_memory import PlannedTower
from stagewise_router.scheduling.step import SchedulerLimits
from stagewise_router.settings import RouterSettings

# The defaults of --max-num-batched-tokens. A CPU is fully used by fewer tokens, and more would only delay the streams.
_GPU_STEP_TOKENS = 2048
_CPU_STEP_TOKENS = 512
_SHORTEST_USEFUL_CONTEXT = 256  # Unless flags ask for less, start-up fails rather than serve only shorter requests.
_CONTEXT_SHRINKAGE = 3 / 4  # When no split has room for the longest request, the next try is for this share of it.


def layer_range(layers: range) -> pb.LayerRange:
    return pb.LayerRange(start=layers.start, end=layers.stop)


@dataclass(frozen=True)
class Plan:
    """How a model is to be served from some hosts."""

    spec: pb.ModelSpec
    model: pb.ModelDescription
    split: tuple[range, ...]  # Each stage's layers.
    shares: Sequence[Sequence[RankShare]]  # For each stage, its one or more ranks.
    limits: SchedulerLimits
    context: int  # The longest request, unless the cache turns out smaller.
    needed_tokens: int  # The smallest cache worth starting with.
    cache_tokens: int | None  # The size of the cache, if the operator chose one.
    drafter: PlannedDrafter | None = None  # If set, `model` and `shares` count its memory.
    tower: PlannedTower | None = None  # Likewise.

    @classmethod
    def make(
        cls,
        settings: RouterSettings,
        spec: pb.ModelSpec,
        model: pb.ModelDescription,
        hosts: Sequence[Host],
        split: tuple[range, ...] | None,
        drafter: PlannedDrafter | None = None,
        tower: PlannedTower | None = None,
    ) -> Self:
        """Make a plan with the given split, or else with the fastest that fits."""
        context = settings.max_model_len or model.max_positions
        if context > model.max_positions:
            raise StagewiseError(
                f"--max-model-len {context} is over the model's {model.max_positions} positions. Lower it."
            )
        context = min(context, settings.kv_cache_tokens or context)
        needed = settings.kv_cache_tokens or settings.max_model_len or min(context, _SHORTEST_USEFUL_CONTEXT)
        shares = [list(host.ranks or [RankShare(host.device, model)]) for host in hosts]
        limits = _limits(settings, hosts)
        if drafter:
            device, sizes = shares[-1][0]
            shares[-1][0] = RankShare(device, drafter.added_to(sizes, device))
            model = drafter.added_to(model, device)
            limits = replace(limits, drafter=drafter.kind)
        if tower:
            device, sizes = shares[0][0]
            shares[0][0] = RankShare(device, tower.added_to(sizes))
            model = tower.added_to(model)
            limits = replace(limits, image_tokens=tower.memory.kept_tokens)
        unsplit = cls(spec, model, (), shares, limits, context, needed, settings.kv_cache_tokens, drafter, tower)
        split = split or unsplit._choose_split(hosts, settings.gpu_memory_utilization)
        layer_split.check_tiling(split, len(model.layers))
        cuts.check_enough_pieces(model, len(split))
        cuts.check_cuts(model, split, "--split")
        return replace(unsplit, split=split)

    def sizing(self, page_size: int) -> Sizing:
        """Return what works out the size of this plan's cache."""
        all_requests_at_full_length = self.limits.sequences * (self.context + page_size)
        most_tokens = self.cache_tokens or all_requests_at_full_length
        return Sizing(self.model, self.split, self.limits, page_size, self.needed_tokens, most_tokens)

    def memory_uses(self, used_bytes: Sequence[Sequence[int]]) -> list[MemoryUse]:
        """List every process of the ring, given what each rank of each stage needs beside its cache."""
        return [
            MemoryUse(stage, share.device, share.sizes, used)
            for stage, shares in enumerate(self.shares)
            for share, used in zip(shares, used_bytes[stage], strict=True)
        ]

    def estimated_uses(self) -> list[MemoryUse]:
        """List every process of the ring, with the memory that its sizes foretell before anything is loaded."""
        used_bytes = [
            [layer_split.weight_bytes(sizes, layers) + working_bytes(device.accelerator) for device, sizes in shares]
            for shares, layers in zip(self.shares, self.split, strict=True)
        ]
        return self.memory_uses(used_bytes)

    def longest_request(self, gpu_share: float) -> int:
        """Foretell the most tokens that a request can have. Raise DoesNotFit if even the smallest cache has no room."""
        sizing = self.sizing(MIN_PAGE_SIZE)
        return min(self.context, sizing.tokens(sizing.fit(self.estimated_uses(), gpu_share)))

    def _choose_split(self, hosts: Sequence[Host], gpu_share: float) -> tuple[range, ...]:
        """Return the fastest split with room for the longest request, or else for the longest that can be had."""
        tokens = max(self.context, self.needed_tokens)
        while True:
            shortfall = self._shortfall(tokens, gpu_share)
            if split := layer_split.fastest_split(self.model, hosts, shortfall):
                return split
            if tokens == self.needed_tokens:
                return layer_split.roomiest_split(self.model, hosts, shortfall)
            tokens = max(int(tokens * _CONTEXT_SHRINKAGE), self.needed_tokens)

    def _shortfall(self, tokens: int, gpu_share: float) -> Shortfall:
        """Return what a stage would lack to cache `tokens` tokens. That is what its tightest rank lacks."""
        sizing = replace(self.sizing(MIN_PAGE_SIZE), least_tokens=tokens)
        devices = [share.device for shares in self.shares for share in shares]

        def shortfall_of(share: RankShare) -> Callable[[range], int]:
            memory_for = layer_split.memory_function(share.sizes, sizing.layer_bytes(share.sizes, 0))
            room = _room(share.device, devices, gpu_share)
            return lambda layers: memory_for(layers) - room

        by_stage = [list(map(shortfall_of, shares)) for shares in self.shares]
        return lambda stage, layers: max(shortfall(layers) for shortfall in by_stage[stage])


def _limits(settings: RouterSettings, hosts: Sequence[Host]) -> SchedulerLimits:
    on_gpus = all(host.device.accelerator for host in hosts)
    tokens = settings.max_num_batched_tokens or (_GPU_STEP_TOKENS if on_gpus else _CPU_STEP_TOKENS)
    # A stage that names no processor has one of its own.
    processors = {host.device.processor or rank for rank, host in enumerate(hosts)}
    return SchedulerLimits(
        stages=len(hosts),
        lanes=len(processors),
        tokens=tokens,
        sequences=min(settings.max_num_seqs, tokens),
        draft_tokens=settings.speculative_tokens,
    )


def _room(device: pb.Device, devices: Sequence[pb.Device], gpu_share: float) -> int:
    """Return the bytes that a process has for weights and cache. Processes on one device get equal shares of it."""
    sharing = [other for other in devices if other.id == device.id]
    return usable_bytes(sharing, gpu_share) // len(sharing) - working_bytes(device.accelerator)
