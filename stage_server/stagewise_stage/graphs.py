"""Decode steps as graphs: one launch in place of hundreds.

A graph replays fixed addresses and sizes. So each step is padded to one of a few batch sizes and copied into
buffers that never move. The CPU kernels have a recorder of their own. Triton's interpreter runs them eagerly.
"""

import bisect
import gc
from collections.abc import Callable

import torch
from torch import Tensor

from stagewise_kernels.reference import Ops
from stagewise_stage.metadata import Metadata
from stagewise_stage.models.base import Activations
from stagewise_stage.steps import CheckedStep, StepRules

Forward = Callable[[Metadata, Tensor, Activations, int], Activations]

_MAX_PAGES = 1 << 20  # In one step. With more, launches are nothing beside the attention.


class DecodeGraphs:
    def __init__(self, forward: Forward, rules: StepRules, ops: Ops) -> None:
        limits, dtype, device = rules.limits, ops.activation_dtype, ops.device
        largest = min(limits.sequences, ops.graph_sizes[-1])
        self.sizes = [*(size for size in ops.graph_sizes if size < largest), largest]
        self.buffer = torch.zeros(
            Metadata.decode_bound(largest, len(rules.own_groups), _MAX_PAGES), dtype=torch.int32, device=device
        )
        self._inputs = {
            name: torch.zeros(largest, width, dtype=dtype, device=device) for name, width in rules.activations.items()
        }
        self._forward, self._max_context, self._ops = forward, limits.context, ops
        self._pool = torch.cuda.graph_pool_handle() if device.type == "cuda" else None
        if self._pool is not None:
            gc.collect()  # Collecting an old graph in the middle of a capture would fail it.
        self._replays: dict[int, Callable[[], Activations]] = {}

    def size_for(self, step: CheckedStep) -> int | None:
        """The batch size to pad to, if this step can be replayed."""
        count = len(step.query_lens)
        if len(step.token_ids) > count or len(step.rows) > count or count > self.sizes[-1]:
            return None
        if sum(len(table.pages) for table in step.tables.values()) > _MAX_PAGES:
            return None
        return self.sizes[bisect.bisect_left(self.sizes, count)]

    def run(self, metadata: Metadata, inputs: Activations, rows: int) -> Activations:
        """`buffer` must already hold the padded metadata. The first step of each size is captured."""
        size = len(metadata.query_lens)
        if size not in self._replays:
            self._replays[size] = self._capture(metadata, size)
        for name, tensor in inputs.items():
            self._inputs[name][:rows] = tensor
        # A copy, because the next replay overwrites these while they may still be on their way to the host.
        return {name: tensor[:rows].clone() for name, tensor in self._replays[size]().items()}

    def _capture(self, metadata: Metadata, size: int) -> Callable[[], Activations]:
        buffer, inputs, forward, context = self.buffer, self._inputs, self._forward, self._max_context

        def run() -> Activations:
            # Layers overwrite their input, and the rows of padding would grow with every replay.
            return forward(metadata, buffer, {name: tensor[:size].clone() for name, tensor in inputs.items()}, context)

        if self._pool is None:
            return self._ops.record(run)
        run()  # Compiling kernels and setting up cuBLAS cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, capture_error_mode="thread_local"):
            outputs = run()

        def replay() -> Activations:
            graph.replay()
            return outputs

        return replay
