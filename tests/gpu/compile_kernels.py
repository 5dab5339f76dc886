"""Compiles the kernels for one architecture with no GPU, through their real wrappers, and prints what each needs.

Run as a script, because Triton cannot compile in a process that has its interpreter on.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from stagewise_kernels.cuda.attention import TritonAttention
from stagewise_kernels.cuda.ops import TritonOps
from stagewise_kernels.layout import AttentionShape, SamplingRows
from support.batches import paged_batch

# The shapes of Llama 3 and SmolLM2, and the most that the backend accepts at each width.
SHAPES = [
    AttentionShape(32, 8, 128, torch.bfloat16),
    AttentionShape(15, 5, 64, torch.float16),
    AttentionShape(64, 1, 128, torch.bfloat16),
    AttentionShape(64, 1, 256, torch.bfloat16),
    AttentionShape(8, 1, 128, torch.float32),
    AttentionShape(16, 1, 256, torch.float32),
]


def main(architecture):
    shared = {}
    launch = JITFunction.run

    def compile_only(kernel, *args, grid, warmup, **options):
        needs = launch(kernel, *args, grid=grid, warmup=True, **options).metadata.shared
        shared[kernel.fn.__name__] = max(needs, shared.get(kernel.fn.__name__, 0))

    JITFunction.run = compile_only
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
    triton.runtime.driver.set_active(driver)

    backend = TritonAttention(processors=100)
    for shape in SHAPES:
        assert backend.refusal(shape) is None
        layout, cache, queries, _ = paged_batch([(1, 20), (2, 2)], shape, 16)
        backend.prepare(layout)(queries, cache, 1.0)
    for shape in SHAPES[:2]:
        layout, cache, *_ = paged_batch([(1, 1)], shape, 16)
        ops, x, ones = (
            TritonOps(torch.device("cpu"), shape.dtype),
            torch.ones(1, 8192, dtype=shape.dtype),
            torch.ones(4),
        )
        ops.add_rms_norm(x, None, x, 1e-5)
        ops.add_rms_norm(x, x, x, 1e-5)
        ops.silu_mul(x)
        ops.rope_and_cache(x[:, : (shape.heads + 2 * shape.kv_heads) * shape.head_dim], ones, ones, layout.slots, cache)
    ops.sample(torch.ones(1, 128256, dtype=torch.bfloat16), SamplingRows(ones, ones, ones.int(), ones.int()))
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
