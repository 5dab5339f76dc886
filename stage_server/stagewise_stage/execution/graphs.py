"""Replays steps as graphs, which take one launch in place of hundreds.

A graph replays fixed addresses and sizes. So each step is padded to one of a few sizes and copied into buffers that
never move. A backend that no graph can hold runs between two graphs, on buffers of the same kind.

The CPU kernels have a recorder of their own, for small steps. Triton's interpreter runs the padded steps eagerly.
"""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from stagewise_kernels.reference import Ops
from stagewise_stage.execution.backend_map import PreparedBackends
from stagewise_stage.execution.capture import Work, capturer_for, run_now
from stagewise_stage.execution.forward import ForwardPass
from stagewise_stage.models.base import Activations, BackendCall
from stagewise_stage.step.checked_step import CheckedStep, StepRules
from stagewise_stage.step.metadata import Metadata, StepSize

# A step with more pages than this runs eagerly. Its attention takes so long that launches no longer matter.
_MAX_PAGES = 1 << 20


def graph_sizes(forward: ForwardPass, ops: Ops, rules: StepRules) -> list[StepSize]:
    """List the sizes that steps are padded to, those of decodes first, each kind from small to large.

    It is empty if these kernels can replay no step of this forward pass.
    """
    limits = rules.limits
    decodes = [StepSize(count, count, decodes_only=True) for count in _up_to(ops.graph_sizes, limits.sequences)]
    others = [
        StepSize(tokens, min(tokens, limits.sequences), decodes_only=False)
        for tokens in _up_to(ops.prompt_graph_sizes, limits.tokens)
    ]
    return [size for size in decodes + others if ops.can_cut_graphs or not forward.backends.uncapturable(size.kind)]


def _up_to(sizes: Sequence[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})


class StepGraphs:
    """A stage's graphs, one for each padded size, with the fixed buffers that they read and write."""

    def __init__(self, forward: ForwardPass, rules: StepRules, ops: Ops) -> None:
        self.sizes = graph_sizes(forward, ops, rules)
        self._forward = forward
        self._most_rows = max(size.tokens for size in self.sizes)
        entries = Metadata.most_entries(rules, self._most_rows, _MAX_PAGES)
        self.buffer = torch.zeros(entries, dtype=torch.int32, device=ops.device)
        self._capture = capturer_for(ops)
        self._replays: dict[StepSize, Work] = {}
        self._fixed = _FixedRows(self._most_rows)
        self._outputs: Activations = {}
        self._cuts = _Cuts(self._fixed)

    def size_for(self, step: CheckedStep) -> StepSize | None:
        """Return the size to pad a step to, or None if no graph can replay it."""
        if sum(len(table.pages) for table in step.tables.values()) > _MAX_PAGES:
            return None
        own = StepSize.of(step)
        fitting = (size for size in self.sizes if size.decodes_only == own.decodes_only and size.tokens >= own.tokens)
        return next(fitting, None)

    def run(self, metadata: Metadata, inputs: Activations, replay: bool = True) -> Activations:
        """Run a step whose padded metadata `buffer` already holds. The first step of each size is captured.

        Without `replay`, the very same kernels are launched one by one.
        """
        rows = len(metadata.step.token_ids)
        self._fixed.begin_step(metadata.size.tokens)
        fixed_inputs = {name: self._fixed.padded_copy_of(tensor, f"input {name}") for name, tensor in inputs.items()}
        self._cuts.begin_step(self._forward.prepare_outside(metadata, self.buffer), rows)
        if not replay:
            self._pass(metadata, fixed_inputs, run_now)
        else:
            if metadata.size not in self._replays:
                self._replays[metadata.size] = self._capture(functools.partial(self._pass, metadata, fixed_inputs))
            self._replays[metadata.size]()
        # A copy, because the next replay overwrites these while they may still be on their way to the host.
        return {name: tensor[:rows].clone() for name, tensor in self._outputs.items()}

    def _pass(self, metadata: Metadata, inputs: Activations, cut: Callable[[Work], None]) -> None:
        """Run the layers from the fixed inputs to the fixed outputs. This is what a graph captures."""
        size = metadata.size.tokens
        # Layers overwrite their input, so they get a copy and the fixed buffers keep their zeroed padding.
        own_inputs = {name: tensor[:size].clone() for name, tensor in inputs.items()}
        outputs = self._forward(metadata, self.buffer, own_inputs, functools.partial(self._cuts.dispatch, cut))
        for name, tensor in outputs.items():
            self._outputs[name] = self._fixed.copy_of(tensor, f"output {name}")


class _FixedRows:
    """Buffers that never move, each with room for the largest step. Graphs of all sizes share them.

    A buffer is made at its first use. On a GPU that is never during a capture, since every pass runs once beforehand.
    On a CPU, the first recording makes those of the outputs, and so its replays zero them before they write them.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._buffers: dict[tuple[object, ...], Tensor] = {}
        self._padded_rows = 0
        self._zeroed: set[int] = set()  # The ids of the buffers whose padding has been zeroed in this step.

    def begin_step(self, padded_rows: int) -> None:
        """Note that a step begins, and how many rows it has with its padding."""
        self._padded_rows = padded_rows
        self._zeroed.clear()

    def copy_of(self, tensor: Tensor, role: str) -> Tensor:
        """Copy a tensor to the first rows of the buffer for this role, and return the whole buffer."""
        key = role, tensor.shape[1:], tensor.dtype
        if key not in self._buffers:
            self._buffers[key] = tensor.new_zeros((self._rows, *tensor.shape[1:]))
        self._buffers[key][: len(tensor)] = tensor
        return self._buffers[key]

    def padded_copy_of(self, tensor: Tensor, role: str) -> Tensor:
        """Copy a tensor that has only the step's real rows, and zero the rows that pad it, once in each step.

        A padding row that kept an earlier step's values would be routed to further experts, whose weights are read.
        """
        buffer = self.copy_of(tensor, role)
        if len(tensor) < self._padded_rows and id(buffer) not in self._zeroed:
            buffer[len(tensor) : self._padded_rows].zero_()
            self._zeroed.add(id(buffer))
        return buffer


class _Cuts:
    """Runs a backend between two graphs, which pass its arguments and its result in fixed buffers."""

    def __init__(self, fixed: _FixedRows) -> None:
        self._fixed = fixed
        self._results: dict[int, Tensor] = {}  # Each layer's buffer, known since the pass before its first capture.
        self._prepared: PreparedBackends = {}
        self._rows = 0

    def begin_step(self, prepared: PreparedBackends, rows: int) -> None:
        """Take the backends that were prepared for this step, and the number of its real rows."""
        self._prepared = prepared
        self._rows = rows

    def dispatch(self, cut: Callable[[Work], None], layer: int, call: BackendCall, *padded: Tensor) -> Tensor:
        """Hand a layer's backend call to `cut`, and return the buffer in which its result will be."""
        arguments = [self._fixed.copy_of(tensor, f"argument {index}") for index, tensor in enumerate(padded)]

        def work() -> None:
            result = call(self._prepared[layer], *(each[: self._rows] for each in arguments))
            self._results[layer] = self._fixed.padded_copy_of(result, "result")

        cut(work)
        return self._results[layer][: len(padded[0])]
