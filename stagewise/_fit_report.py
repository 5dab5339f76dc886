"""`stagewise plan`: says what a model would need of some GPUs, with no cluster and no weights."""

import functools
import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from rich.console import Console
from rich.table import Table

from stagewise._local_ring import RingShape
from stagewise_kernels.layout import AttentionShape
from stagewise_kernels.reference import Ops
from stagewise_proto import files
from stagewise_proto.arithmetic import ceil_div
from stagewise_proto.errors import StagewiseError, describe_layers, gib
from stagewise_proto.limits import MIN_PAGE_SIZE
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.media.model_vision import ModelVision
from stagewise_router.placement import cuts, layer_split
from stagewise_router.placement.drafter_memory import PlannedDrafter
from stagewise_router.placement.layer_split import Host, RankShare
from stagewise_router.placement.plan import Plan
from stagewise_router.placement.tower_fit import check_room_for_tower
from stagewise_router.placement.tower_memory import PlannedTower
from stagewise_router.settings import PREDICTION_LAYER, RouterSettings
from stagewise_stage.loader import DTYPES, Loader
from stagewise_stage.vision.tower_loader import TowerLoader

_log = logging.getLogger(__name__)
# One entry of --memory, in lower case: 24g, 24 gib or 4x24gb.
_MEMORY = re.compile(r"(?:(?P<count>\d{1,2}) ?[x*] ?)?(?P<size>\d+(?:\.\d+)?) ?(?P<unit>[mgt])i?b?")
_UNIT_BYTES = {"m": 2**20, "g": 2**30, "t": 2**40}
_GIGABIT_BYTES = 1e9 / 8
# --gpu-memory-utilization may be 0, and the missing memory is divided by it.
_LEAST_UTILIZATION = 0.01


def parse_memory(text: str) -> list[int]:
    """Return the bytes of each GPU in --memory. Cards are sold in powers of two, so 24G, 24GB and 24GiB are equal."""
    sizes = []
    for part in text.split(","):
        entry = part.strip()
        if not entry:
            continue
        match = _MEMORY.fullmatch(entry.lower())
        if not match or float(match["size"]) == 0:
            raise StagewiseError(f"--memory {entry!r} is not a size. Give one for each GPU, such as 24G,24G.")
        size = int(float(match["size"]) * _UNIT_BYTES[match["unit"]])
        sizes += [size] * int(match["count"] or 1)
    if not sizes:
        raise StagewiseError("--memory is empty. Give one size for each GPU, such as 24G,24G.")
    return sizes


@dataclass(frozen=True)
class _Arrangement:
    """One way to put a model on the GPUs, and what would come of it."""

    plan: Plan
    missing: Sequence[int]  # For each stage, the bytes that its GPUs lack.
    cache_tokens: int  # It is 0 if the model does not fit.

    def weights(self, stage: int) -> int:
        """Return the bytes of weights on the fullest GPU of a stage."""
        layers = self.plan.split[stage]
        return max(layer_split.weight_bytes(share.sizes, layers) for share in self.plan.shares[stage])

    @property
    def weights_in_a_row(self) -> int:
        """The weights that a token passes one after another. Those on the other GPUs of a stage cost it no time."""
        return sum(map(self.weights, range(len(self.plan.split))))


