"""What a draft model and a prediction layer have in common: each is a model of its own, beside the target's layers.

A drafter's cache has the page ids of the target's full cache group. So the router plans, shares and frees its pages
without knowing of them.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from stagewise_kernels.layout import SamplingRows
from stagewise_kernels.sampling import noise_keys
from stagewise_proto.group_kinds import full_group_index
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.drafting.chain import Chain
from stagewise_stage.execution.step_executor import StepExecutor
from stagewise_stage.models.base import Activations
from stagewise_stage.step.checked_step import CheckedStep, check, live_pages
from stagewise_stage.step.packed_arrays import Ints


class DrafterChunk(NamedTuple):
    """One sequence's share of a pass through the drafter."""

    start: int
    tokens: Ints
    pages: Ints  # All of the sequence's, from its first.


class LocalDrafter(ABC):
    """Adds guesses to chains. It lasts as long as the caches of its two executors."""

    def __init__(self, own: StepExecutor, target: StepExecutor) -> None:
        self._own = own
        self._target = target
        self._full_group = full_group_index(target.rules.groups)
        self.context = own.rules.limits.context  # It guesses from no position beyond this.
        self.failures = 0  # After each, it has missed steps, and so its cache no longer goes with the target's.

    @abstractmethod
    def follow(self, step: CheckedStep) -> None:
        """Take note of a step that the target has just begun. This does not wait for the device."""

    @abstractmethod
    def begin(self, chain: Chain, row: int, earlier: Chain | None, sampled: Sequence[int]) -> None:
        """Get a new chain ready, whose certain token was sampled after this row of the step that was last followed.

        `sampled` are all the certain tokens that the step gave the stream, and `earlier` is the chain before those.
        """

    @abstractmethod
    def extend(self, chains: Sequence[Chain]) -> None:
        """Make one pass, which adds a guess to each of these chains that is ready."""

    def is_ready(self, chain: Chain) -> bool:
        """Say whether the next pass would give this chain a guess, rather than only catch up with its tokens."""
        return True

    def pages_of(self, step: CheckedStep, sequence: int) -> Ints:
        """Return the pages that one of a target's sequences has in the full group."""
        table = step.tables[self._full_group]
        ends = [*table.page_starts[1:], len(table.pages)]
        return table.pages[table.page_starts[sequence] : ends[sequence]]

    def _run(self, chunks: Sequence[DrafterChunk], inputs: Activations) -> Tensor:
        """Run the drafter's layers on these chunks, and return the hidden state of every row."""
        rules = self._own.rules
        starts = np.array([chunk.start for chunk in chunks], np.int32)
        lengths = np.array([len(chunk.tokens) for chunk in chunks], np.int32)
        # A draft model's vocabulary may have less padding than the target's.
        tokens = np.concatenate([chunk.tokens for chunk in chunks]).clip(max=rules.vocab_size - 1)
        message = pb.Step(token_ids=tokens.tobytes(), starts=starts.tobytes(), lengths=lengths.tobytes())
        for group in rules.groups:
            firsts, counts = live_pages(group, starts, starts + lengths, rules.page_size)
            live = [chunk.pages[first:][:count] for chunk, first, count in zip(chunks, firsts, counts, strict=True)]
            message.tables.add(counts=counts.tobytes(), pages=np.concatenate(live).tobytes())
        for name, width in rules.activations.items():
            message.activations.add(name=name, dtype=rules.dtype, shape=[len(tokens), width])
        step = check(message, rules)
        outputs, _, _ = self._own.through_layers(step, inputs, self._own.padded_size(step))
        return outputs["hidden"]

    def _guess(self, chains: Sequence[Chain], hidden: Tensor) -> None:
        """Add a guess to each chain, from its row of `hidden`, with the noise that the target will use there."""
        logits = self._own.forward.model.logits({"hidden": hidden})[:, : self._target.rules.vocab_size].contiguous()
        temperatures, top_ps, top_ks, seeds = zip(*(chain.sampler for chain in chains), strict=True)
        positions = np.array([chain.last_position for chain in chains], np.int32)
        upload = self._own.upload
        rows = SamplingRows(
            temperatures=upload(np.array(temperatures, np.float32)),
            top_ps=upload(np.array(top_ps, np.float32)),
            top_ks=upload(np.array(top_ks, np.int32).clip(max=logits.shape[1])),
            keys=upload(noise_keys(np.array(seeds, np.uint64), positions)),
        )
        tokens, log_total = self._own.ops.sample(logits, rows)
        probabilities = (logits.gather(1, tokens[:, None].long())[:, 0] - log_total).exp()
        for chain, token, probability in zip(chains, tokens.tolist(), probabilities.tolist(), strict=True):
            if np.isnan(probability):  # This ends only the one chain, since its own request may be the cause.
                chain.end = 0
            else:
                chain.guesses.append(token)
                chain.probabilities.append(probability)
