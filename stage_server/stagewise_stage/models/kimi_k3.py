"""Kimi K3: Kimi Linear's layers, with attention residuals in place of a plain residual stream.

A token carries a running sum, and a snapshot of it from the start of every block of layers so far. Each sublayer
reads a learned mix of those. They are activations, not cache: a stage passes them all to the next.
"""

from typing import ClassVar, Literal

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional

from stagewise_kernels.layout import Gating
from stagewise_proto.arithmetic import ceil_div
from stagewise_stage.models.base import Activations, ForwardBatch, Model
from stagewise_stage.models.decoder import Decoder
from stagewise_stage.models.kimi_linear import KimiLinearConfig
from stagewise_stage.weights.factory import Weights


class KimiK3Config(KimiLinearConfig):
    """The config of Kimi K3's text model."""

    prefix: ClassVar[str] = "language_model."

    attn_res_block_size: PositiveInt
    hidden_act: Literal["situ"]  # type: ignore[assignment]
    activation_situ_beta: PositiveFloat
    activation_situ_linear_beta: PositiveFloat

    @property
    def gating(self) -> Gating:
        return Gating("situ", self.activation_situ_beta, self.activation_situ_linear_beta)

    def decay_rates(self, weights: Weights) -> Tensor:
        kda = self.linear_attn_config
        padded = weights.tensor("A_log", max(kda.head_dim, kda.num_heads), dtype=torch.float32)  # To the head size.
        return padded[: kda.num_heads].exp()

    def build(self, layers: range, weights: Weights) -> Model:
        return KimiK3(self, layers, weights)

    def activations(self, layer: int) -> dict[str, int]:
        snapshots = ceil_div(layer, self.attn_res_block_size)
        return {"hidden": self.hidden_size, "snapshots": snapshots * self.hidden_size} if layer else {}


class AttentionResidual:
    """Mixes a token's snapshots and its running sum, by how well each matches a learned query."""

    def __init__(self, config: KimiK3Config, weights: Weights, name: str) -> None:
        hidden = config.hidden_size
        self.eps = config.rms_norm_eps
        gain = weights.tensor(f"{name}_norm.weight", hidden, dtype=torch.float32)
        self.query = gain * weights.dense(f"{name}_proj", 1, hidden, dtype=torch.float32)[0]

    def __call__(self, snapshots: Tensor, total: Tensor) -> Tensor:
        options = torch.cat([snapshots, total], 1).view(len(total), -1, len(self.query)).float()
        shares = (functional.rms_norm(options, [len(self.query)], eps=self.eps) @ self.query).softmax(-1)
        return (shares[:, None] @ options)[:, 0].to(total.dtype)


class KimiK3(Decoder):
    """A decoder whose sublayers each read an attention residual."""

    def __init__(self, config: KimiK3Config, layers: range, weights: Weights) -> None:
        super().__init__(config, layers, weights)
        model = weights.at(f"{config.prefix}model")
        self.mixes = [
            [AttentionResidual(config, model, f"layers.{index}.{name}_res") for name in ("self_attention", "mlp")]
            for index in layers
        ]
        self.opens_block = [index % config.attn_res_block_size == 0 for index in layers]
        if layers.stop == config.num_hidden_layers:
            self.last_mix = AttentionResidual(config, model, "output_attn_res")

    def forward(self, batch: ForwardBatch, activations: Activations) -> Activations:
        total = self.hidden(batch, activations)
        rotation = self.rope(batch.positions)
        snapshots = activations.get("snapshots", total[:, :0])
        for layer, (first_mix, second_mix), opens_block in zip(self.layers, self.mixes, self.opens_block, strict=True):
            update = layer.mixer(layer.mixer_norm(first_mix(snapshots, total)), rotation, batch)
            if opens_block:
                snapshots = torch.cat([snapshots, total], 1)
                total = update
            else:
                total = total + update
            total = total + layer.feed_forward(layer.feed_forward_norm(second_mix(snapshots, total)))
        return {"hidden": total, "snapshots": snapshots}

    def logits(self, activations: Activations) -> Tensor:
        return super().logits({"hidden": self.last_mix(activations["snapshots"], activations["hidden"])})
