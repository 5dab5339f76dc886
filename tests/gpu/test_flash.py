"""Each route to FlashAttention.

On a CPU the kernel is a stand-in, so only our side of the call is tested: torch's routes still pass through
its real wrapper and operator schema, and the package's through a copy of its 2.8 parameter list.
"""

import inspect
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import varlen

from stagewise_kernels.cuda import flash
from stagewise_kernels.layout import AttentionShape
from support.batches import assert_rounds_to, paged_batch


def documented_result(q, k, v, query_starts, key_starts, max_q, max_k, causal, scale, used, table):
    assert causal
    assert all(each.dtype == torch.int32 for each in (query_starts, key_starts, used, table) if each is not None)
    lengths = key_starts.diff() if used is None else used
    assert (max_q, max_k) == (query_starts.diff().max(), lengths.max())
    assert table is None or k.shape[1] % 256 == 0
    out = []
    for i, length in enumerate(lengths):
        own = [(x[key_starts[i] :] if table is None else x[table[i]].flatten(0, 1))[:length] for x in (k, v)]
        queries = q[query_starts[i] : query_starts[i + 1]]
        visible = torch.ones(len(queries), length).tril(length - len(queries)).bool()
        heads_first = (each.float().transpose(0, 1) for each in (queries, *own))
        out.append(functional.scaled_dot_product_attention(*heads_first, visible, scale=scale, enable_gqa=True))
    return torch.cat(out, 1).transpose(0, 1).to(q.dtype)


def package_stand_in(
    q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False,
    window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False,
    block_table=None,
):  # fmt: skip
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return documented_result(q, k, v, *lengths, causal, softmax_scale, None, block_table)


def operator_stand_in(q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, **options):
    extras = (options.get(name) for name in ("scale", "seqused_k", "block_table"))
    return documented_result(q, k, v, cu_q, cu_k, max_q, max_k, causal, *extras), *torch.empty(4, 0).clone()


@pytest.fixture(params=["package", "torch", "gathered"])
def backend(request, device, monkeypatch):
    if request.param == "package":
        if device == "cpu":
            monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_varlen_func=package_stand_in))
        pytest.importorskip("flash_attn")
        assert isinstance(chosen := flash.flash_attention(), flash.PackageFlash)
    elif request.param == "torch":
        if "block_table" not in inspect.signature(varlen.varlen_attn).parameters:
            pytest.skip("this torch has no paged FlashAttention")
        monkeypatch.setitem(sys.modules, "flash_attn", None)
        assert isinstance(chosen := flash.flash_attention(), flash.TorchFlash)
    else:
        monkeypatch.setattr(flash, "_GATHERED_TOKENS", 600)
        chosen = flash.GatheredFlash()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", operator_stand_in, "CPU")
        yield chosen


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("sequences", [[(1, 1), (1, 256), (1, 700)], [(1, 257), (70, 70), (47, 600), (2, 9)]])
def test_flash_attention(backend, device, dtype, sequences):
    shape = AttentionShape(8, 2, 64, dtype)
    layout, cache, queries, _, expected = paged_batch(sequences, shape, max(16, backend.page_multiple), device)
    assert_rounds_to(backend.prepare(layout)(queries, cache, 64**-0.5, None), expected)
