"""Runs the ring, and forms a new one whenever it breaks. `lineup.py` decides which rings to try."""

import asyncio
import logging
import time
from typing import NoReturn

from stagewise_proto.errors import StagewiseError, describe_layers
from stagewise_router.control.assembly import load_ids
from stagewise_router.control.cluster import Cluster
from stagewise_router.control.lineup import Lineup, Outage
from stagewise_router.control.members import POLL_SECONDS
from stagewise_router.engine.engine import Engine
from stagewise_router.placement.cuts import most_stages
from stagewise_router.placement.pipeline import Pipeline
from stagewise_router.placement.sizing import DoesNotFit
from stagewise_router.transport.ring import Ring
from stagewise_router.transport.stage_handle import LinkFault, StageFault, StageHandle, StageState

_log = logging.getLogger(__name__)

# A stage that makes no progress for this share of --recovery-timeout is passed over. That leaves time to try another.
_PATIENCE_SHARE = 1 / 3


class _OldRingIsBack(Exception):
    """The broken ring's own stages have returned with their weights, so no replacement is needed."""


class Supervisor:
    """Keeps an engine supplied with a working ring."""

    def __init__(self, cluster: Cluster, engine: Engine) -> None:
        self._cluster = cluster
        self._members = cluster.members
        self._settings = cluster.settings
        self._engine = engine

    async def run(self) -> NoReturn:
        """Serve on the engine's ring until it breaks, recover, and so on for ever."""
        fault = await self._serve()
        outage = self._new_outage()
        while True:
            if not isinstance(fault, LinkFault):  # What a link does to a step is no request's doing.
                self._engine.assign_blame(_cause(fault), fault.failed_step)
            self._engine.pause(_cause(fault), time.monotonic() - outage.began)
            lineup = await self._recover(outage)

            opened = time.monotonic()
            fault = await self._serve()
            broke_at_once = time.monotonic() < opened + self._settings.stage_timeout
            is_the_rings_own = isinstance(fault, LinkFault) or (broke_at_once and fault.failed_step is None)
            if is_the_rings_own and not self._engine.ring.results:
                outage.reject(lineup, fault.stage, time.monotonic())  # This ring never worked, so the outage goes on.
            else:
                outage = self._new_outage()

    async def _serve(self) -> StageFault:
        """Let the engine's ring run, and return the fault that ends it."""
        ring = self._engine.ring
        self._members.may_forget_spares = True
        fault = await ring.run(self._engine.on_event)
        self._members.may_forget_spares = False
        ring.close()
        _log.error("The ring is broken: %s. Requests wait while it recovers.", _cause(fault))
        for stage in self._members.stages:
            stage.state = StageState.LOADED if stage.is_up and stage is not fault.stage else StageState.FAILED
        return fault

    def _new_outage(self) -> Outage[StageHandle]:
        plan = self._engine.pipeline.plan
        broken = Lineup(tuple(self._members.stages), plan.split)
        grace = self._settings.resplit_after
        settle = min(self._settings.stage_timeout, grace)
        return Outage(broken, time.monotonic(), grace, settle, most_stages(plan.model))

    async def _recover(self, outage: Outage[StageHandle]) -> Lineup[StageHandle]:
        """Try one lineup after another until a ring opens. Resume the engine on that, and return its lineup."""
        logged = set[Lineup[StageHandle]]()
        self._members.set_patience(max(self._settings.stage_timeout, _PATIENCE_SHARE * self._settings.recovery_timeout))
        while True:
            lineup = outage.propose(self._members.up_with_layers(self._cluster.spec), time.monotonic())
            if lineup is None:
                await self._members.wait_for_change()
                continue
            self._members.assign_ranks(lineup.stages)
            try:
                pipeline, ring = await self._attempt(lineup, outage.broken)
            except _OldRingIsBack:
                pass
            except StagewiseError as error:
                if lineup not in logged:
                    logged.add(lineup)
                    _log.warning("Cannot recover yet: %s", error)
                outage.reject(lineup, _culprit(error, lineup), time.monotonic())
            else:
                self._engine.resume(pipeline, ring)
                _log.info("Recovered in %.1f s: %s", time.monotonic() - outage.began, _describe(lineup, pipeline))
                return lineup
            self._members.assign_ranks(outage.broken.stages)

    async def _attempt(self, lineup: Lineup[StageHandle], broken: Lineup[StageHandle]) -> tuple[Pipeline, Ring]:
        """Form a ring of this lineup. That may take long, so it gives way if the broken ring's stages come back."""
        previous = self._engine.pipeline

        async def form() -> tuple[Pipeline, Ring]:
            return await self._cluster.form(await self._cluster.plan(lineup.split, previous), previous)

        def old_stages_are_up() -> bool:
            return all(stage.is_up for stage in broken.stages)

        is_replacement = not old_stages_are_up()
        forming = asyncio.create_task(form())
        try:
            while True:
                await asyncio.wait([forming], timeout=POLL_SECONDS)
                if forming.done():
                    return forming.result()
                if is_replacement and old_stages_are_up() and load_ids(broken.stages) == previous.load_ids:
                    raise _OldRingIsBack
        finally:
            forming.cancel()


def _cause(fault: StageFault) -> str:
    """Word a fault so that it fits inside another sentence."""
    return str(fault).rstrip(".")


def _culprit(error: StagewiseError, lineup: Lineup[StageHandle]) -> StageHandle | None:
    """Return the stage that made an attempt fail, if the error names one."""
    if isinstance(error, StageFault):
        return error.stage
    if isinstance(error, DoesNotFit):
        return lineup.stages[error.stage]
    return None


def _describe(lineup: Lineup[StageHandle], pipeline: Pipeline) -> str:
    stages = zip(lineup.stages, pipeline.plan.split, strict=True)
    return ", ".join(f"{stage} has layers {describe_layers(layers)}" for stage, layers in stages)
