"""Paged attention in C."""

import torch
from torch import Tensor

from stagewise_kernels.attention_backend import Attend, AttentionBackend
from stagewise_kernels.cpu import _native
from stagewise_kernels.cpu.cpu_matrices import NULL, TYPE_CODES, address
from stagewise_kernels.cpu.cpu_ops import CpuOps
from stagewise_kernels.layout import AttentionShape, LayerCache, PagedLayout


class CpuAttention(AttentionBackend):
    """The `cpu` attention backend. It runs on the threads of a `CpuOps`."""

    name = "cpu"
    captures_decodes = True
    captures_prompts = True

    def __init__(self, ops: CpuOps) -> None:
        self._ops = ops
        self._context = ops.context

    def multiply_heads(self, x: Tensor, matrices: Tensor) -> Tensor:
        return self._ops.multiply_heads(x, matrices)

    def refusal(self, shape: AttentionShape) -> str | None:
        if shape.head_dim % 8 or shape.latent % 8:
            return f"its head size, {shape.head_dim}, is not made of multiples of 8"
        return None

    def prepare(self, layout: PagedLayout) -> Attend:
        tables = layout.query_starts, layout.context_lens, layout.page_starts, layout.pages
        query_starts, context_lens, page_starts, pages = (address(table, torch.int32) for table in tables)

        def attend(queries: Tensor, cache: LayerCache, scale: float, sinks: Tensor | None) -> Tensor:
            _, page_size, kv_heads, dim = cache.keys.shape
            rows, heads, _ = queries.shape
            dtype = cache.keys.dtype
            value_dim = cache.values.shape[3]
            out = queries.new_empty((rows, heads, value_dim))
            _native.attention(
                self._context, out.data_ptr(), address(queries), address(cache.keys, dtype), cache.values.data_ptr(),
                query_starts, context_lens, page_starts, pages, NULL if sinks is None else address(sinks),
                TYPE_CODES[dtype], len(layout.host_query_lens), heads, kv_heads, dim, value_dim, page_size,
                layout.window, layout.chunk, scale,
            )  # fmt: skip
            return out

        return attend
