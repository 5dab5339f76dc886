"""The gated delta rule on fla-core's recurrent kernel. A decay per head is the special case of KDA's per channel."""

import importlib
from typing import Any

from torch import Tensor

from stagewise_kernels.recurrent import Inputs, Recurrence


class FlaRecurrence(Recurrence):
    name = "fla"

    def step(self, inputs: Inputs, all_states: Tensor, slots: Tensor) -> Tensor:
        return _run(inputs, 1, initial_state=all_states, ssm_state_indices=slots)

    def scan(self, inputs: Inputs, states: Tensor, starts: Tensor, lengths: list[int]) -> Tensor:
        return _run(inputs, 0, initial_state=states, cu_seqlens=starts)


def _run(inputs: Inputs, unit_axis: int, **where: Any) -> Tensor:
    """fla wants [batch, time, ...]: decodes are a batch of single tokens, and prefills one ragged sequence."""
    kernel = importlib.import_module("fla.ops.kda.fused_recurrent")  # Late: it takes seconds, and few models need it.
    inputs = inputs._replace(log_decay=inputs.log_decay.expand_as(inputs.keys))
    tensors = (tensor.unsqueeze(unit_axis).contiguous() for tensor in inputs)
    out: Tensor = kernel.fused_recurrent_kda_fwd(*tensors, scale=1.0, inplace_final_state=True, **where)[0]
    return out.squeeze(unit_axis)
