"""Passes the steps of one epoch through a stage."""

import threading
import time
from collections.abc import Iterable, Iterator

import grpc
import torch

from stagewise_proto import checksums, framing
from stagewise_proto.checksums import DamagedMessage, LinkChecksums
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.rpc import next_stage
from stagewise_stage.rpc.ledger import Ledger
from stagewise_stage.rpc.step_worker import FinishedStep, ReceivedStep, StepFailed, StepWorker
from stagewise_stage.step.checked_step import CheckedStep
from stagewise_stage.vision.embedding_store import EmbeddingStore


class Epoch:
    """The steps between one Open and its end, which arrive and leave in order.

    Receiving, computing and sending each have a thread, so that they overlap.
    """

    def __init__(
        self,
        request: pb.OpenRequest,
        worker: StepWorker,
        images: EmbeddingStore,
        ledger: Ledger,
        credentials: Credentials,
    ) -> None:
        needs_next_stage = not worker.runner.is_last
        if not request.epoch or bool(request.next_address) != needs_next_stage:
            raise StagewiseError("An epoch needs a number, and a next stage unless this one holds the last layer.")
        self.number = request.epoch
        self.next_address = request.next_address
        self.steps_received = 0
        self.steps_done = 0
        self.ended = worker.ended
        self.images = images
        self._request = request
        self._worker = worker
        self._runner = worker.runner
        self._ledger = ledger
        self._credentials = credentials
        self._incoming = LinkChecksums(request.checksums_in)
        self._last_active = time.monotonic()  # When a frame last arrived, or a step was last finished.
        self._calls: list[grpc.ServicerContext] = []
        self._receiving = threading.Lock()

    def end(self, fault: Exception | None = None) -> None:
        """End the epoch, with the fault that ended it if there was one.

        Any fault must end it, since later steps may read what the failed one never wrote.
        """
        self._worker.end(fault)

    def cancel(self, numbers: Iterable[int]) -> None:
        """Skip these steps, unless they have begun already."""
        self._worker.cancel(numbers)

    def owns(self, first_frame: bytes) -> bool:
        """Say whether the link that begins with this frame is this epoch's, and not left over from another."""
        try:
            LinkChecksums(self._request.checksums_in).verify(first_frame)
        except DamagedMessage:
            # A link with no checksum at all may be that of an earlier epoch, from a stage of an earlier release.
            if first_frame[-checksums.FIELD_BYTES :].startswith(checksums.TAG):
                return True  # Its epoch's number cannot be trusted, and `receive` will report the damage.
        return framing.parse(first_frame).step.epoch == self.number

    def adopt(self, call: grpc.ServicerContext) -> None:
        """Make a gRPC call part of the epoch, so that `close` cancels it."""
        self._calls.append(call)

    def close(self) -> None:
        """End the epoch, and cancel its calls.

        A call whose peer has frozen would otherwise wait on, and keep the weights in memory while new ones are loaded.
        """
        self.end()
        calls, self._calls = self._calls, []
        for call in calls:
            call.cancel()

    def idle_seconds(self) -> float:
        """Return for how long no frame has arrived, and there has been no step to compute."""
        if self._worker.stall_detector.is_busy:
            return 0.0
        return time.monotonic() - self._last_active

    def events(self) -> Iterator[bytes]:
        """Send finished steps on, and yield the serialized events for the router, until the epoch ends.

        Then raise its fault, if any.
        """
        outgoing = LinkChecksums(self._request.checksums_on_events)
        for event in self._events():
            yield outgoing.seal([event.SerializeToString()])

    def receive(self, messages: Iterator[bytes]) -> None:
        """Take steps off the link and queue them, until the link closes. An error ends the epoch."""
        frames = map(self._read_frame, messages)
        try:
            for frame in frames:
                self._receive_step(frame, frames)
        except StagewiseError as error:
            self.end(error)
            raise

    def _events(self) -> Iterator[pb.Event]:
        if self._runner.is_last:
            yield pb.Event(ready=pb.Ready())
            yield from map(_event_of, self._outputs())
        else:
            with next_stage.sending(self._request, self._credentials, self._frames(), self.end):
                yield pb.Event(ready=pb.Ready())
                self.ended.wait()
        fault = self._worker.fault
        if isinstance(fault, StepFailed):
            yield pb.Event(failure=fault.failure)
        if fault:
            raise fault

    def _read_frame(self, message: bytes) -> framing.Frame:
        self._last_active = time.monotonic()
        return framing.parse(self._incoming.verify(message))

    def _receive_step(self, first: framing.Frame, rest: Iterator[framing.Frame]) -> None:
        """Take the step that starts with `first` off the link and queue it."""
        with self._receiving:
            if first.step.epoch != self.number or self.ended.is_set():
                raise StagewiseError(f"epoch {first.step.epoch} is not open")
            if first.step.number != self.steps_received:
                raise StagewiseError(f"expected step {self.steps_received}, got step {first.step.number}")
            checked, buffer = self._accept(first.step)
            from_link = buffer[:0] if self._runner.is_first else buffer  # Its images come from the store instead.
            framing.join(first, rest, from_link.numpy().data)
            self.steps_received += 1
            self._worker.add(ReceivedStep(first.step, checked, buffer, time.perf_counter()))

    def _accept(self, step: pb.Step) -> tuple[CheckedStep | None, torch.Tensor]:
        """Check a step, and make room for its activations. One that is cancelled needs neither."""
        if step.cancelled:
            return None, torch.empty(0, dtype=torch.uint8)
        try:
            checked = self._runner.check(step)
            buffer = self._runner.receive_buffer(checked)
            if checked.image_rows is not None:
                self.images.copy_into(buffer, step.image_rows)
            return checked, buffer
        except (StagewiseError, RuntimeError, MemoryError) as error:
            raise StepFailed(step.number, str(error)) from error

    def _outputs(self) -> Iterator[FinishedStep | pb.LateGuesses]:
        """Yield what the worker has finished, and count the steps."""
        for output in self._worker.outputs():
            if isinstance(output, FinishedStep):
                self._ledger.record(output.message, output.received_bytes)
                self.steps_done += 1
                self._last_active = time.monotonic()
            yield output

    def _frames(self) -> Iterator[bytes]:
        """Yield the finished steps as frames for the next stage."""
        outgoing = LinkChecksums(self._request.checksums_out)
        for finished in self._outputs():
            assert isinstance(finished, FinishedStep)  # Only the last stage has a drafter.
            step = finished.message
            if step.cancelled:
                del step.activations[:]
            else:
                self._runner.declare_outputs(step)
            activations = (tensor.numpy().reshape(-1).data for tensor in finished.tensors.values())
            yield from framing.split(step, activations, outgoing.seal)


def _event_of(output: FinishedStep | pb.LateGuesses) -> pb.Event:
    """Return the event in which the last stage reports a finished step, or late guesses."""
    if isinstance(output, pb.LateGuesses):
        return pb.Event(late_guesses=output)
    step = output.message
    fields = {name: tensor.numpy().tobytes() for name, tensor in output.tensors.items()}
    result = pb.Result(
        epoch=step.epoch,
        number=step.number,
        timings=step.timings,
        cancelled=step.cancelled,
        drafter=output.drafter,
        **fields,
    )
    return pb.Event(result=result)
