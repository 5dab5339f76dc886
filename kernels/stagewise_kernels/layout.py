"""What kernels are told about a batch and its cache."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    dtype: torch.dtype  # Of the cache.

    @property
    def bytes_per_token(self) -> int:
        return 2 * self.kv_heads * self.head_dim * self.dtype.itemsize


@dataclass(frozen=True)
class LayerCache:
    """Both are [pages, page size, KV heads, head dim]. Slots never written may hold anything, NaN included."""

    keys: Tensor
    values: Tensor


@dataclass(frozen=True)
class PagedLayout:
    """Where a ragged batch lies in one cache group. Tensors are int32, on the device.

    Sequence s owns rows `query_starts[s]:query_starts[s + 1]`, which are its last positions below
    `context_lens[s]`. Its position p lies in page `pages[page_starts[s] + p // page_size]`.
    A sequence that only pads the batch has one row, slot -1 and a context of 0.
    """

    page_size: int
    query_starts: Tensor
    context_lens: Tensor
    page_starts: Tensor
    pages: Tensor
    slots: Tensor  # Per row: page * page_size + offset, where its key and value go.
    # On the host, for sizing launches without waiting for the device.
    host_query_lens: NDArray[np.int32]
    max_context: int  # An upper bound.


@dataclass(frozen=True)
class SamplingRows:
    """How to draw from each row of logits."""

    temperatures: Tensor  # float32; 0 is greedy.
    top_ps: Tensor  # float32; 1 keeps all.
    top_ks: Tensor  # int32; 0 keeps all.
    keys: Tensor  # int32 [rows, 2], from `noise_keys`.
