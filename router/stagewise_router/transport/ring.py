"""The gRPC streams of one epoch, which carry steps into the first stage and results out of the last."""

import asyncio
import contextlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from stagewise_proto import framing
from stagewise_proto.checksums import DamagedMessage, LinkChecksums
from stagewise_proto.features import Feature
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.telemetry.timeline import Timeline
from stagewise_router.telemetry.trips import Departure, Trip, trace
from stagewise_router.transport.stage_handle import LinkFault, StageFault, StageHandle, StageState

# One fault causes others, which may be heard of first. So after the first we listen this long, and pick the cause.
_SECONDS_TO_COLLECT_FAULTS = 0.1
_EPOCH_BITS = 62
# A step counts as dropped when every stage has been idle for this many times --stage-timeout. That is long, because a
# stage is idle until a whole frame has crossed its link.
_IDLE_TIMEOUTS_FOR_A_DROPPED_STEP = 4
_CHECK_HARDWARE = "If that happens again, check the cables, network cards and memory on the way"


class _Hearsay(StageFault):
    """A stage has lost its link to the next one, which is `stage`. That one may have had a fault of its own."""


class _EventStream:
    """The events of one stage's Open call."""

    def __init__(self, stage: StageHandle, request: pb.OpenRequest) -> None:
        self.call: Any = stage.raw_open(request)
        self._stage = stage
        self._checksums = LinkChecksums(request.checksums_on_events)

    async def read(self) -> pb.Event | None:
        """Return the next event, or None if the stage has ended the call."""
        message = await self.call.read()
        if not isinstance(message, bytes):
            return None
        try:
            return pb.Event.FromString(self._checksums.verify(message))
        except (DamagedMessage, DecodeError) as error:
            link = f"the link from {self._stage} to the router"
            raise LinkFault(self._stage, f"{link} has damaged a message. {_CHECK_HARDWARE}") from error


