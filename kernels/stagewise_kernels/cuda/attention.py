"""Paged attention in Triton.

A program serves one KV head of one sequence. The rows of its tile are (token, head of the group) pairs, so a
group's heads share each read of the cache. Decodes have too few rows to fill a GPU: their contexts are cut
into splits, which a second kernel merges.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagewise_kernels.attention import Attend, AttentionBackend
from stagewise_kernels.cuda.ops import power_of_two
from stagewise_kernels.layout import AttentionShape, LayerCache, PagedLayout

_MAX_SPLITS = 64
_MAX_HEAD_DIM = 256
_MAX_GROUP = 64
_PROGRAMS_PER_PROCESSOR = 2


class _Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


def _tile(dim: int, itemsize: int, decode: bool) -> _Tile:
    """Each fits an RTX 4090's 99 KiB of shared memory, the least of the cards that we support."""
    if itemsize == 4:
        return _Tile(16 if decode else 32, 32 if dim <= 128 else 16, 4, 2 if dim <= 128 else 1)
    if dim > 128:
        return _Tile(16 if decode else 64, 32, 4 if decode else 8, 2)
    return _Tile(16, 64, 4, 3) if decode else _Tile(64, 64, 4, 3)


@triton.jit
def _fold(
    out: tl.tensor, peak: tl.tensor, total: tl.tensor, q: tl.tensor, positions: tl.tensor,
    keys: tl.tensor, values: tl.tensor, pages: tl.tensor, start: tl.tensor, end: tl.tensor, scale: tl.tensor,
    KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Add keys start .. end - 1 to a running softmax. Unless MASKED, they are whole blocks that every row sees."""
    channels = tl.arange(0, BLOCK_D)[None, :]
    for block in range(start, end, BLOCK_N):
        at = block + tl.arange(0, BLOCK_N)
        if MASKED:
            page = tl.load(pages + at // PAGE, at < end, 0)
            inside = (at < end)[:, None] & (channels < DIM)  # A recycled page may hold NaN past the end.
        else:
            page = tl.load(pages + at // PAGE)
            inside = channels < DIM
        offsets = (page.to(tl.int64) * PAGE + at % PAGE)[:, None] * (KV_HEADS * DIM) + channels
        k = tl.load(keys + offsets, inside, 0.0).to(q.dtype)
        v = tl.load(values + offsets, inside, 0.0).to(q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee") * scale
        if MASKED:
            scores = tl.where((at < end)[None, :] & (at[None, :] <= positions[:, None]), scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(q.dtype), v, out * decay[:, None], input_precision="ieee")
        peak = new_peak
    return out, peak, total


@triton.jit(do_not_specialize=["first_sequence"])
def _attend(
    result: tl.tensor, log_totals: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    query_starts: tl.tensor, context_lens: tl.tensor, page_starts: tl.tensor, pages: tl.tensor,
    scale: tl.tensor, first_sequence: tl.tensor,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_D: tl.constexpr, DECODE: tl.constexpr, WIDEN: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (KV heads, parts, sequences). A part is a split of the keys in decode, else a tile of queries."""
    kv_head, part, parts = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    sequence = first_sequence + tl.program_id(2)
    first_row = tl.load(query_starts + sequence)
    tokens = tl.load(query_starts + sequence + 1) - first_row
    context = tl.load(context_lens + sequence)
    pages += tl.load(page_starts + sequence)
    first_pair = 0 if DECODE else (parts - 1 - part) * BLOCK_M  # The tiles that see the most keys start first.
    if first_pair >= tokens * GROUP:
        return

    pairs = first_pair + tl.arange(0, BLOCK_M)
    channels = tl.arange(0, BLOCK_D)[None, :]
    inside = (pairs < tokens * GROUP)[:, None] & (channels < DIM)
    heads = ((first_row + pairs // GROUP).to(tl.int64) * KV_HEADS + kv_head) * GROUP + pairs % GROUP
    positions = context - tokens + pairs // GROUP
    q = tl.load(queries + heads[:, None] * DIM + channels, inside, 0.0)
    if WIDEN:
        q = q.to(tl.float32)
    keys += kv_head * DIM
    values += kv_head * DIM

    out = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    peak = tl.full([BLOCK_M], -float("inf"), tl.float32)
    total = tl.zeros([BLOCK_M], tl.float32)
    if DECODE:
        span = tl.cdiv(context, parts * BLOCK_N) * BLOCK_N
        start = part * span
        end = tl.minimum(start + span, context)
    else:
        start = (context - tokens + first_pair // GROUP + 1) // BLOCK_N * BLOCK_N
        end = tl.minimum(context - tokens + (first_pair + BLOCK_M - 1) // GROUP + 1, context)
        out, peak, total = _fold(
            out, peak, total, q, positions, keys, values, pages, 0, start, scale,
            KV_HEADS, DIM, PAGE, BLOCK_N, BLOCK_D, False,
        )  # fmt: skip
    out, peak, total = _fold(
        out, peak, total, q, positions, keys, values, pages, start, end, scale,
        KV_HEADS, DIM, PAGE, BLOCK_N, BLOCK_D, True,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)  # An empty split, or a row of padding.
    if DECODE:
        heads = heads * parts + part
        tl.store(log_totals + heads, peak + tl.log2(total), pairs < GROUP)
    tl.store(result + heads[:, None] * DIM + channels, out / total[:, None], inside)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    result: tl.tensor, partials: tl.tensor, log_totals: tl.tensor, splits: tl.tensor,
    DIM: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(0).to(tl.int64)
    split, channels = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_D)
    logs = tl.load(log_totals + head * splits + split, split < splits, -float("inf"))
    inside = (split < splits)[:, None] & (channels < DIM)[None, :]
    parts = tl.load(partials + (head * splits + split)[:, None] * DIM + channels[None, :], inside, 0.0)
    weights = tl.exp2(logs - tl.maximum(tl.max(logs), -1e30))  # Padding has only empty splits.
    merged = tl.sum(parts * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(result + head * DIM + channels, merged, channels < DIM)


class TritonAttention(AttentionBackend):
    name = "triton"
    capturable = True

    def __init__(self, processors: int) -> None:
        self._programs = processors * _PROGRAMS_PER_PROCESSOR
        self._interpreted = bool(triton.knobs.runtime.interpret)

    def refusal(self, shape: AttentionShape) -> str | None:
        if shape.head_dim > _MAX_HEAD_DIM:
            return f"its head size, {shape.head_dim}, is over {_MAX_HEAD_DIM}"
        if shape.heads > _MAX_GROUP * shape.kv_heads:
            return f"more than {_MAX_GROUP} of its heads share one KV head"
        return None

    def prepare(self, layout: PagedLayout) -> Attend:
        lengths = layout.host_query_lens
        longest = int(lengths.max())
        decodes = len(lengths) if longest == 1 else int((lengths > 1).argmax())  # The router puts them first.
        tables = layout.query_starts, layout.context_lens, layout.page_starts, layout.pages

        def attend(queries: Tensor, cache: LayerCache, scale: float) -> Tensor:
            _, page_size, kv_heads, dim = cache.keys.shape
            heads, itemsize, block_d = queries.shape[1], queries.element_size(), max(16, power_of_two(dim))
            group = heads // kv_heads
            widen = self._interpreted and queries.dtype is torch.bfloat16  # It gets bfloat16 products wrong.
            inputs = queries, cache.keys, cache.values, *tables, scale * math.log2(math.e)
            out = torch.empty_like(queries)
            if decodes < len(lengths):
                tile = _tile(dim, itemsize, decode=False)
                _attend[kv_heads, -(-longest * group // tile.rows), len(lengths) - decodes](
                    out, out, *inputs, decodes, group, kv_heads, dim, page_size, tile.rows, tile.keys, block_d,
                    False, widen, num_warps=tile.warps, num_stages=tile.stages,
                )  # fmt: skip
            if decodes:
                tile = _tile(dim, itemsize, decode=True)
                wanted = self._programs // (decodes * kv_heads)
                splits = max(1, min(wanted, -(-layout.max_context // tile.keys), _MAX_SPLITS))
                partials = queries.new_empty((decodes * heads, splits, dim), dtype=torch.float32)
                log_totals = partials.new_empty((decodes * heads, splits))
                _attend[kv_heads, splits, decodes](
                    partials, log_totals, *inputs, 0, group, kv_heads, dim, page_size,
                    max(tile.rows, power_of_two(group)), tile.keys, block_d,
                    True, widen, num_warps=tile.warps, num_stages=tile.stages,
                )  # fmt: skip
                _merge[decodes * heads,](out, partials, log_totals, splits, dim, _MAX_SPLITS, block_d)
            return out

        return attend
