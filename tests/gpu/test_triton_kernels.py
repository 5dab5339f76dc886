"""Every Triton kernel against its reference: compiled on a GPU, interpreted on a CPU."""

import numpy as np
import pytest
import torch

from stagewise_kernels import selection
from stagewise_kernels.layout import AttentionShape, LayerCache, SamplingRows
from stagewise_kernels.reference import Ops
from stagewise_kernels.sampling import noise_keys
from support.batches import PADDING, assert_attention_close, paged_batch

MIXED = [(1, 1), (1, 65), PADDING, (1, 203), (2, 2), (1, 40), (70, 70), PADDING, (47, 190)]
DECODES = [(1, 700), (1, 64), PADDING]


@pytest.fixture(params=[torch.float32, torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def kernels(device, dtype):
    kernels = selection.select(torch.device(device), dtype, threads=1, backend="triton")
    assert kernels.ops.name == kernels.backends[0].name == "triton"
    return kernels


@pytest.fixture
def reference_ops(device, dtype):
    return Ops(torch.device(device), dtype)


@pytest.mark.parametrize("width", [120, 4096])
@pytest.mark.parametrize("with_residual", [False, True])
def test_add_rms_norm(kernels, reference_ops, device, dtype, width, with_residual):
    x, residual = torch.randn(2, 5, width, device=device).to(dtype)
    residual, weight = residual if with_residual else None, torch.randn(width, device=device).to(dtype)
    total = x + residual if with_residual else x
    out, our_total = kernels.ops.add_rms_norm(x, residual, weight, 1e-2)
    torch.testing.assert_close(our_total, total)
    torch.testing.assert_close(out, reference_ops.add_rms_norm(our_total, None, weight, 1e-2)[0])


@pytest.mark.parametrize("width", [200, 2500])
def test_silu_mul(kernels, reference_ops, device, dtype, width):
    gate_up = (torch.randn(4, 2 * width) * torch.tensor([0.01, 1, 10, 50])[:, None]).to(device, dtype)
    torch.testing.assert_close(kernels.ops.silu_mul(gate_up), reference_ops.silu_mul(gate_up))


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), [(6, 2, 20), (32, 8, 128)])
def test_rope_and_cache(kernels, reference_ops, device, dtype, heads, kv_heads, dim):
    qkv = torch.randn(5, (heads + 2 * kv_heads) * dim, device=device).to(dtype)
    angles = torch.randn(5, dim // 2, device=device) * 9
    arguments = qkv, angles.cos(), angles.sin(), torch.tensor([7, -1, 0, 47, 16], device=device).int()
    # The page before the cache is where slot -1 would land.
    ours, theirs = torch.full((2, 2, 4, 16, kv_heads, dim), 5.0, dtype=dtype, device=device)
    queries = kernels.ops.rope_and_cache(*arguments, LayerCache(*ours[:, 1:]))
    torch.testing.assert_close(queries, reference_ops.rope_and_cache(*arguments, LayerCache(*theirs[:, 1:])))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size"), [(6, 2, 64, 16), (2, 2, 20, 16), (8, 1, 128, 256), (4, 2, 256, 16)]
)
@pytest.mark.parametrize("sequences", [MIXED, DECODES], ids=["mixed", "split decodes"])
def test_attention(kernels, device, dtype, heads, kv_heads, dim, page_size, sequences):
    layout, cache, queries, expected = paged_batch(
        sequences, AttentionShape(heads, kv_heads, dim, dtype), page_size, device
    )
    assert_attention_close(kernels.backends[0].prepare(layout)(queries, cache, dim**-0.5), expected)


def test_attention_at_full_size(kernels, device, dtype):
    if device == "cpu":
        pytest.skip("too slow for the interpreter")
    sequences = [(1, 30001), *[(1, 900 + i) for i in range(40)], (1000, 3000)]
    for batch in sequences[:1], sequences:
        layout, cache, queries, expected = paged_batch(batch, AttentionShape(32, 8, 128, dtype), 16, device)
        assert_attention_close(kernels.backends[0].prepare(layout)(queries, cache, 128**-0.5), expected)


@pytest.mark.parametrize("vocab", [330, 20001])
def test_sampling_draws_the_same_tokens(kernels, reference_ops, device, dtype, vocab):
    settings = [(0, 0, 1), (1, 0, 1), (0.7, 20, 1), (1.3, 0, 0.6), (2, 50, 0.5), (2, 1, 1), (2, 0, 0), (1, vocab, 0.99)]
    settings *= 2 if device == "cpu" else 50
    temperatures, top_ks, top_ps = torch.tensor(settings, device=device).T.contiguous()
    count = len(settings)
    keys = torch.from_numpy(noise_keys(np.arange(count, dtype=np.uint64), np.arange(count, dtype=np.int32)))
    rows = SamplingRows(temperatures, top_ps, top_ks.int(), keys.to(device))
    logits = (torch.randn(count, vocab, device=device) * 2).to(dtype)
    logits[::3, 5:50] = -torch.inf
    tokens, log_totals = kernels.ops.sample(logits, rows)
    expected_tokens, expected_totals = reference_ops.sample(logits, rows)
    assert tokens.tolist() == expected_tokens.tolist()
    torch.testing.assert_close(log_totals, expected_totals)


def test_sampling_survives_logits_that_are_not_finite(kernels, device, dtype):
    logits = torch.randn(5, 330, device=device).to(dtype)
    logits[0], logits[1, 7], logits[2, 7], logits[3] = torch.nan, torch.nan, torch.inf, -torch.inf
    ones = torch.ones(5, device=device)
    tokens, log_totals = kernels.ops.sample(
        logits, SamplingRows(ones, ones / 2, (ones * 9).int(), ones.repeat(2).int())
    )
    assert log_totals.isfinite().tolist() == [False] * 4 + [True]
    assert all(0 <= token < 330 for token in tokens.tolist())
