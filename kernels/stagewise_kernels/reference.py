"""Every operation in plain torch. Faster implementations subclass these and are tested against them."""

import torch
from torch import Tensor
from torch.nn import functional

from stagewise_kernels import sampling
from stagewise_kernels.layout import LayerCache, SamplingRows


class Matrix:
    """A weight of [outputs, inputs], filled a few rows at a time so that loading needs no second copy."""

    def __init__(self, storage: Tensor) -> None:
        self.storage = storage

    def fill(self, first_row: int, rows: Tensor) -> None:
        self.storage[first_row : first_row + len(rows)] = rows

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.storage)

    def rows(self, ids: Tensor) -> Tensor:
        """Use the matrix as an embedding table."""
        return functional.embedding(ids, self.storage)


class Ops:
    """The operations of a model on one device. `dtype` is that of the cache and the wire."""

    name = "torch"
    capturable = False  # In a CUDA graph.

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self.activation_dtype = dtype

    def weight_dtype(self, stored: torch.dtype) -> torch.dtype:
        """How a matrix that the checkpoint holds as `stored` is kept in memory."""
        return self.dtype

    def matrix(self, outputs: int, inputs: int, stored: torch.dtype) -> Matrix:
        return Matrix(torch.empty(outputs, inputs, dtype=self.weight_dtype(stored), device=self.device))

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Return the normalised sum and the sum. May overwrite `residual` with the latter."""
        total = x if residual is None else x + residual
        wide = total.float()
        normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
        return (normed * weight).to(x.dtype), total

    def rope_and_cache(self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, cache: LayerCache) -> Tensor:
        """Rotate the halves of each query and key, store keys and values, and return [rows, heads, dim] queries.

        `qkv` is [rows, (heads + 2 KV heads) * dim]; `cos` and `sin` are float32 [rows, dim / 2].
        """
        kv_heads, dim = cache.keys.shape[2:]
        heads = qkv.view(len(qkv), -1, dim)
        low, high = heads[:, :-kv_heads].float().chunk(2, dim=-1)
        cos, sin = cos[:, None], sin[:, None]
        rotated = torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(qkv.dtype)
        live = (slots >= 0).nonzero()[:, 0]
        for pages, rows in (cache.keys, rotated[:, -kv_heads:]), (cache.values, heads[:, -kv_heads:]):
            pages.view(-1, kv_heads, dim)[slots[live]] = rows[live].to(pages.dtype)
        return rotated[:, :-kv_heads].contiguous()

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.float().chunk(2, dim=-1)
        return (functional.silu(gate) * up).to(gate_up.dtype)

    def sample(self, logits: Tensor, rows: SamplingRows) -> tuple[Tensor, Tensor]:
        """Return each row's int32 token and the float32 log of its softmax denominator."""
        return sampling.sample(logits.float(), rows)
