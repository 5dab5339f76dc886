"""The router's handle on one stage: what it knows about the stage, and how it calls it."""

import asyncio
import functools
import logging
import time
from collections.abc import Awaitable, Sequence
from enum import StrEnum
from typing import Any, NoReturn, TypeVar

import grpc

from stagewise_proto import framing
from stagewise_proto.channels import Address
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError, gib
from stagewise_proto.features import Feature
from stagewise_proto.links import explain_loss
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.telemetry.trips import RemoteClock

_log = logging.getLogger(__name__)
_T = TypeVar("_T")

# At start-up no request is waiting, and the Hub or a slow disk may keep a stage waiting for many minutes.
_START_UP_PATIENCE_SECONDS = 3600.0


class StageState(StrEnum):
    """What a stage is doing for this router, as /status shows it."""

    WAITING = "waiting"  # It has never answered.
    CONNECTED = "connected"
    LOADING = "loading"
    LOADED = "loaded"
    SERVING = "serving"
    FAILED = "failed"


class StageFault(StagewiseError):
    """Something went wrong, and one stage is the cause."""

    def __init__(self, stage: "StageHandle", message: str, failed_step: int | None = None, lost: bool = False) -> None:
        super().__init__(message)
        self.stage = stage
        self.failed_step = failed_step  # The number of the step that it could not compute, if that is the fault.
        self.lost = lost  # Whether it stopped answering, and so may come back. Otherwise it answered with an error.


class LinkFault(StageFault):
    """A link has damaged or dropped a message, although both of its ends work. `stage` is one of them."""

    def __init__(self, stage: "StageHandle", message: str) -> None:
        super().__init__(stage, message, lost=True)


