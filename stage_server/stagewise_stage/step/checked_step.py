"""Checks a step from the wire and turns it into arrays. Kernels trust what passes here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stagewise_kernels.sampling import noise_keys
from stagewise_proto.group_kinds import first_visible, is_recurrent
from stagewise_proto.limits import MAX_DRAFT_TOKENS, MAX_TOP_LOGPROBS, POSITION_AXES
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.step.checked_sampling import Adjustments, PromptScoring, check_adjustments, check_scoring
from stagewise_stage.step.packed_arrays import Floats, Ints, checked_array, entry_count, require

_MAX_TEMPERATURE = 1e6  # Any finite bound would do. It keeps out infinity and NaN.


@dataclass(frozen=True)
class StepRules:
    """What a stage needs to know to check a step and to lay it out."""

    limits: pb.StepLimits
    vocab_size: int
    page_size: int
    groups: Sequence[pb.CacheGroup]
    pools: Sequence[int]  # How many pages each group has.
    own_groups: Sequence[int]  # The indexes of the groups that this stage has layers of.
    dtype: str  # The dtype of activations on the wire.
    activations: dict[str, int]  # The name and width of each tensor that enters this stage, in wire order.
    outputs: dict[str, int]  # The same for the tensors that it sends to the next stage.
    has_logits: bool
    image_width: int = 0  # The width of an image's embeddings, if this is the first stage and has a vision tower.
    has_position_axes: bool = False  # Whether steps may have `rotary_positions`.


@dataclass(frozen=True)
class GroupTable:
    """Where a step lies in one cache group. `PagedLayout` explains the fields."""

    pages: Ints
    page_starts: Ints
    slots: Ints


class StateCopy(NamedTuple):
    """A recurrent state to copy before the step runs. A source of -1 zeroes the target."""

    source: int
    target: int


@dataclass(frozen=True)
class CheckedStep:
    """A step that has passed `check`, as arrays on the host. Each of its tokens is one row."""

    message: pb.Step  # As it arrived, for the stage's other ranks.
    token_ids: Ints
    positions: Ints
    query_lens: Ints  # For each sequence, how many of the step's tokens are its own.
    context_lens: Ints  # For each sequence, its length once those are added.
    tables: dict[int, GroupTable]  # By cache group, for this stage's own groups.
    state_copies: list[StateCopy]
    rows: Ints  # The rows to sample from. The next four fields have an entry for each.
    temperatures: Floats
    top_ps: Floats
    top_ks: Ints
    noise_keys: Ints
    top_logprobs: int
    adjustments: Adjustments | None
    scoring: PromptScoring | None
    image_rows: Ints | None = None  # On the first stage: the rows that take an image's embeddings, if there are any.
    rotary_positions: Ints | None = None  # Flattened from [tokens, axes], if the rules allow them.


def live_pages(group: pb.CacheGroup, starts: Ints, ends: Ints, page_size: int) -> tuple[Ints, Ints]:
    """Return, for each sequence, the number of its first live page and how many are live.

    A page is live if the tokens at `starts:ends` read or write it. A recurrent state counts as one page.
    """
    if is_recurrent(group):
        return np.zeros_like(starts), np.ones_like(starts)
    firsts = np.zeros_like(starts)
    if group.span:
        firsts[:] = [first_visible(group, start) // page_size for start in starts.tolist()]
    lasts = (ends - 1) // page_size
    return firsts, lasts + 1 - firsts


def _table(step: pb.Step, rules: StepRules, index: int, starts: Ints, lengths: Ints, positions: Ints) -> GroupTable:
    """Check the page table of one cache group, and work out the slot that each token is written to."""
    table = step.tables[index]
    group = rules.groups[index]
    firsts, counts = live_pages(group, starts, starts + lengths, rules.page_size)
    require(table.counts == counts.tobytes(), "page counts must cover what each sequence sees, exactly")
    pages = checked_array("pages", table.pages, np.int32, int(counts.sum()), 0, rules.pools[index] - 1)
    page_starts = counts.cumsum(dtype=np.int32) - counts - firsts
    if is_recurrent(group):
        return GroupTable(pages, page_starts, slots=pages)
    token_pages = pages[page_starts.repeat(lengths) + positions // rules.page_size]
    return GroupTable(pages, page_starts, slots=token_pages * rules.page_size + positions % rules.page_size)


def _state_copies(step: pb.Step, rules: StepRules) -> list[StateCopy]:
    """Check the copies of the recurrent group, if this stage has layers in it. A model has at most one."""
    for index in rules.own_groups:
        if is_recurrent(rules.groups[index]) and (data := step.tables[index].copies):
            count = min(entry_count(data) // 2, rules.limits.sequences)
            pairs = checked_array("copies", data, np.int32, 2 * count, -1, rules.pools[index] - 1).reshape(-1, 2)
            copies = [StateCopy(source, target) for source, target in pairs.tolist()]
            require(all(copy.target >= 0 for copy in copies), "a copy needs a target")
            return copies
    return []


def _image_rows(step: pb.Step, rules: StepRules, tokens: int) -> Ints | None:
    """Check which rows belong to images, if this is the stage that embeds tokens."""
    if not step.image_rows or rules.activations:
        return None
    require(rules.image_width, "it has images, but the stage has no vision tower")
    end = 0
    for run in step.image_rows:
        require(run.count and end <= run.first_row <= tokens - run.count, "image_rows must be its rows, in order")
        end = run.first_row + run.count
    return np.concatenate([np.arange(run.count, dtype=np.int32) + run.first_row for run in step.image_rows])


def _rotary_positions(step: pb.Step, rules: StepRules, positions: Ints) -> Ints | None:
    """Check the positions on each axis. A step without any gets its plain ones, since a graph always reads them."""
    if not rules.has_position_axes:
        require(not step.rotary_positions, "this model's positions have only one axis")
        return None
    if not step.rotary_positions:
        return positions.repeat(POSITION_AXES)
    count = len(positions) * POSITION_AXES
    return checked_array("rotary_positions", step.rotary_positions, np.int32, count, 0, rules.limits.context)


def check(step: pb.Step, rules: StepRules) -> CheckedStep:
    """Return the step as arrays. Raise a StagewiseError if anything in it is out of bounds or inconsistent."""
    limits = rules.limits
    sampling = step.sampling
    tokens = entry_count(step.token_ids)
    sequences = entry_count(step.lengths)
    sampled = entry_count(sampling.rows)
    require(0 < tokens <= limits.tokens, f"it must have 1 to {limits.tokens} tokens")
    require(sequences <= limits.sequences, f"it may have {limits.sequences} sequences")
    require(sampled <= limits.sequences + MAX_DRAFT_TOKENS, "it samples too many rows")
    require(len(step.tables) == len(rules.groups), "it must have one page table for each cache group")
    require(sampling.top_logprobs <= MAX_TOP_LOGPROBS, f"top_logprobs may be {MAX_TOP_LOGPROBS} at most")
    expected = [(name, rules.dtype, [tokens, width]) for name, width in rules.activations.items()]
    require([(t.name, t.dtype, list(t.shape)) for t in step.activations] == expected, f"its tensors must be {expected}")

    lengths = checked_array("lengths", step.lengths, np.int32, sequences, 1, tokens)
    require(lengths.sum() == tokens, "lengths must add up to its tokens")
    starts = checked_array("starts", step.starts, np.int32, sequences, 0, limits.context)
    contexts = starts + lengths
    require(contexts.max() <= limits.context, f"a sequence may have {limits.context} positions")
    end_rows = lengths.cumsum(dtype=np.int32)  # A sequence's rows end here, as its positions end at its context.
    positions = np.arange(tokens, dtype=np.int32) + (contexts - end_rows).repeat(lengths)
    rows = checked_array("rows", sampling.rows, np.int32, sampled, 0, tokens - 1)
    seeds = checked_array("seeds", sampling.seeds, np.uint64, sampled, 0, 2**64 - 1)
    return CheckedStep(
        message=step,
        token_ids=checked_array("token_ids", step.token_ids, np.int32, tokens, 0, rules.vocab_size - 1),
        positions=positions,
        query_lens=lengths,
        context_lens=contexts,
        tables={index: _table(step, rules, index, starts, lengths, positions) for index in rules.own_groups},
        state_copies=_state_copies(step, rules),
        rows=rows,
        temperatures=checked_array("temperatures", sampling.temperatures, np.float32, sampled, 0, _MAX_TEMPERATURE),
        top_ps=checked_array("top_ps", sampling.top_ps, np.float32, sampled, 0, 1),
        top_ks=checked_array("top_ks", sampling.top_ks, np.int32, sampled, 0, rules.vocab_size),
        noise_keys=noise_keys(seeds, positions[rows]),
        top_logprobs=min(sampling.top_logprobs, rules.vocab_size),
        adjustments=check_adjustments(sampling, sampled, rules.vocab_size) if rules.has_logits else None,
        scoring=check_scoring(sampling, tokens, rules.vocab_size) if rules.has_logits else None,
        image_rows=_image_rows(step, rules, tokens),
        rotary_positions=_rotary_positions(step, rules, positions),
    )
