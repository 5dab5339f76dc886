"""Every operation in plain torch. Faster implementations subclass these and are tested against them."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from stagewise_kernels import expert_dispatch, sampling, sparse
from stagewise_kernels.expert_dispatch import ExpertChoiceRule, ExpertRows
from stagewise_kernels.layout import Gating, LayerCache, Rotation, SamplingRows, store_rows
from stagewise_kernels.matrices import DenseMatrix, Matrix, MatrixStack, QuantizedMatrix
from stagewise_kernels.packing import Layout, Packing
from stagewise_kernels.side_cache import SideAccess

_T = TypeVar("_T")


class Ops:
    """The operations of a model on one device.

    `dtype` is the type of the activations that pass between stages, and by default of the cache.
    """

    name = "torch"
    graph_sizes: tuple[int, ...] = ()  # The batch sizes at which steps of decodes are worth recording.
    prompt_graph_sizes: tuple[int, ...] = ()  # The same for steps with prompts or drafts, in tokens.
    can_cut_graphs = True  # Whether a recording can leave out a backend that it cannot hold.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def record(self, run: Callable[[], _T]) -> Callable[[], _T]:
        """Return a function that does what `run` does, to the same tensors, and perhaps faster. GPUs do not use it."""
        return run

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """Return the type in which to keep a matrix that the checkpoint holds as `stored`."""
        return self.dtype

    def matrix(self, outputs: int, inputs: int, layout: Layout) -> Matrix:
        """Make a matrix that is yet to be filled. `layout` is a `weight_dtype`, or a packing that suits the kernels."""
        if isinstance(layout, Packing):
            return QuantizedMatrix(outputs, inputs, layout, self.activation_dtype, self.device)
        return DenseMatrix(torch.empty(outputs, inputs, dtype=layout, device=self.device))

    def table(self, outputs: int, inputs: int, layout: Layout) -> Matrix:
        """Make a matrix whose rows can also be looked up."""
        return self.matrix(outputs, inputs, layout)

    def matrix_stack(self, count: int, outputs: int, inputs: int, layout: Layout) -> MatrixStack:
        """Make a matrix for each of `count` experts."""
        return MatrixStack([self.matrix(outputs, inputs, layout) for _ in range(count)])

    def score_experts(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Multiply by a router's float32 weight of [experts, inputs], and return float32 logits."""
        return functional.linear(x.float(), weight, bias)

    def choose_experts(self, logits: Tensor, rule: ExpertChoiceRule) -> tuple[Tensor, Tensor]:
        """Return each token's experts as int64 [tokens, experts per token], the best first, and their shares."""
        return expert_dispatch.choose(logits, rule)

    def sort_by_expert(self, x: Tensor, chosen: Tensor, count: int) -> ExpertRows:
        """Repeat each token for each of its experts, and sort by expert. `count` stands for another rank's expert."""
        return expert_dispatch.sort_by_expert(x, chosen, count)

    def sum_by_token(
        self, outputs: Tensor, rows: ExpertRows, shares: Tensor | None, has_remote_experts: bool
    ) -> Tensor:
        """Add up the experts' outputs for each token, weighted by their shares if given. This may overwrite `outputs`.

        `has_remote_experts` says whether some rows may be for other ranks' experts. Those count as zero.
        """
        return expert_dispatch.sum_by_token(outputs, rows, shares, has_remote_experts)

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Add `x` to the residual, and return that sum normalised and as it is. The sum may overwrite `residual`."""
        total = x if residual is None else x + residual
        wide = total.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (normed * weight).to(x.dtype), total

    def rope_and_cache(self, qkv: Tensor, rotation: Rotation, slots: Tensor, cache: LayerCache) -> Tensor:
        """Rotate queries and keys, store keys and values, and return [rows, heads, dim] queries.

        Each row of `qkv` is its query heads, its key heads and, unless the cache is latent, its value heads.
        """
        kv_heads, dim = cache.keys.shape[2:]
        heads = qkv.view(len(qkv), -1, dim)
        rotated = rotation.apply(heads if cache.is_latent else heads[:, :-kv_heads])
        live = (slots >= 0).nonzero()[:, 0]
        store_rows(cache.keys.flatten(0, 1), slots[live], rotated[live, -kv_heads:])
        if not cache.is_latent:
            store_rows(cache.values.flatten(0, 1), slots[live], heads[live, -kv_heads:])
        return rotated[:, :-kv_heads].to(qkv.dtype).contiguous()

    def gate(self, gate_up: Tensor, gating: Gating) -> Tensor:
        """Combine the gate projection in the first half of each row with the up projection in the second."""
        gate, up = gate_up.float().chunk(2, dim=-1)
        a, b = gating.a, gating.b
        if gating.kind in ("limited", "clamped"):
            gate = gate.clamp(max=b)
            up = up.clamp(-b, b)
        if gating.kind == "clamped":
            up = up + 1
        if gating.kind == "situ":
            return (a * (gate / a).tanh() * gate.sigmoid() * b * (up / b).tanh()).to(gate_up.dtype)
        return (gate * (a * gate).sigmoid() * up).to(gate_up.dtype)

    def best_entries(self, queries: Tensor, head_weights: Tensor, keys: SideAccess, budget: int) -> Tensor:
        """Return, as int32 [rows, budget], the entries of an indexer's keys that each row scores highest.

        A score is the sum over the heads of weight * relu(query . key). `queries` is [rows, heads, dim], and the
        weights are float32 [rows, heads]. The entries are in ascending order, and then padded with -1. Of entries that
        tie, the earliest win.
        """
        return sparse.best_entries(queries, head_weights, keys, budget)

    def sinkhorn(self, matrices: Tensor, rounds: int, eps: float) -> Tensor:
        """Bring float32 [rows, n, n] close to sums of 1 both ways. The rows of each matrix must start with such sums.

        This divides by the columns' sums `rounds` times, and by the rows' sums in between. `eps` is added to each sum.
        """
        for done in range(rounds):
            if done:
                matrices = matrices / (matrices.sum(2, keepdim=True) + eps)
            matrices = matrices / (matrices.sum(1, keepdim=True) + eps)
        return matrices

    def sample(self, logits: Tensor, rows: SamplingRows) -> tuple[Tensor, Tensor]:
        """Return each row's int32 token and the float32 log of its softmax denominator."""
        return sampling.sample(logits.float(), rows)
