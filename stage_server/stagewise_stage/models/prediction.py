"""A checkpoint's own layer for multi-token prediction (MTP), as a model of that one layer.

It has copies of the main model's embedding and head, so that it is whole on one rank, wherever the first stage is.
"""

from typing import Self

import torch
from pydantic import InstanceOf
from torch import Tensor

from stagewise_stage.models.base import Activations, ForwardBatch, LayerShape, Model, ModelConfig, PredictionLayer
from stagewise_stage.models.vocabulary import Vocabulary
from stagewise_stage.weights.factory import Weights


class PredictionConfig(ModelConfig):
    """The config of a prediction layer."""

    layer: InstanceOf[PredictionLayer]

    @classmethod
    def of(cls, config: ModelConfig, weights: Weights) -> Self | None:
        """Return the config of a model's first prediction layer, if its family has such and its checkpoint too."""
        layer = config.prediction_layer()
        if layer is None or not (weights.holds(layer.telltale) or weights.storage.imitate):
            return None
        common = {name: getattr(layer.config, name) for name in ModelConfig.model_fields}
        return cls.model_construct(layer=layer, **common)

    @property
    def max_positions(self) -> int:
        return self.layer.config.max_positions

    def skips(self, name: str) -> bool:
        return True  # The stages of the main model check its tensors.

    def build(self, layers: range, weights: Weights) -> Model:
        return PredictionModel(self.layer, layers, weights)

    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        return self.layer.config.layer_shape(layer, dtype)

    def activations(self, layer: int) -> dict[str, int]:
        return {"embedded": self.hidden_size} | self.layer.config.activations(1)


class PredictionModel(Model):
    """Takes the next token's embedding and the main model's final state, and predicts the token after that."""

    def __init__(self, layer: PredictionLayer, layers: range, weights: Weights) -> None:
        self.vocabulary = Vocabulary(
            layer.config, weights, with_embedding=layers.start == 0, with_head=layers.stop == 1
        )
        if layers:  # Otherwise only the embedding or the head is being measured.
            self._block = layer.build(weights)

    def forward(self, batch: ForwardBatch, activations: Activations) -> Activations:
        return {"hidden": self._block(activations["embedded"], activations["hidden"], batch)}

    def logits(self, activations: Activations) -> Tensor:
        return self.vocabulary.logits(self._block.for_head(activations["hidden"]))
