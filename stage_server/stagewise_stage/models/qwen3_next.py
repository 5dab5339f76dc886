"""Qwen3-Next: gated delta layers, and gated attention in every fourth layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor
from torch.nn import functional

from stagewise_kernels.layout import RecurrentShape, Rotation
from stagewise_stage.models.attention import GroupedAttention
from stagewise_stage.models.base import ForwardBatch, LayerShape, PredictionLayer
from stagewise_stage.models.decoder import FeedForward, Mixer, Norm
from stagewise_stage.models.feed_forward import Mlp
from stagewise_stage.models.joined_prediction import PredictionNames, joined_prediction
from stagewise_stage.models.qwen import Qwen3Config, Qwen3MoeConfig
from stagewise_stage.parallel.partition import end_to_end
from stagewise_stage.weights.factory import Weights


class QwenHybridConfig(Qwen3Config):
    """The mixers that Qwen3-Next and its successors have: gated delta layers, with gated attention between them."""

    rope_defaults: ClassVar[dict[str, Any]] = {"partial_rotary_factor": 0.25}
    norm_offset: ClassVar[float] = 1.0

    full_attention_interval: PositiveInt = 4
    linear_num_key_heads: PositiveInt
    linear_num_value_heads: PositiveInt
    linear_key_head_dim: PositiveInt
    linear_value_head_dim: PositiveInt
    linear_conv_kernel_dim: PositiveInt

    def has_attention(self, layer: int) -> bool:
        """Say whether a layer has attention rather than a recurrence."""
        if self.layer_types:
            return self.layer_types[layer] == "full_attention"
        return (layer + 1) % self.full_attention_interval == 0

    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        if self.has_attention(layer):
            return self.attention_shape(dtype)
        return RecurrentShape(
            key_heads=self.linear_num_key_heads,
            heads=self.linear_num_value_heads,
            key_dim=self.linear_key_head_dim,
            value_dim=self.linear_value_head_dim,
            conv_width=self.linear_conv_kernel_dim,
        )

    def mixer(self, layer: int, weights: Weights) -> Mixer:
        if isinstance(shape := self.layer_shape(layer, weights.ops.dtype), RecurrentShape):
            return self.recurrence(shape, layer, weights.at("linear_attn"))
        return self.with_head_norms(GatedAttention(self, layer, weights.at("self_attn"), query_copies=2), weights)

    def prediction_layer(self) -> PredictionLayer | None:
        names = PredictionNames(
            "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.layers.0", "mtp.norm"
        )
        one_layer = self.model_copy(update={"num_hidden_layers": 1, "layer_types": ["full_attention"]})
        return joined_prediction(one_layer, names)

    def recurrence(self, shape: RecurrentShape, layer: int, weights: Weights) -> Mixer:
        """Build a gated delta layer."""
        return InterleavedDelta(self, shape, layer, weights)


class Qwen3NextConfig(QwenHybridConfig, Qwen3MoeConfig):
    """The config of Qwen3-Next. Its experts are Qwen3's, with a gated shared expert beside them."""

    shared_expert_intermediate_size: PositiveInt
    norm_topk_prob: bool = True

    def mixture(self, weights: Weights) -> FeedForward:
        routed = super().mixture(weights)
        shared = Mlp(weights.at("shared_expert"), self.hidden_size, self.shared_expert_intermediate_size)
        gate = weights.linear({"shared_expert_gate": 1}, self.hidden_size)
        return lambda x: routed(x).addcmul_(shared(x), gate(x).sigmoid())


class GatedAttention(GroupedAttention):
    """Attention with a gate on its output. In `q_proj`, each head's query is followed by its gate."""

    def __call__(self, x: Tensor, rotation: Rotation, batch: ForwardBatch) -> Tensor:
        projected = self.qkv(x)
        width = 2 * self.heads.size * self.head_dim
        queries, gates = projected[:, :width].unflatten(1, (self.heads.size, 2, -1)).unbind(2)
        out = self.attend(torch.cat([queries.flatten(1), projected[:, width:]], 1), rotation, batch)
        return self.out(out.mul_(gates.flatten(1).sigmoid()))


class DeltaInputs(NamedTuple):
    """What a gated delta layer projects each token to, before any activation."""

    qkv: Tensor  # All the queries, then all the keys, and then all the values.
    gate: Tensor  # For each channel of the output.
    beta: Tensor  # How strongly each head writes to its state.
    step: Tensor  # How far each head's state decays.


class GatedDelta(ABC):
    """A recurrent layer: the gated delta rule, with one decay for each head. A subclass loads the input matrices."""

    activation: Callable[[Tensor], Tensor] = staticmethod(functional.silu)  # That of the output's gate.

    def __init__(self, config: QwenHybridConfig, shape: RecurrentShape, layer: int, weights: Weights) -> None:
        self.layer = layer
        self.key_heads = weights.rank.divide(shape.key_heads)
        self.heads = self.key_heads * (shape.heads // shape.key_heads)
        keys = self.key_heads * shape.key_dim
        self.values = self.heads * shape.value_dim
        # This rank's queries, keys and values, among the channels of all ranks.
        self.qkv_sections = end_to_end(keys, keys, self.values)
        conv = weights.tensor("conv1d.weight", shape.channels, 1, shape.conv_width, dtype=torch.float32)[:, 0]
        self.conv = torch.cat([conv[section.own] for section in self.qkv_sections]).T.contiguous()
        self.rate = -weights.tensor("A_log", self.heads, dtype=torch.float32).exp()
        self.bias = weights.tensor("dt_bias", self.heads, dtype=torch.float32)
        self.norm = Norm(weights, "norm", shape.value_dim, config.rms_norm_eps)  # The one norm with no offset.
        self.out = weights.linear({"out_proj": config.hidden_size}, self.values)

    @abstractmethod
    def project(self, x: Tensor) -> DeltaInputs:
        """Multiply the hidden state by the layer's input matrices."""

    def __call__(self, x: Tensor, rotation: Rotation, batch: ForwardBatch) -> Tensor:
        qkv, gate, beta, step = self.project(x)
        log_decay = self.rate * functional.softplus(step.float() + self.bias)
        out = batch.recur(self.layer, qkv, self.conv, log_decay[..., None], beta.float().sigmoid())
        return self.out(self.norm(out.to(x.dtype)).flatten(1).mul_(self.activation(gate)))


class InterleavedDelta(GatedDelta):
    """A gated delta layer whose two input matrices go key head by key head, each with its share of the value heads."""

    def __init__(self, config: QwenHybridConfig, shape: RecurrentShape, layer: int, weights: Weights) -> None:
        super().__init__(config, shape, layer, weights)
        values_per_key = shape.heads // shape.key_heads
        self.qkvz_widths = [shape.key_dim] * 2 + [values_per_key * shape.value_dim] * 2
        parts = {"in_proj_qkvz": self.key_heads * sum(self.qkvz_widths), "in_proj_ba": self.heads * 2}
        self.product = weights.linear(parts, config.hidden_size)
        self.widths = [part.size for part in parts.values()]

    def project(self, x: Tensor) -> DeltaInputs:
        qkvz, ba = (part.unflatten(1, (self.key_heads.size, -1)) for part in self.product(x).split(self.widths, 1))
        *qkv, gate = (part.flatten(1) for part in qkvz.split(self.qkvz_widths, 2))
        beta, step = (part.flatten(1) for part in ba.chunk(2, 2))
        return DeltaInputs(torch.cat(qkv, 1), gate, beta, step)
