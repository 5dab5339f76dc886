"""Carries out `stagewise cluster add` and `drain`: checks the hosts, asks for the change, and waits for it."""

import asyncio
import contextlib
import time
from collections.abc import Sequence

from stagewise_proto.channels import Address
from stagewise_proto.errors import StagewiseError, listing
from stagewise_proto.links import LinkError, dial
from stagewise_router.control.changeover import Change, Changeover, Motive
from stagewise_router.control.cluster import Cluster
from stagewise_router.control.discovery import Directory
from stagewise_router.control.members import POLL_SECONDS
from stagewise_router.engine.engine import Engine
from stagewise_router.engine.streams import Unavailable
from stagewise_router.transport.stage_handle import StageHandle
from stagewise_router.transport.tasks import while_up

# A stage answers a first heartbeat within this many times --stage-timeout, even after waiting out a dead lease.
_TIMEOUTS_TO_ANSWER = 3


class HostCommands:
    """Adds and drains hosts. A refusal is a StagewiseError, and Unavailable means that the ring cannot change now."""

    def __init__(self, cluster: Cluster, engine: Engine, changeover: Changeover) -> None:
        self._cluster = cluster
        self._members = cluster.members
        self._settings = cluster.settings
        self._engine = engine
        self._changeover = changeover
        self._vetting = asyncio.Lock()  # Two commands for one address must not make two members of it.

    async def add(self, entries: Sequence[Address]) -> None:
        """Put these stages into the ring. If the ring is broken, its recovery may use them at once."""
        self._check_not_closing()
        with contextlib.ExitStack() as undo:
            async with self._vetting:
                stages = [await self._vetted(address, undo) for address in await self._addresses(entries)]
                for stage in stages:
                    if stage.is_spare:
                        stage.is_spare = False
                        undo.callback(setattr, stage, "is_spare", True)
                    self._members.enrol(stage)
            change = Change(Motive.COMMAND, joining=tuple(stages))
            try:
                await self._carry_out(change)
            finally:
                if not change.error:  # If the ring is still broken, its recovery may yet want them.
                    undo.pop_all()
                    self._members.note_added(stages)

    async def drain(self, addresses: Sequence[Address]) -> None:
        """Take these stages or spares out of the cluster, and keep them out until they are added again."""
        self._check_not_closing()
        if self._engine.refusal:
            raise Unavailable(self._engine.refusal)
        members = self._members
        stages = []
        for address in dict.fromkeys(addresses):
            if stage := members.find(address):
                stages.append(stage)
            elif address not in members.drained:
                known = listing([str(member.address) for member in members.everyone])
                raise StagewiseError(f"It is not in this cluster. Name one of {known}.")
        await self._carry_out(Change(Motive.COMMAND, leaving=tuple(stages)))

    async def _addresses(self, entries: Sequence[Address]) -> list[Address]:
        """Return the stages that these entries name. A DNS name may stand for several."""
        addresses = await asyncio.to_thread(Directory(entries, self._settings.credentials).survey)
        return list(dict.fromkeys(addresses))

    async def _vetted(self, address: Address, undo: contextlib.ExitStack) -> StageHandle:
        """Return the handle of a stage that answers, is free and has the ring's checkpoint."""
        stage_id = await asyncio.to_thread(self._identify, address)
        stage = self._members.find(address)
        if stage is None:
            for member in self._members.everyone:
                if member.info.stage_id == stage_id:
                    raise StagewiseError(f"That stage is in the cluster already, as {member.address}.")
            stage = self._members.connect(address)
            undo.callback(self._dismiss_unless_serving, stage)
        deadline = time.monotonic() + _TIMEOUTS_TO_ANSWER * self._settings.stage_timeout
        while not stage.is_available:
            if stage.refusal or time.monotonic() > deadline:
                raise StagewiseError(f"{address} {stage.fault or 'is stopping'}")
            await asyncio.sleep(POLL_SECONDS)
        await while_up([stage], self._cluster.check_checkpoint(stage))
        return stage

    def _identify(self, address: Address) -> str:
        """Return the id of the stage at an address, or raise with the reason why none answers. This blocks."""
        try:
            with dial(address, self._settings.credentials) as dialled:
                return dialled.info.stage_id
        except LinkError as error:
            raise StagewiseError(f"The router cannot use {address}: {error}") from error

    def _dismiss_unless_serving(self, stage: StageHandle) -> None:
        if stage in self._members.stages:  # A recovery has taken it meanwhile, so it no longer counts as drained.
            self._members.note_added([stage])
        else:
            self._members.dismiss(stage)

    async def _carry_out(self, change: Change) -> None:
        """Queue a change, and wait until it is over. Withdraw it if the ring stays broken, or the router stops."""
        commands, timeout = self._changeover.commands, self._settings.recovery_timeout
        commands.append(change)
        worked_at = time.monotonic()
        try:
            while not change.is_over.is_set():
                self._check_not_closing()
                if not self._engine.fault or self._engine.is_changing:
                    worked_at = time.monotonic()
                elif time.monotonic() > worked_at + timeout:
                    raise Unavailable(f"The ring has not recovered in {timeout:g} s: {self._engine.fault}.")
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await change.is_over.wait()
        finally:
            if change in commands:
                commands.remove(change)
        if change.error:
            raise change.error

    def _check_not_closing(self) -> None:
        if self._engine.closing:
            raise Unavailable("The server is shutting down.")
