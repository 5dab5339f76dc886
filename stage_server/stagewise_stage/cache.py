"""A stage's attention-backend map and cache tensors, both built from its own layers and nothing else."""

import math
from collections.abc import Mapping, Sequence

import torch

from stagewise_kernels.attention import Attend, AttentionBackend
from stagewise_kernels.layout import AttentionShape, LayerCache, PagedLayout


class BackendMap:
    def __init__(self, shapes: Mapping[int, AttentionShape], backends: Sequence[AttentionBackend]) -> None:
        self._by_layer = {
            layer: next(backend for backend in backends if backend.refusal(shape) is None)
            for layer, shape in shapes.items()
        }
        self._used = set(self._by_layer.values())
        self.names = {layer: backend.name for layer, backend in self._by_layer.items()}
        self.page_multiple = math.lcm(*(backend.page_multiple for backend in self._used))

    def prepare(self, layout: PagedLayout) -> dict[int, Attend]:
        prepared = {backend: backend.prepare(layout) for backend in self._used}
        return {layer: prepared[backend] for layer, backend in self._by_layer.items()}


class PagedCache:
    """Tensors only. Which page holds what is the router's business."""

    def __init__(self, shapes: Mapping[int, AttentionShape], page_size: int, pages: int, device: torch.device) -> None:
        def allocate(shape: AttentionShape) -> torch.Tensor:
            return torch.empty(pages, page_size, shape.kv_heads, shape.head_dim, dtype=shape.dtype, device=device)

        self.page_size, self.pages = page_size, pages
        self.layers = {layer: LayerCache(allocate(shape), allocate(shape)) for layer, shape in shapes.items()}
        self.bytes = pages * page_size * sum(shape.bytes_per_token for shape in shapes.values())
