"""FlashAttention, by the best route that this installation has."""

import importlib
import inspect
import itertools
import logging
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import varlen

from stagewise_kernels.attention import Attend, AttentionBackend, visible_slots
from stagewise_kernels.layout import AttentionShape, LayerCache, PagedLayout

_log = logging.getLogger(__name__)
_PAGE_MULTIPLE = 256  # FlashAttention 2's rule, in the package and in torch alike.
_GATHERED_TOKENS = 1 << 15


def flash_attention() -> AttentionBackend:
    try:
        return PackageFlash(importlib.import_module("flash_attn").flash_attn_varlen_func)
    except (ModuleNotFoundError, AttributeError):  # Not installed, or only FlashAttention 4's namespace.
        pass
    except ImportError as error:
        _log.warning("Ignoring flash-attn, which does not import (%s). Rebuild it for this torch.", error)
    return TorchFlash() if "block_table" in inspect.signature(varlen.varlen_attn).parameters else GatheredFlash()


def _page_table(layout: PagedLayout) -> Tensor:
    """Rows of equal length. Entries past a sequence's end repeat its last page."""
    columns = torch.arange(-(-layout.max_context // layout.page_size), device=layout.pages.device)
    last = ((layout.context_lens - 1) // layout.page_size).clamp(min=0)
    return layout.pages[layout.page_starts[:, None] + columns.minimum(last[:, None])]


def _starts(lengths: Tensor) -> Tensor:
    return functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


class _Flash(AttentionBackend):
    name = "flash_attn"

    def refusal(self, shape: AttentionShape) -> str | None:
        if shape.window or shape.chunk or shape.sinks or shape.latent:
            return "it has a window, a chunk, sinks or a latent cache"
        if shape.dtype.itemsize != 2:
            return "it needs --dtype bfloat16 or float16, and a cache of that type"
        if shape.head_dim % 8 or shape.head_dim > 256:
            return f"its head size, {shape.head_dim}, is not a multiple of 8 up to 256"
        return None


class PackageFlash(_Flash):
    page_multiple = _PAGE_MULTIPLE

    def __init__(self, call: Callable[..., Tensor]) -> None:
        self._call = call

    def prepare(self, layout: PagedLayout) -> Attend:
        table, key_starts, longest = (
            _page_table(layout),
            _starts(layout.context_lens),
            int(layout.host_query_lens.max()),
        )
        return lambda queries, cache, scale, sinks: self._call(
            queries,
            cache.keys,
            cache.values,
            cu_seqlens_q=layout.query_starts,
            cu_seqlens_k=key_starts,
            max_seqlen_q=longest,
            max_seqlen_k=layout.max_context,
            softmax_scale=scale,
            causal=True,
            block_table=table,
        )


class TorchFlash(_Flash):
    page_multiple = _PAGE_MULTIPLE

    def prepare(self, layout: PagedLayout) -> Attend:
        table, key_starts, longest = (
            _page_table(layout),
            _starts(layout.context_lens),
            int(layout.host_query_lens.max()),
        )

        def attend(queries: Tensor, cache: LayerCache, scale: float, sinks: Tensor | None) -> Tensor:
            out = varlen.varlen_attn(
                queries, cache.keys, cache.values, layout.query_starts, key_starts, longest, layout.max_context,
                scale=scale, window_size=(-1, 0), enable_gqa=True, seqused_k=layout.context_lens, block_table=table,
            )  # fmt: skip
            return out if isinstance(out, Tensor) else out[0]

        return attend


class GatheredFlash(_Flash):
    """For a torch whose FlashAttention takes no page table. It copies out the contexts, a few at a time."""

    def prepare(self, layout: PagedLayout) -> Attend:
        slots, rows = visible_slots(layout), [0, *layout.host_query_lens.cumsum().tolist()]
        ends = list(itertools.accumulate(len(each) for each in slots))
        calls = []
        for _, members in itertools.groupby(range(len(slots)), lambda i: ends[i] // _GATHERED_TOKENS):
            indices = list(members)
            first, end = indices[0], indices[-1] + 1
            arguments = (
                layout.query_starts[first : end + 1] - rows[first],
                _starts(layout.context_lens[first:end]),
                int(layout.host_query_lens[first:end].max()),
                max(len(each) for each in slots[first:end]),
            )
            calls.append((slice(rows[first], rows[end]), torch.cat(slots[first:end]), arguments))

        def attend(queries: Tensor, cache: LayerCache, scale: float, sinks: Tensor | None) -> Tensor:
            keys, values = cache.keys.flatten(0, 1), cache.values.flatten(0, 1)
            flash = torch.ops.aten._flash_attention_forward  # This torch's public wrapper has no grouped queries.
            return torch.cat([
                flash(queries[own], keys[where], values[where], *arguments, 0.0, True, False, scale=scale)[0]
                for own, where, arguments in calls
            ])  # fmt: skip

        return attend
