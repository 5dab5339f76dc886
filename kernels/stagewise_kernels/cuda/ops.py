"""The fused Triton kernels behind the reference's interface. Matrix products stay with cuBLAS.

Kernels widen what they load to float32 at once, which is also all that the interpreter can do with bfloat16.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagewise_kernels.cuda import sampling
from stagewise_kernels.layout import LayerCache, SamplingRows
from stagewise_kernels.reference import Ops

_HEADS_PER_PROGRAM = 8
_COLUMNS_PER_PROGRAM = 1024


def power_of_two(size: int) -> int:
    """The least that is no smaller. Triton's own helper costs microseconds on every launch."""
    return 1 << (size - 1).bit_length()


@triton.jit
def _add_rms_norm(
    out: tl.tensor, x: tl.tensor, residual: tl.tensor, weight: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ADD: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x + at, inside, 0.0).to(tl.float32)
    gain = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    if ADD:
        # Rounded as it would be on the wire, so that a stage boundary here changes nothing.
        rounded = (total + tl.load(residual + at, inside, 0.0).to(tl.float32)).to(residual.dtype.element_ty)
        tl.store(residual + at, rounded, inside)
        total = rounded.to(tl.float32)
    tl.store(out + at, total * tl.rsqrt(tl.sum(total * total) / WIDTH + eps) * gain, inside)


@triton.jit
def _rope_and_cache(
    out: tl.tensor, qkv: tl.tensor, cos: tl.tensor, sin: tl.tensor, slots: tl.tensor,
    keys: tl.tensor, values: tl.tensor,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]  # Queries, then keys, then values.
    channel = tl.arange(0, BLOCK_D)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (channel < HALF)
    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + channel
    low = tl.load(source, inside, 0.0).to(tl.float32)
    high = tl.load(source + HALF, inside, 0.0).to(tl.float32)
    c = tl.load(cos + row * HALF + channel, channel < HALF, 0.0)
    s = tl.load(sin + row * HALF + channel, channel < HALF, 0.0)
    slot = tl.load(slots + row).to(tl.int64)
    turned_low, turned_high = low * c - high * s, high * c + low * s

    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    _store_halves(out + (row * HEADS + head) * 2 * HALF + channel, turned_low, turned_high, inside & is_query, HALF)
    cached = inside & (head >= HEADS) & (slot >= 0)
    at = (slot * KV_HEADS + head - HEADS) * 2 * HALF + channel
    _store_halves(keys + at, turned_low, turned_high, cached & (head < HEADS + KV_HEADS), HALF)
    _store_halves(values + at - KV_HEADS * 2 * HALF, low, high, cached & is_value, HALF)


@triton.jit
def _store_halves(to: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, HALF: tl.constexpr) -> None:
    tl.store(to, low, mask)
    tl.store(to + HALF, high, mask)


@triton.jit
def _silu_mul(out: tl.tensor, gate_up: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside, 0.0).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate / (1 + tl.exp(-gate)) * up, inside)


class TritonOps(Ops):
    """Every tensor must be contiguous. Nothing here waits for the device, so CUDA graphs can capture it all."""

    name = "triton"
    capturable = True

    def add_rms_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        out, total, block = torch.empty_like(x), x if residual is None else residual, power_of_two(width)
        warps = min(max(block // 512, 1), 16)
        _add_rms_norm[rows,](out, x, total, weight, eps, width, block, residual is not None, num_warps=warps)
        return out, total

    def rope_and_cache(self, qkv: Tensor, cos: Tensor, sin: Tensor, slots: Tensor, cache: LayerCache) -> Tensor:
        _, _, kv_heads, dim = cache.keys.shape
        rows, width = qkv.shape
        heads = width // dim - 2 * kv_heads
        out = qkv.new_empty((rows, heads, dim))
        _rope_and_cache[rows, -(-(width // dim) // _HEADS_PER_PROGRAM)](
            out, qkv, cos, sin, slots, cache.keys, cache.values,
            heads, kv_heads, dim // 2, _HEADS_PER_PROGRAM, power_of_two(dim // 2), num_warps=2,
        )  # fmt: skip
        return out

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        rows, width = gate_up.shape[0], gate_up.shape[1] // 2
        out = gate_up.new_empty((rows, width))
        _silu_mul[rows, -(-width // _COLUMNS_PER_PROGRAM)](out, gate_up, width, _COLUMNS_PER_PROGRAM)
        return out

    def sample(self, logits: Tensor, rows: SamplingRows) -> tuple[Tensor, Tensor]:
        count, vocab = logits.shape
        tokens, log_totals = logits.new_empty(count, dtype=torch.int32), logits.new_empty(count, dtype=torch.float32)
        sampling.sample[count,](
            tokens, log_totals, logits, rows.temperatures, rows.top_ps, rows.top_ks, rows.keys,
            vocab, min(power_of_two(vocab), 8192), num_warps=16,
        )  # fmt: skip
        return tokens, log_totals