class Ring:
    """Links these stages for one epoch. A ring that has broken is never used again."""

    def __init__(self, stages: Sequence[StageHandle], timeout: float) -> None:
        self.epoch = secrets.randbits(_EPOCH_BITS) + 1  # It is random, so that no two routers share one, and never 0.
        self.addresses = [str(stage.address) for stage in stages]
        self.timeline = Timeline()
        self.results = 0  # How many steps have come back.
        self._stages = stages
        self._timeout = timeout
        self._events: dict[StageHandle, _EventStream] = {}
        self._outbox: asyncio.Queue[pb.Step] = asyncio.Queue()
        self._departures = deque[Departure]()  # One for each step in flight.
        self._cancel_calls: set[Any] = set()

    @property
    def oldest_step_sent_at(self) -> float | None:
        """When the oldest step in flight left, by `time.perf_counter`, or None if there is no step in flight."""
        return self._departures[0].at if self._departures else None

    async def open(self) -> None:
        """Open the epoch on every stage, from the last to the first, so that each link finds its receiver ready."""
        next_stage = None
        for rank, stage in reversed(list(enumerate(self._stages))):
            request = pb.OpenRequest(
                epoch=self.epoch,
                next_address=next_stage.link_address if next_stage else "",
                load_id=stage.info.loaded.load_id,
                router_id=stage.router_id,
                timeout_seconds=self._timeout,
                checksums_in=self._has_checksums(rank),
                checksums_out=next_stage is not None and self._has_checksums(rank + 1),
                checksums_on_events=stage.has(Feature.CHECKSUMS),
            )
            self._events[stage] = _EventStream(stage, request)
            await stage.reply(self._events[stage].read(), next_stage)
            stage.state = StageState.SERVING
            next_stage = stage

    def close(self) -> None:
        """End the epoch on every stage."""
        for events in self._events.values():
            events.call.cancel()

    def last_stage_has(self, feature: Feature) -> bool:
        """Say whether the stage that samples has a feature."""
        return self._stages[-1].has(feature)

    def send(self, step: pb.Step, tokens: int, prompt_tokens: int) -> None:
        """Queue a step for the first stage."""
        self._departures.append(Departure(time.perf_counter(), step.ByteSize(), tokens, prompt_tokens))
        self._outbox.put_nowait(step)

    def cancel(self, numbers: Sequence[int]) -> None:
        """Tell every stage to skip these steps. The calls overtake the steps, and it does not matter if they fail."""
        if not all(stage.has(Feature.DRAFTING) for stage in self._stages):
            return
        request = pb.CancelRequest(epoch=self.epoch, numbers=numbers)
        for stage in self._stages:
            call = stage.stub.Cancel(request, timeout=self._timeout)
            self._cancel_calls.add(call)  # gRPC abandons a call that nobody holds.
            call.add_done_callback(self._cancel_calls.discard)

    async def encode_image(self, header: pb.ImagePiece, file: bytes) -> pb.EncodeImageReply:
        """Have the first stage encode an image for this epoch. The file goes in pieces, so steps pass between them."""
        header.epoch = self.epoch

        def pieces() -> Iterator[pb.ImagePiece]:
            yield header
            for start in range(0, len(file), framing.FRAME_BYTES):
                yield pb.ImagePiece(data=file[start : start + framing.FRAME_BYTES])

        reply: pb.EncodeImageReply = await self._stages[0].stub.EncodeImage(pieces())
        return reply

    def record_trip(self, result: pb.Result, returned: float) -> Trip:
        """Add a step's trip to the timeline, and return it. Call this for every result, in order."""
        trip = trace(result, self._departures.popleft(), (stage.clock for stage in self._stages), returned)
        self.timeline.trips.append(trip)
        return trip

    async def run(self, on_event: Callable[[pb.Event], None]) -> StageFault:
        """Carry steps and results until something breaks, and return the fault that is most likely the cause."""
        readers = [asyncio.create_task(self._read_events(rank, on_event)) for rank in range(len(self._stages))]
        other_jobs = *map(_wait_for_loss, self._stages), self._write_steps(), self._wait_for_a_dropped_step()
        tasks = readers + [asyncio.create_task(job) for job in other_jobs]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.wait(tasks, timeout=_SECONDS_TO_COLLECT_FAULTS)
            faults = [task.result() for task in tasks if task.done() and not task.cancelled()]
            heard_from = [stage for stage, reader in zip(self._stages, readers, strict=True) if reader.done()]
            return _likeliest_cause(faults, heard_from)
        finally:
            for task in tasks:
                task.cancel()

    def _has_checksums(self, rank: int) -> bool:
        """Say whether the link into the stage of this rank carries checksums, which takes both of its ends."""
        ends = self._stages[max(0, rank - 1) : rank + 1]
        return all(stage.has(Feature.CHECKSUMS) for stage in ends)

    def _link_into(self, rank: int) -> str:
        sender = self._stages[rank - 1] if rank else "the router"
        return f"the link from {sender} to {self._stages[rank]}"

    def _damage_on_link_into(self, rank: int) -> LinkFault:
        return LinkFault(self._stages[rank], f"{self._link_into(rank)} has damaged a step. {_CHECK_HARDWARE}")

    async def _write_steps(self) -> StageFault:
        """Send steps to the first stage until the call ends. That is noticed even if there is nothing to send."""
        first = self._stages[0]
        checksums = LinkChecksums(self._has_checksums(0))
        call = first.raw_forward()

        async def write() -> None:
            with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):  # The status will say why.
                while True:
                    for frame in framing.split(await self._outbox.get(), (), checksums.seal):
                        await call.write(frame)

        writing = asyncio.create_task(write())
        try:
            if await call.code() is grpc.StatusCode.DATA_LOSS:
                return self._damage_on_link_into(0)
            return StageFault(first, f"{first} takes no more steps: {first.explain_loss(await call.details())}")
        finally:
            writing.cancel()
            call.cancel()

    async def _read_events(self, rank: int, on_event: Callable[[pb.Event], None]) -> StageFault:
        """Listen to one stage. Only the last sends results, but any may report a failure."""
        stage = self._stages[rank]
        try:
            while event := await self._events[stage].read():
                if event.HasField("failure"):
                    return StageFault(stage, f"{stage} failed a step: {event.failure.cause}", event.failure.number)
                if event.HasField("result"):
                    self.results += 1
                on_event(event)
        except LinkFault as fault:
            return fault
        except grpc.aio.AioRpcError as error:
            return self._fault_behind(error, rank)
        return StageFault(stage, f"{stage} left the ring")

    def _fault_behind(self, error: grpc.aio.AioRpcError, rank: int) -> StageFault:
        """Return the fault that made the stage of this rank end its epoch with an error."""
        stage = self._stages[rank]
        # Both ends of a link report damage, since the receiver may first have a long step to finish.
        if error.code() is grpc.StatusCode.DATA_LOSS:
            return self._damage_on_link_into(rank)
        if error.code() is grpc.StatusCode.OUT_OF_RANGE and stage is not self._stages[-1]:
            return self._damage_on_link_into(rank + 1)
        if error.code() is grpc.StatusCode.ABORTED and stage is not self._stages[-1]:
            lost = self._stages[rank + 1]
            return _Hearsay(lost, f"{lost} cannot be reached from stage {rank}: {error.details()}")
        if error.code() is grpc.StatusCode.UNAVAILABLE:
            return StageFault(stage, f"{stage} is lost: {stage.explain_loss(error.details())}")
        return StageFault(stage, f"{stage} failed: {error.details()}")

    async def _wait_for_a_dropped_step(self) -> StageFault:
        """Wait until a step is in flight while every stage is idle, and name the link on which it is.

        A link can stall while its connection still answers pings, as when the length of a message is damaged.
        """
        limit = _IDLE_TIMEOUTS_FOR_A_DROPPED_STEP * self._timeout

        def has_idled_since(stage: StageHandle, sent_at: float) -> bool:
            return stage.answered_at > sent_at + limit and stage.pulse.idle_seconds > limit

        while True:
            await asyncio.sleep(self._timeout)
            sent_at = self.oldest_step_sent_at
            if sent_at is not None and all(has_idled_since(stage, sent_at) for stage in self._stages):
                break
        for rank, stage in enumerate(self._stages):
            if stage.pulse.steps_received <= self.results:
                return LinkFault(stage, f"{self._link_into(rank)} has not delivered a step in {limit:g} s")
        last = self._stages[-1]
        return LinkFault(last, f"the link from {last} to the router has not delivered a result in {limit:g} s")


async def _wait_for_loss(stage: StageHandle) -> StageFault:
    try:
        await stage.until_down()
    except StageFault as fault:
        return fault


def _likeliest_cause(faults: Sequence[StageFault], heard_from: Sequence[StageHandle]) -> StageFault:
    """Pick the fault that says most: one that names a failed step, then a faulty link, then a stage that is down.

    The stages in `heard_from` have given their own account, which counts for more than their neighbour's.
    Among equals the first wins, which is the account of the earliest stage.
    """
    faults = [fault for fault in faults if not (isinstance(fault, _Hearsay) and fault.stage in heard_from)] or faults
    faults = [fault for fault in faults if fault.failed_step is not None] or faults
    faults = [fault for fault in faults if isinstance(fault, LinkFault)] or faults
    faults = [fault for fault in faults if not fault.stage.is_up] or faults
    return faults[0]
