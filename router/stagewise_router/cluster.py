"""Keeps a ring whole: forms it at start-up, and again whenever it breaks."""

import asyncio
import contextlib
import itertools
import logging
import secrets
import time
from collections.abc import Sequence
from typing import NoReturn

from stagewise_proto.channels import Address
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router import assembly, lineup
from stagewise_router.assembly import Pipeline
from stagewise_router.engine import Engine
from stagewise_router.plan import Plan
from stagewise_router.planning import Planner
from stagewise_router.ring import Ring
from stagewise_router.settings import RouterSettings
from stagewise_router.stages import Stage, StageFault, while_up

_log = logging.getLogger(__name__)
_REMINDER_SECONDS, _RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 10, 0.5, 5


class Cluster:
    def __init__(
        self, settings: RouterSettings, source: pb.ModelSource, stages: Sequence[Address], spares: Sequence[Address]
    ) -> None:
        self._settings, self._planner, router_id = settings, Planner(settings, source), secrets.token_hex(8)
        self.stages = [Stage(address, rank, settings, router_id) for rank, address in enumerate(stages)]
        self._members = self.stages + [Stage(address, None, settings, router_id) for address in spares]
        self._changed = asyncio.Event()
        self._watchers: list[asyncio.Task[NoReturn]] = []
        self._ring: Ring | None = None

    @property
    def spares(self) -> list[Stage]:
        return [stage for stage in self._members if stage not in self.stages]

    async def plan(self) -> Plan:
        """Wait for the stages however long it takes, since processes start in any order."""
        self._watchers = [asyncio.create_task(stage.watch(self._changed.set)) for stage in self._members]
        began = reminded = time.monotonic()
        while True:
            for stage in self.stages:
                if stage.refusal:
                    raise StagewiseError(f"{stage}: {stage.refusal}")
            absent = [stage for stage in self.stages if stage.fault]
            loaded, waited = self._already_loaded(), time.monotonic() - began
            # The last router may have left a working ring of other stages than those listed.
            if loaded and (waited > self._settings.stage_timeout if absent else len(loaded) == len(self.stages)):
                self._seat(loaded)
                break
            if not absent and (waited > _RETRY_SECONDS or not any(stage.fault for stage in self.spares)):
                break
            if time.monotonic() > reminded + _REMINDER_SECONDS:
                reminded = time.monotonic()
                for stage in absent:
                    _log.warning("Waiting for %s. Is it listening, with the port open and the same use of TLS?", stage)
            await self._pause(_RETRY_SECONDS)
        if loaded == self.stages:
            with contextlib.suppress(StagewiseError):  # Under new flags it may no longer fit.
                split = tuple(filter(None, map(self._held, loaded)))
                return await while_up(self.stages, self._planner.plan(self.stages, split))
        return await while_up(self.stages, self._planner.plan(self.stages, self._settings.split))

    async def form(self, plan: Plan, previous: Pipeline | None = None) -> tuple[Pipeline, Ring]:
        pipeline = await while_up(self.stages, assembly.assemble(self._settings, self.stages, plan, previous))
        self._ring = ring = Ring(self.stages, self._settings.stage_timeout)
        await while_up(self.stages, ring.open())
        return pipeline, ring

    async def supervise(self, engine: Engine, ring: Ring) -> NoReturn:
        while True:
            fault = await ring.run(engine.on_result)
            began = time.monotonic()
            ring.close()
            _log.error("The ring is broken: %s. Requests wait while it recovers.", str(fault).rstrip("."))
            engine.pause(str(fault).rstrip("."), fault.failed_step)
            for stage in self.stages:
                stage.state = "failed" if stage.fault or stage is fault.stage else "loaded"
            pipeline, ring = await self._recover(engine.pipeline, began)
            engine.resume(pipeline, ring)
            layers = ", ".join(
                f"{stage} has {p.start}:{p.stop}" for stage, p in zip(self.stages, pipeline.plan.split, strict=True)
            )
            _log.info("Recovered in %.1f s: %s", time.monotonic() - began, layers)

    async def close(self) -> None:
        if self._ring:
            self._ring.close()
        for watcher in self._watchers:
            watcher.cancel()
        await asyncio.gather(*self._watchers, return_exceptions=True)

    async def _recover(self, previous: Pipeline, began: float) -> tuple[Pipeline, Ring]:
        slots, said, delay = self.stages, set[str](), _RETRY_SECONDS
        # Within one round: stages that failed, and spares that could not take over a range as it is.
        failed, misfits = set[Stage](), set[Stage]()
        while True:
            may_resplit = time.monotonic() >= began + self._settings.resplit_after
            stages, split = self._propose(slots, previous.plan.split, failed, misfits, may_resplit)
            if stages:
                self._seat(stages)
                try:
                    return await self.form(
                        await while_up(stages, self._planner.plan(stages, split, previous)), previous
                    )
                except StagewiseError as error:
                    if str(error) not in said:
                        said.add(str(error))
                        _log.warning("Cannot recover yet: %s", error)
                    if self._ring:
                        self._ring.close()
                    self._seat(slots)
                    newcomers = set(stages) - set(slots) if split else set()
                    culprits = {error.stage} if isinstance(error, StageFault) else newcomers
                    misfits |= culprits & newcomers
                    failed |= culprits - newcomers
                    if culprits:
                        continue
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS) if stages or failed or misfits else _RETRY_SECONDS
            failed, misfits = set(), set()
            await self._pause(delay)

    def _propose(
        self,
        slots: Sequence[Stage],
        split: tuple[range, ...],
        failed: set[Stage],
        misfits: set[Stage],
        may_resplit: bool,
    ) -> tuple[list[Stage], tuple[range, ...] | None]:
        """The same split if every slot can be filled. Otherwise, in time, a new one over all who are left."""
        held = {stage: self._held(stage) for stage in self._members if not stage.fault and stage not in failed}
        filled = list(filter(None, lineup.fill(slots, split, [each for each in held if each not in misfits], held)))
        if len(filled) == len(slots):
            return filled, split
        filled = list(filter(None, lineup.fill(slots, split, held, held)))
        return [*filled, *(stage for stage in held if stage not in filled)][: split[-1].stop * may_resplit], None

    def _already_loaded(self) -> list[Stage]:
        held = {stage: self._held(stage) for stage in self._members if not stage.fault}
        count = max((stage.info.loaded.model_layers for stage, part in held.items() if part), default=0)
        found, wanted = lineup.already_loaded(held, count), self._settings.split
        is_listed_order = all(
            a.rank < b.rank for a, b in itertools.pairwise(found) if a.rank is not None and b.rank is not None
        )
        return found if is_listed_order and wanted in (None, tuple(held[stage] for stage in found)) else []

    def _held(self, stage: Stage) -> range | None:
        return stage.layers_of(self._planner.spec)

    def _seat(self, stages: Sequence[Stage]) -> None:
        self.stages = list(stages)
        for stage in self._members:
            stage.rank = self.stages.index(stage) if stage in self.stages else None
            if stage.rank is None and not stage.fault:
                stage.state = "connected"

    async def _pause(self, seconds: float) -> None:
        """Or less, if a stage comes or goes."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), seconds)
        self._changed.clear()
