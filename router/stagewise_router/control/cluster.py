"""The steps that start-up, recovery and planned changes share: making a plan, and forming a ring from it."""

from collections.abc import Sequence

from stagewise_proto.channels import Address
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.control.assembly import DrafterFailed, TowerFailed, assemble
from stagewise_router.control.drafter_choice import DrafterChoice
from stagewise_router.control.lineup import Lineup
from stagewise_router.control.members import Members
from stagewise_router.control.preflight import Preflight
from stagewise_router.control.tower_choice import TowerChoice
from stagewise_router.placement.pipeline import Pipeline
from stagewise_router.placement.plan import Plan
from stagewise_router.placement.sizing import DoesNotFit
from stagewise_router.settings import RouterSettings
from stagewise_router.transport.ring import Ring
from stagewise_router.transport.stage_handle import StageHandle
from stagewise_router.transport.tasks import while_up


class Cluster:
    """Forms rings out of `members.stages`. Its methods raise a StageFault as soon as one of those stages is lost."""

    def __init__(
        self, settings: RouterSettings, source: pb.ModelSource, stages: Sequence[Address], spares: Sequence[Address]
    ) -> None:
        self.settings = settings
        self.spec = settings.spec(source)
        self.members = Members(settings, stages, spares)
        self.drafter_choice = DrafterChoice(settings, source)
        self.tower_choice = TowerChoice(settings)
        self._preflight = Preflight(settings, self.spec, self.drafter_choice, self.tower_choice)
        self._ring: Ring | None = None

    async def plan(self, split: tuple[range, ...] | None, previous: Pipeline | None = None) -> Plan:
        """Check the stages and make a plan for them, with the given split or else the best."""
        stages = self.members.stages
        return await while_up(stages, self._preflight.make_plan(stages, split, previous))

    async def plan_successor(self, lineup: Lineup[StageHandle], serving: Pipeline) -> Plan:
        """Check another lineup and make a plan for it, while a ring serves. It must take images if that ring does."""
        must_see = serving.plan.tower is not None
        return await self._preflight.make_plan(lineup.stages, lineup.split, serving, must_see=must_see)

    async def check_checkpoint(self, stage: StageHandle) -> None:
        """Raise a StageFault unless a stage has the ring's checkpoint."""
        await self._preflight.check_checkpoint(stage)

    async def form(self, plan: Plan, previous: Pipeline | None = None, must_see: bool = False) -> tuple[Pipeline, Ring]:
        """Load the stages, allocate their caches, and open a new epoch. With `must_see`, a planned tower must work."""
        stages = self.members.stages
        pipeline = await while_up(stages, self._assemble(plan, previous, must_see))
        ring = self._ring = Ring(stages, self.settings.stage_timeout)
        try:
            await while_up(stages, ring.open())
        except BaseException:
            ring.close()
            raise
        return pipeline, ring

    async def _assemble(self, plan: Plan, previous: Pipeline | None, must_see: bool) -> Pipeline:
        """Carry out a plan. If only loading shows that its drafter or tower fails or does not fit, go without that."""
        stages = self.members.stages
        may_draft = may_see = True
        while True:
            try:
                return await assemble(self.settings, stages, plan, previous)
            except (DrafterFailed, TowerFailed, DoesNotFit) as error:
                if self._is_the_tower_at_fault(plan, error):
                    if must_see:
                        raise StagewiseError(f"The new ring could not take images. {error}") from error
                    self.tower_choice.go_without(error)
                    may_see = False
                elif plan.drafter:
                    self.drafter_choice.go_without(error, is_start_up=previous is None)
                    may_draft = False
                else:
                    raise
            plan = await self._preflight.make_plan(stages, plan.split, previous, may_draft, may_see, must_see)

    def _is_the_tower_at_fault(self, plan: Plan, error: StagewiseError) -> bool:
        """Say whether to give up the tower. If memory is short, a drafter that nobody named goes first."""
        if plan.tower is None or isinstance(error, DrafterFailed):
            return False
        return isinstance(error, TowerFailed) or plan.drafter is None or bool(self.settings.speculative_model)

    async def close(self) -> None:
        """End the epoch and every heartbeat, which frees the stages for another router."""
        if self._ring:
            self._ring.close()
        await self.members.close()
