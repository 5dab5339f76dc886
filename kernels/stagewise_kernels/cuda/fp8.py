"""FP8 (e4m3) as bytes. sm80 has no such type, and Triton's interpreter rounds to it wrongly."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagewise_kernels.packing import FP8


def raw(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8) if tensor.dtype is FP8 else tensor


@triton.jit
def widen(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if x.dtype == tl.uint8:
        bits = x.to(tl.uint16)  # Placed in a float16, whose exponent's bias is larger by 8.
        x = ((bits & 0x7F) << 7 | (bits & 0x80) << 8).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return x.to(dtype)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """From float32. To FP8, it saturates and rounds ties to even."""
    if dtype == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = (bits - (120 << 23) + 0x7FFFF + (bits >> 20 & 1)) >> 20
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # The sum is rounded to steps of 2^-9.
        x = tl.where(size < 0.015625, subnormal, normal) | (x.to(tl.int32, bitcast=True) >> 24 & 0x80)
    return x.to(dtype)
