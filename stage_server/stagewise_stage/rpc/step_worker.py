"""Computes the steps of one epoch in order, skips those that are cancelled, and lets the drafter use the gaps."""

import logging
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import NamedTuple

import torch

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.drafting.guess_service import GuessService
from stagewise_stage.execution.runner import Runner
from stagewise_stage.execution.transfers import PendingOutput, StepOutput
from stagewise_stage.hardware.device import exit_if_broken
from stagewise_stage.stall_detector import StallDetector
from stagewise_stage.step.checked_step import CheckedStep

_log = logging.getLogger(__name__)
_MAX_CAUSE_LENGTH = 500  # Of a failure, as the router is told it. The stage's log has all of it.
_MOST_STEPS_AHEAD = 1 << 16  # No ring has more in flight, so this bounds the cancellations that are kept.


class StepFailed(StagewiseError):
    """An error that is due to one step. The router is told which, so that it can find the request to blame."""

    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"step {number} failed: {cause}")
        self.failure = pb.Failure(number=number, cause=cause)


class ReceivedStep(NamedTuple):
    """A step that has come off the link."""

    message: pb.Step
    checked: CheckedStep | None  # None if an earlier stage has skipped it.
    activations: torch.Tensor  # On the first stage, the embeddings of its images.
    at: float  # By `time.perf_counter`.


class FinishedStep(NamedTuple):
    """A step that is ready to be sent on. Its message ends with this stage's timing."""

    message: pb.Step
    tensors: dict[str, torch.Tensor]
    received_bytes: int
    drafter: pb.DrafterReport | None


@dataclass(frozen=True)
class _StartedStep:
    """A step that the device is working on, or has finished."""

    received: ReceivedStep
    wait_for_output: PendingOutput
    started_at: float
    drafter: pb.DrafterReport | None = None


class StepWorker:
    """Takes steps from the thread that receives, runs them on the compute thread, and hands them to the sender."""

    def __init__(
        self, runner: Runner, guesses: GuessService | None, compute: Executor, stall_detector: StallDetector
    ) -> None:
        self.runner = runner
        self.stall_detector = stall_detector
        self.ended = threading.Event()
        self.fault: Exception | None = None
        self._guesses = guesses
        self._compute = compute
        self._cancelled: set[int] = set()
        self._next_number = 0  # That of the first step which has not begun.
        self._is_guessing_late = False  # Whether a pass for that is queued on the compute thread.
        # What is yet to be sent on, in order. None ends the queue. It needs no bound of its own, since the router
        # bounds the steps in flight.
        self._outbox: queue.SimpleQueue[_StartedStep | pb.LateGuesses | None] = queue.SimpleQueue()

    def end(self, fault: Exception | None = None) -> None:
        """Drop all further work, and keep the fault if it is the first."""
        if not self.ended.is_set():
            self.fault = fault
            self.ended.set()
            self._outbox.put(None)

    def add(self, step: ReceivedStep) -> None:
        """Queue a step."""
        self._queue(lambda: self._run(step))

    def cancel(self, numbers: Iterable[int]) -> None:
        """Skip these steps when their turn comes."""
        self._cancelled.update([each for each in numbers if 0 <= each - self._next_number < _MOST_STEPS_AHEAD])

    def outputs(self) -> Iterator[FinishedStep | pb.LateGuesses]:
        """Wait for each step in turn and yield it, with any late guesses between them, until the epoch ends."""
        while (work := self._outbox.get()) is not None:
            if isinstance(work, pb.LateGuesses):
                yield work
                continue
            message, _, activations, received_at = work.received
            try:
                with self.stall_detector.busy():
                    output = work.wait_for_output()
            except RuntimeError as error:  # A GPU reports a kernel's fault only when it is waited for.
                self._fail(message, error)
                return
            seconds = output.seconds + (work.drafter.seconds if work.drafter else 0)
            message.timings.add(
                wait_seconds=work.started_at - received_at,
                compute_seconds=seconds,
                send_seconds=max(0.0, time.perf_counter() - work.started_at - seconds),
                received_at=received_at,
                sent_bytes=sum(tensor.nbytes for tensor in output.tensors.values()),
            )
            received_bytes = 0 if self.runner.is_first else len(activations)
            yield FinishedStep(message, output.tensors, received_bytes, work.drafter)

    def _queue(self, work: Callable[[], None]) -> None:
        """Have the compute thread do some work, unless the epoch has ended by then."""

        def unless_ended() -> None:
            if not self.ended.is_set():
                with self.stall_detector.busy():
                    work()

        self._compute.submit(unless_ended)

    def _run(self, step: ReceivedStep) -> None:
        started = time.perf_counter()
        try:
            if self._skips(step.message) or step.checked is None:
                step.message.cancelled = True
                self._outbox.put(_StartedStep(step, lambda: StepOutput({}, 0.0), started))
                return
            output = self.runner.run(step.checked, step.activations)
            report = self._guesses.after_step(step.checked, output) if self._guesses else None
        except Exception as error:
            self._fail(step.message, error)
            return
        self._outbox.put(_StartedStep(step, output, started, report))
        self._queue_late_guessing()

    def _skips(self, step: pb.Step) -> bool:
        self._next_number = step.number + 1
        is_stale = self._guesses is not None and self._guesses.skip_if_stale(step)
        is_cancelled = step.number in self._cancelled
        self._cancelled.discard(step.number)
        return is_stale or is_cancelled

    def _queue_late_guessing(self) -> None:
        """Queue the drafter's next pass, if it has one. They go one at a time, so a step waits for one at most."""
        if self._guesses and self._guesses.has_late_work and not self._is_guessing_late:
            self._is_guessing_late = True
            self._queue(self._guess_late)

    def _guess_late(self) -> None:
        self._is_guessing_late = False
        if self._guesses and self._guesses.has_late_work and (guesses := self._guesses.guess_late()):
            self._outbox.put(guesses)
        self._queue_late_guessing()

    def _fail(self, step: pb.Step, error: Exception) -> None:
        _log.error("Step %d failed", step.number, exc_info=error)
        first_line = (str(error).strip() or repr(error)).splitlines()[0]
        self.end(StepFailed(step.number, first_line[:_MAX_CAUSE_LENGTH]))
        exit_if_broken(self.runner.device)