class StageHandle:
    """One stage or spare. Its Heartbeat keeps the connection open, and says when the stage goes down or comes up."""

    def __init__(self, address: Address, rank: int | None, router_id: str) -> None:
        self.address = address
        self.rank = rank  # Its place in the ring, or None for a spare.
        self.router_id = router_id
        self.is_spare = False  # Whether the operator wants it in the ring only in the place of another.
        self.is_kept = False  # Whether a ring that serves, or is being changed, depends on it.
        self.up_since = 0.0  # By `time.monotonic`.
        self.state = StageState.WAITING
        self.fault: str | None = "is waiting"  # Why it is down, worded to follow its name. None while it is up.
        self.refusal: str | None = None  # Set if it turns us away, for a reason that waiting will not cure.

        self.stub: Any = None
        # These two make the calls of the same names, but leave frames and events as bytes, for their checksums.
        self.raw_open: Any = None
        self.raw_forward: Any = None
        self.info = pb.StageInfo()
        self.progress = pb.Progress()
        self.progressed_at = 0.0  # When its download, load or compiler last moved on, by `time.perf_counter`.
        self.patience = _START_UP_PATIENCE_SECONDS  # For how long a call to it may go on without progress.

        self.answered_at = 0.0  # When it last answered a heartbeat.
        self.pulse = pb.Pulse()  # That answer.

        self.speed = 0.0  # In bytes of weights a second, once it has been measured.
        self.clock = RemoteClock()
        self._went_down = asyncio.Event()

    def __str__(self) -> str:
        return f"spare ({self.address})" if self.rank is None else f"stage {self.rank} ({self.address})"

    @property
    def is_up(self) -> bool:
        return self.fault is None

    @property
    def is_leaving(self) -> bool:
        """Whether it has been told to stop. That stays so once it has exited, until a new process answers."""
        return self.pulse.is_leaving

    @property
    def is_available(self) -> bool:
        """Whether a new ring may have it."""
        return self.is_up and not self.is_leaving

    @property
    def is_needed(self) -> bool:
        """Whether it should outlast a SIGTERM. Unless it is kept, that is only until it has reported the signal."""
        return self.is_kept or not self.is_leaving

    @property
    def link_address(self) -> str:
        """The address that the previous stage dials. Behind NAT, that is not the one that the router dials."""
        return self.info.advertised_address or str(self.address)

    @property
    def pinned_layers(self) -> range | None:
        """The only layers that it accepts, if it was started with --layers."""
        return range(self.info.pinned_layers.start, self.info.pinned_layers.end) or None

    @property
    def ranks(self) -> Sequence[pb.Rank]:
        """Its processes, one for each device. A stage of a release without tensor parallelism is a single one."""
        return self.pulse.ranks or [pb.Rank(device=self.info.device)]

    @property
    def rank_memory(self) -> Sequence[pb.RankMemory]:
        """What each of its processes needs for the layers that it has loaded."""
        loaded = self.info.loaded
        return loaded.ranks or [pb.RankMemory(weight_bytes=loaded.weight_bytes, working_bytes=loaded.working_bytes)]

    @property
    def activity(self) -> str:
        """What it is doing, worded to follow its name."""
        if self.fault:
            return self.fault
        done, total = self.progress.done_bytes, self.progress.total_bytes
        if not total:
            return f"is {self.state}"
        return f"is {self.progress.phase}, {gib(done)} of {gib(total)} ({done * 100 // total}%)"

    def use_channel(self, channel: grpc.aio.Channel, credentials: Credentials) -> None:
        """Make all further calls on this channel."""
        self.stub = credentials.aio_stub(channel)
        raw_open: Any = channel.unary_stream(framing.OPEN, pb.OpenRequest.SerializeToString)
        raw_forward: Any = channel.stream_unary(framing.FORWARD)
        self.raw_open = functools.partial(raw_open, metadata=credentials.metadata)
        self.raw_forward = functools.partial(raw_forward, metadata=credentials.metadata)

    def has(self, feature: Feature) -> bool:
        return feature in self.info.features

    def loaded_layers(self, spec: pb.ModelSpec) -> range | None:
        """Return the layers of this model that it has loaded, if any."""
        loaded = self.info.loaded
        return range(loaded.layers.start, loaded.layers.end) if loaded.model == spec else None

    async def reply(self, call: Awaitable[_T], next_stage: "StageHandle | None" = None) -> _T:
        """Wait for a call to this stage, and turn its failure into a StageFault.

        If the call makes the stage dial `next_stage`, and that is what fails, the fault is the next stage's.
        """
        try:
            return await self._while_it_progresses(call)
        except grpc.aio.AioRpcError as error:
            if error.code() is grpc.StatusCode.UNAVAILABLE:
                raise StageFault(self, f"{self} is lost: {self.explain_loss(error.details())}", lost=True) from error
            culprit = next_stage if next_stage and error.code() is grpc.StatusCode.ABORTED else self
            raise StageFault(culprit, f"{self}: {error.details()}") from error

    def explain_loss(self, details: str | None) -> str:
        """Put gRPC's account of a broken connection to it into plain words."""
        return explain_loss(str(self.address), details)

    async def refresh(self) -> None:
        """Ask it again for its `info`."""
        self.info = await self.reply(self.stub.Info(pb.InfoRequest()))

    async def until_down(self) -> NoReturn:
        """Wait until it is down, and then raise a StageFault."""
        if self.is_up:
            await self._went_down.wait()
        raise StageFault(self, f"{self} {self.fault or 'was lost for a moment'}", lost=True)

    def mark_up(self) -> None:
        if self.state is StageState.FAILED:
            _log.info("%s is back", self)
        self.state = StageState.CONNECTED
        self.up_since = time.monotonic()
        self.fault = None
        self.refusal = None
        self._went_down = asyncio.Event()

    def mark_lost(self, cause: str) -> None:
        """Note that it cannot be reached."""
        self.refusal = None
        if self.state is not StageState.WAITING:  # One that has never answered may simply not have started yet.
            self._mark_down("has stopped, as it was told to" if self.is_leaving else f"is lost: {cause}")

    def mark_refusing(self, reason: str) -> None:
        """Note that it answers, but turns us away."""
        self.refusal = reason
        self._mark_down(f"refuses: {reason}")

    def mark_dismissed(self) -> None:
        """Note that the router has let go of it, so that nothing goes on waiting for it."""
        self.state = StageState.FAILED
        self._mark_down("has been removed from the cluster")

    def mark_stuck(self) -> None:
        self._mark_down("is stuck in a step. Restart it")

    async def _while_it_progresses(self, call: Awaitable[_T]) -> _T:
        """Wait for a call, but give it up after `patience` seconds without progress."""
        began = time.perf_counter()
        task = asyncio.ensure_future(call)
        try:
            while not task.done():
                waited = time.perf_counter() - max(began, self.progressed_at)
                if waited >= self.patience:
                    self.patience *= 2  # It may only be slow, and then some later try must be long enough.
                    raise StageFault(
                        self, f"{self} has made no progress for {waited:.0f} s. See its log, and restart it."
                    )
                await asyncio.wait([task], timeout=self.patience - waited)
            return task.result()
        finally:
            task.cancel()

    def _mark_down(self, fault: str) -> None:
        if self.rank is None and self.state is not StageState.FAILED:  # For a stage of the ring, recovery logs it.
            _log.log(logging.INFO if self.is_leaving else logging.WARNING, "%s %s", self, fault)
        self.state = StageState.FAILED
        self.fault = fault
        self.progress = pb.Progress()
        self._went_down.set()
