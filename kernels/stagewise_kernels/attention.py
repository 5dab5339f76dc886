"""The interface of an attention backend, and the reference one."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from stagewise_kernels.layout import AttentionShape, LayerCache, PagedLayout

# (contiguous queries [rows, heads, dim], a cache that already holds their keys, scale) -> the same shape.
Attend = Callable[[Tensor, LayerCache, float], Tensor]


class AttentionBackend(ABC):
    name: str
    page_multiple = 1
    capturable = False  # In a CUDA graph: `prepare` and its result never wait for the device.

    @abstractmethod
    def refusal(self, shape: AttentionShape) -> str | None:
        """Why this backend cannot serve such a layer, if it cannot."""

    @abstractmethod
    def prepare(self, layout: PagedLayout) -> Attend:
        """Do once per step what every layer of the group would otherwise repeat."""


def context_slots(layout: PagedLayout) -> list[Tensor]:
    """For each sequence, the cache slot of every position. Waits for the device."""
    slots = []
    for first_page, length in zip(layout.page_starts.tolist(), layout.context_lens.tolist(), strict=True):
        positions = torch.arange(length, device=layout.pages.device)
        pages = layout.pages[first_page + positions // layout.page_size].long()
        slots.append(pages * layout.page_size + positions % layout.page_size)
    return slots


class TorchAttention(AttentionBackend):
    name = "torch"
    _MAX_SCORES = 1 << 24  # Queries are taken in blocks, so that a long context needs bounded memory.

    def refusal(self, shape: AttentionShape) -> str | None:
        return None

    def prepare(self, layout: PagedLayout) -> Attend:
        starts = layout.query_starts.tolist()
        sequences = [(starts[i], starts[i + 1], slots) for i, slots in enumerate(context_slots(layout)) if len(slots)]

        def attend(queries: Tensor, cache: LayerCache, scale: float) -> Tensor:
            out = torch.zeros_like(queries)
            for start, end, slots in sequences:
                keys, values = (pages.flatten(0, 1)[slots].float() for pages in (cache.keys, cache.values))
                block = max(1, self._MAX_SCORES // (len(slots) * queries.shape[1]))
                for row in range(start, end, block):
                    stop = min(row + block, end)
                    seen = len(slots) - (end - stop)
                    out[row:stop] = _causal(queries[row:stop].float() * scale, keys[:seen], values[:seen])
            return out

        return attend


def _causal(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """The queries are the last positions of the keys."""
    scores = torch.einsum("qhgd,khd->hgqk", queries.unflatten(1, (keys.shape[1], -1)), keys)
    future = torch.ones(scores.shape[2:], dtype=torch.bool, device=keys.device).triu(len(keys) - len(queries) + 1)
    weights = scores.masked_fill_(future, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)