def show(settings: RouterSettings, sizes: list[int], ranks: int) -> None:
    """Print how the model would be split over GPUs of these sizes, and raise an error if it does not fit.

    Each run of `ranks` GPUs makes one stage.
    """
    spec = settings.spec(files.pin(settings.model, settings.revision))
    loader = _loader(spec)
    ranks = _usable_ranks(ranks, len(sizes), settings.split, loader.config.max_ranks)
    settings.check_stage_count(ceil_div(len(sizes), ranks))
    describe = functools.cache(functools.partial(loader.describe, Ops(torch.device("cpu"), DTYPES[loader.dtype])))
    arrange = functools.partial(_arrange, spec=spec, describe=describe, drafter=_named_drafter(settings, spec))
    arrangement = arrange(settings, sizes, ranks)
    why_no_images = None
    try:
        if tower := _planned_tower(settings, spec, loader, arrangement.plan.context):
            with_tower = arrange(settings, sizes, ranks, tower=tower)
            if arrangement.cache_tokens:  # If not even the text fits, the report says what is missing for both.
                check_room_for_tower(settings, with_tower.plan, arrangement.plan)
            arrangement, arrange = with_tower, functools.partial(arrange, tower=tower)
    except StagewiseError as error:
        why_no_images = error
    plan = arrangement.plan

    console = Console(highlight=False, markup=False, soft_wrap=True)
    console.print(_stage_table(arrangement), "")
    if len(plan.split) > 1:
        console.print(_link_table(plan.model, plan.split, settings.int8_activations), "")
    for stage, layers in enumerate(plan.split):
        if mapped := sum(plan.model.layers[index].mapped_bytes for index in layers):
            console.print(f"Stage {stage} also reads {gib(mapped)} of tables in its host's memory, not in its GPU's.")
    if plan.tower:
        weights, work = gib(plan.tower.memory.weight_bytes), gib(plan.tower.memory.working_bytes)
        console.print(f"The first stage's weights include {weights} for the vision tower, and {work} for its work.")
    elif why_no_images:
        console.print(f"Only text would be served. {why_no_images}")
    if plan.drafter:
        size = gib(plan.model.drafter_bytes)
        console.print(f"The last stage's weights include {size} for the {plan.drafter.kind.value} and its work.")
    if ranks > 1:
        if note := _note_on_copies(plan, loader):
            console.print(note)
        if len(sizes) <= cuts.most_stages(plan.model):
            console.print(_comparison(arrangement, arrange(replace(settings, split=None), sizes, 1)))
    elif len(sizes) > 1 and loader.config.max_ranks > 1:
        console.print("If some of these GPUs share a host, --tensor-parallel-size makes each stream faster.")
    if not arrangement.cache_tokens:
        shortfall = sum(arrangement.missing) / max(settings.gpu_memory_utilization, _LEAST_UTILIZATION)
        raise StagewiseError(
            f"The model does not fit: {gib(shortfall)} more GPU memory is needed for requests of "
            f"{plan.needed_tokens:,} tokens. Add GPUs, use a quantized checkpoint, or lower --max-model-len."
        )
    tokens = arrangement.cache_tokens
    console.print(f"It fits, with a cache of {tokens:,} tokens and requests of up to {min(tokens, plan.context):,}.")


def _usable_ranks(ranks: int, gpus: int, split: tuple[range, ...] | None, max_ranks: int) -> int:
    """Return the ranks to plan for: those that were asked for, or else fewer, with a warning that says why."""
    if ranks > 1 and split and len(split) == gpus:
        _log.warning("--split has a part for each GPU, so --tensor-parallel-size has no effect.")
        return 1
    if ranks > gpus:
        _log.warning("--memory lists only %d GPUs, so a stage has that many ranks, and not %d.", gpus, ranks)
        ranks = gpus
    return RingShape(ceil_div(gpus, ranks), ranks, has_split=False).suited_to_model(max_ranks).ranks


def _loader(spec: pb.ModelSpec) -> Loader:
    """Return a loader that can work out the model's sizes without its weights.

    The names of a checkpoint's tensors show their formats. If no file lists them, `spec` is changed to ask for random
    weights, whose formats come from the config alone.
    """
    names = files.names(spec.source)
    files.refuse_foreign(spec.source.name, names)
    lists_tensors = "model.safetensors" in names or any(name.endswith(".index.json") for name in names)
    spec.random_weights = not lists_tensors
    return Loader(spec, torch.device("cpu"))


def _named_drafter(settings: RouterSettings, target: pb.ModelSpec) -> PlannedDrafter | None:
    """Return the drafter that --speculative-model asks for. A router adds the default one only where there is room."""
    if settings.draft_model:
        spec = settings.drafter_spec(files.pin(settings.draft_model), pb.ModelSpec.ROLE_DRAFT_MODEL)
    elif settings.speculative_tokens and settings.speculative_model == PREDICTION_LAYER:
        spec = settings.drafter_spec(target.source, pb.ModelSpec.ROLE_PREDICTION_LAYER)
    else:
        return None
    loader = _loader(spec)
    return PlannedDrafter(spec, loader.describe(Ops(torch.device("cpu"), DTYPES[loader.dtype])))


def _planned_tower(settings: RouterSettings, spec: pb.ModelSpec, loader: Loader, context: int) -> PlannedTower | None:
    """Return the model's vision tower, if it has one and images are not turned off."""
    vision = ModelVision.read(settings, spec.source)
    if vision is None:
        return None
    tower = vision.tower_spec(context)
    ops = Ops(torch.device("cpu"), DTYPES[loader.dtype])
    return PlannedTower(tower, TowerLoader(loader, tower, ops, accelerator=True).memory)


