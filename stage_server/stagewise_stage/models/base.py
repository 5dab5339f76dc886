"""What a model family provides, and what it is given for each step."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from stagewise_kernels.layout import AttentionShape, LatentUp, LayerCache, RecurrentShape, StateCache
from stagewise_kernels.recurrent import Recur
from stagewise_kernels.side_cache import RowPages, SideAccess
from stagewise_kernels.sparse import Selection
from stagewise_stage.parallel.partition import TensorRank
from stagewise_stage.weights.factory import Weights

Activations = dict[str, Tensor]  # Each has one row per token.
LayerShape = AttentionShape | RecurrentShape
SideLookup = Callable[[int, str], SideAccess]  # Finds a side cache by its layer and its name.

# Tensors that a checkpoint may hold although no layer needs them.
_UNUSED = re.compile(
    r"(vision_model|vision_tower|model\.visual|multi_modal_projector|mm_projector)\."  # Vision towers.
    r"|model\.(vision_model|connector)\."  # That of Idefics3.
    r"|mtp\."  # Qwen's prediction layers.
    r"|.*\.rotary_emb\.inv_freq$"  # It follows from the config.
    r"|.*\.self_attn\.([kv]_proj\.)?(q|k|v|kv)_(scale|zero_point)$"  # Calibration for other servers' FP8 caches.
)


def share_of(shape: LayerShape, rank: TensorRank) -> LayerShape:
    """Return the shape of the part of a layer that a rank computes and caches."""
    if isinstance(shape, RecurrentShape):
        key_heads = rank.divide(shape.key_heads).size
        return replace(shape, key_heads=key_heads, heads=key_heads * shape.heads // shape.key_heads)
    if shape.head_groups:
        return replace(shape, heads=rank.divide(shape.head_groups).size * shape.heads // shape.head_groups)
    heads, kv_heads = rank.divide_heads(shape.heads, shape.kv_heads)
    return replace(shape, heads=heads.size, kv_heads=kv_heads.size)


class ImageEmbeddings(NamedTuple):
    """What the vision tower has made of the images in a step."""

    rows: Tensor  # int64: the rows that take these in place of their tokens' embeddings.
    vectors: Tensor


# Calls a layer's prepared backend, which is its first argument, on the tensors that follow.
BackendCall = Callable[..., Tensor]


class Dispatch(Protocol):
    """Makes a layer's call to its backend, either at once or between two graphs.

    `rows` are the call's tensors that have a row for each token. A graph must pass those through fixed buffers.
    """

    def __call__(self, layer: int, call: BackendCall, /, *rows: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class ForwardBatch:
    """A step as the layers see it: its tokens, its cache, and the way to each layer's backend.

    The mappings are keyed by layer, and have only this stage's layers. A tensor that a method returns may be
    overwritten when the next layer calls one.
    """

    token_ids: Tensor
    positions: Tensor
    slots: Mapping[int, Tensor]
    caches: Mapping[int, LayerCache]
    states: Mapping[int, StateCache]
    dispatch: Dispatch
    side: SideLookup
    row_pages: Callable[[int], RowPages]  # Tells where a layer's keys lie, for making a selection of them.
    selection: Selection | None = None  # What a sparse layer attends to.
    # Selections that layers leave for later ones in this step, under names of the family's choosing.
    shared_selections: dict[str, Selection] = field(default_factory=dict)
    images: ImageEmbeddings | None = None  # Only the first stage has them.
    rotary_positions: Tensor | None = None  # [rows, axes]. If set, RoPE takes these in place of `positions`.

    def selecting(self, selection: Selection) -> Self:
        """Return the batch for a sparse layer, in which each row attends only to its selected slots."""
        return replace(self, selection=selection)

    def attend(self, layer: int, queries: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
        """Attend to a layer's cache, which already holds this step's keys and values."""
        return self._attend(layer, queries, scale, sinks)

    def attend_latent(self, layer: int, queries: Tensor, scale: float, up: LatentUp) -> Tensor:
        """Attend to an MLA layer's cached latents, of which `up` makes each head's keys and values."""
        return self._attend(layer, queries, scale, up)

    def recur(self, layer: int, qkv: Tensor, conv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
        """Run a recurrent layer's convolution and delta rule, and advance its states."""
        states = self.states[layer]

        def call(recur: Recur, qkv: Tensor, log_decay: Tensor, beta: Tensor) -> Tensor:
            return recur(qkv, conv, log_decay, beta, states)

        return self.dispatch(layer, call, qkv, log_decay, beta)

    def _attend(self, layer: int, queries: Tensor, scale: float, extra: Tensor | LatentUp | None) -> Tensor:
        cache = self.caches[layer]
        if self.selection is None:
            return self.dispatch(layer, lambda attend, queries: attend(queries, cache, scale, extra), queries)

        def call(attend: Callable[..., Tensor], queries: Tensor, slots: Tensor, counts: Tensor) -> Tensor:
            return attend(Selection(slots, counts), queries, cache, scale, extra)

        return self.dispatch(layer, call, queries, self.selection.slots, self.selection.counts)


class Model(ABC):
    """One contiguous range of a model's layers."""

    def look_up_on_host(self, token_ids: Tensor, side: SideLookup) -> Activations:
        """Return further inputs for `forward`, which the host computes from the side caches that it keeps."""
        return {}

    def final_state(self, activations: Activations) -> Tensor:
        """Return what a prediction layer takes of the last layer's activations."""
        return activations["hidden"]

    @abstractmethod
    def forward(self, batch: ForwardBatch, activations: Activations) -> Activations:
        """Run the layers, and return what the next stage or `logits` takes.

        `activations` is empty on the first stage. Its tensors may be overwritten.
        """

    @abstractmethod
    def logits(self, activations: Activations) -> Tensor:
        """Return the logits of some rows of the last layer's activations. Only the last stage can."""


