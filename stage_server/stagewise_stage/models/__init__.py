"""Model families, by the `model_type` of config.json."""

from collections.abc import Mapping
from typing import Any, Final

import pydantic
import torch

from stagewise_kernels.layout import RecurrentShape
from stagewise_proto.errors import StagewiseError
from stagewise_stage.models import (
    deepseek,
    deepseek_v4,
    deepseek_v32,
    glm4_moe,
    glm5_next,
    glm_moe_dsa,
    gpt_oss,
    granite_moe,
    idefics3,
    kimi_k2,
    kimi_k3,
    kimi_linear,
    llama,
    llama4,
    minimax_m2,
    qwen,
    qwen3_5,
    qwen3_next,
    qwen4_exp,
    smollm3,
)
from stagewise_stage.models.base import LayerShape, ModelConfig

FAMILIES: Final[dict[str, type[ModelConfig]]] = {
    "deepseek_v3": deepseek.DeepseekConfig,
    "deepseek_v32": deepseek_v32.DeepseekV32Config,
    "deepseek_v4": deepseek_v4.DeepseekV4Config,
    "glm4_moe": glm4_moe.Glm4MoeConfig,
    "glm5_next": glm5_next.Glm5NextConfig,
    "glm_moe_dsa": glm_moe_dsa.GlmMoeDsaConfig,
    "gpt_oss": gpt_oss.GptOssConfig,
    "granitemoe": granite_moe.GraniteMoeConfig,
    "idefics3": idefics3.Idefics3Config,
    "kimi_k2": kimi_k2.KimiK2Config,
    "kimi_k25": kimi_k2.KimiK25Config,
    "kimi_k3": kimi_k3.KimiK3Config,
    "kimi_linear": kimi_linear.KimiLinearConfig,
    "llama": llama.LlamaConfig,
    "llama4": llama4.Llama4Config,
    "llama4_text": llama4.Llama4TextConfig,
    "minimax_m2": minimax_m2.MinimaxM2Config,
    "mistral": llama.MistralConfig,
    "qwen2": qwen.Qwen2Config,
    "qwen3": qwen.Qwen3Config,
    "qwen3_5": qwen3_5.Qwen35Config,
    "qwen3_5_moe": qwen3_5.Qwen35MoeConfig,
    "qwen3_5_moe_text": qwen3_5.Qwen35MoeTextConfig,
    "qwen3_5_text": qwen3_5.Qwen35TextConfig,
    "qwen3_moe": qwen.Qwen3MoeConfig,
    "qwen3_next": qwen3_next.Qwen3NextConfig,
    "qwen4_exp": qwen4_exp.Qwen4ExpConfig,
    "smollm3": smollm3.SmolLm3Config,
}
_SPAN_KEY_OF_LAYER_TYPE: Final = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
# Published configs call a layer with an indexer by any of these.
_SPARSE_LAYER_TYPES: Final = "indexed_attention", "deepseek_sparse_attention", "full_attention"


def has_family(raw: dict[str, Any]) -> bool:
    """Say whether a config.json is for one of the families. Idefics3 may wrap any text model, so it depends on that."""
    if raw.get("model_type") != "idefics3":
        return str(raw.get("model_type")) in FAMILIES
    try:
        parse_config(raw)
    except StagewiseError:
        return False
    return True


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    """Return the config of the family that a config.json names. Raise if the model cannot be served.

    The `model_type` must be among `FAMILIES`. The loader's `config_of` takes any.
    """
    # The outer type decides: Kimi K3's text config claims to be Kimi Linear.
    family = FAMILIES[raw["model_type"]]
    text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else {}
    absent = {key: value for key, value in family.if_absent.items() if key not in raw and key not in text}
    fields = absent | _without_nulls(raw) | _without_nulls(text)
    try:
        config = family.model_validate(fields)
    except pydantic.ValidationError as error:
        faults = "; ".join(map(_describe_fault, error.errors()))
        raise StagewiseError(f"This config.json cannot be served: {faults}.") from error
    _check_layer_types(config, fields)
    return config


def _check_layer_types(config: ModelConfig, fields: dict[str, Any]) -> None:
    """Raise if `layer_types` names other layers than the family builds. Some families go by other keys."""
    listed = fields.get("layer_types")
    if not isinstance(listed, list):
        return
    for layer, (wanted, shape) in enumerate(zip(listed, config.layer_shapes(torch.float32), strict=False)):
        span_key = _SPAN_KEY_OF_LAYER_TYPE.get(str(wanted))
        if span_key and span_key not in fields:
            wanted = "full_attention"  # A window or a chunk of no stated size has no end.
        if _layer_type(shape) == "indexed_attention" and wanted in _SPARSE_LAYER_TYPES:
            continue
        if wanted != _layer_type(shape):
            raise StagewiseError(
                f"This config.json cannot be served: its layer_types has {wanted!r} for layer {layer}, but its "
                f"model_type and other keys make that layer {_layer_type(shape)!r}."
            )


def _layer_type(shape: LayerShape) -> str:
    """Return the name that `layer_types` has for such a layer."""
    if isinstance(shape, RecurrentShape):
        return "linear_attention"
    if shape.sparse:
        return "indexed_attention"
    if shape.window:
        return "sliding_attention"
    return "chunked_attention" if shape.chunk else "full_attention"


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _describe_fault(fault: Mapping[str, Any]) -> str:
    field = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"{field} is a setting that is not supported"
    if field and fault["type"] != "missing":
        return f"{field}: {fault['msg']}, got {fault['input']!r}"
    return f"{field} {fault['msg']}".strip()