def _arrange(
    settings: RouterSettings,
    sizes: Sequence[int],
    ranks: int,
    spec: pb.ModelSpec,
    describe: Callable[[int], pb.ModelDescription],
    drafter: PlannedDrafter | None,
    tower: PlannedTower | None = None,
) -> _Arrangement:
    """Plan as a router would. `describe` gives the model's sizes for a stage of so many ranks."""
    devices = [
        pb.Device(id=str(index), name="the GPU", accelerator=True, total_bytes=size, free_bytes=size)
        for index, size in enumerate(sizes)
    ]
    groups = [devices[first : first + ranks] for first in range(0, len(devices), ranks)]
    hosts = [
        Host(group[0], speed=len(group), ranks=list(map(RankShare, group, describe(len(group)).rank_shares)))
        for group in groups
    ]
    plan = Plan.make(settings, spec, describe(ranks), hosts, settings.split, drafter, tower)
    uses = plan.estimated_uses()
    sizing = plan.sizing(MIN_PAGE_SIZE)
    utilization = settings.gpu_memory_utilization
    missing = [0] * len(hosts)
    for use in uses:
        missing[use.stage] += max(0, sizing.need(use) - int(use.device.total_bytes * utilization))
    cache_tokens = 0 if any(missing) else sizing.tokens(sizing.fit(uses, utilization))
    return _Arrangement(plan, missing, cache_tokens)


def _stage_table(arrangement: _Arrangement) -> Table:
    plan = arrangement.plan
    table = Table("Stage", "Layers", "Memory", "Weights", box=None)
    if any(arrangement.missing):
        table.add_column("Missing")
    for stage, (layers, shares) in enumerate(zip(plan.split, plan.shares, strict=True)):
        times = f"{len(shares)} x " if len(shares) > 1 else ""
        memory = min(share.device.total_bytes for share in shares)  # The smallest GPU sets the limit for all.
        cells = [str(stage), describe_layers(layers, plan.split[-1].stop)]
        cells += [times + gib(memory), times + gib(arrangement.weights(stage))]
        if any(arrangement.missing):
            cells.append(gib(arrangement.missing[stage]))
        table.add_row(*cells)
    return table


def _note_on_copies(plan: Plan, loader: Loader) -> str | None:
    """Say how many times over the ranks of a stage keep the same cache, if they do."""
    whole = sum(layer.cache_bytes_per_token for layer in plan.model.layers)
    kept = sum(layer.cache_bytes_per_token for share in plan.shares[0] for layer in share.sizes.layers)
    if kept == whole:
        return None
    is_mla = any(isinstance(shape, AttentionShape) and shape.latent for shape in loader.layer_shapes)
    cause = "MLA's cache is copied on every rank" if is_mla else "Ranks outnumber the KV heads, and keep copies of them"
    return f"{cause}, so a token takes {kept / whole:.3g} times the memory."


def _comparison(chosen: _Arrangement, stages_only: _Arrangement) -> str:
    """Advise between the chosen ranks and a stage on each GPU."""
    stages = f"{len(stages_only.plan.split)} stages of one GPU"
    if not stages_only.cache_tokens:
        return f"As {stages}, the model would not fit." if chosen.cache_tokens else f"Nor would {stages} fit."
    if not chosen.cache_tokens:
        return f"As {stages}, it would fit, with a cache of {stages_only.cache_tokens:,} tokens."
    slowdown = stages_only.weights_in_a_row / chosen.weights_in_a_row
    return (
        f"As {stages}, the cache would hold {stages_only.cache_tokens:,} tokens, but each token would take up to "
        f"{slowdown:.1f} times as long.\nPrefer ranks for fast streams. Prefer stages for many streams, or if a "
        "host's GPUs have only slow PCIe links."
    )


def _link_table(model: pb.ModelDescription, split: Sequence[range], int8_activations: bool) -> Table:
    table = Table("Link", "Bytes/token", "Tokens/s at 1 Gbit/s", "at 10 Gbit/s", box=None)
    for rank, layers in enumerate(split):
        first = model.layers[layers.start]
        token_bytes = first.int8_input_bytes_per_token if int8_activations else first.input_bytes_per_token
        if token_bytes:  # No activations travel to the first stage.
            rate = _GIGABIT_BYTES / token_bytes
            table.add_row(f"{rank - 1} to {rank}", f"{token_bytes:,}", f"{rate:,.0f}", f"{10 * rate:,.0f}")
    return table