class PredictionBlock(Protocol):
    """The weights of a layer for multi-token prediction, without the embedding and the head."""

    def __call__(self, embedded: Tensor, state: Tensor, batch: ForwardBatch) -> Tensor:
        """Return each row's next state, from the next token's embedding and the `final_state` or its own output."""

    def for_head(self, state: Tensor) -> Tensor:
        """Return what the output head takes of a state."""


class PredictionLayer(NamedTuple):
    """Says how a family's prediction layer is built."""

    config: "ModelConfig"  # That of a model of the family whose only layer is like the prediction layer.
    telltale: str  # A matrix by which to tell that a checkpoint has it.
    build: Callable[[Weights], PredictionBlock]


class ModelConfig(BaseModel, ABC):
    """The fields of config.json that every family has. A family's subclass adds its own, and builds its layers."""

    model_config = ConfigDict(frozen=True, extra="ignore", allow_inf_nan=False)
    prefix: ClassVar[str] = ""  # What precedes `model.layers` in a name, if the text model is in a multimodal one.
    # What transformers assumes for a key that is absent, where null means something else.
    if_absent: ClassVar[dict[str, Any]] = {}
    has_position_axes: ClassVar[bool] = False  # Whether RoPE turns an image's tokens by their row and column in it.

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_nextn_predict_layers: NonNegativeInt = Field(
        0, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )
    max_position_embeddings: PositiveInt = Field(
        2048, validation_alias=AliasChoices("max_position_embeddings", "model_max_length")
    )
    tie_word_embeddings: bool = False
    head_is_table: bool = False  # The loader sets this if the one tied table is stored under the head's name.
    dtype: str = Field("float32", validation_alias=AliasChoices("dtype", "torch_dtype"))
    quantization_config: dict[str, Any] | None = Field(
        None, validation_alias=AliasChoices("quantization_config", "compression_config")
    )
    # transformers or vLLM applies these to models of the types that we serve. Only their neutral values are served.
    is_causal: Literal[True] = True
    logit_scale: float = Field(1.0, ge=1, le=1)
    per_layer_config: dict[str, Any] = Field({}, max_length=0)

    @model_validator(mode="after")
    def _whole_heads(self) -> Self:
        try:
            shapes = self.layer_shapes(torch.float32)
        except IndexError:
            raise ValueError("a list with an entry for each layer is shorter than num_hidden_layers") from None
        for shape in shapes:
            if isinstance(shape, RecurrentShape) and shape.heads % shape.key_heads:
                raise ValueError("the number of linear key heads must divide the number of value heads")
            if isinstance(shape, AttentionShape) and (shape.heads % shape.kv_heads or shape.head_dim % 2):
                raise ValueError("num_key_value_heads must divide num_attention_heads, and the head size must be even")
        return self

    @property
    def max_positions(self) -> int:
        """The longest context that the model supports."""
        return self.max_position_embeddings

    @property
    def head_name(self) -> str:
        """The module of the output head."""
        return f"{self.prefix}lm_head"

    @property
    def embedding_name(self) -> str:
        """The module under which the embedding is stored."""
        return self.head_name if self.head_is_table else f"{self.prefix}model.embed_tokens"

    @property
    def max_ranks(self) -> int:
        """The most ranks that can share every layer. Each needs a query head or a group of them, or a key head."""
        shapes = self.layer_shapes(torch.float32)
        return min(
            shape.key_heads if isinstance(shape, RecurrentShape) else shape.head_groups or shape.heads
            for shape in shapes
        )

    def layer_shapes(self, dtype: torch.dtype) -> list[LayerShape]:
        """Return what each layer of the model caches."""
        return [self.layer_shape(layer, dtype) for layer in range(self.num_hidden_layers)]

    def layer_prefix(self, layer: int) -> str:
        """Return what the names of a layer's tensors start with."""
        return f"{self.prefix}model.layers.{layer}."

    def with_names_as_stored(self, weights: Weights) -> "ModelConfig":
        """Return the config whose tensor names this checkpoint has, if the family is published under several."""
        return self

    def needs_previous_layer(self, layer: int) -> bool:
        """Say whether a layer reuses the work of the one before, so that no stage can start at it."""
        return False

    def prediction_layer(self) -> PredictionLayer | None:
        """Describe the family's first layer for multi-token prediction, if it has one that can be run."""
        return None

    def skips(self, name: str) -> bool:
        """Say whether a checkpoint may hold this tensor although no stage needs it, or only a drafter."""
        predicting = range(self.num_hidden_layers, self.num_hidden_layers + self.num_nextn_predict_layers)
        return bool(_UNUSED.match(name)) or any(name.startswith(self.layer_prefix(i)) for i in predicting)

    @abstractmethod
    def build(self, layers: range, weights: Weights) -> Model:
        """Build a range of layers, which may be empty.

        A range that starts at 0 includes the embedding, and one that reaches the model's end includes the output head.
        """

    @abstractmethod
    def layer_shape(self, layer: int, dtype: torch.dtype) -> LayerShape:
        """Return what a layer caches, if keys and values have this dtype.

        Its cache group and backend follow from that.
        """

    @abstractmethod
    def activations(self, layer: int) -> dict[str, int]:
        """Return the name and width of each tensor that enters a stage which starts at `layer`."""
