"""The prediction layer of DeepSeek-V3 and of the families that have followed it."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from stagewise_stage.models.base import ForwardBatch, PredictionLayer
from stagewise_stage.models.decoder import DecoderConfig, Layer
from stagewise_stage.weights.factory import Weights


class PredictionNames(NamedTuple):
    """The modules of such a layer, as a checkpoint names them."""

    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str
    final_norm: str


def joined_prediction(config: DecoderConfig, names: PredictionNames) -> PredictionLayer:
    """Describe a prediction layer that is built like the first layer of `config`."""
    return PredictionLayer(config, names.projection, functools.partial(_JoinedBlock, config, names))


class _JoinedBlock:
    """Joins a hidden state with the next token's embedding, and runs one ordinary layer on the result."""

    def __init__(self, config: DecoderConfig, names: PredictionNames, weights: Weights) -> None:
        self._rope = config.rotary(weights.ops.device)
        self._embedding_norm = config.norm(weights, names.embedding_norm)
        self._hidden_norm = config.norm(weights, names.hidden_norm)
        self._projection = weights.linear({names.projection: config.hidden_size}, 2 * config.hidden_size)
        self._layer = Layer(config, 0, weights.at(names.layer))
        self._final_norm = config.norm(weights, names.final_norm)

    def __call__(self, embedded: Tensor, state: Tensor, batch: ForwardBatch) -> Tensor:
        joined = torch.cat([self._embedding_norm(embedded), self._hidden_norm(state)], 1)
        x, residual = self._layer(self._projection(joined), None, self._rope(batch.positions), batch)
        normalised, _ = self._final_norm.after_adding(x, residual)
        return normalised

    def for_head(self, state: Tensor) -> Tensor:
        return state
