"""Model families, by the `model_type` of config.json."""

from typing import Any, Final

import pydantic

from stagewise_proto.errors import StagewiseError, listing
from stagewise_stage.models.base import ModelConfig
from stagewise_stage.models.llama import LlamaConfig

_FAMILIES: Final[dict[str, type[ModelConfig]]] = {"llama": LlamaConfig}


def parse_config(raw: dict[str, Any]) -> ModelConfig:
    family = _FAMILIES.get(str(raw.get("model_type")))
    if family is None:
        raise StagewiseError(
            f"The architecture {raw.get('model_type')!r} (model_type in config.json) is not supported. "
            f"Supported: {listing(_FAMILIES)}."
        )
    if raw.get("quantization_config"):
        raise StagewiseError("Quantized checkpoints are not supported. Use the model's 16-bit checkpoint.")
    try:
        return family.model_validate({key: value for key, value in raw.items() if value is not None})
    except pydantic.ValidationError as error:
        faults = (
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}, got {fault['input']!r}"
            if fault["loc"] and fault["type"] != "missing"
            else f"{'.'.join(map(str, fault['loc']))} {fault['msg']}".strip()
            for fault in error.errors()
        )
        raise StagewiseError(f"This config.json cannot be served: {'; '.join(faults)}.") from error
