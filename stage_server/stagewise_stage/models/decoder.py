"""The pre-norm decoder that all families share. A family supplies each layer's mixer and feed-forward block.

Under tensor parallelism, each of those two returns its rank's partial sum, and the decoder adds up all ranks'.
"""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from pydantic import BaseModel, PositiveFloat, PositiveInt, field_validator, model_validator
from torch import Tensor

from stagewise_kernels.layout import Rotation
from stagewise_stage.models.base import Activations, ForwardBatch, Model, ModelConfig
from stagewise_stage.models.rope import Rope, RopeConfig
from stagewise_stage.models.vocabulary import Vocabulary
from stagewise_stage.weights.factory import Weights

Mixer = Callable[[Tensor, Rotation, ForwardBatch], Tensor]  # Attention or a recurrence, which mixes positions.
FeedForward = Callable[[Tensor], Tensor]


class Norm:
    """An RMS norm with a learned weight."""

    def __init__(self, weights: Weights, name: str, width: int, eps: float, offset: float = 0.0) -> None:
        self.ops = weights.ops
        self.eps = eps
        self.weight = weights.tensor(f"{name}.weight", width, dtype=torch.float32) + offset

    def __call__(self, x: Tensor) -> Tensor:
        """Normalise a tensor of any shape over its last dimension."""
        normalised, _ = self.after_adding(x.reshape(-1, x.shape[-1]).contiguous(), None)
        return normalised.view(x.shape)

    def after_adding(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """Add the residual, if there is one, and normalise in one kernel. Return the normalised sum, and the sum."""
        return self.ops.add_rms_norm(x, residual, self.weight, self.eps)


class DualChunks(BaseModel):
    """The settings of Qwen's dual chunk attention, which equals plain attention within both of these lengths."""

    chunk_size: PositiveInt  # Past this, queries and keys are rotated by other positions than their own.
    original_max_position_embeddings: PositiveInt | None = None  # Past this, the scores are scaled up.


class QueryScaling(BaseModel):
    """The settings of Mistral's `llama_4_scaling`, which scales up the queries past the original context."""

    original_max_position_embeddings: PositiveInt


class DecoderConfig(ModelConfig):
    """The config of a pre-norm decoder. A family implements the three abstract methods and `layer_shape`."""

    rope_defaults: ClassVar[dict[str, Any]] = {}
    norm_offset: ClassVar[float] = 0.0  # It is 1 in a family that stores its norms' weights less one.

    rms_norm_eps: PositiveFloat = 1e-6
    rope: RopeConfig
    # These two are not implemented. They act only on long contexts, so the context ends where they would begin.
    dual_chunk_attention_config: DualChunks | None = None
    llama_4_scaling: QueryScaling | None = None

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"rope": cls.rope_settings(raw)}

    @classmethod
    def rope_settings(cls, raw: dict[str, Any]) -> Any:
        """Return the RoPE settings of a config.json, completed with this family's defaults."""
        return RopeConfig.gather(cls.rope_defaults | raw)

    @field_validator("dual_chunk_attention_config", "llama_4_scaling", mode="before")
    @classmethod
    def _empty_means_off(cls, given: object) -> object:
        return given or None

    @property
    def max_positions(self) -> int:
        stated = self.max_position_embeddings
        if self.rope.rope_type == "yarn" and self.rope.factor:
            # Model cards switch YaRN on without raising max_position_embeddings.
            stated = max(stated, int(self.rope.original_max_position_embeddings * self.rope.factor))
        bounds = [stated]
        if dual := self.dual_chunk_attention_config:
            bounds += [dual.chunk_size, dual.original_max_position_embeddings or dual.chunk_size]
        if self.llama_4_scaling:
            bounds.append(self.llama_4_scaling.original_max_position_embeddings)
        if self.rope.llama_4_scaling_beta:
            bounds.append(self.rope.original_max_position_embeddings)
        return min(bounds)

    def build(self, layers: range, weights: Weights) -> Model:
        return Decoder(self, layers, weights)

    def activations(self, layer: int) -> dict[str, int]:
        return {"hidden": self.hidden_size} if layer else {}

    def norm(self, weights: Weights, name: str, width: int | None = None) -> Norm:
        """Load a norm with this family's settings. By default it is as wide as the hidden state."""
        return Norm(weights, name, width or self.hidden_size, self.rms_norm_eps, self.norm_offset)

    @abstractmethod
    def rotary(self, device: torch.device) -> Rope:
        """Return the model's rotary position embedding."""

    @abstractmethod
    def mixer(self, layer: int, weights: Weights) -> Mixer:
        """Build a layer's attention or recurrence. The names in `weights` are relative to the layer."""

    @abstractmethod
    def feed_forward(self, layer: int, weights: Weights) -> FeedForward:
        """Build a layer's feed-forward block. The names in `weights` are relative to the layer."""


