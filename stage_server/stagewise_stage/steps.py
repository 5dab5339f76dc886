"""Checks a step from the wire and turns it into arrays. Kernels trust what passes here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from stagewise_kernels.sampling import noise_keys
from stagewise_proto.errors import StagewiseError
from stagewise_proto.limits import MAX_TOP_LOGPROBS
from stagewise_proto.v1 import stage_pb2 as pb

Ints = NDArray[np.int32]
_T = TypeVar("_T", bound=np.generic)


@dataclass(frozen=True)
class StepRules:
    limits: pb.StepLimits
    vocab_size: int
    page_size: int
    pages: int
    dtype: str
    activations: dict[str, int]  # Name and width, in wire order.


@dataclass(frozen=True)
class CheckedStep:
    token_ids: Ints
    positions: Ints
    slots: Ints
    query_lens: Ints
    context_lens: Ints
    page_starts: Ints
    pages: Ints
    rows: Ints
    temperatures: NDArray[np.float32]
    top_ps: NDArray[np.float32]
    top_ks: Ints
    noise_keys: Ints
    top_logprobs: int


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise StagewiseError(f"malformed step: {fault}")


def _array(name: str, data: bytes, dtype: type[_T], count: int, low: float, high: float) -> NDArray[_T]:
    _require(len(data) == count * np.dtype(dtype).itemsize, f"{name} must have {count} entries")
    array = np.frombuffer(data, dtype)
    _require(not count or (low <= array.min() and array.max() <= high), f"{name} must lie in {low}..{high}")
    return array


def check(step: pb.Step, rules: StepRules) -> CheckedStep:
    limits, page_size, sampling = rules.limits, rules.page_size, step.sampling
    tokens, sequences, sampled = len(step.token_ids) // 4, len(step.lengths) // 4, len(sampling.rows) // 4
    _require(0 < tokens <= limits.tokens, f"it must have 1 to {limits.tokens} tokens")
    _require(max(sequences, sampled) <= limits.sequences, f"it may have {limits.sequences} sequences and draws")
    _require(len(step.tables) == 1, "it must have one page table for each cache group")
    _require(sampling.top_logprobs <= MAX_TOP_LOGPROBS, f"top_logprobs may be {MAX_TOP_LOGPROBS} at most")
    expected = [(name, rules.dtype, [tokens, width]) for name, width in rules.activations.items()]
    _require(
        [(t.name, t.dtype, list(t.shape)) for t in step.activations] == expected, f"its tensors must be {expected}"
    )

    lengths = _array("lengths", step.lengths, np.int32, sequences, 1, tokens)
    _require(lengths.sum() == tokens, "lengths must add up to its tokens")
    starts = _array("starts", step.starts, np.int32, sequences, 0, limits.context)
    contexts = starts + lengths
    _require(contexts.max() <= limits.context, f"a sequence may have {limits.context} positions")
    counts = -(-contexts // page_size)
    _require(step.tables[0].counts == counts.tobytes(), "page counts must cover each sequence exactly")
    pages = _array("pages", step.tables[0].pages, np.int32, int(counts.sum()), 0, rules.pages - 1)

    page_starts = counts.cumsum(dtype=np.int32) - counts
    positions = np.arange(tokens, dtype=np.int32) + (contexts - lengths.cumsum(dtype=np.int32)).repeat(lengths)
    rows = _array("rows", sampling.rows, np.int32, sampled, 0, tokens - 1)
    return CheckedStep(
        token_ids=_array("token_ids", step.token_ids, np.int32, tokens, 0, rules.vocab_size - 1),
        positions=positions,
        slots=pages[page_starts.repeat(lengths) + positions // page_size] * page_size + positions % page_size,
        query_lens=lengths,
        context_lens=contexts,
        page_starts=page_starts,
        pages=pages,
        rows=rows,
        temperatures=_array("temperatures", sampling.temperatures, np.float32, sampled, 0, 1e6),
        top_ps=_array("top_ps", sampling.top_ps, np.float32, sampled, 0, 1),
        top_ks=_array("top_ks", sampling.top_ks, np.int32, sampled, 0, rules.vocab_size),
        noise_keys=noise_keys(_array("seeds", sampling.seeds, np.uint64, sampled, 0, 2**64 - 1), positions[rows]),
        top_logprobs=min(sampling.top_logprobs, rules.vocab_size),
    )


def rehearsal(rules: StepRules, lengths: Sequence[int], start: int = 0) -> pb.Step:
    """A real step for warming up and measuring. It writes only page 0, and every sequence samples the hard way."""
    count, tokens = len(lengths), sum(lengths)
    starts = np.full(count, start, np.int32)
    pages = (-(-(starts + lengths) // rules.page_size)).astype(np.int32)
    return pb.Step(
        token_ids=(np.arange(tokens, dtype=np.int32) % rules.vocab_size).tobytes(),
        starts=starts.tobytes(),
        lengths=np.array(lengths, np.int32).tobytes(),
        tables=[pb.PageTable(counts=pages.tobytes(), pages=bytes(4 * int(pages.sum())))],
        sampling=pb.Sampling(
            rows=(np.cumsum(lengths) - 1).astype(np.int32).tobytes(),
            temperatures=np.ones(count, np.float32).tobytes(),
            top_ps=np.full(count, 0.9, np.float32).tobytes(),
            top_ks=np.ones(count, np.int32).tobytes(),
            seeds=bytes(8 * count),
            top_logprobs=MAX_TOP_LOGPROBS,
        ),
        activations=[pb.Tensor(name=n, dtype=rules.dtype, shape=[tokens, w]) for n, w in rules.activations.items()],
    )
