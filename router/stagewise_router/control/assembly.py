"""Carries out a plan: loads the stages and allocates their caches. A stage keeps whatever it already has right."""

import logging
from collections.abc import Iterable, Sequence

from stagewise_proto.errors import StagewiseError, describe_layers, gib
from stagewise_proto.features import Feature
from stagewise_proto.group_kinds import is_recurrent
from stagewise_proto.limits import MIN_PAGE_SIZE
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement.layer_split import weight_bytes
from stagewise_router.placement.pipeline import CacheSize, Pipeline
from stagewise_router.placement.plan import Plan, layer_range
from stagewise_router.settings import RouterSettings
from stagewise_router.transport.stage_handle import LinkFault, StageHandle, StageState
from stagewise_router.transport.tasks import together

_log = logging.getLogger(__name__)


class DrafterFailed(StagewiseError):
    """The last stage could not load the drafter, or make its cache."""


class TowerFailed(StagewiseError):
    """The first stage could not load the vision tower."""


def load_ids(stages: Iterable[StageHandle]) -> tuple[str, ...]:
    """Return the ids that name what these stages have loaded."""
    return tuple(stage.info.loaded.load_id for stage in stages)


async def assemble(
    settings: RouterSettings, stages: Sequence[StageHandle], plan: Plan, previous: Pipeline | None
) -> Pipeline:
    """Load every stage and allocate its cache. In a recovery, `previous` is the pipeline that broke."""
    if settings.random_weights and not previous:
        _log.warning("--load-format dummy: the weights are random, so the output is noise.")
    await together(_load(settings, plan, stage, layers) for stage, layers in zip(stages, plan.split, strict=True))
    if error := stages[0].info.loaded.tower_error:
        raise TowerFailed(f"{stages[0]}: {error}")
    _check_drafter(stages[-1])
    loads = load_ids(stages)
    # Free memory varies from moment to moment, and a new size would empty the prefix cache. So the old size stays.
    has_same_parts = previous and (previous.plan.drafter, previous.plan.tower) == (plan.drafter, plan.tower)
    if previous and has_same_parts and previous.is_held(plan.split, loads):
        size = previous.cache
    else:
        size = _size_cache(settings, stages, plan)
    fingerprints = await together(_allocate(stage, load, size) for stage, load in zip(stages, loads, strict=True))
    _check_drafter(stages[-1])
    if plan.drafter:
        _log.info("Drafting with a %s, from %s", plan.drafter.kind.value, plan.drafter.spec.source.name)
    return Pipeline(plan, size, loads, tuple(fingerprints))


async def get_ready(settings: RouterSettings, stages: Sequence[StageHandle], plan: Plan) -> None:
    """Do as much of a plan as leaves the serving ring alone: its stages download, and new ones load as well."""
    places = zip(stages, plan.split, strict=True)
    moves = {stage: layers for stage, layers in places if stage.loaded_layers(plan.spec) != layers}
    # The plan counts on the memory that the ring's stages will give up, so their devices may have no room until then.
    full_devices = {rank.device.id for stage in moves if stage.rank is not None for rank in stage.ranks}

    async def get_one_ready(stage: StageHandle, layers: range) -> None:
        if stage.rank is None and full_devices.isdisjoint(rank.device.id for rank in stage.ranks):
            try:
                await _load(settings, plan, stage, layers)
            finally:
                if stage.is_up:
                    stage.state = StageState.CONNECTED
        elif stage.has(Feature.HANDOVER):
            await stage.reply(stage.stub.Fetch(_load_request(settings, plan, stage, layers)))

    await together(get_one_ready(stage, layers) for stage, layers in moves.items())


def _check_drafter(last: StageHandle) -> None:
    if error := last.info.loaded.drafter_error:
        raise DrafterFailed(f"{last}: {error}")


async def _load(settings: RouterSettings, plan: Plan, stage: StageHandle, layers: range) -> None:
    if stage.loaded_layers(plan.spec) != layers:
        size = gib(weight_bytes(plan.model, layers))
        devices = ",".join(rank.device.name for rank in stage.ranks)
        shown = describe_layers(layers, len(plan.model.layers))
        _log.info("Loading layers %s on %s, %s: %s", shown, stage, devices, size)
        stage.info.ClearField("loaded")
    stage.state = StageState.LOADING
    request = _load_request(settings, plan, stage, layers)
    if stage.has(Feature.KERNEL_CHECK):
        request.kernel_check = settings.kernel_check
    elif settings.kernel_check == "on" or (settings.kernel_check == "auto" and stage.info.device.accelerator):
        _log.warning("%s runs an older release, which does not check its kernels. Upgrade Stagewise there.", stage)
    reply = await stage.reply(stage.stub.Load(request))
    if reply.layers != request.layers or reply.model != request.model:
        raise LinkFault(stage, f"{stage} has loaded something other than it was asked to, so its link may be faulty")
    stage.info.loaded.CopyFrom(reply)
    stage.state = StageState.LOADED


def _load_request(settings: RouterSettings, plan: Plan, stage: StageHandle, layers: range) -> pb.LoadRequest:
    return pb.LoadRequest(
        model=plan.spec,
        layers=layer_range(layers),
        limits=pb.StepLimits(tokens=plan.limits.tokens, sequences=plan.limits.sequences, context=plan.context),
        attention_backend=settings.attention_backend,
        enforce_eager=settings.enforce_eager,
        router_id=stage.router_id,
        int8_activations=settings.int8_activations,
        drafter=plan.drafter.spec if plan.drafter else None,
        tower=plan.tower.spec if plan.tower else None,
    )


def _size_cache(settings: RouterSettings, stages: Sequence[StageHandle], plan: Plan) -> CacheSize:
    """Return the largest cache that fits beside what the stages have loaded."""
    loads = [stage.info.loaded for stage in stages]
    # All multiples are powers of two, so the largest suits every stage.
    page_size = max(MIN_PAGE_SIZE, *(load.page_multiple for load in loads))
    sizing = plan.sizing(page_size)
    used_bytes = [[rank.weight_bytes + rank.working_bytes for rank in stage.rank_memory] for stage in stages]
    used_bytes[-1][0] += loads[-1].drafter.weight_bytes + loads[-1].drafter.working_bytes
    used_bytes[0][0] += loads[0].tower.weight_bytes + loads[0].tower.working_bytes
    level = sizing.fit(plan.memory_uses(used_bytes), settings.gpu_memory_utilization)
    size = CacheSize(page_size, sizing.tokens(level), tuple(sizing.pools(level)))

    for group, pages in zip(plan.model.groups, size.pools, strict=True):
        if is_recurrent(group) and pages < plan.limits.sequences:
            _log.warning("There is memory for %d recurrent states, so no more requests than that run at once.", pages)
    if size.tokens < plan.context:
        _log.warning("The cache limits requests to %d tokens. Add hosts, or set --max-model-len.", size.tokens)
    return size


async def _allocate(stage: StageHandle, load_id: str, size: CacheSize) -> bytes:
    """Have a stage create its cache and warm up, and return the cache's fingerprint."""
    request = pb.AllocateRequest(page_size=size.page_size, pages=size.pools, load_id=load_id, router_id=stage.router_id)
    reply: pb.AllocateReply = await stage.reply(stage.stub.Allocate(request))
    if stage.has(Feature.KERNEL_CHECK):  # The warm-up tests kernels and graphs again, with the new cache.
        stage.info.loaded.CopyFrom(reply.loaded)
        for rejection in reply.loaded.kernel_check.rejections:
            _log.warning("%s: %s", stage, rejection)
    return reply.fingerprint