class Layer:
    """One layer's mixer and feed-forward block, each with the norm before it."""

    def __init__(self, config: DecoderConfig, index: int, weights: Weights) -> None:
        self.mixer_norm = config.norm(weights, "input_layernorm")
        self._mixer = config.mixer(index, weights)
        self.feed_forward_norm = config.norm(weights, "post_attention_layernorm")
        self._feed_forward = config.feed_forward(index, weights)
        self._collectives = weights.collectives

    def __call__(
        self, x: Tensor, residual: Tensor | None, rotation: Rotation, batch: ForwardBatch
    ) -> tuple[Tensor, Tensor]:
        """Run the layer on the hidden state x + residual, and return the next as two such terms.

        Each sum is left to the norm that follows, which does it for free.
        """
        x, residual = self.mixer_norm.after_adding(x, residual)
        x, residual = self.feed_forward_norm.after_adding(self.mixer(x, rotation, batch), residual)
        return self.feed_forward(x), residual

    def mixer(self, x: Tensor, rotation: Rotation, batch: ForwardBatch) -> Tensor:
        """Return the mixer's output, summed over the ranks."""
        return self._collectives.sum_(self._mixer(x, rotation, batch))

    def feed_forward(self, x: Tensor) -> Tensor:
        """Return the feed-forward block's output, summed over the ranks."""
        return self._collectives.sum_(self._feed_forward(x))


class Decoder(Model):
    """A range of pre-norm layers, with the embedding or the output head if the range is at that end of the model."""

    def __init__(self, config: DecoderConfig, layers: range, weights: Weights) -> None:
        model = weights.at(f"{config.prefix}model")
        self.rope = config.rotary(weights.ops.device)
        self.is_first = layers.start == 0
        is_last = layers.stop == config.num_hidden_layers
        self.vocabulary = Vocabulary(config, weights, with_embedding=self.is_first, with_head=is_last)
        self.layers = [Layer(config, index, model.of_layer(index)) for index in layers]
        if is_last:
            self.norm = config.norm(model, "norm")

    def hidden(self, batch: ForwardBatch, activations: Activations) -> Tensor:
        """Return the hidden state that enters the first of these layers."""
        if not self.is_first:
            return activations["hidden"]
        embedded = self.vocabulary.embed(batch.token_ids)
        return embedded.index_copy_(0, batch.images.rows, batch.images.vectors) if batch.images else embedded

    def forward(self, batch: ForwardBatch, activations: Activations) -> Activations:
        x = self.hidden(batch, activations)
        residual = None
        rotation = self.rope(batch.positions if batch.rotary_positions is None else batch.rotary_positions)
        for layer in self.layers:
            x, residual = layer(x, residual, rotation, batch)
        return {"hidden": x if residual is None else x.add_(residual)}

    def final_state(self, activations: Activations) -> Tensor:
        return self.norm(activations["hidden"])

    def logits(self, activations: Activations) -> Tensor:
        return self.vocabulary.logits(self.final_state(activations))
