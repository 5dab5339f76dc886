"""Makes a plan for stages that are up, and checks everything that can be checked before any weights are fetched."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stagewise_proto.errors import gib, listing
from stagewise_proto.limits import MIN_PAGE_SIZE
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.control.assembly import load_ids
from stagewise_router.control.drafter_choice import DrafterChoice
from stagewise_router.control.tower_choice import TowerChoice
from stagewise_router.placement.drafter_memory import PlannedDrafter
from stagewise_router.placement.layer_split import Host, RankShare
from stagewise_router.placement.pipeline import Pipeline
from stagewise_router.placement.plan import Plan, layer_range
from stagewise_router.placement.tower_memory import PlannedTower
from stagewise_router.settings import RouterSettings
from stagewise_router.transport.stage_handle import StageFault, StageHandle
from stagewise_router.transport.tasks import together

_SHARDS_TO_NAME = 3


class _CachedDescription(NamedTuple):
    stage_id: str  # It holds only while the same process answers.
    description: pb.ModelDescription


class _FileDigest(NamedTuple):
    digest: str
    first_seen_on: str


class _FileChecks(NamedTuple):
    """What the stages have said of a plan's files."""

    layers: Sequence[pb.CheckReply]  # One for each stage.
    tower: pb.CheckReply | None = None


class Preflight:
    """Makes the plan for each ring of one router. It remembers the checkpoint, so that a spare cannot bring another."""

    def __init__(
        self, settings: RouterSettings, spec: pb.ModelSpec, drafter_choice: DrafterChoice, tower_choice: TowerChoice
    ) -> None:
        self._tower_choice = tower_choice
        self._drafter_choice = drafter_choice
        self._settings = settings
        self._spec = spec
        self._descriptions: dict[StageHandle, _CachedDescription] = {}
        self._digests: dict[str, _FileDigest] = {}  # By file name.

    async def make_plan(
        self,
        stages: Sequence[StageHandle],
        split: tuple[range, ...] | None,
        previous: Pipeline | None,
        may_draft: bool = True,
        may_see: bool = True,
        must_see: bool = False,
    ) -> Plan:
        """Return a plan that has passed every check, with the given split or else the best."""
        await _check_links(stages)
        # A new split needs to know which files each host has by now.
        descriptions = await together(self._describe(stage, afresh=split is None) for stage in stages)
        digests = self._check_one_checkpoint(stages, descriptions)
        if split is None and len(stages) > 1 and not all(stage.pinned_layers for stage in stages):
            await _measure_speeds(stages)
        await together(stage.refresh() for stage in stages)  # Stages that share a device have all taken memory by now.

        # Devices may hold the same weights at different widths. Planning with the widest is safe for all.
        model = max(descriptions, key=lambda description: description.embedding_bytes)
        hosts = [_host(stage, description) for stage, description in zip(stages, descriptions, strict=True)]
        make = functools.partial(Plan.make, self._settings, self._spec, model, hosts, split)
        plan = make()
        _check_pins(stages, plan)
        if previous and previous.is_held(plan.split, load_ids(stages)):  # All of it has been checked before.
            plan = make(previous.plan.drafter if may_draft else None, previous.plan.tower if may_see else None)
        else:
            files = _FileChecks(await self._check_weights(stages, plan))
            if may_see:  # The tower comes first, since a drafter only adds speed.
                plan, files = await self._with_tower(stages, plan, files, make, must_see)
            if may_draft:
                plan = await self._with_drafter(stages, plan, files, make, is_start_up=previous is None)
        self._digests = digests
        return plan

    async def check_checkpoint(self, stage: StageHandle) -> None:
        """Raise a StageFault unless a stage can read the model, and has the same files as the ring."""
        self._check_one_checkpoint([stage], [await self._describe(stage, afresh=True)])

    async def _with_tower(
        self,
        stages: Sequence[StageHandle],
        text_only: Plan,
        files: _FileChecks,
        make: Callable[..., Plan],
        is_required: bool,
    ) -> tuple[Plan, _FileChecks]:
        """Return a checked plan with a vision tower if there is to be one, and the checks of that plan's files."""
        with_tower = files

        async def replan(tower: PlannedTower, own_check: pb.CheckReply) -> Plan:
            nonlocal with_tower
            plan = make(tower=tower)
            has_moved_layers = plan.split != text_only.split
            checks = await self._check_weights(stages, plan) if has_moved_layers else files.layers
            _check_disks([*stages, stages[0]], [*checks, own_check])
            with_tower = _FileChecks(checks, own_check)
            return plan

        plan = await self._tower_choice.add_to(text_only, stages, replan, is_required)
        return plan, with_tower if plan.tower else files

    async def _with_drafter(
        self,
        stages: Sequence[StageHandle],
        plain: Plan,
        files: _FileChecks,
        make: Callable[..., Plan],
        is_start_up: bool,
    ) -> Plan:
        """Return a checked plan with a drafter if there is to be one. `files` are those of the plain plan."""

        async def replan(drafter: PlannedDrafter, own_check: pb.CheckReply) -> Plan:
            plan = make(drafter, plain.tower)
            has_moved_layers = plan.split != plain.split
            target_checks = await self._check_weights(stages, plan) if has_moved_layers else files.layers
            if drafter.spec.source != self._spec.source:  # Two models' shards may have the same names.
                downloads = {f"{drafter.spec.source.name}/{name}": size for name, size in own_check.downloads.items()}
                own_check = pb.CheckReply(disk=own_check.disk, downloads=downloads)
            _check_disks([*stages, stages[0], stages[-1]], [*target_checks, files.tower or pb.CheckReply(), own_check])
            return plan

        return await self._drafter_choice.add_to(plain, stages, replan, is_start_up)

    async def _describe(self, stage: StageHandle, afresh: bool) -> pb.ModelDescription:
        stage_id, cached = stage.info.stage_id, self._descriptions.get(stage)
        if afresh or cached is None or cached.stage_id != stage_id:
            description = await stage.reply(stage.stub.Describe(pb.DescribeRequest(model=self._spec)))
            cached = self._descriptions[stage] = _CachedDescription(stage_id, description)
        return cached.description

    def _check_one_checkpoint(
        self, stages: Sequence[StageHandle], descriptions: Sequence[pb.ModelDescription]
    ) -> dict[str, _FileDigest]:
        """Check that every copy of a file is the same as all that were seen before, and return the digests of all."""
        seen = dict(self._digests)
        for stage, description in zip(stages, descriptions, strict=True):
            for name, digest in sorted(description.digests.items()):
                first = seen.setdefault(name, _FileDigest(digest, str(stage)))
                if digest != first.digest:
                    self._descriptions.pop(stage, None)  # Ask again next time, since its files may be replaced.
                    raise StageFault(
                        stage,
                        f"{first.first_seen_on} and {stage} have different checkpoints: {name} differs. "
                        "Copy one checkpoint to both.",
                    )
        return seen

    async def _check_weights(self, stages: Sequence[StageHandle], plan: Plan) -> list[pb.CheckReply]:
        """Check that each stage's tensors are right, and that they fit on its disk and in its memory."""
        checks = await together(self._check_tensors(*each) for each in zip(stages, plan.split, strict=True))
        _check_disks(stages, checks)
        uses = plan.memory_uses([check.rank_weight_bytes or [check.weight_bytes] for check in checks])
        plan.sizing(MIN_PAGE_SIZE).fit(uses, self._settings.gpu_memory_utilization)
        return checks

    async def _check_tensors(self, stage: StageHandle, layers: range) -> pb.CheckReply:
        if stage.loaded_layers(self._spec) == layers:
            return pb.CheckReply(rank_weight_bytes=[rank.weight_bytes for rank in stage.rank_memory])
        request = pb.CheckRequest(model=self._spec, layers=layer_range(layers))
        reply: pb.CheckReply = await stage.reply(stage.stub.Check(request))
        return reply


