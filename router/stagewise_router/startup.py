"""From running, empty stages to loaded ones. Everything that can be checked is, before weights are read."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise_proto.errors import StagewiseError, gib, listing
from stagewise_proto.groups import is_recurrent
from stagewise_proto.limits import MIN_PAGE_SIZE
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router import placement
from stagewise_router.scheduler import SchedulerLimits
from stagewise_router.settings import RouterSettings
from stagewise_router.sizing import Sizing
from stagewise_router.stages import Stage, together

_log = logging.getLogger(__name__)
_STEP_TOKENS_GPU, _STEP_TOKENS_CPU = 2048, 512
_SHORTEST_USEFUL_CONTEXT = 256


@dataclass(frozen=True)
class Plan:
    spec: pb.ModelSpec
    model: pb.ModelDescription
    split: tuple[range, ...]
    limits: SchedulerLimits
    context: int  # The longest request, unless the cache turns out smaller.
    needed_tokens: int  # The least cache worth starting with.


@dataclass(frozen=True)
class Pipeline:
    vocab_size: int
    dtype: str
    limits: SchedulerLimits
    max_model_len: int
    page_size: int
    cache_tokens: int
    groups: tuple[pb.CacheGroup, ...]
    pools: tuple[int, ...]  # The pages of each group.
    fingerprints: tuple[bytes, ...]


async def plan(settings: RouterSettings, source: pb.ModelSource, stages: Sequence[Stage]) -> Plan:
    await together(stage.connect() for stage in stages)
    await _check_links(stages)
    spec = pb.ModelSpec(
        source=source,
        dtype=settings.dtype,
        quantization=settings.quantization,
        fp8_cache=settings.fp8_cache,
        expert_layout=settings.expert_layout,
        random_weights=settings.random_weights,
    )
    request = pb.DescribeRequest(model=spec)
    descriptions = await together(stage.reply(stage.stub.Describe(request)) for stage in stages)
    _check_one_checkpoint(stages, descriptions)
    model = max(descriptions, key=lambda each: each.embedding_bytes)  # Devices may hold weights at different widths.
    await together(stage.refresh() for stage in stages)  # Stages that share a device have all started by now.

    context = settings.max_model_len or model.max_positions
    if context > model.max_positions:
        raise StagewiseError(
            f"--max-model-len {context} is over the model's {model.max_positions} positions. Lower it."
        )
    context = min(context, settings.kv_cache_tokens or context)
    needed = settings.kv_cache_tokens or settings.max_model_len or min(context, _SHORTEST_USEFUL_CONTEXT)
    devices = [stage.info.device for stage in stages]
    split = _split(settings, model, stages)

    gpus = [device.id for device in devices if device.accelerator]
    tokens = settings.max_num_batched_tokens or (_STEP_TOKENS_GPU if len(gpus) == len(stages) else _STEP_TOKENS_CPU)
    lanes = len(stages) - len(gpus) + len(set(gpus))
    limits = SchedulerLimits(len(stages), lanes, tokens, min(settings.max_num_seqs, tokens))
    checks = await together(
        stage.reply(stage.stub.Check(pb.CheckRequest(model=spec, layers=_message(part))))
        for stage, part in zip(stages, split, strict=True)
    )
    _check_disks(stages, checks)
    weights = [check.weight_bytes for check in checks]
    Sizing(model, split, limits, MIN_PAGE_SIZE, needed, needed).fit(devices, weights, settings.gpu_memory_utilization)
    return Plan(spec, model, split, limits, context, needed)


async def load(settings: RouterSettings, stages: Sequence[Stage], plan: Plan) -> Pipeline:
    async def load_stage(stage: Stage, part: range) -> None:
        size = gib(placement.weight_bytes(plan.model, part))
        _log.info("Loading layers %d:%d (%s) on %s, %s", part.start, part.stop, size, stage, stage.info.device.name)
        request = pb.LoadRequest(
            model=plan.spec,
            layers=_message(part),
            limits=pb.StepLimits(tokens=plan.limits.tokens, sequences=plan.limits.sequences, context=plan.context),
            attention_backend=settings.attention_backend,
            enforce_eager=settings.enforce_eager,
        )
        await stage.load(request)

    if settings.random_weights:
        _log.warning("--load-format dummy: the weights are random, so the output is noise.")
    await together(load_stage(stage, part) for stage, part in zip(stages, plan.split, strict=True))

    page_size = max(MIN_PAGE_SIZE, *(stage.loaded.page_multiple for stage in stages))  # All are powers of two.
    most = settings.kv_cache_tokens or plan.limits.sequences * (plan.context + page_size)
    sizing = Sizing(plan.model, plan.split, plan.limits, page_size, plan.needed_tokens, most)
    used = [stage.loaded.weight_bytes + stage.loaded.working_bytes for stage in stages]
    level = sizing.fit([stage.info.device for stage in stages], used, settings.gpu_memory_utilization)
    tokens, pools = sizing.tokens(level), tuple(sizing.pools(level))
    max_model_len = min(plan.context, tokens)
    for rule, pages in zip(plan.model.groups, pools, strict=True):
        if is_recurrent(rule) and pages < plan.limits.sequences:
            _log.warning("There is memory for %d recurrent states, so no more requests than that run at once.", pages)
    if max_model_len < plan.context:
        _log.warning("The cache limits requests to %d tokens. Add hosts, or set --max-model-len.", max_model_len)

    replies = await together(
        stage.reply(
            stage.stub.Allocate(pb.AllocateRequest(page_size=page_size, pages=pools, load_id=stage.loaded.load_id))
        )
        for stage in stages
    )
    return Pipeline(
        vocab_size=plan.model.vocab_size,
        dtype=plan.model.dtype,
        limits=plan.limits,
        max_model_len=max_model_len,
        page_size=page_size,
        cache_tokens=tokens,
        groups=tuple(plan.model.groups),
        pools=pools,
        fingerprints=tuple(reply.fingerprint for reply in replies),
    )


def _message(part: range) -> pb.LayerRange:
    return pb.LayerRange(start=part.start, end=part.stop)


def _check_disks(stages: Sequence[Stage], checks: Sequence[pb.CheckReply]) -> None:
    """Stages that share a disk need room for all their shards, and those that share a cache fetch a shard once."""
    for stage, check in zip(stages, checks, strict=True):
        sharing = (other for other in checks if other.disk.id == check.disk.id)
        shards = {(other.disk.path, name): size for other in sharing for name, size in other.downloads.items()}
        if (needed := sum(shards.values())) > check.disk.free_bytes:
            raise StagewiseError(
                f"{stage}: its host must download {gib(needed)} ({listing([name for _, name in shards], 3)}), but "
                f"{check.disk.path} has {gib(check.disk.free_bytes)} free. Free some, or set HF_HOME to a larger disk."
            )


async def _check_links(stages: Sequence[Stage]) -> None:
    for one, other in itertools.combinations(stages, 2):
        if one.info.stage_id == other.info.stage_id:
            raise StagewiseError(f"{one} and {other} are the same process. Give each --stage once.")
    for stage, following in itertools.pairwise(stages):
        answer = await stage.reply(stage.stub.Probe(pb.ProbeRequest(address=following.link_address)))
        if answer.stage_id != following.info.stage_id:
            raise StagewiseError(
                f"From {stage}, the address {following.link_address} leads to some other stage than {following}. "
                "Start that one with --advertise HOST:PORT."
            )


def _check_one_checkpoint(stages: Sequence[Stage], descriptions: Sequence[pb.ModelDescription]) -> None:
    first_seen: dict[str, tuple[Stage, str]] = {}
    for stage, description in zip(stages, descriptions, strict=True):
        for name, digest in sorted(description.digests.items()):
            other, expected = first_seen.setdefault(name, (stage, digest))
            if digest != expected:
                raise StagewiseError(
                    f"{other} and {stage} have different checkpoints: {name} differs. Copy one checkpoint to both."
                )


def _split(settings: RouterSettings, model: pb.ModelDescription, stages: Sequence[Stage]) -> tuple[range, ...]:
    pins = [range(stage.info.pinned_layers.start, stage.info.pinned_layers.end) or None for stage in stages]
    split = settings.split or placement.choose_split(model, [stage.info.device for stage in stages], pins)
    placement.check_tiling(split, len(model.layers))
    for stage, pin, part in zip(stages, pins, split, strict=True):
        if pin and pin != part:
            raise StagewiseError(
                f"--split gives layers {part.start}:{part.stop} to {stage}, "
                f"which was started with --layers {pin.start}:{pin.stop}. Drop one of the two."
            )
    return split
