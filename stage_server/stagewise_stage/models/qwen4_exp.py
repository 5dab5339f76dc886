"""Qwen4-Exp and Qwen3.8-Flash-Next (text): Qwen3.5 with experts, sparse attention, gated streams and n-gram embeddings.

Several residual streams pass from layer to layer. What reads them also normalises, so the layers have no other norms.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar, Final, Literal, Self

import torch
from pydantic import PositiveInt, model_validator
from torch import Tensor
from torch.nn import functional

from stagewise_kernels.layout import Rotation, SideShape
from stagewise_kernels.sparse import Selection
from stagewise_stage.models.base import Activations, ForwardBatch, LayerShape, Model, PredictionLayer, SideLookup
from stagewise_stage.models.decoder import Mixer
from stagewise_stage.models.indexers import INDEXER_INPUTS, INDEXER_KEYS, finished_groups, side_dtype
from stagewise_stage.models.ngram_embedding import RECENT_IDS, NgramConfig, NgramEmbedding
from stagewise_stage.models.qwen3_5 import Qwen35MoeConfig
from stagewise_stage.models.vocabulary import Vocabulary
from stagewise_stage.weights.factory import Weights

_CONVOLUTION_INPUTS: Final = "n-gram convolution inputs"
_DERIVED_TENSORS = ".ngram_heads_vocab_sizes", ".ngram_heads_offsets"  # They follow from the config.
_LEAST_MATCH = 1e-6  # The reference keeps a match this far from 0 before it takes its root.


class Qwen4ExpConfig(Qwen35MoeConfig, NgramConfig):
    """The config of the multimodal Qwen4-Exp, of which only the text model is served."""

    rope_defaults: ClassVar[dict[str, Any]] = {}

    layer_types: list[Literal["full_attention", "indexed_attention", "linear_attention"]] | None = None  # type: ignore[assignment]
    hc_count: PositiveInt = 4  # The number of streams.
    hc_lowrank: PositiveInt = 320
    ple_conv_kernel_size: PositiveInt = 4
    indexer_n_heads: PositiveInt
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: PositiveInt
    indexer_budget: PositiveInt  # It counts tokens.
    indexer_compress_ratio: PositiveInt  # The tokens in a block.

    @model_validator(mode="after")
    def _whole_blocks(self) -> Self:
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("indexer_compress_ratio must divide indexer_budget")
        if int(self.head_dim * self.rope.partial_rotary_factor) > self.indexer_head_dim:
            raise ValueError("indexer_head_dim must be at least the rotary part of head_dim")
        return self

    def has_attention(self, layer: int) -> bool:
        return self.layer_types[layer] != "linear_attention" if self.layer_types else super().has_attention(layer)

    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        shape = super().layer_shape(layer, dtype)
        # One window serves all that a layer keeps of its last tokens, so that it takes only one cache group.
        convolved_tokens = (self.ple_conv_kernel_size - 1) * self.ngram_size + 1
        window = max(self.indexer_compress_ratio, self.ngram_size, convolved_tokens)
        sides = []
        if layer + 1 in self.ple_layer_ids:
            sides.append(SideShape(RECENT_IDS, 1, torch.int32, window, on_host=True))
            sides.append(SideShape(_CONVOLUTION_INPUTS, self.hc_count * self.hidden_size, side_dtype(dtype), window))
        if not self.has_attention(layer):
            return replace(shape, sides=tuple(sides))
        dim = self.indexer_head_dim
        sides.append(SideShape(INDEXER_KEYS, dim, side_dtype(dtype), stride=self.indexer_compress_ratio))
        sides.append(SideShape(INDEXER_INPUTS, dim, side_dtype(dtype), window))
        return replace(self.attention_shape(dtype), sparse=True, sides=tuple(sides))

    def mixer(self, layer: int, weights: Weights) -> Mixer:
        mixer = super().mixer(layer, weights)
        if not self.has_attention(layer):
            return mixer
        select = BlockIndexer(self, layer, weights.at("self_attn.indexer"))
        return lambda x, rotation, batch: mixer(x, rotation, batch.selecting(select(x, rotation, batch)))

    def activations(self, layer: int) -> dict[str, int]:
        return {"hidden": self.hc_count * self.hidden_size} if layer else {}

    def prediction_layer(self) -> PredictionLayer:
        changes = {"num_hidden_layers": 1, "layer_types": ["indexed_attention"], "ple_layer_ids": []}
        one_layer = self.model_copy(update=changes)
        return PredictionLayer(
            one_layer, "mtp.fc_hidden", lambda weights: StreamPrediction(one_layer, weights.at("mtp"))
        )

    def skips(self, name: str) -> bool:
        return super().skips(name) or name.endswith(_DERIVED_TENSORS)

    def build(self, layers: range, weights: Weights) -> Model:
        return Qwen4Exp(self, layers, weights)


class BlockIndexer:
    """Selects blocks of tokens by the mean of their keys. The block that is still unfinished is always selected."""

    def __init__(self, config: Qwen4ExpConfig, layer: int, weights: Weights) -> None:
        self.layer = layer
        self.ops = weights.ops
        self.block = config.indexer_compress_ratio
        self.budget = config.indexer_budget // self.block
        self.dim = config.indexer_head_dim
        self.project = weights.linear({"index_qk_proj": (config.indexer_n_heads + 1) * self.dim}, config.hidden_size)
        self.query_norm = config.norm(weights, "q_layernorm", self.dim)
        self.key_norm = config.norm(weights, "k_layernorm", self.dim)
        self.rope = config.rotary(weights.ops.device)

    def __call__(self, x: Tensor, rotation: Rotation, batch: ForwardBatch) -> Selection:
        projected = self.project(x).unflatten(1, (-1, self.dim))
        blocks = finished_groups(batch.side(self.layer, INDEXER_INPUTS), projected[:, -1], self.block)
        means = self.key_norm(blocks.inputs.mean(1, keepdim=True).to(x.dtype))
        keys = batch.side(self.layer, INDEXER_KEYS)
        keys.only(blocks.rows).write(self.rope(blocks.first_positions).apply(means)[:, 0])

        queries = rotation.apply(self.query_norm(projected[:, :-1])).to(x.dtype)
        equal_weights = queries.new_ones(queries.shape[:2], dtype=torch.float32)
        best = self.ops.best_entries(queries, equal_weights, keys, self.budget)
        return Selection.of_groups(keys.pages, best, self.block)


class StreamNorm:
    """An RMS norm of each stream by itself, with weights of its own. Streams are [rows, streams, hidden]."""

    def __init__(self, config: Qwen4ExpConfig, weights: Weights, name: str) -> None:
        self.eps = config.rms_norm_eps
        stored = weights.tensor(f"{name}.weight", config.hc_count * config.hidden_size, dtype=torch.float32)
        self.weight = (stored + config.norm_offset).view(config.hc_count, -1)

    def __call__(self, streams: Tensor) -> Tensor:
        normalised = functional.rms_norm(streams.float(), [streams.shape[2]], eps=self.eps)
        return (normalised * self.weight).to(streams.dtype)


class StreamReader:
    """Makes one hidden state of the streams: the mean of their normalised values, each channel behind a gate."""

    def __init__(self, config: Qwen4ExpConfig, weights: Weights) -> None:
        self.count = config.hc_count
        width = self.count * config.hidden_size
        self.norm = StreamNorm(config, weights, "hc_norm")
        self.down = weights.linear({"input_mix_weight_down": config.hc_lowrank}, width)
        self.up = weights.linear({"input_mix_weight_up": width}, config.hc_lowrank)

    def mix(self, normalised: Tensor) -> Tensor:
        """Return the hidden state, given what `norm` made of the streams."""
        gates = self.up(functional.silu(self.down(normalised.flatten(1)) / self.count)).sigmoid()
        return (normalised * gates.view_as(normalised)).mean(1)


class GatedResidual(StreamReader):
    """Connects one block, a mixer or a feed-forward block, to the streams."""

    def __init__(self, config: Qwen4ExpConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        self.inject = weights.linear({"block_inject_weight": self.count}, self.count * config.hidden_size)

    def read(self, streams: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Return the block's input, and a function that takes the block's output and returns the new streams."""
        normalised = self.norm(streams)
        shares = 2 * (self.inject(normalised.flatten(1)) / self.count).sigmoid()
        return self.mix(normalised), lambda update: streams.addcmul(shares[..., None], update[:, None])