def _host(stage: StageHandle, description: pb.ModelDescription) -> Host:
    devices = [rank.device for rank in stage.info.pulse.ranks]
    return Host(
        device=stage.info.device,
        speed=stage.speed or 1.0,
        pin=stage.pinned_layers,
        present=[layer.present for layer in description.layers],
        can_fetch=description.can_fetch,
        ranks=list(map(RankShare, devices, description.rank_shares)),
    )


async def _check_links(stages: Sequence[StageHandle]) -> None:
    """Check that the stages are different processes, and that each reaches the next at the address it will dial."""
    for one, other in itertools.combinations(stages, 2):
        if one.info.stage_id == other.info.stage_id:
            raise StageFault(other, f"{one} and {other} are the same process. Give each --stage once.")
    await together(_check_link(stage, next_stage) for stage, next_stage in itertools.pairwise(stages))


async def _check_link(stage: StageHandle, next_stage: StageHandle) -> None:
    answer = await stage.reply(stage.stub.Probe(pb.ProbeRequest(address=next_stage.link_address)), next_stage)
    if answer.stage_id != next_stage.info.stage_id:
        raise StageFault(
            next_stage,
            f"From {stage}, the address {next_stage.link_address} leads to some other stage than {next_stage}. "
            "Start that one with --advertise HOST:PORT.",
        )


async def _measure_speeds(stages: Sequence[StageHandle]) -> None:
    """Measure each stage that has no speed yet. Those that share a device take turns, so as not to slow each other."""

    async def measure_on(device_id: str) -> None:
        for stage in stages:
            if stage.info.device.id == device_id and not stage.speed:
                speed = await stage.reply(stage.stub.Measure(pb.MeasureRequest(router_id=stage.router_id)))
                stage.speed = speed.bytes_per_second

    await together(map(measure_on, {stage.info.device.id for stage in stages}))


def _check_pins(stages: Sequence[StageHandle], plan: Plan) -> None:
    for stage, layers in zip(stages, plan.split, strict=True):
        pin = stage.pinned_layers
        if pin and pin != layers:
            raise StageFault(
                stage,
                f"The split gives layers {layers.start}:{layers.stop} to {stage}, which was started with "
                f"--layers {pin.start}:{pin.stop}. Drop that, or change --split.",
            )


def _check_disks(stages: Sequence[StageHandle], checks: Sequence[pb.CheckReply]) -> None:
    """Check that each disk has room for its stages' downloads. Stages that share a folder fetch a shard once."""
    for stage, check in zip(stages, checks, strict=True):
        sharing = [other for other in checks if other.disk.id == check.disk.id]
        shards = {(other.disk.path, name): size for other in sharing for name, size in other.downloads.items()}
        needed = sum(shards.values())
        if needed > check.disk.free_bytes:
            names = listing([name for _, name in shards], _SHARDS_TO_NAME)
            raise StageFault(
                stage,
                f"{stage}: its host must download {gib(needed)} ({names}), but {check.disk.path} has "
                f"{gib(check.disk.free_bytes)} free. Free some, or set HF_HOME or --download-dir to a larger disk.",
            )
