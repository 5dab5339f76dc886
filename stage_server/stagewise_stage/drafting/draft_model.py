"""Drafts with a small model that has the target's vocabulary.

It computes nothing until guesses are asked for, so a busy ring pays nothing for it. Meanwhile it only notes which token
lies in each slot of the cache. From those it later catches up, skipping the pages that it has already.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from stagewise_proto.arithmetic import ceil_div
from stagewise_stage.drafting.chain import Chain
from stagewise_stage.drafting.local_drafter import DrafterChunk, LocalDrafter
from stagewise_stage.execution.step_executor import StepExecutor
from stagewise_stage.step.checked_step import CheckedStep


class DraftModel(LocalDrafter):
    """Runs a whole small model, one pass for each guess."""

    def __init__(self, own: StepExecutor, target: StepExecutor) -> None:
        super().__init__(own, target)
        self._page_size = target.rules.page_size
        pages = target.rules.pools[self._full_group]
        self._tokens = np.zeros((pages, self._page_size), np.int32)  # What the target last wrote to each slot.
        self._has_page = np.zeros(pages, np.bool_)  # Whether the drafter's own cache has all of those in a page.

    def follow(self, step: CheckedStep) -> None:
        pages, offsets = np.divmod(step.tables[self._full_group].slots, self._page_size)
        self._tokens[pages, offsets] = step.token_ids
        self._has_page[pages] = False

    def begin(self, chain: Chain, row: int, earlier: Chain | None, sampled: Sequence[int]) -> None:
        if earlier is None:
            own_pages = self._has_page[chain.pages[: chain.position // self._page_size]]
            chain.cached = int(np.logical_and.accumulate(own_pages).sum()) * self._page_size
            return
        pairs = zip(earlier.guesses, sampled, strict=False)
        right = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if right == len(sampled):  # The earlier guesses that reach beyond this step still stand.
            chain.guesses, chain.probabilities = earlier.guesses[right:], earlier.probabilities[right:]
            chain.cached = earlier.cached
        else:
            chain.cached = min(earlier.cached, earlier.position + 1 + right)
        self._note_whole_pages(chain)

    def is_ready(self, chain: Chain) -> bool:
        return chain.last_position - chain.cached < self._own.rules.limits.tokens

    def extend(self, chains: Sequence[Chain]) -> None:
        # Kernels want the sequences of one token first. Those that lag least also get their turn first.
        chains = sorted(chains, key=lambda chain: chain.last_position - chain.cached)
        free_tokens = self._own.rules.limits.tokens
        chunks: list[DrafterChunk] = []
        for chain in chains:
            if chunks and chain.last_position - chain.cached >= free_tokens:
                break
            chunks.append(self._missing_chunk(chain, free_tokens))
            free_tokens -= len(chunks[-1].tokens)
        hidden = self._run(chunks, {})

        caught_up, last_rows = [], []
        ends = itertools.accumulate(len(chunk.tokens) for chunk in chunks)
        for chain, chunk, end in zip(chains, chunks, ends, strict=False):
            chain.cached += len(chunk.tokens)
            self._note_whole_pages(chain)
            if chain.cached > chain.last_position:
                caught_up.append(chain)
                last_rows.append(end - 1)
        if caught_up:
            self._guess(caught_up, hidden.index_select(0, self._own.upload(np.array(last_rows, np.int32))))

    def _missing_chunk(self, chain: Chain, most_tokens: int) -> DrafterChunk:
        """Return the first tokens of a chain's sequence that the drafter's cache lacks."""
        start = chain.cached
        end = min(start + most_tokens, chain.position)
        pages = chain.pages[start // self._page_size : ceil_div(end, self._page_size)]
        written = self._tokens[pages].ravel()[start % self._page_size :][: max(0, end - start)]
        unwritten = [chain.token, *chain.guesses][max(0, start - chain.position) :]
        return DrafterChunk(start, np.concatenate([written, unwritten], dtype=np.int32)[:most_tokens], chain.pages)

    def _note_whole_pages(self, chain: Chain) -> None:
        """Note the pages that hold only certain tokens, and that the drafter has computed to their end."""
        self._has_page[chain.pages[: min(chain.cached, chain.position) // self._page_size]] = True