class NgramInjection:
    """Adds a token's n-gram embedding to each stream, as far as the two match, and a convolution over those terms."""

    def __init__(self, config: Qwen4ExpConfig, layer: int, weights: Weights) -> None:
        self.layer = layer
        self.input_name = f"n-grams of layer {layer}"
        self.embed = NgramEmbedding(config, layer, weights.at("ple_embedding"))
        self.hidden = config.hidden_size
        width = config.hc_count * self.hidden
        self.project = weights.linear({"key_proj": width, "value_proj": self.hidden}, config.embedding_width)
        self.key_norm, self.query_norm, self.conv_norm = (
            StreamNorm(config, weights, f"norm_{name}") for name in ("key", "query", "conv")
        )
        self.conv = weights.tensor("conv1d.weight", width, 1, config.ple_conv_kernel_size)[:, 0].T.contiguous()
        self.dilation = config.ngram_size

    def __call__(self, streams: Tensor, embeddings: Tensor, batch: ForwardBatch) -> Tensor:
        projected = self.project(embeddings).unflatten(1, (-1, self.hidden))
        keys, value = projected[:, :-1], projected[:, -1:]
        match = (self.key_norm(keys) * self.query_norm(streams)).sum(-1, keepdim=True) * self.hidden**-0.5
        signed_root = match.abs().clamp(min=_LEAST_MATCH).sqrt() * match.sign()
        terms: Tensor = signed_root.sigmoid() * value
        recent = batch.side(self.layer, _CONVOLUTION_INPUTS)
        recent.write(self.conv_norm(terms).flatten(1))
        convolved = (recent.latest(len(self.conv), self.dilation).to(streams.dtype) * self.conv).sum(1)
        return streams + terms + functional.silu(convolved).view_as(terms)


