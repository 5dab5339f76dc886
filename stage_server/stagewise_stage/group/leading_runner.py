"""The runner of rank 0, which has the stage's other ranks do whatever it does."""

import json
import math

from torch import Tensor

from stagewise_kernels import selection
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.execution import dummy_steps
from stagewise_stage.execution.runner import Runner
from stagewise_stage.execution.transfers import PendingOutput
from stagewise_stage.group.rank_group import RankGroup
from stagewise_stage.group.rank_link import MessageKind
from stagewise_stage.loader import DTYPES, Loader
from stagewise_stage.progress import Progress
from stagewise_stage.step.checked_step import CheckedStep


class LeadingRunner(Runner):
    """Rank 0's share of the layers. Its replies speak for all ranks, so that the router sees a single stage."""

    def __init__(self, request: pb.LoadRequest, group: RankGroup, progress: Progress) -> None:
        own = group.own
        self._group = group
        self._busy = own.launch_stalls.busy
        # Only this rank downloads. A checkpoint that it refuses never reaches the others, so they stay in step.
        loader = Loader(request.model, own.device)
        ops = selection.select(own.device, DTYPES[loader.dtype], threads=1).ops
        loader.fetch(loader.layers(request.layers), ops, progress)
        with group.on_all_ranks(MessageKind.LOAD, request.SerializeToString()):
            super().__init__(request, own.device, own.threads, progress, own.collectives)
        self._add_other_ranks()

    def prepare(self, request: pb.LoadRequest) -> pb.LoadReply:
        with self._busy(), self._group.on_all_ranks(MessageKind.PREPARE, request.SerializeToString()):
            super().prepare(request)
        self._add_other_ranks()
        return self.loaded

    def allocate(self, request: pb.AllocateRequest) -> pb.AllocateReply:
        with self._busy(), self._group.on_all_ranks(MessageKind.ALLOCATE, request.SerializeToString()):
            fingerprint = super().allocate(request).fingerprint
        self._add_other_ranks()
        return pb.AllocateReply(fingerprint=fingerprint, loaded=self.loaded)

    def run(self, step: CheckedStep, received: Tensor) -> PendingOutput:
        with self._group.own.in_step(), self._group.on_all_ranks(MessageKind.STEP, step.message.SerializeToString()):
            return super().run(step, received)

    def run_dummy_step(self, lengths: list[int]) -> None:
        # Each rank makes the step for itself, since its spare pages would not pass the check of a step from the wire.
        with self._busy(), self._group.on_all_ranks(MessageKind.DUMMY_STEP, json.dumps(lengths).encode()):
            self.executor.run_dummy_step(dummy_steps.dummy_step(self.executor.rules, lengths))

    def _add_other_ranks(self) -> None:
        """Wait for the other ranks, and make `loaded` say what they have loaded too."""
        others = self._group.answers()
        loaded = pb.LoadReply()
        loaded.CopyFrom(self.loaded)
        del loaded.ranks[:]
        loaded.ranks.add(weight_bytes=self._weight_bytes, working_bytes=loaded.working_bytes)
        rejections = loaded.kernel_check.rejections
        for rank, other in enumerate(others, start=1):
            loaded.ranks.add(weight_bytes=other.weight_bytes, working_bytes=other.working_bytes)
            loaded.page_multiple = math.lcm(loaded.page_multiple, other.page_multiple)
            for rejection in other.kernel_check.rejections:
                if rejection not in rejections and (named := f"Rank {rank}: {rejection}") not in rejections:
                    rejections.append(named)
        loaded.weight_bytes = sum(rank.weight_bytes for rank in loaded.ranks)
        self.loaded = loaded
