"""Rotary position embeddings: plain, linear, Llama 3 and YaRN."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

from stagewise_kernels.layout import Rotation

_YARN_GROWTH = 0.1  # From the YaRN paper: the amplitude grows by this much for each e-fold stretch of the context.
_NARROWEST_RAMP = 1e-3  # Avoids a division by zero, as in transformers.
# Keys that published RoPE settings have, and that change nothing for text. `type` is the old name of `rope_type`.
_INERT_KEYS = "type", "finetuned", "max_position_embeddings", "mrope_section", "mrope_interleaved"


class RopeConfig(BaseModel):
    """A model's RoPE settings, gathered from wherever its config.json has them."""

    # An unknown key is refused, since in this place it is likely to change the angles.
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    rope_type: Literal["default", "linear", "llama3", "yarn"] = "default"
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(1.0, gt=0, le=1)
    factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat = 32.0
    beta_slow: PositiveFloat = 1.0
    truncate: bool = True
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    attn_factor: PositiveFloat = 1.0  # vLLM's key. DeepSeek-R1-0528-Qwen3-8B cancels YaRN's amplitude with it.
    extrapolation_factor: float = Field(1.0, ge=1, le=1)  # vLLM's key, which is served only at its default.
    apply_yarn_scaling: Literal[True] = True  # Likewise.
    llama_4_scaling_beta: float = 0.0  # Mistral's scaling of queries. It limits the context: see `DecoderConfig`.

    @staticmethod
    def gather(config: dict[str, Any]) -> Any:
        """Merge the old fields (rope_theta, rope_scaling, type) and the new (rope_parameters, rope_type)."""
        nested = config.get("rope_scaling") or config.get("rope_parameters") or {}
        if not isinstance(nested, dict):
            return nested
        outer = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if key in config}
        if isinstance(config.get("rope_parameters"), dict):
            outer |= config["rope_parameters"]
        merged = {"original_max_position_embeddings": config.get("max_position_embeddings", 2048)} | outer | nested
        if "original_max_position_embeddings" in config:  # As in transformers, the outer key outranks the inner one.
            merged["original_max_position_embeddings"] = config["original_max_position_embeddings"]
        merged["rope_type"] = nested.get("rope_type") or nested.get("type")
        return {key: value for key, value in merged.items() if value is not None and key not in _INERT_KEYS}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.rope_type != "default" and self.factor is None:
            raise ValueError(f"{self.rope_type} scaling needs a factor")
        if self.rope_type == "llama3" and not (self.low_freq_factor and self.high_freq_factor):
            raise ValueError("llama3 scaling needs low_freq_factor and high_freq_factor")
        return self

    def frequencies(self, dim: int) -> Tensor:
        """Return the angle for each position by which each pair of `dim` channels turns.

        Every kind of scaling divides some share of each frequency by `factor`. They differ in that share.
        """
        plain = 1 / self.rope_theta ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
        if self.rope_type == "default" or self.factor is None:
            return plain
        slowed = torch.ones_like(plain)
        if self.rope_type == "llama3" and self.low_freq_factor and self.high_freq_factor:
            turns = self.original_max_position_embeddings * plain / math.tau
            slowed = 1 - _ramp(turns, self.low_freq_factor, self.high_freq_factor)
        elif self.rope_type == "yarn":
            low, high = (self._channel_turning(turns, dim) for turns in (self.beta_fast, self.beta_slow))
            if self.truncate:
                low, high = math.floor(low), math.ceil(high)
            slowed = _ramp(torch.arange(dim // 2, dtype=torch.float32), max(low, 0), min(high, dim - 1))
        return plain * (1 - slowed) + plain / self.factor * slowed

    @property
    def growth(self) -> float:
        """How much YaRN adds to the amplitude for this factor, before any `mscale`."""
        return _YARN_GROWTH * math.log(max(self.factor or 1.0, 1.0))

    @property
    def amplitude(self) -> float:
        """The number that cosines and sines are multiplied by."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor is not None:
            return self.attention_factor
        if self.mscale and self.mscale_all_dim:
            return self.attn_factor * (1 + self.growth * self.mscale) / (1 + self.growth * self.mscale_all_dim)
        return (1 + self.growth) * self.attn_factor

    def _channel_turning(self, turns: float, dim: int) -> float:
        """Return the pair of channels that makes this many turns over the original context."""
        return dim / 2 * math.log(self.original_max_position_embeddings / (turns * math.tau), self.rope_theta)


def _ramp(x: Tensor, low: float, high: float) -> Tensor:
    """Return 0 below `low`, 1 above `high`, and a straight line between."""
    return ((x - low) / max(high - low, _NARROWEST_RAMP)).clamp(0, 1)


class Rope:
    """Turns a step's positions into the rotation that all of its layers use.

    With `still_pairs`, that many interleaved pairs come first and turn by an angle of 0, so later channels can turn.
    """

    def __init__(
        self, config: RopeConfig, head_size: int, device: torch.device, interleaved: bool = False, still_pairs: int = 0
    ) -> None:
        pairs = int(head_size * config.partial_rotary_factor) // 2
        self._frequencies = torch.cat([torch.zeros(still_pairs), config.frequencies(2 * pairs)]).to(device)
        self._amplitude = config.amplitude
        self._interleaved = interleaved
        self._axis_of_pair: Tensor | None = None

    def deal_out_axes(self, sections: Sequence[int]) -> Self:
        """Let positions have several axes, which take turns at the pairs (interleaved mRoPE). Return this object.

        Each axis but the first gets as many pairs as `sections` says, and the first gets the rest.
        """
        axis_of_pair = torch.zeros(len(self._frequencies), dtype=torch.int64)
        for axis in range(1, len(sections)):
            axis_of_pair[axis : sections[axis] * len(sections) : len(sections)] = axis
        self._axis_of_pair = axis_of_pair.to(self._frequencies.device)
        return self

    def __call__(self, positions: Tensor) -> Rotation:
        """Return the rotation for positions of [rows], or after `deal_out_axes` also of [rows, axes]."""
        if self._axis_of_pair is not None and positions.dim() == 2:
            angles = positions.index_select(1, self._axis_of_pair) * self._frequencies
        else:
            angles = positions[:, None] * self._frequencies
        return Rotation(angles.cos().mul_(self._amplitude), angles.sin_().mul_(self._amplitude), self._interleaved)
