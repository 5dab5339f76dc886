"""A checkpoint's own layer for multi-token prediction (MTP), as a model of that one layer.

It has copies of the main model's embedding and head, so that it is whole on one rank, wherever the first stage is.
"""

from typing import Self

import torch
from torch import Tensor

from stagewise_stage.models.base import Activations, ForwardBatch, LayerShape, Model, ModelConfig
from stagewise_stage.models.decoder import DecoderConfig, Layer, PredictionNames
from stagewise_stage.models.vocabulary import Vocabulary
from stagewise_stage.weights.factory import Weights


class PredictionConfig(ModelConfig):
    """The config of a prediction layer."""

    block: DecoderConfig  # That of a model of the same family, whose only layer is built like the prediction layer.
    names: PredictionNames

    @classmethod
    def of(cls, config: ModelConfig, weights: Weights) -> Self | None:
        """Return the config of a model's first prediction layer, if its family has such and its checkpoint too."""
        found = config.prediction_layer() if isinstance(config, DecoderConfig) else None
        if found is None:
            return None
        block, names = found
        if not (weights.holds(names.projection) or weights.storage.imitate):
            return None
        common = {name: getattr(block, name) for name in ModelConfig.model_fields}
        return cls.model_construct(block=block, names=names, **common)

    @property
    def max_positions(self) -> int:
        return self.block.max_positions

    def skips(self, name: str) -> bool:
        return True  # The stages of the main model check its tensors.

    def build(self, layers: range, weights: Weights) -> Model:
        return PredictionModel(self, layers, weights)

    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        return self.block.layer_shape(layer, dtype)

    def activations(self, layer: int) -> dict[str, int]:
        return {"embedded": self.hidden_size, "hidden": self.hidden_size}


class PredictionModel(Model):
    """Joins the main model's final hidden state with the next token's embedding, and runs one more layer on them."""

    def __init__(self, config: PredictionConfig, layers: range, weights: Weights) -> None:
        block, names = config.block, config.names
        self.vocabulary = Vocabulary(block, weights, with_embedding=layers.start == 0, with_head=layers.stop == 1)
        if not layers:  # Only the embedding or the head is being measured.
            return
        self._rope = block.rotary(weights.ops.device)
        self._embedding_norm = block.norm(weights, names.embedding_norm)
        self._hidden_norm = block.norm(weights, names.hidden_norm)
        self._projection = weights.linear({names.projection: block.hidden_size}, 2 * block.hidden_size)
        self._layer = Layer(block, 0, weights.at(names.layer))
        self._final_norm = block.norm(weights, names.final_norm)

    def forward(self, batch: ForwardBatch, activations: Activations) -> Activations:
        halves = self._embedding_norm(activations["embedded"]), self._hidden_norm(activations["hidden"])
        x, residual = self._layer(self._projection(torch.cat(halves, 1)), None, self._rope(batch.positions), batch)
        normalised, _ = self._final_norm.after_adding(x, residual)
        return {"hidden": normalised}

    def logits(self, activations: Activations) -> Tensor:
        return self.vocabulary.logits(activations["hidden"])
