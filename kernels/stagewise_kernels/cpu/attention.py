"""Paged attention in C."""

import torch
from torch import Tensor

from stagewise_kernels.attention import Attend, AttentionBackend
from stagewise_kernels.cpu import _native
from stagewise_kernels.cpu.ops import TYPE_CODES, CpuOps, address
from stagewise_kernels.layout import AttentionShape, LayerCache, PagedLayout


class CpuAttention(AttentionBackend):
    name = "cpu"

    def __init__(self, ops: CpuOps) -> None:
        self._context = ops.context

    def refusal(self, shape: AttentionShape) -> str | None:
        return f"its head size, {shape.head_dim}, is not a multiple of 8" if shape.head_dim % 8 else None

    def prepare(self, layout: PagedLayout) -> Attend:
        tables = layout.query_starts, layout.context_lens, layout.page_starts, layout.pages
        query_starts, context_lens, page_starts, pages = (address(table, torch.int32) for table in tables)

        def attend(queries: Tensor, cache: LayerCache, scale: float) -> Tensor:
            out = torch.empty_like(queries)
            _, page_size, kv_heads, dim = cache.keys.shape
            dtype = cache.keys.dtype
            _native.attention(
                self._context, out.data_ptr(), address(queries), address(cache.keys, dtype),
                address(cache.values, dtype), query_starts, context_lens, page_starts, pages,
                TYPE_CODES[dtype], len(layout.host_query_lens), queries.shape[1], kv_heads, dim, page_size, scale,
            )  # fmt: skip
            return out

        return attend
