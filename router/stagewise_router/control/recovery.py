"""Runs the ring, and forms a new one whenever it breaks or is to change.

`lineup.py` decides which rings to try after a fault, and `changeover.py` prepares planned changes.
"""

import asyncio
import logging
import math
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from stagewise_proto.errors import StagewiseError, describe_layers
from stagewise_router.control.assembly import load_ids
from stagewise_router.control.changeover import Changeover, Successor, Vacancy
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


class _Recovered(NamedTuple):
    """How and when an outage seemed to end."""

    outage: Outage[StageHandle]
    lineup: Lineup[StageHandle]
    at: float


class Supervisor:
    """Keeps an engine supplied with a working ring."""

    def __init__(self, cluster: Cluster, engine: Engine, changeover: Changeover) -> None:
        self._cluster = cluster
        self._members = cluster.members
        self._settings = cluster.settings
        self._engine = engine
        self._changeover = changeover

    async def run(self) -> NoReturn:
        """Serve on the engine's ring until it breaks or is to change, form the next, and so on for ever."""
        self._members.set_patience(max(self._settings.stage_timeout, _PATIENCE_SHARE * self._settings.recovery_timeout))
        recovery: _Recovered | None = None  # Set if the engine's ring has come from a recovery.
        while True:
            outage: Outage[StageHandle] | None
            match await self._serve():
                case Successor() as successor:
                    outage = await self._switch_to(successor)
                case Vacancy() as vacancy:
                    outage = self._pause_for_vacancy(vacancy)
                case StageFault() as fault if fault.stage.is_leaving and fault.failed_step is None:
                    outage = self._pause_for_early_exit(fault.stage)
                case StageFault() as fault:
                    outage = self._pause_for_fault(fault, recovery)
            recovery = None
            if outage:
                self._changeover.current = None
                self._members.keep([])  # No ring serves, so a stage that is stopping has nothing to wait for.
                recovery = _Recovered(outage, await self._recover(outage), time.monotonic())

    async def _serve(self) -> StageFault | Successor | Vacancy:
        """Let the engine's ring run until it breaks or a change is ready. Then close it, and return which it was."""
        ring = self._engine.ring
        self._members.keep(self._members.stages)
        self._members.may_forget_spares = True
        running = asyncio.create_task(ring.run(self._engine.on_event))
        preparing = asyncio.create_task(self._changeover.prepare_next())
        try:
            await asyncio.wait([running, preparing], return_when=asyncio.FIRST_COMPLETED)
        finally:
            running.cancel()
            preparing.cancel()
        await asyncio.wait([running, preparing])
        self._members.may_forget_spares = False
        ring.close()
        for stage in self._members.stages:
            stage.state = StageState.LOADED if stage.is_up else StageState.FAILED
        return preparing.result() if running.cancelled() else running.result()

    async def _switch_to(self, successor: Successor) -> Outage[StageHandle] | None:
        """Make a prepared change. If that fails, return the outage in which the old ring is to recover."""
        change, outage = successor.change, self._new_outage()
        self._engine.pause(str(change), 0, is_change=True)
        self._members.keep([*outage.broken.stages, *successor.stages])
        self._members.assign_ranks(successor.stages)
        previous = self._engine.pipeline
        try:
            pipeline, ring = await self._cluster.form(successor.plan, previous, must_see=bool(previous.plan.tower))
        except StagewiseError as error:
            cause = f"{change} has failed: {_cause(error)}"
            _log.error("The ring is broken: %s. Requests wait while it recovers.", cause)
            self._members.assign_ranks(outage.broken.stages)
            self._engine.pause(cause, time.monotonic() - outage.began)
            self._changeover.finish(change, error)
            return outage
        self._engine.resume(pipeline, ring)
        seconds = time.monotonic() - outage.began
        _log.info("Changed the ring in %.1f s, %s: %s", seconds, change, _describe(successor.stages, pipeline))
        self._changeover.finish(change)
        return None

    def _pause_for_vacancy(self, vacancy: Vacancy) -> Outage[StageHandle]:
        """Let stopping stages go although the model needs them. They are most likely being restarted."""
        cause = f"{' and '.join(map(str, vacancy.change.leaving))} had to stop"
        _log.warning("Requests wait for a stage to come back, since %s. %s", cause, vacancy.reason)
        self._engine.pause(cause, 0)
        return self._new_outage()

    def _pause_for_early_exit(self, stage: StageHandle) -> Outage[StageHandle]:
        """Go on without a stopping stage that could not wait for its drain.

        It is waited for only if the layers may not be split anew, or if a ring without it would cut requests short.
        """
        cause = f"{stage} has stopped before its drain was ready"
        _log.warning("Requests wait, since %s. To avoid that, give it a longer --drain-timeout.", cause)
        self._engine.pause(cause, 0)
        if self._settings.resplit_after == math.inf or self._engine.coming_limit:
            return self._new_outage()
        return self._new_outage(grace=0)

    def _pause_for_fault(self, fault: StageFault, recovery: _Recovered | None) -> Outage[StageHandle]:
        """Hold a fault against the requests in flight, and return the outage that it begins or continues."""
        _log.error("The ring is broken: %s. Requests wait while it recovers.", _cause(fault))
        fault.stage.state = StageState.FAILED
        self._changeover.note_fault(_cause(fault))
        outage = self._new_outage()
        if recovery and not self._engine.ring.results:
            broke_at_once = time.monotonic() < recovery.at + self._settings.stage_timeout
            if isinstance(fault, LinkFault) or (broke_at_once and fault.failed_step is None):
                outage = recovery.outage  # This ring never worked, so the outage goes on.
                outage.reject(recovery.lineup, fault.stage, time.monotonic())
        if not isinstance(fault, LinkFault):  # What a link does to a step is no request's doing.
            self._engine.assign_blame(_cause(fault), fault.failed_step)
        self._engine.pause(_cause(fault), time.monotonic() - outage.began)
        return outage

    def _new_outage(self, grace: float | None = None) -> Outage[StageHandle]:
        plan = self._engine.pipeline.plan
        broken = Lineup(tuple(self._members.stages), plan.split)
        if grace is None:
            grace = self._settings.resplit_after
        settle = min(self._settings.stage_timeout, grace)
        return Outage(broken, time.monotonic(), grace, settle, most_stages(plan.model))

    async def _recover(self, outage: Outage[StageHandle]) -> Lineup[StageHandle]:
        """Try one lineup after another until a ring opens. Resume the engine on that, and return its lineup."""
        logged = set[Lineup[StageHandle]]()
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
                seconds = time.monotonic() - outage.began
                _log.info("Recovered in %.1f s: %s", seconds, _describe(lineup.stages, pipeline))
                return lineup
            self._members.assign_ranks(outage.broken.stages)

    async def _attempt(self, lineup: Lineup[StageHandle], broken: Lineup[StageHandle]) -> tuple[Pipeline, Ring]:
        """Form a ring of this lineup. That may take long, so it gives way if the broken ring's stages come back."""
        previous = self._engine.pipeline

        async def form() -> tuple[Pipeline, Ring]:
            return await self._cluster.form(await self._cluster.plan(lineup.split, previous), previous)

        def old_stages_are_up() -> bool:
            return all(stage.is_available for stage in broken.stages)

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


def _cause(fault: StagewiseError) -> str:
    """Word a fault so that it fits inside another sentence."""
    return str(fault).rstrip(".")


def _culprit(error: StagewiseError, lineup: Lineup[StageHandle]) -> StageHandle | None:
    """Return the stage that made an attempt fail, if the error names one."""
    if isinstance(error, StageFault):
        return error.stage
    if isinstance(error, DoesNotFit):
        return lineup.stages[error.stage]
    return None


def _describe(ring: Sequence[StageHandle], pipeline: Pipeline) -> str:
    stages = zip(ring, pipeline.plan.split, strict=True)
    return ", ".join(f"{stage} has layers {describe_layers(layers)}" for stage, layers in stages)
