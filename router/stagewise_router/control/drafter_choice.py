"""Decides whether a ring gets a drafter on its last stage.

One that the operator has named must work at start-up. Otherwise, and in any recovery, a ring goes without one rather
than fail.
"""

import logging
from collections.abc import Awaitable, Callable, Sequence

from stagewise_proto.errors import StagewiseError, gib
from stagewise_proto.features import Feature
from stagewise_proto.group_kinds import is_recurrent
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement.drafter_memory import PlannedDrafter
from stagewise_router.placement.plan import Plan
from stagewise_router.placement.sizing import DoesNotFit
from stagewise_router.settings import LOOK_UP_ONLY, PREDICTION_LAYER, RouterSettings
from stagewise_router.transport.stage_handle import StageFault, StageHandle

_log = logging.getLogger(__name__)
# Makes a plan with a drafter and checks its files, given the last stage's check of the drafter's own.
Replan = Callable[[PlannedDrafter, pb.CheckReply], Awaitable[Plan]]


class DrafterChoice:
    """Adds the drafter to plans, where it can be had."""

    def __init__(self, settings: RouterSettings, target: pb.ModelSource) -> None:
        self.draft_model: pb.ModelSource | None = None  # Set before the first plan, if the settings name one.
        self._settings = settings
        self._target = target
        if settings.speculative_model and not settings.speculative_tokens:
            _log.warning("--speculative-model has no effect with --speculative-tokens 0.")

    async def add_to(self, plain: Plan, stages: Sequence[StageHandle], replan: Replan, is_start_up: bool) -> Plan:
        """Return the plan that `replan` makes with a drafter, or else the `plain` one, which has passed its checks."""
        spec = self._wanted(plain.model)
        if spec is None:
            return plain
        try:
            plan = await replan(*await _checked_drafter(spec, stages))
            self._check_memory(plan, plain)
        except StagewiseError as error:
            if isinstance(error, StageFault) and error.lost:
                raise
            self.go_without(error, is_start_up)
            return plain
        return plan

    def go_without(self, error: StagewiseError, is_start_up: bool) -> None:
        """Say why the ring will have no drafter, or raise if it must have one."""
        name = f"The draft model {self._settings.draft_model}" if self.draft_model else "The prediction layer"
        if self._settings.speculative_model and is_start_up:
            raise StagewiseError(f"{name} cannot be used. {error} Or leave out --speculative-model.") from error
        _log.warning("%s is not used, so only look-up drafts. %s", name, error)

    def _wanted(self, target: pb.ModelDescription) -> pb.ModelSpec | None:
        settings = self._settings
        if not settings.speculative_tokens or settings.speculative_model == LOOK_UP_ONLY:
            return None
        if self.draft_model:
            return settings.drafter_spec(self.draft_model, pb.ModelSpec.ROLE_DRAFT_MODEL)
        if target.has_prediction_layer or settings.speculative_model == PREDICTION_LAYER:
            return settings.drafter_spec(self._target, pb.ModelSpec.ROLE_PREDICTION_LAYER)
        return None

    def _check_memory(self, plan: Plan, plain: Plan) -> None:
        """Raise unless the drafter fits. One that nobody asked for may not shorten the longest request, either."""
        size = gib(plan.model.drafter_bytes)
        try:
            longest = self._longest_request(plan)
        except DoesNotFit as error:
            raise StagewiseError(f"It needs {size} on the last stage, and a cache. {error}") from error
        if not self._settings.speculative_model and longest < self._longest_request(plain):
            raise StagewiseError(
                f"Its {size} would limit requests to {longest} tokens. "
                f"To accept that, give --speculative-model {PREDICTION_LAYER}."
            )

    def _longest_request(self, plan: Plan) -> int:
        return plan.longest_request(self._settings.gpu_memory_utilization)


async def _checked_drafter(spec: pb.ModelSpec, stages: Sequence[StageHandle]) -> tuple[PlannedDrafter, pb.CheckReply]:
    """Have the last stage describe a drafter and check its tensors."""
    for stage in stages:
        if not stage.has(Feature.DRAFTING):
            raise StagewiseError(f"{stage} runs an older release. Upgrade Stagewise there.")
    last = stages[-1]
    sizes: pb.ModelDescription = await last.reply(last.stub.Describe(pb.DescribeRequest(model=spec)))
    if any(map(is_recurrent, sizes.groups)):
        raise StagewiseError("It has recurrent layers, which cannot forget a wrong guess. Choose another model.")
    request = pb.CheckRequest(model=spec, layers=pb.LayerRange(end=len(sizes.layers)))
    return PlannedDrafter(spec, sizes), await last.reply(last.stub.Check(request))
