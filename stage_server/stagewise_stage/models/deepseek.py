"""DeepSeek-V3, V3.1 and R1."""

from typing import Literal, Self

import torch
from pydantic import AliasChoices, Field, NonNegativeInt, PositiveInt, model_validator

from stagewise_kernels.layout import Gating
from stagewise_stage.models.attention import LatentAttention, LatentConfig
from stagewise_stage.models.base import LayerShape, PredictionLayer
from stagewise_stage.models.decoder import DecoderConfig, FeedForward, Mixer
from stagewise_stage.models.feed_forward import SILU, ExpertRouter, Experts, Mlp, SigmoidExpertRouter
from stagewise_stage.models.joined_prediction import PredictionNames, joined_prediction
from stagewise_stage.models.rope import Rope
from stagewise_stage.weights.factory import Weights


class DeepseekMoeConfig(DecoderConfig):
    """DeepSeek's feed-forward blocks: a few dense ones, then experts. Where a field has aliases, the last is Kimi's."""

    intermediate_size: PositiveInt
    moe_intermediate_size: PositiveInt
    first_k_dense_replace: NonNegativeInt
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None  # It outranks `first_k_dense_replace`.
    experts: PositiveInt = Field(validation_alias=AliasChoices("n_routed_experts", "num_local_experts", "num_experts"))
    per_token: PositiveInt = Field(validation_alias=AliasChoices("num_experts_per_tok", "num_experts_per_token"))
    shared_experts: PositiveInt = Field(validation_alias=AliasChoices("n_shared_experts", "num_shared_experts"))
    groups: PositiveInt = Field(validation_alias=AliasChoices("n_group", "num_expert_group"))
    topk_group: PositiveInt
    renormalise: bool = Field(True, validation_alias=AliasChoices("norm_topk_prob", "moe_renormalize"))
    routed_scaling_factor: float
    scoring: Literal["sigmoid"] = Field(
        "sigmoid", validation_alias=AliasChoices("scoring_func", "moe_router_activation_func")
    )
    hidden_act: Literal["silu"] = "silu"
    moe_layer_freq: Literal[1] = 1
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    use_grouped_topk: bool = True

    @model_validator(mode="after")
    def _whole_groups(self) -> Self:
        if self.experts % self.groups:
            raise ValueError("the number of expert groups must divide the number of experts")
        if self.mlp_layer_types and len(self.mlp_layer_types) < self.num_hidden_layers:
            raise ValueError("mlp_layer_types is shorter than num_hidden_layers")
        if not self.use_grouped_topk and self.topk_group < self.groups:
            raise ValueError("use_grouped_topk must be true if topk_group leaves out some groups of experts")
        return self

    @property
    def gating(self) -> Gating:
        """How the feed-forward blocks combine their gate and up projections."""
        return SILU

    def is_dense(self, layer: int) -> bool:
        """Say whether a layer has one dense block in place of experts."""
        if self.mlp_layer_types:
            return self.mlp_layer_types[layer] == "dense"
        return layer < self.first_k_dense_replace

    def feed_forward(self, layer: int, weights: Weights) -> FeedForward:
        weights = weights.at("mlp")
        hidden = self.hidden_size
        inner = self.moe_intermediate_size
        if self.is_dense(layer):
            return Mlp(weights, hidden, self.intermediate_size, gating=self.gating)
        router = self.router(weights)
        experts = Experts(weights.at("experts"), self.experts, hidden, inner, gating=self.gating)
        shared = Mlp(weights.at("shared_experts"), hidden, self.shared_experts * inner, gating=self.gating)
        return lambda x: experts(x, *router(x)).add_(shared(x))

    def prediction_layer(self) -> PredictionLayer | None:
        if not self.num_nextn_predict_layers:
            return None
        layer = self.layer_prefix(self.num_hidden_layers)  # It is stored as one more layer, and always has experts.
        names = PredictionNames(
            f"{layer}enorm", f"{layer}hnorm", f"{layer}eh_proj", layer.removesuffix("."), f"{layer}shared_head.norm"
        )
        return joined_prediction(self.model_copy(update={"num_hidden_layers": 1, "mlp_layer_types": ["sparse"]}), names)

    def router(self, weights: Weights) -> SigmoidExpertRouter:
        """Load the router that chooses among a layer's experts."""
        router = ExpertRouter(weights, "gate", self.experts, self.hidden_size, self.per_token)
        correction = weights.tensor("gate.e_score_correction_bias", self.experts, dtype=torch.float32)
        return SigmoidExpertRouter(
            router, correction, self.groups, self.topk_group, self.renormalise, self.routed_scaling_factor
        )


class DeepseekConfig(LatentConfig, DeepseekMoeConfig):
    """The config of DeepSeek-V3, which has MLA in every layer."""

    rope_interleave: bool = True
    mla_use_nope: Literal[False] = False  # Only Kimi's MLA goes without RoPE.

    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        return self.attention_shape(dtype)

    def rotary(self, device: torch.device) -> Rope:
        return Rope(self.rope, self.qk_rope_head_dim, device, self.rope_interleave)

    def mixer(self, layer: int, weights: Weights) -> Mixer:
        return self.latent_attention(layer, weights)

    def latent_attention(self, layer: int, weights: Weights) -> LatentAttention:
        """Build a layer's MLA, whose scores YaRN may sharpen."""
        sharpening = 1.0
        if self.rope.rope_type != "default" and self.rope.mscale_all_dim:
            sharpening += self.rope.growth * self.rope.mscale_all_dim
        return LatentAttention(self, layer, weights.at("self_attn"), gain=sharpening**2)
