"""Lays a step's arrays end to end in one int32 buffer, so that a single copy takes them to the device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagewise_kernels.layout import SHORT_STEP_TOKENS, PagedLayout, SamplingRows, StepKind
from stagewise_proto.arithmetic import ceil_div
from stagewise_proto.group_kinds import is_recurrent
from stagewise_proto.limits import MAX_DRAFT_TOKENS, POSITION_AXES
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.step.checked_step import CheckedStep, StepRules
from stagewise_stage.step.packed_arrays import Ints

_ALIGNMENT = 4  # Each section starts at a multiple of this many entries, since GPU kernels expect 16 bytes.
_ENTRIES_PER_SAMPLE = 6  # Its row, temperature, top-p and top-k, and two noise keys.


class StepSize(NamedTuple):
    """The size of a step, or the size that a graph pads it to."""

    tokens: int
    sequences: int
    decodes_only: bool  # Then every sequence has one row, even one that only pads the step.

    def __str__(self) -> str:
        return f"{self.tokens} decodes" if self.decodes_only else f"{self.tokens} tokens of prompts"

    @property
    def kind(self) -> StepKind:
        """The kind of step, which decides its attention backends."""
        if self.decodes_only:
            return StepKind.DECODES
        return StepKind.SHORT if self.tokens <= SHORT_STEP_TOKENS else StepKind.LONG

    @classmethod
    def of(cls, step: CheckedStep) -> "StepSize":
        """Return the size of a step without padding."""
        tokens = len(step.token_ids)
        sequences = len(step.query_lens)
        return cls(tokens, sequences, decodes_only=tokens == sequences)


class Metadata:
    """A step's arrays as named sections of one buffer.

    With `pad_to`, the arrays are padded to that size. Where each section up to the pages starts then depends on that
    size alone, so that a graph finds them at the same addresses in every replay.
    """

    def __init__(self, step: CheckedStep, rules: StepRules, pad_to: StepSize | None = None) -> None:
        self.step = step
        self.pad_to = pad_to
        self._rules = rules
        self.size = size = pad_to or StepSize.of(step)
        self._query_lens = _padded(step.query_lens, size.sequences, 1 if size.decodes_only else 0)
        self._arrays = {
            "token_ids": _padded(step.token_ids, size.tokens, 0),
            "positions": _padded(step.positions, size.tokens, 0),
            "query_starts": np.concatenate(([0], self._query_lens.cumsum()), dtype=np.int32),
            "context_lens": _padded(step.context_lens, size.sequences, 0),
        }
        if step.rotary_positions is not None:
            self._arrays["rotary_positions"] = _padded(step.rotary_positions, size.tokens * POSITION_AXES, 0)
        # All groups' pages share one section. Its length varies between replays, so nothing that a graph reads
        # may come after it.
        earlier_pages = 0
        for group, table in step.tables.items():
            slots = size.sequences if is_recurrent(rules.groups[group]) else size.tokens
            self._arrays[f"slots{group}"] = _padded(table.slots, slots, -1)
            self._arrays[f"page_starts{group}"] = _padded(table.page_starts + earlier_pages, size.sequences, 0)
            earlier_pages += len(table.pages)
        self._arrays |= {
            "pages": np.concatenate([table.pages for table in step.tables.values()]),
            "rows": step.rows,
            "temperatures": step.temperatures.view(np.int32),
            "top_ps": step.top_ps.view(np.int32),
            "top_ks": step.top_ks,
            "noise_keys": step.noise_keys.ravel(),
        }
        self._sections: dict[str, slice] = {}
        self.length = 0
        for name, array in self._arrays.items():
            self._sections[name] = slice(self.length, self.length + len(array))
            self.length += ceil_div(len(array), _ALIGNMENT) * _ALIGNMENT

    @staticmethod
    def most_entries(rules: StepRules, tokens: int, pages: int) -> int:
        """Return an upper bound on the buffer of any step that is padded to `tokens` or fewer."""
        token_sections = 2 + len(rules.own_groups)  # Token ids, positions, and each group's slots.
        if rules.has_position_axes:
            token_sections += POSITION_AXES
        sequence_sections = 2 + len(rules.own_groups)  # Query starts, context lengths, and each group's page starts.
        samples = rules.limits.sequences + MAX_DRAFT_TOKENS
        # A step has no more sequences than tokens.
        padded_entries = (token_sections + sequence_sections) * (tokens + _ALIGNMENT)
        return padded_entries + _ENTRIES_PER_SAMPLE * (samples + _ALIGNMENT) + pages

    def write(self, buffer: Ints) -> None:
        """Write every section into a buffer on the host."""
        for name, array in self._arrays.items():
            buffer[self._sections[name]] = array

    def section(self, buffer: Tensor, name: str) -> Tensor:
        """Return one section of a buffer that holds this metadata."""
        return buffer[self._sections[name]]

    def rotary_positions(self, buffer: Tensor) -> Tensor | None:
        """Return each row's position on every axis, if the model's positions have several."""
        if self.step.rotary_positions is None:
            return None
        return self.section(buffer, "rotary_positions").view(-1, POSITION_AXES)

    def layout(self, buffer: Tensor, index: int, padded: bool) -> PagedLayout:
        """Describe where the step lies in the cache group of this index.

        If `padded`, that is as a graph sees it: with its padding, and with bounds that hold for any replay.
        """
        group = self._rules.groups[index]
        size = self.size if padded else StepSize.of(self.step)
        slots = size.sequences if is_recurrent(group) else size.tokens
        return PagedLayout(
            page_size=self._rules.page_size,
            query_starts=self.section(buffer, "query_starts")[: size.sequences + 1],
            context_lens=self.section(buffer, "context_lens")[: size.sequences],
            page_starts=self.section(buffer, f"page_starts{index}")[: size.sequences],
            pages=buffer[self._sections["pages"].start :],  # Open-ended: a replayed step may have more.
            slots=self.section(buffer, f"slots{index}")[:slots],
            host_query_lens=self._query_lens[: size.sequences],
            host_context_lens=self._arrays["context_lens"][: size.sequences],
            max_context=self._rules.limits.context if padded else int(self.step.context_lens.max()),
            window=group.span if group.kind == pb.CacheGroup.KIND_WINDOW else 0,
            chunk=group.span if group.kind == pb.CacheGroup.KIND_CHUNK else 0,
            lengths_vary=padded and not size.decodes_only,
        )

    def sampling(self, buffer: Tensor) -> SamplingRows:
        """Return the sections that say how to sample each row."""
        return SamplingRows(
            temperatures=self.section(buffer, "temperatures").view(torch.float32),
            top_ps=self.section(buffer, "top_ps").view(torch.float32),
            top_ks=self.section(buffer, "top_ks"),
            keys=self.section(buffer, "noise_keys").view(-1, 2),
        )


def _padded(array: Ints, length: int, filler: int) -> Ints:
    if len(array) == length:
        return array
    return np.concatenate((array, np.full(length - len(array), filler, np.int32)))
