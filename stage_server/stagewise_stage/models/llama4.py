"""Llama 4 Scout and Maverick: chunked layers with RoPE, and global ones without."""

from typing import Any, ClassVar, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from stagewise_kernels.layout import Rotation
from stagewise_stage.models.attention import GroupedAttention, UnrotatedAttention
from stagewise_stage.models.base import ForwardBatch, LayerShape
from stagewise_stage.models.decoder import FeedForward, Mixer
from stagewise_stage.models.expert_layouts import ExpertStyle
from stagewise_stage.models.feed_forward import ExpertRouter, Experts, Mlp
from stagewise_stage.models.llama import LlamaConfig
from stagewise_stage.models.rope import Rope
from stagewise_stage.weights.factory import Weights


class Llama4TextConfig(LlamaConfig):
    """The config of Llama 4's text model."""

    rope_defaults: ClassVar[dict[str, Any]] = {"rope_theta": 500000.0}
    if_absent: ClassVar[dict[str, Any]] = {"attention_chunk_size": 8192}

    rms_norm_eps: PositiveFloat = 1e-5
    intermediate_size_mlp: PositiveInt  # The width of dense layers. That of experts is intermediate_size.
    num_local_experts: PositiveInt
    num_experts_per_tok: PositiveInt = 1
    interleave_moe_layer_step: PositiveInt = 1
    moe_layers: frozenset[int] | None = None
    no_rope_layers: tuple[int, ...] = ()  # Despite its name, 1 means that the layer has RoPE.
    no_rope_layer_interval: PositiveInt = 4
    attention_chunk_size: PositiveInt | None = None
    use_qk_norm: bool = True
    attn_temperature_tuning: float = 1  # A switch, but first published as the number 4.
    floor_scale: PositiveInt = 8192
    attn_scale: float = 0.1

    @model_validator(mode="after")
    def _rope_keeps_lengths(self) -> Self:
        if self.use_qk_norm and self.rope.amplitude != 1:
            raise ValueError("use_qk_norm cannot be combined with YaRN")
        return self

    def has_rope(self, layer: int) -> bool:
        """Say whether a layer has RoPE. Those that do attend only within a chunk."""
        if self.no_rope_layers:
            return self.no_rope_layers[layer] != 0
        return (layer + 1) % self.no_rope_layer_interval != 0

    def has_experts(self, layer: int) -> bool:
        """Say whether a layer has experts rather than a dense block."""
        if self.moe_layers is not None:
            return layer in self.moe_layers
        return (layer + 1) % self.interleave_moe_layer_step == 0

    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        if not self.has_rope(layer):
            return self.attention_shape(dtype)
        return self.attention_shape(dtype, chunk=self.attention_chunk_size or 0)

    def rotary(self, device: torch.device) -> Rope:
        return Rope(self.rope, self.head_size, device, interleaved=True)

    def mixer(self, layer: int, weights: Weights) -> Mixer:
        if not self.has_rope(layer):
            return GlobalAttention(self, layer, weights.at("self_attn"))
        attention = GroupedAttention(self, layer, weights.at("self_attn"))
        if self.use_qk_norm:  # Llama 4 normalises after RoPE. With no weights, the order makes no difference.
            ones = torch.ones(self.head_size, device=weights.ops.device)
            attention.normalise_heads(ones, ones)
        return attention

    def feed_forward(self, layer: int, weights: Weights) -> FeedForward:
        weights = weights.at("feed_forward")
        hidden = self.hidden_size
        inner = self.intermediate_size
        if not self.has_experts(layer):
            return Mlp(weights, hidden, self.intermediate_size_mlp)
        count = self.num_local_experts
        router = ExpertRouter(weights, "router", count, hidden, self.num_experts_per_tok)
        experts = Experts(weights.at("experts"), count, hidden, inner, ExpertStyle(fused=True))
        shared = Mlp(weights.at("shared_expert"), hidden, inner)

        def mixture(x: Tensor) -> Tensor:
            best, chosen = router.logits(x).topk(router.per_token)
            return experts(x, chosen, best.sigmoid(), scale_input=True).add_(shared(x))

        return mixture


class Llama4Config(Llama4TextConfig):
    """The config of the text model inside the multimodal Llama 4."""

    prefix: ClassVar[str] = "language_model."


class GlobalAttention(UnrotatedAttention):
    """Attention over the whole context without RoPE. Its queries are sharpened as their position grows."""

    def __init__(self, config: Llama4TextConfig, layer: int, weights: Weights) -> None:
        super().__init__(config, layer, weights)
        self.growth = config.attn_scale if config.attn_temperature_tuning else 0.0
        self.period = config.floor_scale

    def attend(self, qkv: Tensor, rotation: Rotation, batch: ForwardBatch) -> Tensor:
        sharpness = 1 + self.growth * ((batch.positions + 1) // self.period).log1p()
        qkv[:, : self.heads.size * self.head_dim] *= sharpness[:, None]
        return super().attend(qkv, rotation, batch)
