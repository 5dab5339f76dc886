"""The text model of Idefics3 and SmolVLM, which is a Llama under other names."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from stagewise_stage.models.llama import LlamaConfig
from stagewise_stage.weights.factory import Weights


class Idefics3Config(LlamaConfig):
    """The config of Idefics3's text model."""

    prefix: ClassVar[str] = "model.text_"  # Its layers are under `model.text_model.layers`.
    if_absent: ClassVar[dict[str, Any]] = {
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    }

    # transformers would build a text model of any type. If `text_config` names none, this is the outer type.
    text_type: Literal["llama", "idefics3"] = Field(validation_alias="model_type")

    @property
    def head_name(self) -> str:
        return "lm_head"

    def with_names_as_stored(self, weights: Weights) -> Self:
        if weights.holds(self.head_name) or weights.storage.imitate:
            return self
        return self.model_copy(update={"tie_word_embeddings": True})  # The outer config may say so, and the inner not.
