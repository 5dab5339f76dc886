"""The C kernels behind the reference's interface.

Activations are float32 whatever the dtype, since that is what a CPU computes in. Weights and cache stay narrow.
"""

from collections.abc import Callable
from typing import Final, TypeVar

import torch
from torch import Tensor

from stagewise_kernels.cpu import _native
from stagewise_kernels.cpu.cpu_matrices import (
    NULL,
    TYPE_CODES,
    Arena,
    CodedMatrix,
    CpuMatrix,
    CpuMatrixStack,
    PanelMatrix,
    address,
)
from stagewise_kernels.cpu.squeezed_matrix import SqueezedMatrix
from stagewise_kernels.cpu.tape import Tape
from stagewise_kernels.cpu.tape_memory import TapeMemory
from stagewise_kernels.expert_dispatch import ExpertChoiceRule, ExpertRows
from stagewise_kernels.layout import Gating, LayerCache, Rotation, SamplingRows
from stagewise_kernels.matrices import MatrixStack
from stagewise_kernels.packing import Layout, Packing
from stagewise_kernels.reference import Ops
from stagewise_kernels.side_cache import SideAccess

_T = TypeVar("_T")
_GATING_CODES: Final = {"silu": 0, "clamped": 1, "situ": 2, "limited": 3}  # As in csrc/kernels.h.


