"""Kimi Linear: layers of Kimi Delta Attention (KDA), and in every fourth a latent attention without positions."""

from collections.abc import Callable
from typing import Literal

import torch
from pydantic import BaseModel, FiniteFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from stagewise_kernels.layout import RecurrentShape, Rotation
from stagewise_stage.models.attention import LatentAttention
from stagewise_stage.models.base import ForwardBatch, LayerShape
from stagewise_stage.models.decoder import FeedForward, Mixer
from stagewise_stage.models.deepseek import DeepseekConfig
from stagewise_stage.models.expert_layouts import ExpertStyle
from stagewise_stage.models.feed_forward import Experts, Mlp
from stagewise_stage.models.rope import Rope
from stagewise_stage.parallel.partition import Dimension
from stagewise_stage.weights.factory import Weights


class KdaConfig(BaseModel):
    """The `linear_attn_config` of a Kimi model."""

    kda_layers: frozenset[int]  # Counted from 1.
    num_heads: PositiveInt
    head_dim: PositiveInt
    short_conv_kernel_size: PositiveInt
    gate_lower_bound: FiniteFloat | None = None
    use_full_rank_gate: bool = False


class KimiLinearConfig(DeepseekConfig):
    """The config of Kimi Linear. Its MLA and its routing to experts are DeepSeek's."""

    linear_attn_config: KdaConfig
    rms_norm_eps: PositiveFloat = 1e-5
    mla_use_nope: Literal[True] = True  # type: ignore[assignment]
    mla_use_output_gate: bool = False
    routed_expert_hidden_size: PositiveInt | None = None
    latent_moe_use_norm: bool = False

    def prediction_layer(self) -> None:
        return None  # Kimi publishes none, and that of GLM-5-Next has no reference to test against.

    def decay_rates(self, weights: Weights) -> Tensor:
        """Load the rate at which each head of a KDA layer forgets."""
        return weights.tensor("A_log", 1, 1, self.linear_attn_config.num_heads, 1, dtype=torch.float32).flatten().exp()

    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        kda = self.linear_attn_config
        if layer + 1 not in kda.kda_layers:
            return self.attention_shape(dtype)
        heads = kda.num_heads
        dim = kda.head_dim
        return RecurrentShape(heads, heads, dim, dim, kda.short_conv_kernel_size, decay_dim=dim)

    def rotary(self, device: torch.device) -> Rope:
        return Rope(self.rope, 0, device)  # The "rope" channels are there, but are never rotated.

    def mixer(self, layer: int, weights: Weights) -> Mixer:
        if layer + 1 in self.linear_attn_config.kda_layers:
            return Kda(self, layer, weights.at("self_attn"))
        return LatentAttention(self, layer, weights.at("self_attn"), gated=self.mla_use_output_gate)

    def feed_forward(self, layer: int, weights: Weights) -> FeedForward:
        hidden = self.hidden_size
        inner = self.moe_intermediate_size
        latent = self.routed_expert_hidden_size
        if self.is_dense(layer):
            return Mlp(weights.at("mlp"), hidden, self.intermediate_size, gating=self.gating)
        weights = weights.at("block_sparse_moe")
        router = self.router(weights)
        experts = Experts(
            weights.at("experts"), self.experts, latent or hidden, inner, ExpertStyle(("w1", "w3", "w2")), self.gating
        )
        shared = Mlp(weights.at("shared_experts"), hidden, self.shared_experts * inner, gating=self.gating)
        if not latent:
            return lambda x: experts(x, *router(x)).add_(shared(x))
        # Routed experts work in a narrower space. The router and the shared expert see the whole vector.
        down = weights.linear({"routed_expert_down_proj": latent}, hidden)
        norm = self.norm(weights, "routed_expert_norm", latent) if self.latent_moe_use_norm else None
        channels = weights.divide_inputs(weights.reader("routed_expert_up_proj", hidden, latent))
        up = weights.linear({"routed_expert_up_proj": hidden}, channels)
        collectives = weights.collectives

        def mixture(x: Tensor) -> Tensor:
            routed = collectives.sum_(experts(down(x), *router(x)))  # The norm cannot take a partial sum.
            if norm:
                routed = norm(routed)
            return up(routed[:, channels.own].contiguous()).add_(shared(x))

        return mixture


class Kda:
    """Kimi Delta Attention: the gated delta rule, with a decay for each key channel."""

    def __init__(self, config: KimiLinearConfig, layer: int, weights: Weights) -> None:
        kda = config.linear_attn_config
        self.layer = layer
        heads = weights.rank.divide(kda.num_heads)
        self.heads = heads.size
        self.floor = kda.gate_lower_bound  # The lowest log decay, if there is one.
        dim = kda.head_dim
        width = heads * dim
        gate: dict[str, Dimension] = {"g_proj": width} if kda.use_full_rank_gate else {"g_a_proj": dim}
        parts: dict[str, Dimension] = {"q_proj": width, "k_proj": width, "v_proj": width, "f_a_proj": dim}
        parts |= {"b_proj": heads, **gate}
        self.project = weights.linear(parts, config.hidden_size)
        self.widths = [3 * width.size, dim, heads.size, width.size if kda.use_full_rank_gate else dim]
        convs = (
            weights.tensor(f"{x}_conv1d.weight", width, 1, kda.short_conv_kernel_size, dtype=torch.float32)
            for x in "qkv"
        )
        self.conv = torch.cat(list(convs))[:, 0].T.contiguous()
        self.step_up = weights.linear({"f_b_proj": width}, dim)
        self.bias = weights.tensor("dt_bias", width, dtype=torch.float32)
        self.rates = config.decay_rates(weights)[heads.own, None]
        self.gate_up: Callable[[Tensor], Tensor] | None = None
        if not kda.use_full_rank_gate:
            self.gate_up = weights.linear({"g_b_proj": width}, dim)
        self.norm = config.norm(weights, "o_norm", dim)
        self.out = weights.linear({"o_proj": config.hidden_size}, width)

    def __call__(self, x: Tensor, rotation: Rotation, batch: ForwardBatch) -> Tensor:
        qkv, step, beta, gate = self.project(x).split(self.widths, 1)
        step = (self.step_up(step.contiguous()) + self.bias).unflatten(1, (self.heads, -1))
        if self.floor:
            log_decay = self.floor * (self.rates * step).sigmoid()
        else:
            log_decay = -self.rates * functional.softplus(step)
        out = batch.recur(self.layer, qkv, self.conv, log_decay, beta.float().sigmoid())
        if self.gate_up:
            gate = self.gate_up(gate.contiguous())
        return self.out(self.norm(out.to(x.dtype)).flatten(1).mul_(gate.sigmoid()))
