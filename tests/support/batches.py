"""Ragged batches over a shuffled paged cache whose unused slots hold NaN."""

import numpy as np
import torch
from torch.nn import functional

from stagewise_kernels.layout import LayerCache, PagedLayout

PADDING = (1, 0)  # A sequence that only pads the batch.


def paged_batch(sequences, shape, page_size, device="cpu", seed=0):
    """`sequences` holds (new tokens, context length). Returns the layout, cache, queries and expected output.

    The expected output is torch's own attention over the unpaged keys, in float64.
    """
    torch.manual_seed(seed)
    counts = [-(-context // page_size) for _, context in sequences]
    pages = torch.randperm(sum(counts) + 3)
    size = (len(pages) * page_size, shape.kv_heads, shape.head_dim)
    keys, values = (torch.full(size, torch.nan, dtype=shape.dtype) for _ in range(2))
    page_starts = np.cumsum([0, *counts[:-1]])
    queries, expected, slots = [], [], []
    for (new, context), first_page in zip(sequences, page_starts, strict=True):
        q = torch.randn(new, shape.heads, shape.head_dim).to(shape.dtype)
        queries.append(q)
        if not context:
            expected.append(torch.zeros_like(q).double())
            slots.append(torch.tensor([-1]))
            continue
        positions = torch.arange(context)
        where = pages[first_page + positions // page_size] * page_size + positions % page_size
        k, v = torch.randn(2, context, shape.kv_heads, shape.head_dim).to(shape.dtype)
        keys[where], values[where] = k, v
        slots.append(where[-new:])
        visible = positions <= positions[-new:, None]
        q, k, v = (each.double().transpose(0, 1) for each in (q, k, v))
        expected.append(functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(0, 1))

    def ints(values):
        return torch.as_tensor(values).int().to(device)

    query_lens = np.array([new for new, _ in sequences], np.int32)
    layout = PagedLayout(
        page_size=page_size,
        query_starts=ints([0, *query_lens.cumsum()]),
        context_lens=ints([context for _, context in sequences]),
        page_starts=ints(page_starts),
        pages=ints(pages),
        slots=ints(torch.cat(slots)),
        host_query_lens=query_lens,
        max_context=max(context for _, context in sequences),
    )
    cache = LayerCache(*(each.unflatten(0, (-1, page_size)).to(device) for each in (keys, values)))
    return layout, cache, torch.cat(queries).to(device), torch.cat(expected)


def assert_attention_close(out, expected):
    """Within two steps of the output's own precision, at the size of the values averaged."""
    tolerance = max(2 * torch.finfo(out.dtype).eps, 1e-5)
    torch.testing.assert_close(out.cpu().double(), expected, atol=tolerance, rtol=tolerance)
    assert (out.cpu().double() - expected).norm() < tolerance * expected.norm()