class CpuOps(Ops):
    """Runs a model's operations in C. It owns a pool of threads, so only one thread at a time may call it."""

    graph_sizes = tuple(range(1, 33))  # Every size, since padding costs arithmetic. Beyond, Python hardly counts.
    prompt_graph_sizes = tuple(range(2, 14))  # These are the steps of a stream with a draft of the default length.
    can_cut_graphs = False

    def __init__(self, dtype: torch.dtype, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        instruction_set = instruction_set or _native.instruction_sets()[0]
        self.name = f"c-{instruction_set}"
        self.activation_dtype = torch.float32
        self.context = _native.context(threads, instruction_set)
        # Whether bfloat16 weights are multiplied two at a time.
        self.pairs = dtype is torch.bfloat16 and instruction_set == "avx512" and _native.prefers_pairs()
        self._squeezes = instruction_set != "portable"  # Whether bfloat16 weights are kept in 12 bits.
        self._arena = Arena()
        self._tape_memory = TapeMemory()

    def record(self, run: Callable[[], _T]) -> Callable[[], _T]:
        return Tape(self.context, self._tape_memory, run)

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        # Widening in registers is exact, so 16-bit weights stay as they are even in float32 mode.
        return stored if stored.itemsize == 2 else self.dtype

    def matrix(self, outputs: int, inputs: int, layout: Layout) -> CpuMatrix:
        if isinstance(layout, Packing):
            return CodedMatrix(self.context, self._arena, outputs, inputs, layout, exact=self.dtype is torch.float32)
        if self._squeezes and layout is torch.bfloat16 and inputs % 2 == 0:
            return SqueezedMatrix(self.context, self._arena, outputs, inputs, self.pairs)
        return PanelMatrix(self.context, self._arena, outputs, inputs, layout, pairs=False)

    def matrix_stack(self, count: int, outputs: int, inputs: int, layout: Layout) -> MatrixStack:
        return CpuMatrixStack(self.context, [self.matrix(outputs, inputs, layout) for _ in range(count)])

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each head of [rows, heads, inputs] by its own matrix of [heads, inputs, outputs].

        Either `matrices` or their transposes must be contiguous.
        """
        rows, heads, inputs = x.shape
        if matrices.shape[:2] != (heads, inputs) or x.stride(2) != 1 or x.dtype is not torch.float32:
            raise ValueError(f"expected float32 inputs for {matrices.shape}, got {x.shape} with strides {x.stride()}")
        outputs = matrices.shape[2]
        outputs_first = not matrices.is_contiguous()
        out = x.new_empty((rows, heads, outputs))
        _native.multiply_heads(
            self.context, out.data_ptr(), x.data_ptr(), address(matrices.mT if outputs_first else matrices),
            rows, heads, outputs, inputs, x.stride(0), x.stride(1), outputs_first,
        )  # fmt: skip
        return out

    def score_experts(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        logits = self.multiply_heads(x[:, None], weight.T[None])[:, 0]
        return logits if bias is None else logits.add_(bias)

    def choose_experts(self, logits: Tensor, rule: ExpertChoiceRule) -> tuple[Tensor, Tensor]:
        rows, experts = logits.shape
        chosen = torch.empty(rows, rule.per_token, dtype=torch.int64)
        shares = logits.new_empty((rows, rule.per_token))
        _native.choose_experts(
            self.context, chosen.data_ptr(), shares.data_ptr(), address(logits),
            NULL if rule.correction is None else address(rule.correction),
            rows, experts, rule.per_token, rule.renormalise, rule.groups, rule.kept_groups, rule.gain,
        )  # fmt: skip
        return chosen, shares

    def sort_by_expert(self, x: Tensor, chosen: Tensor, count: int) -> ExpertRows:
        tokens, per_token = chosen.shape
        width = x.shape[1]
        rows = x.new_empty((tokens * per_token, width))
        experts = chosen.new_empty(len(rows))
        order = chosen.new_empty(len(rows))
        starts = torch.empty(count + 1, dtype=torch.int32)
        _native.sort_by_expert(
            self.context, rows.data_ptr(), experts.data_ptr(), order.data_ptr(), starts.data_ptr(), address(x),
            address(chosen, torch.int64), tokens, per_token, width, count,
        )  # fmt: skip
        return ExpertRows(rows, experts, order, starts, per_token)

    def sum_by_token(
        self, outputs: Tensor, rows: ExpertRows, shares: Tensor | None, has_remote_experts: bool
    ) -> Tensor:
        tokens, width = len(outputs) // rows.per_token, outputs.shape[1]
        out = outputs.new_empty((tokens, width))
        _native.sum_by_token(
            self.context, out.data_ptr(), address(outputs), NULL if shares is None else address(shares),
            rows.order.data_ptr(), rows.starts[-1:].data_ptr(), tokens, rows.per_token, width,
        )  # fmt: skip
        return out

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(x)
        rows, width = x.shape
        total = NULL if residual is None else address(residual)
        _native.add_rms_norm(self.context, out.data_ptr(), address(x), total, address(weight), rows, width, eps)
        return out, x if residual is None else residual

    def rope_and_cache(self, qkv: Tensor, rotation: Rotation, slots: Tensor, cache: LayerCache) -> Tensor:
        _, _, kv_heads, dim = cache.keys.shape
        rows, width = qkv.shape
        cached_heads = kv_heads if cache.is_latent else 2 * kv_heads
        heads = width // dim - cached_heads
        out = qkv.new_empty((rows, heads, dim))
        dtype = cache.keys.dtype
        _native.rope_and_cache(
            self.context, out.data_ptr(), address(qkv), address(rotation.cos), address(rotation.sin),
            address(slots, torch.int32), address(cache.keys, dtype),
            NULL if cache.is_latent else address(cache.values, dtype),
            TYPE_CODES[dtype], rows, heads, kv_heads, dim, rotation.cos.shape[1], rotation.interleaved,
        )  # fmt: skip
        return out

    def gate(self, gate_up: Tensor, gating: Gating) -> Tensor:
        rows, width = gate_up.shape
        out = gate_up.new_empty((rows, width // 2))
        kind = _GATING_CODES[gating.kind]
        _native.gate(self.context, out.data_ptr(), address(gate_up), rows, width // 2, kind, gating.a, gating.b)
        return out

    def best_entries(self, queries: Tensor, head_weights: Tensor, keys: SideAccess, budget: int) -> Tensor:
        rows, heads, dim = queries.shape
        shape, pages = keys.cache.shape, keys.pages
        best = torch.empty(rows, budget, dtype=torch.int32)
        tables = (address(table, torch.int32) for table in (pages.positions, pages.page_starts, pages.layout.pages))
        positions, page_starts, page_ids = tables
        _native.best_entries(
            self.context, best.data_ptr(), address(queries), address(head_weights),
            address(keys.cache.vectors, shape.dtype), positions, page_starts, page_ids, TYPE_CODES[shape.dtype],
            rows, heads, dim, pages.layout.page_size, shape.stride, shape.tokens_per_slot, budget,
        )  # fmt: skip
        return best

    def sinkhorn(self, matrices: Tensor, rounds: int, eps: float) -> Tensor:
        out = torch.empty_like(matrices)
        rows, size, _ = matrices.shape
        _native.sinkhorn(self.context, out.data_ptr(), address(matrices), rows, size, rounds, eps)
        return out

    def sample(self, logits: Tensor, rows: SamplingRows) -> tuple[Tensor, Tensor]:
        logits = logits.float().contiguous()
        count, vocab = logits.shape
        tokens = torch.empty(count, dtype=torch.int32)
        log_totals = torch.empty(count)
        _native.sample(
            self.context, tokens.data_ptr(), log_totals.data_ptr(), address(logits), address(rows.temperatures),
            address(rows.top_ps), address(rows.top_ks, torch.int32), address(rows.keys, torch.int32), count, vocab,
        )  # fmt: skip
        return tokens, log_totals
