"""The C kernels behind the reference's interface.

Activations are float32 whatever the dtype, since that is what a CPU computes in. Weights and cache stay narrow.
"""

from typing import Final

import numpy as np
import torch
from torch import Tensor

from stagewise_kernels.cpu import _native
from stagewise_kernels.layout import Gating, LayerCache, Rotation
from stagewise_kernels.reference import Matrix, Ops

TYPE_CODES: Final = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_GATING_CODES: Final = {"silu": 0, "clamped": 1, "situ": 2}


def address(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise ValueError(f"expected a contiguous {dtype} tensor, got {tensor.dtype} with strides {tensor.stride()}")
    return tensor.data_ptr()


class PackedMatrix(Matrix):
    """Stored as [outputs / 16, inputs, 16], so that the kernel reads each panel front to back."""

    def __init__(self, context: "_native._Context", outputs: int, inputs: int, dtype: torch.dtype) -> None:
        padded = outputs + -outputs % (_native.PANEL * _native.PANEL_GROUP)
        # numpy asks Linux for huge pages and torch does not. They spare a decode step its TLB misses.
        raw = torch.from_numpy(np.zeros(padded * inputs * dtype.itemsize + 64, np.uint8))
        super().__init__(raw[-raw.data_ptr() % 64 :][: len(raw) - 64].view(dtype))
        self._context, self._outputs, self._inputs = context, outputs, inputs
        self._address, self._type = self.storage.data_ptr(), TYPE_CODES[dtype]

    def fill(self, first_row: int, rows: Tensor) -> None:
        if rows.shape[1] != self._inputs or not 0 <= first_row <= self._outputs - len(rows):
            raise ValueError(f"{list(rows.shape)} at row {first_row} is outside [{self._outputs}, {self._inputs}]")
        rows = rows.to(self.storage.dtype).contiguous()
        _native.pack(self._context, self._address, rows.data_ptr(), self._type, first_row, len(rows), self._inputs)

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self._inputs:
            raise ValueError(f"expected {self._inputs} inputs, got {inputs}")
        out = x.new_empty((rows, self._outputs))
        _native.matmul(
            self._context, out.data_ptr(), address(x), self._address, self._type, rows, self._outputs, inputs
        )
        return out

    def rows(self, ids: Tensor) -> Tensor:
        out = torch.empty(len(ids), self._inputs, dtype=torch.float32)
        at = address(ids, torch.int32)
        _native.gather(self._context, out.data_ptr(), self._address, at, self._type, len(ids), self._inputs)
        return out


class CpuOps(Ops):
    """Owns a pool of threads, so one thread at a time may call it."""

    def __init__(self, dtype: torch.dtype, threads: int, instruction_set: str | None = None) -> None:
        super().__init__(torch.device("cpu"), dtype)
        instruction_set = instruction_set or _native.instruction_sets()[0]
        self.name = f"c-{instruction_set}"
        self.activation_dtype = torch.float32
        self.context = _native.context(threads, instruction_set)

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        # Widening in registers is exact, so 16-bit weights stay as they are even in float32 mode.
        return stored if stored.itemsize == 2 else self.dtype

    def matrix(self, outputs: int, inputs: int, stored: torch.dtype) -> Matrix:
        return PackedMatrix(self.context, outputs, inputs, self.weight_dtype(stored))

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        out = torch.empty_like(x)
        rows, width = x.shape
        total = 0 if residual is None else address(residual)
        _native.add_rms_norm(self.context, out.data_ptr(), address(x), total, address(weight), rows, width, eps)
        return out, x if residual is None else residual

    def rope_and_cache(self, qkv: Tensor, rotation: Rotation, slots: Tensor, cache: LayerCache) -> Tensor:
        _, _, kv_heads, dim = cache.keys.shape
        rows, width = qkv.shape
        heads = width // dim - (1 if cache.is_latent else 2) * kv_heads
        out = qkv.new_empty((rows, heads, dim))
        _native.rope_and_cache(
            self.context, out.data_ptr(), address(qkv), address(rotation.cos), address(rotation.sin),
            address(slots, torch.int32), address(cache.keys, self.dtype),
            0 if cache.is_latent else address(cache.values, self.dtype),
            TYPE_CODES[self.dtype], rows, heads, kv_heads, dim, rotation.cos.shape[1], rotation.interleaved,
        )  # fmt: skip
        return out

    def gate(self, gate_up: Tensor, gating: Gating) -> Tensor:
        rows, width = gate_up.shape
        out, kind = gate_up.new_empty((rows, width // 2)), _GATING_CODES[gating.kind]
        _native.gate(self.context, out.data_ptr(), address(gate_up), rows, width // 2, kind, gating.a, gating.b)
        return out
