"""What a model family provides, and what it is given for each step."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, PositiveInt
from torch import Tensor

from stagewise_kernels.attention import Attend
from stagewise_kernels.layout import AttentionShape, LayerCache
from stagewise_stage.weights import Weights

Activations = dict[str, Tensor]  # Each has one row per token.


@dataclass(frozen=True)
class Batch:
    token_ids: Tensor
    positions: Tensor
    slots: Tensor
    caches: Mapping[int, LayerCache]  # By layer, for this stage's layers alone.
    attend: Mapping[int, Attend]  # Likewise.


class Model(ABC):
    """One contiguous range of a model's layers."""

    @abstractmethod
    def forward(self, batch: Batch, activations: Activations) -> Activations:
        """`activations` is empty on the first stage, and may be overwritten."""

    @abstractmethod
    def logits(self, activations: Activations) -> Tensor:
        """Only on the last stage."""


class ModelConfig(BaseModel, ABC):
    model_config = ConfigDict(frozen=True, extra="ignore")

    vocab_size: PositiveInt
    num_hidden_layers: PositiveInt
    max_position_embeddings: PositiveInt = 2048
    tie_word_embeddings: bool = False
    dtype: str = Field("float32", validation_alias=AliasChoices("dtype", "torch_dtype"))

    @property
    def max_positions(self) -> int:
        return self.max_position_embeddings

    @abstractmethod
    def build(self, layers: range, weights: Weights) -> Model:
        """A range from 0 includes the embedding, and a range to the last layer the output head. It may be empty."""

    @abstractmethod
    def attention(self, layer: int, dtype: torch.dtype) -> AttentionShape: ...

    @abstractmethod
    def activations(self, layer: int) -> dict[str, int]:
        """The name and width of each tensor that enters a stage starting at `layer`."""

    @abstractmethod
    def skipped_tensors(self) -> set[str]:
        """Tensors that a checkpoint may hold although no stage needs them."""
