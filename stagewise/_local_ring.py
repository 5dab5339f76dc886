"""Starts the stages of `stagewise serve`, with as many ranks each as the model and this machine allow."""

import json
import logging
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

from stagewise import _assignment, _launcher
from stagewise._stage_ranks import StageCommand
from stagewise_proto.channels import DEFAULT_DRAIN_TIMEOUT, Address
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.group.rank_setup import CollectivesUnavailable

_log = logging.getLogger(__name__)
# Asking how many stages a model allows takes seconds. That is not worth it for this few, which nearly all models allow.
_SAFE_STAGES = 2


@dataclass(frozen=True)
class RingShape:
    """How many stages a ring has, and how many ranks each of them."""

    stages: int | None  # None leaves that to the number of GPUs.
    ranks: int
    has_split: bool  # Whether --split has fixed the number of stages.

    @classmethod
    def from_flags(cls, stages: int | None, ranks: int | None, split: tuple[range, ...] | None) -> Self:
        """Read the flags. As in vLLM, --tensor-parallel-size without --stages or --split makes one stage."""
        if split and stages and ranks and ranks > 1 and len(split) == stages * ranks:
            _log.warning(
                "--split has a part for each of the %d ranks, so they become stages. "
                "For tensor parallelism, give one part for each stage.",
                len(split),
            )
            return cls(len(split), 1, has_split=True)
        if split:
            return cls(stages or len(split), ranks or 1, has_split=True)
        return cls(stages or (1 if ranks else None), ranks or 1, has_split=False)

    def with_ranks_up_to(self, limit: int, reason: str) -> Self:
        """Return the nearest shape with few enough ranks, in which the others become stages. Warn if it differs."""
        if self.ranks <= limit:
            return self
        ranks = max(count for count in range(1, limit + 1) if self.ranks % count == 0)
        stages = self.stages if self.has_split else (self.stages or 1) * self.ranks // ranks
        _log.warning("%s Falling back to %d stages with --tensor-parallel-size %d.", reason, stages, ranks)
        return replace(self, stages=stages, ranks=ranks)

    def suited_to_model(self, max_ranks: int) -> Self:
        """Return the nearest shape in which every rank gets a head of each layer."""
        if max_ranks == 1:
            return self.with_ranks_up_to(
                1, "Ranks cannot share this model: it has one head, or takes the generic path."
            )
        return self.with_ranks_up_to(max_ranks, f"This model has too few heads for {self.ranks} ranks.")


@contextmanager
def launch_ring(
    shape: RingShape,
    source: pb.ModelSource,
    device: str,
    threads: int | None,
    token: str | None,
    drain_timeout: float = DEFAULT_DRAIN_TIMEOUT,
) -> Iterator[_launcher.LocalStages]:
    """Start the stages, and kill them when the block ends. Ranks that cannot run together become stages."""

    def commands(shape: RingShape) -> list[StageCommand]:
        groups = _assignment.with_threads(_assignment.assign_devices(device, shape.stages, shape.ranks), threads)
        listen = Address("127.0.0.1", 0)
        flags = "--quiet", f"--drain-timeout={drain_timeout}"
        return [StageCommand(f"Stage {index}", listen, each, flags) for index, each in enumerate(groups)]

    def as_stages(reason: str) -> list[StageCommand]:
        return commands(shape.with_ranks_up_to(1, reason))

    if shape.ranks > 1:
        shape = shape.suited_to_model(_max_ranks(source) or shape.ranks)
    try:
        first_choice = commands(shape)
    except _assignment.NoRoomForRanks as obstacle:
        first_choice = as_stages(str(obstacle))
    if shape.stages is None and len(first_choice) > _SAFE_STAGES:
        limits = _sharing_limits(source)
        most = limits.get("stages")
        if most and most < len(first_choice):
            remedy = " --tensor-parallel-size can use them." if limits["ranks"] > 1 else ""
            idle = len(first_choice) - most
            _log.warning("This model can be cut into only %d stages, so %d GPUs stay idle.%s", most, idle, remedy)
            first_choice = commands(replace(shape, stages=most))
    with _launcher.launch(first_choice, token) as stages:
        if len(first_choice[0].devices.names) > 1:
            stages.fallback = as_stages  # The router uses it too, if the ranks' copies of the cache do not fit.
            try:
                stages.addresses()  # Only a stage that listens is known to have working collectives.
            except CollectivesUnavailable as obstacle:
                stages.fall_back(str(obstacle))
        yield stages


def _max_ranks(source: pb.ModelSource) -> int | None:
    """Return how many ranks can share the model, if that can be told."""
    return _sharing_limits(source).get("ranks")


def _sharing_limits(source: pb.ModelSource) -> dict[str, int]:
    """Ask a child process for the model's most `stages` and `ranks`. If it cannot tell, the stages will report why."""
    command = [*_assignment.PYTHON, "-m", "stagewise_stage.sharing_limits", source.name, source.revision]
    with suppress(subprocess.SubprocessError):
        child = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_assignment.START_SECONDS)
        return dict(json.loads(child.stdout.splitlines()[-1]))
    return {}
