"""Keeps the list of all stages and spares, with a heartbeat to each."""

import asyncio
import contextlib
import itertools
import logging
import secrets
from collections.abc import Sequence
from typing import NoReturn

from stagewise_proto.channels import Address
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.control.discovery import Directory
from stagewise_router.settings import RouterSettings
from stagewise_router.transport.heartbeat import Heartbeat
from stagewise_router.transport.stage_handle import StageHandle, StageState

_log = logging.getLogger(__name__)

POLL_SECONDS = 0.25  # How often start-up and recovery look again, for the things that only time changes.
_DNS_POLL_SECONDS = 1
_POLLS_PER_SURVEY = 5  # A name that has stood for one stage seldom becomes several, so it is looked up less often.


class Members:
    """Every stage that the router knows of. Those that have a rank make up the ring, and the rest are spares."""

    listed: list[StageHandle]  # The stages that --stage names, in its order.
    stages: list[StageHandle]  # The ring, in order of rank.
    everyone: list[StageHandle]  # In the order in which the flags list them, and then in that of their arrival.

    def __init__(self, settings: RouterSettings, stages: Sequence[Address], spares: Sequence[Address]) -> None:
        self.may_forget_spares = False  # It is set only while the ring serves, since a recovery may want any member.
        self.drained: list[Address] = []  # These stay out, even if DNS names them, until they are added again.
        self._added: set[Address] = set()  # These stay in, although DNS does not name them.
        self._settings = settings
        self._patience: float | None = None  # It is set from the first recovery on.
        self._router_id = secrets.token_hex(8)
        self._stage_directory = Directory(stages, settings.credentials)
        self._spare_directory = Directory(spares, settings.credentials)
        self._changed = asyncio.Event()
        self._heartbeats: dict[StageHandle, asyncio.Task[NoReturn]] = {}
        self._make_handles(stages, spares)  # These stand in /status until DNS has answered.
        self._discovering = asyncio.create_task(self._discover())
        self._following_dns: asyncio.Task[None] | None = None

    @property
    def spares(self) -> list[StageHandle]:
        return [member for member in self.everyone if member not in self.stages]

    async def start(self) -> None:
        """Wait until DNS has named enough stages, and from then on follow its changes."""
        await self._discovering
        self._following_dns = asyncio.create_task(self._follow_dns())

    async def close(self) -> None:
        tasks = [task for task in (self._discovering, self._following_dns, *self._heartbeats.values()) if task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def find(self, address: Address) -> StageHandle | None:
        """Return the member that has this address, if any."""
        return next((member for member in self.everyone if member.address == address), None)

    def connect(self, address: Address) -> StageHandle:
        """Start a heartbeat to a stage. No ring uses it until it is enrolled."""
        newcomer = StageHandle(address, None, self._router_id)
        newcomer.patience = self._patience or newcomer.patience
        self._watch(newcomer)
        return newcomer

    def enrol(self, stage: StageHandle) -> None:
        """Make a member of a connected stage. One that --stage lists gets its old place in the order."""
        if stage in self.everyone:
            return
        self.listed = [stage if each.address == stage.address else each for each in self.listed]
        self.everyone.append(stage)
        self.everyone.sort(key=lambda each: self.listed.index(each) if each in self.listed else len(self.listed))

    def note_added(self, stages: Sequence[StageHandle]) -> None:
        """Remember that the operator wants these stages, whatever DNS or an earlier drain says."""
        self._added.update(stage.address for stage in stages)
        self.drained = [address for address in self.drained if address not in self._added]

    def dismiss(self, stage: StageHandle) -> None:
        """Forget a stage that is in no ring, and end its lease."""
        if stage in self.everyone:
            self.everyone.remove(stage)
        if heartbeat := self._heartbeats.pop(stage, None):
            heartbeat.cancel()
            stage.mark_dismissed()

    def drain(self, stage: StageHandle) -> None:
        """Dismiss a stage, and keep it out until it is added again."""
        if stage.address not in self.drained:
            _log.info("%s is drained, and can be stopped", stage.address)
            self.drained.append(stage.address)
        self._added.discard(stage.address)
        self.dismiss(stage)

    def keep(self, stages: Sequence[StageHandle]) -> None:
        """Have these members, and no others, go on serving after a SIGTERM."""
        for member in self.everyone:
            member.is_kept = member in stages

    def assign_ranks(self, stages: Sequence[StageHandle]) -> None:
        """Make these members the ring, in this order, and all others spares."""
        self.stages = list(stages)
        for rank, stage in enumerate(self.stages):
            stage.rank = rank
        for spare in self.spares:
            spare.rank = None
            if spare.is_up:
                spare.state = StageState.CONNECTED

    def set_patience(self, seconds: float) -> None:
        """Set for how long a call to any member may go on without progress."""
        self._patience = seconds
        for member in self.everyone:
            member.patience = seconds

    def up_with_layers(self, spec: pb.ModelSpec) -> dict[StageHandle, range | None]:
        """Map each member that is up, and not about to stop, to the layers of this model that it has loaded."""
        return {member: member.loaded_layers(spec) for member in self.everyone if member.is_available}

    async def wait_for_change(self) -> None:
        """Wait until a member goes down or comes up, but only for a moment."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(POLL_SECONDS):
                await self._changed.wait()
        self._changed.clear()

    def _make_handles(self, stages: Sequence[Address], spares: Sequence[Address]) -> None:
        self.listed = [StageHandle(address, rank, self._router_id) for rank, address in enumerate(stages)]
        self.stages = self.listed
        self.everyone = self.listed + [StageHandle(address, None, self._router_id) for address in spares]
        for spare in self.spares:
            spare.is_spare = True

    def _watch(self, member: StageHandle) -> None:
        self._heartbeats[member] = asyncio.create_task(Heartbeat(member, self._settings, self._changed.set).run())

    async def _discover(self) -> None:
        """Resolve the names in --stage and --spare. Pods enter DNS one by one, so it waits for --min-stages of them."""
        wanted, logged_count = self._settings.min_stages, 0
        while len(stages := await asyncio.to_thread(self._stage_directory.survey)) < wanted:
            if len(stages) != logged_count:
                logged_count = len(stages)
                names = ", ".join(map(str, self._stage_directory.entries))
                _log.warning("Waiting for --min-stages %d: so far %s gives at most %d.", wanted, names, len(stages))
            await asyncio.sleep(_DNS_POLL_SECONDS)
        self._settings.check_stage_count(len(stages))
        self._make_handles(stages, await asyncio.to_thread(self._spare_directory.survey))
        for member in self.everyone:
            self._watch(member)

    async def _follow_dns(self) -> None:
        """Make a member of each new address. That is how a new pod gets in, or one that has a new address."""
        directories = self._stage_directory, self._spare_directory
        if not any(directory.can_change for directory in directories):
            return
        for poll in itertools.count(1):
            await asyncio.sleep(_DNS_POLL_SECONDS)
            addresses = []
            for directory in directories:
                found = await asyncio.to_thread(directory.stages if poll % _POLLS_PER_SURVEY else directory.survey)
                self._take_in(found, directory)
                addresses += found
            if self.may_forget_spares:
                self._forget_spares_that_left(addresses)

    def _take_in(self, addresses: Sequence[Address], directory: Directory) -> None:
        for old, new in directory.renamed.items():
            if member := self.find(old):
                member.address = new
            if old in self.drained:
                self.drained[self.drained.index(old)] = new
        for address in addresses:
            if address not in self.drained and all(known.address != address for known in self._heartbeats):
                _log.info("%s has appeared in DNS", address)
                newcomer = self.connect(address)
                newcomer.is_spare = directory is self._spare_directory
                self.enrol(newcomer)

    def _forget_spares_that_left(self, addresses: Sequence[Address]) -> None:
        for spare in self.spares:
            if not spare.is_up and spare.address not in addresses and spare.address not in self._added:
                self.dismiss(spare)
