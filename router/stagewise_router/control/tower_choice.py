"""Decides whether a ring gets a vision tower on its first stage. If none can be had, the ring serves text alone."""

import logging
from collections.abc import Awaitable, Callable, Sequence

from stagewise_proto.errors import StagewiseError
from stagewise_proto.features import Feature
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.media.model_vision import ModelVision
from stagewise_router.placement.plan import Plan
from stagewise_router.placement.tower_fit import check_room_for_tower
from stagewise_router.placement.tower_memory import PlannedTower
from stagewise_router.settings import RouterSettings
from stagewise_router.transport.stage_handle import StageFault, StageHandle

_log = logging.getLogger(__name__)


class TowerChoice:
    """Adds the vision tower to plans, where it can be had."""

    def __init__(self, settings: RouterSettings) -> None:
        self.vision: ModelVision | None = None  # Set before the first plan, if the model has a tower that is wanted.
        self.why_not = "This model takes only text."  # What a client is told while the ring has no tower.
        self._settings = settings
        if not settings.images_per_prompt:
            self.why_not = "The server was started with --language-model-only, or a --limit-mm-per-prompt of 0 images."

    async def add_to(
        self,
        text_only: Plan,
        stages: Sequence[StageHandle],
        replan: Callable[[PlannedTower, pb.CheckReply], Awaitable[Plan]],
        is_required: bool = False,
    ) -> Plan:
        """Return the plan that `replan` makes with a tower and the check of its files, or else the `text_only` one."""
        if self.vision is None:
            return text_only
        try:
            for stage in stages:
                if not stage.has(Feature.IMAGES):
                    raise StagewiseError(f"{stage} runs an older release. Upgrade Stagewise there.")
            spec = self.vision.tower_spec(text_only.context)
            request = pb.CheckTowerRequest(model=text_only.spec, tower=spec)
            checked: pb.CheckTowerReply = await stages[0].reply(stages[0].stub.CheckTower(request))
            plan = await replan(PlannedTower(spec, checked.memory), checked.files)
            check_room_for_tower(self._settings, plan, text_only)
        except StagewiseError as error:
            if isinstance(error, StageFault) and error.lost:
                raise
            if is_required:
                raise StagewiseError(f"The new ring could not take images. {error}") from error
            self.go_without(error)
            return text_only
        return plan

    def go_without(self, error: StagewiseError) -> None:
        """Say why the ring will have no tower."""
        self.why_not = "The server runs without this model's vision tower, and its log says why."
        _log.warning("Only text is served, without images. %s", error)
