"""Qwen3.5 and 3.6: Qwen3-Next's mixers, with dense feed-forward blocks or with its experts.

Their RoPE has a position for each of time, height and width. For text all three are equal, which makes it plain RoPE.
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator
from torch import Tensor

from stagewise_kernels.layout import RecurrentShape
from stagewise_stage.models.decoder import Mixer
from stagewise_stage.models.qwen3_next import DeltaInputs, GatedDelta, Qwen3NextConfig, QwenHybridConfig
from stagewise_stage.models.rope import Rope
from stagewise_stage.parallel.partition import Partition
from stagewise_stage.weights.factory import Weights


class Qwen35Config(QwenHybridConfig):
    """The config of the dense, multimodal Qwen3.5's text model."""

    prefix: ClassVar[str] = "model.language_"  # Its layers are under `model.language_model.layers`.
    has_position_axes: ClassVar[bool] = True

    head_dim: PositiveInt = 256
    # transformers ignores these two, and vLLM reads them.
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["silu", "swish", "sigmoid"] = "silu"  # That of the delta layers. Swish is SiLU.
    mrope_section: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] = 11, 11, 10  # The pairs of each axis.

    @model_validator(mode="before")
    @classmethod
    def _lift_mrope_section(cls, raw: dict[str, Any]) -> dict[str, Any]:
        for settings in raw.get("rope_scaling"), raw.get("rope_parameters"):
            if isinstance(settings, dict) and settings.get("mrope_section"):
                return raw | {"mrope_section": settings["mrope_section"]}
        return raw

    @property
    def head_name(self) -> str:
        return "lm_head"

    def rotary(self, device: torch.device) -> Rope:
        return super().rotary(device).deal_out_axes(self.mrope_section)

    def recurrence(self, shape: RecurrentShape, layer: int, weights: Weights) -> Mixer:
        delta = SplitDelta(self, shape, layer, weights)
        if self.output_gate_type == "sigmoid":
            delta.activation = torch.sigmoid
        return delta


class Qwen35MoeConfig(Qwen35Config, Qwen3NextConfig):
    """The config of the multimodal Qwen3.5 with experts, which it has in every layer."""

    intermediate_size: PositiveInt = 1  # No layer is dense, so published configs leave this out.
    decoder_sparse_step: Literal[1] = 1
    mlp_only_layers: frozenset[int] = Field(frozenset(), max_length=0)


class Qwen35TextConfig(Qwen35Config):
    """The config of a dense Qwen3.5 that is published without a vision tower.

    Its tensors have no prefix, unless transformers took them out of a multimodal checkpoint and kept their names.
    """

    prefix: ClassVar[str] = ""
    multimodal: ClassVar[type[Qwen35Config]] = Qwen35Config

    def with_names_as_stored(self, weights: Weights) -> Qwen35Config:
        if weights.has(f"{self.multimodal.prefix}model.norm.weight"):
            return self.multimodal.model_construct(**dict(self))
        return self


class Qwen35MoeTextConfig(Qwen35MoeConfig, Qwen35TextConfig):
    """The config of a Qwen3.5 with experts that is published without a vision tower."""

    multimodal: ClassVar[type[Qwen35Config]] = Qwen35MoeConfig


class SplitDelta(GatedDelta):
    """A gated delta layer with four input matrices: one for the queries, keys and values, and one for each gate."""

    def __init__(self, config: QwenHybridConfig, shape: RecurrentShape, layer: int, weights: Weights) -> None:
        super().__init__(config, shape, layer, weights)
        # A product takes one run of rows from each matrix. A rank's queries, keys and values are three runs.
        *first_runs, last_run = [Partition.of(shape.channels)] if self.heads.is_whole else self.qkv_sections
        gates = {"in_proj_z": self.values, "in_proj_b": self.heads, "in_proj_a": self.heads}
        self.products = [weights.linear({"in_proj_qkv": run}, config.hidden_size) for run in first_runs]
        self.products.append(weights.linear({"in_proj_qkv": last_run} | gates, config.hidden_size))
        self.widths = [sum(section.size for section in self.qkv_sections), *(gate.size for gate in gates.values())]

    def project(self, x: Tensor) -> DeltaInputs:
        outputs = [product(x) for product in self.products]
        joined = torch.cat(outputs, 1) if len(outputs) > 1 else outputs[0]
        return DeltaInputs(*joined.split(self.widths, 1))
