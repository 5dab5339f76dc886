"""Drafts with a checkpoint's own layer for multi-token prediction (MTP).

At each position, that layer takes the target's final hidden state and the *next* token, and predicts the token after
that. The hidden states are not kept, so it runs on every row of every step. Further guesses use its own output.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stagewise_stage.drafting.chain import Chain
from stagewise_stage.drafting.local_drafter import DrafterChunk, LocalDrafter
from stagewise_stage.execution.step_executor import StepExecutor
from stagewise_stage.models.prediction import PredictionModel
from stagewise_stage.step.checked_step import CheckedStep
from stagewise_stage.step.packed_arrays import checked_array


class PredictionDrafter(LocalDrafter):
    """Runs the prediction layer behind the target's last layer."""

    _hidden: Tensor  # Its output for every row of the step that was last followed.

    def __init__(self, own: StepExecutor, target: StepExecutor) -> None:
        super().__init__(own, target)
        model = own.forward.model
        assert isinstance(model, PredictionModel)
        self._embed = model.vocabulary.embed
        self._embed(own.upload(np.zeros(1, np.int32)))  # No dummy step does this, and it may have to be compiled.

    def follow(self, step: CheckedStep) -> None:
        ends = step.query_lens.cumsum()
        next_tokens = np.roll(step.token_ids, -1)
        last_token = self._own.rules.vocab_size - 1
        given = checked_array("next_token_ids", step.message.next_token_ids, np.int32, len(ends), 0, last_token)
        next_tokens[ends - 1] = given
        on_device = self._own.upload(next_tokens)
        latest = self._target.latest
        if len(step.rows):  # Behind a rejected guess this is nonsense, in slots that will be written again.
            on_device.index_copy_(0, self._own.upload(step.rows.astype(np.int64)), latest.token_ids)

        starts = step.context_lens - step.query_lens
        tokens = np.split(step.token_ids, ends[:-1])
        chunks = [DrafterChunk(start, tokens[i], self.pages_of(step, i)) for i, start in enumerate(starts.tolist())]
        self._hidden = self._predict(chunks, on_device, self._target.forward.model.final_state(latest.activations))

    def begin(self, chain: Chain, row: int, earlier: Chain | None, sampled: Sequence[int]) -> None:
        # An earlier chain came from the layer's own outputs. A new one from the target's state is better.
        chain.hidden = self._hidden[row].clone()

    def extend(self, chains: Sequence[Chain]) -> None:
        if going_on := [chain for chain in chains if chain.guesses]:
            tokens = np.array([chain.guesses[-1] for chain in going_on], np.int32)
            chunks = [
                DrafterChunk(chain.last_position - 1, tokens[i : i + 1], chain.pages)
                for i, chain in enumerate(going_on)
            ]
            outputs = self._predict(chunks, self._own.upload(tokens), _hidden_of(going_on))
            for chain, hidden in zip(going_on, outputs, strict=True):
                chain.hidden = hidden
        self._guess(chains, _hidden_of(chains))

    def _predict(self, chunks: Sequence[DrafterChunk], next_tokens: Tensor, hidden: Tensor) -> Tensor:
        return self._run(chunks, {"embedded": self._embed(next_tokens), "hidden": hidden})


def _hidden_of(chains: Sequence[Chain]) -> Tensor:
    return torch.stack([chain.hidden for chain in chains if chain.hidden is not None])
