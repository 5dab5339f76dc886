"""A stage's attention-backend map and cache tensors, both built from its own layers and nothing else."""

import math
from collections.abc import Mapping

import torch

from stagewise_kernels.attention import Attend, AttentionBackend
from stagewise_kernels.layout import AttentionShape, LayerCache, PagedLayout
from stagewise_kernels.selection import Kernels
from stagewise_proto.errors import StagewiseError


def _choose(layer: int, shape: AttentionShape, kernels: Kernels, wanted: str) -> AttentionBackend:
    reasons = dict(kernels.absent)
    for backend in kernels.backends:
        if refusal := backend.refusal(shape):
            reasons[backend.name] = refusal
        elif wanted in ("", backend.name):
            return backend
    raise StagewiseError(
        f"Layer {layer} cannot use the attention backend {wanted}: {reasons.get(wanted, 'there is no such backend')}. "
        "Leave out --attention-backend, and each layer gets the best one that can serve it."
    )


class BackendMap:
    def __init__(self, shapes: Mapping[int, AttentionShape], kernels: Kernels, wanted: str) -> None:
        self._by_layer = {layer: _choose(layer, shape, kernels, wanted) for layer, shape in shapes.items()}
        self._used = set(self._by_layer.values())
        self.names = {layer: backend.name for layer, backend in self._by_layer.items()}
        self.page_multiple = math.lcm(*(backend.page_multiple for backend in self._used))
        self.capturable = all(backend.capturable for backend in self._used)

    def prepare(self, layout: PagedLayout) -> dict[int, Attend]:
        prepared = {backend: backend.prepare(layout) for backend in self._used}
        return {layer: prepared[backend] for layer, backend in self._by_layer.items()}


class PagedCache:
    """Tensors only. Which page holds what is the router's business."""

    def __init__(self, shapes: Mapping[int, AttentionShape], page_size: int, pages: int, device: torch.device) -> None:
        def allocate(shape: AttentionShape) -> torch.Tensor:
            return torch.empty(pages, page_size, shape.kv_heads, shape.head_dim, dtype=shape.dtype, device=device)

        self.page_size = page_size
        self.layers = {layer: LayerCache(allocate(shape), allocate(shape)) for layer, shape in shapes.items()}
