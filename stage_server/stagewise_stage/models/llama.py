"""Llama 2, Llama 3 and models of the same shape."""

from typing import Any, Literal, Self

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from stagewise_kernels.layout import AttentionShape
from stagewise_stage.models.base import Activations, Batch, Model, ModelConfig
from stagewise_stage.models.rope import Rope, RopeConfig
from stagewise_stage.weights import Weights

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"


class LlamaConfig(ModelConfig):
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    hidden_act: Literal["silu"] = "silu"
    rms_norm_eps: PositiveFloat = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    rope: RopeConfig

    @model_validator(mode="before")
    @classmethod
    def _gather_rope(cls, raw: dict[str, Any]) -> dict[str, Any]:
        return raw | {"rope": RopeConfig.gather(raw)}

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        shape = self.attention(0, torch.float32)
        if shape.heads % shape.kv_heads or shape.head_dim % 2 or not shape.head_dim:
            raise ValueError("num_key_value_heads must divide num_attention_heads, and the head size must be even")
        return self

    @property
    def max_positions(self) -> int:
        # Model cards switch YaRN on without raising max_position_embeddings.
        stretch = self.rope.factor if self.rope.rope_type == "yarn" and self.rope.factor else 0
        return max(self.max_position_embeddings, int(self.rope.original_max_position_embeddings * stretch))

    def build(self, layers: range, weights: Weights) -> Model:
        return Llama(self, layers, weights)

    def attention(self, layer: int, dtype: torch.dtype) -> AttentionShape:
        heads = self.num_attention_heads
        return AttentionShape(
            heads, self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads, dtype
        )

    def activations(self, layer: int) -> dict[str, int]:
        return {"hidden": self.hidden_size} if layer else {}

    def skipped_tensors(self) -> set[str]:
        derived = {f"model.layers.{i}.self_attn.rotary_emb.inv_freq" for i in range(self.num_hidden_layers)}
        return derived | {_HEAD} if self.tie_word_embeddings else derived


class LlamaLayer:
    def __init__(self, config: LlamaConfig, index: int, weights: Weights) -> None:
        self.index, self.ops, self.eps = index, weights.ops, config.rms_norm_eps
        shape = config.attention(index, weights.ops.dtype)
        self.scale = shape.head_dim**-0.5
        hidden, inner = config.hidden_size, config.intermediate_size
        q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"

        self.attention_norm = weights.vector(f"{layer}.input_layernorm.weight", hidden)
        parts = {f"{attn}.q_proj": q, f"{attn}.k_proj": kv, f"{attn}.v_proj": kv}
        self.qkv = weights.linear(parts, hidden, config.attention_bias)
        self.out = weights.linear({f"{attn}.o_proj": hidden}, q, config.attention_bias)
        self.mlp_norm = weights.vector(f"{layer}.post_attention_layernorm.weight", hidden)
        self.gate_up = weights.linear({f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}, hidden, config.mlp_bias)
        self.down = weights.linear({f"{mlp}.down_proj": hidden}, inner, config.mlp_bias)

    def __call__(
        self, x: Tensor, residual: Tensor | None, cos: Tensor, sin: Tensor, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """The hidden state is `x + residual`. The sum is left to the next norm, which does it for free."""
        ops, cache = self.ops, batch.caches[self.index]
        x, residual = ops.add_rms_norm(x, residual, self.attention_norm, self.eps)
        queries = ops.rope_and_cache(self.qkv(x), cos, sin, batch.slots, cache)
        x = self.out(batch.attend[self.index](queries, cache, self.scale).flatten(1))
        x, residual = ops.add_rms_norm(x, residual, self.mlp_norm, self.eps)
        return self.down(ops.silu_mul(self.gate_up(x))), residual


class Llama(Model):
    def __init__(self, config: LlamaConfig, layers: range, weights: Weights) -> None:
        self.ops, self.eps = weights.ops, config.rms_norm_eps
        hidden, vocab = config.hidden_size, config.vocab_size
        self.rope = Rope(config.rope, config.attention(0, self.ops.dtype).head_dim, self.ops.device)
        self.embedding = weights.matrix({_EMBEDDING: vocab}, hidden) if layers.start == 0 else None
        self.layers = [LlamaLayer(config, index, weights) for index in layers]
        if layers.stop == config.num_hidden_layers:
            self.norm = weights.vector("model.norm.weight", hidden)
            if config.tie_word_embeddings:
                self.head = self.embedding or weights.matrix({_EMBEDDING: vocab}, hidden)
            else:
                self.head = weights.matrix({_HEAD: vocab}, hidden)

    def forward(self, batch: Batch, activations: Activations) -> Activations:
        x = self.embedding.rows(batch.token_ids) if self.embedding else activations["hidden"]
        cos, sin = self.rope(batch.positions)
        residual = None
        for layer in self.layers:
            x, residual = layer(x, residual, cos, sin, batch)
        return {"hidden": x if residual is None else x.add_(residual)}

    def logits(self, activations: Activations) -> Tensor:
        return self.head(self.ops.add_rms_norm(activations["hidden"], None, self.norm, self.eps)[0])