class GatedLayer:
    """One layer: perhaps an n-gram embedding, and then a mixer and experts, each behind a gated residual."""

    def __init__(self, config: Qwen4ExpConfig, index: int, weights: Weights) -> None:
        self.collectives = weights.collectives
        self.ngrams = NgramInjection(config, index, weights.at("ple")) if index + 1 in config.ple_layer_ids else None
        self.to_mixer = GatedResidual(config, weights.at("attn_hyper_connection"))
        self.mixer = config.mixer(index, weights)
        self.to_mixture = GatedResidual(config, weights.at("mlp_hyper_connection"))
        self.mixture = config.feed_forward(index, weights)

    def __call__(self, streams: Tensor, rotation: Rotation, batch: ForwardBatch, inputs: Activations) -> Tensor:
        if self.ngrams:
            streams = self.ngrams(streams, inputs[self.ngrams.input_name], batch)
        x, write = self.to_mixer.read(streams)
        streams = write(self.collectives.sum_(self.mixer(x, rotation, batch)))
        x, write = self.to_mixture.read(streams)
        return write(self.collectives.sum_(self.mixture(x)))


class StreamPrediction:
    """The prediction layer. It adds the next token's embedding to each stream, and runs one more layer on them."""

    def __init__(self, config: Qwen4ExpConfig, weights: Weights) -> None:
        hidden = config.hidden_size
        self.stream_shape = config.hc_count, hidden
        self.rope = config.rotary(weights.ops.device)
        self.embedding_norm = config.norm(weights, "pre_fc_norm_embedding")
        self.stream_norm = StreamNorm(config, weights, "pre_fc_norm_hidden")
        self.project_embedding = weights.linear({"fc_embedding": hidden}, hidden)
        self.project_streams = weights.linear({"fc_hidden": hidden}, hidden)
        self.layer = GatedLayer(config, 0, weights.of_layer(0))
        self.reader = StreamReader(config, weights.at("hyper_connection_mixer"))

    def __call__(self, embedded: Tensor, state: Tensor, batch: ForwardBatch) -> Tensor:
        normalised = self.stream_norm(state.unflatten(1, self.stream_shape))
        streams = self.project_streams(normalised.flatten(0, 1)).view_as(normalised)
        streams = streams + self.project_embedding(self.embedding_norm(embedded))[:, None]
        return self.layer(streams, self.rope(batch.positions), batch, {}).flatten(1)

    def for_head(self, state: Tensor) -> Tensor:
        return self.reader.mix(self.reader.norm(state.unflatten(1, self.stream_shape)))


class Qwen4Exp(Model):
    """A range of layers. The streams start as copies of the embedding."""

    def __init__(self, config: Qwen4ExpConfig, layers: range, weights: Weights) -> None:
        model = weights.at(f"{config.prefix}model")
        self.stream_shape = config.hc_count, config.hidden_size
        self.rope = config.rotary(weights.ops.device)
        self.is_first = layers.start == 0
        is_last = layers.stop == config.num_hidden_layers
        self.vocabulary = Vocabulary(config, weights, with_embedding=self.is_first, with_head=is_last)
        self.layers = [GatedLayer(config, index, model.of_layer(index)) for index in layers]
        if is_last:
            self.last_reader = StreamReader(config, model.at("hyper_connection_mixer"))

    def look_up_on_host(self, token_ids: Tensor, side: SideLookup) -> Activations:
        injections = (layer.ngrams for layer in self.layers if layer.ngrams)
        return {each.input_name: each.embed(token_ids, side(each.layer, RECENT_IDS)) for each in injections}

    def forward(self, batch: ForwardBatch, activations: Activations) -> Activations:
        if self.is_first:
            streams = self.vocabulary.embed(batch.token_ids)[:, None].repeat(1, self.stream_shape[0], 1)
        else:
            streams = activations["hidden"].unflatten(1, self.stream_shape)
        rotation = self.rope(batch.positions)
        for layer in self.layers:
            streams = layer(streams, rotation, batch, activations)
        return {"hidden": streams.flatten(1)}

    def logits(self, activations: Activations) -> Tensor:
        streams = activations["hidden"].unflatten(1, self.stream_shape)
        return self.vocabulary.logits(self.last_reader.mix(self.last_reader.norm(streams)))
