"""Compiles the kernels for one architecture with no GPU, through their real wrappers, and prints what each needs.

Run as a script, because Triton cannot compile in a process that has its interpreter on.
"""

import importlib
import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from stagewise_kernels.cuda.attention import TritonAttention
from stagewise_kernels.cuda.ops import TritonOps
from stagewise_kernels.cuda.recurrent import FlaRecurrence
from stagewise_kernels.layout import AttentionShape, SamplingRows
from stagewise_kernels.recurrent import Inputs
from support.batches import GATINGS, PACKINGS, ROPES, fp8_case, paged_batch, rope_case

# The shapes of Llama 3, gpt-oss, Llama 4, Qwen3-Next and DeepSeek, and the widest in float32.
SHAPES = [
    AttentionShape(32, 8, 128, torch.bfloat16),
    AttentionShape(64, 8, 64, torch.float16, window=128, sinks=True),
    AttentionShape(40, 8, 128, torch.bfloat16, chunk=8192),
    AttentionShape(16, 2, 256, torch.bfloat16),
    AttentionShape(128, 1, 576, torch.bfloat16, latent=512),
    AttentionShape(8, 1, 128, torch.float32),
    AttentionShape(16, 1, 576, torch.float32, latent=512),
]


def main(architecture):
    importlib.import_module("fla.ops.kda")  # It looks for a driver, so it must not meet the stand-in.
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
        layout, cache, queries, sinks, _ = paged_batch([(1, 20), (2, 2)], shape, 16)
        backend.prepare(layout)(queries, cache, 1.0, sinks)
    ops, x, ones = TritonOps(torch.device("cpu"), torch.bfloat16, 100), torch.ones(1, 8192).bfloat16(), torch.ones(4)
    ops.add_rms_norm(x, None, x, 1e-5)
    ops.add_rms_norm(x, x, x, 1e-5)
    for gating in GATINGS:
        ops.gate(x, gating)
    for case in ROPES:
        qkv, *arguments, new_cache = rope_case(*case, torch.bfloat16)
        ops.rope_and_cache(qkv.bfloat16(), *arguments, new_cache()[1])
    for dtype, rows in (torch.bfloat16, 4), (torch.bfloat16, 2000), (torch.float32, 4):
        stack = TritonOps(ops.device, dtype, 100).matrix_stack(32, 128, 2880, dtype)
        stack.multiply(x.to(dtype), torch.empty(rows, 2880, dtype=dtype), ones.int())
    awq, *_, mxfp4, nf4, fp8 = PACKINGS
    for packing, dtype, counts in (
        (awq, torch.float16, (1, 32, 200)),
        (PACKINGS[3], torch.bfloat16, (1,)),
        (nf4, torch.bfloat16, (32,)),
        (fp8, torch.float32, (1,)),
    ):
        matrix = TritonOps(ops.device, dtype, 100).matrix(128, 8192, packing)
        for rows in counts:
            matrix(torch.empty(rows, 8192, dtype=dtype))
    for packing, rows in (mxfp4, 4), (fp8, 2000):
        ops.matrix_stack(32, 128, 2880, packing).multiply(x, torch.empty(rows, 2880).bfloat16(), ones.int())
    ops.rope_and_cache(*fp8_case()[0])
    layout, cache, queries, _, _ = paged_batch([(1, 20)], SHAPES[0], 16, fp8=True)
    backend.prepare(layout)(queries, cache, 1.0, None)
    rows, states = torch.ones(2, 4, 128), torch.ones(2, 4, 128, 128)
    FlaRecurrence().step(Inputs(rows, rows, rows, rows, rows[..., 0]), states, ones.int())
    FlaRecurrence().scan(Inputs(rows, rows, rows, rows, rows[..., 0]), states, ones.int(), [2])
    ops.sample(torch.ones(1, 128256, dtype=torch.bfloat16), SamplingRows(ones, ones, ones.int(), ones.int()))
    print(json.dumps(shared))


if __name__ == "__main__":
    main(int(sys.argv[1]))
