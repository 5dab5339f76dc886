"""Turns vLLM's --speculative-config, and the flags that stand for its keys, into our own flags."""

import json
import re
from collections.abc import Sequence
from typing import Any, Final

from stagewise._arguments.given import GivenFlag, Notify
from stagewise._arguments.vllm_table import SPECULATIVE_CONFIG, SPECULATIVE_KEYS
from stagewise_proto.errors import StagewiseError
from stagewise_proto.limits import MAX_DRAFT_TOKENS
from stagewise_router.settings import LOOK_UP_ONLY

_LOOK_UP_METHODS: Final = "ngram", "[ngram]", "ngram_gpu", "suffix"
_PREDICTION_METHOD = re.compile(r"(\w+_)?mtp")  # Such as mtp, deepseek_mtp and qwen3_next_mtp.
# With no method, vLLM tells these from the model's name. Such a checkpoint is a head for one target, and not a model.
_HEAD_NAME = re.compile(r"eagle|medusa|speculator|dflash", re.IGNORECASE)


def speculation_flags(flags: Sequence[GivenFlag], notify: Notify) -> list[GivenFlag]:
    """Return our flags for these of vLLM's. What has no counterpart is ignored with a notice, as it changes no text."""
    config = _merged_config(flags)
    model = str(config.pop("model", ""))
    method = str(config.pop("method", "")) or _method_of(model)
    ours = []
    if method in _LOOK_UP_METHODS:
        ours.append(GivenFlag("--speculative-model", LOOK_UP_ONLY))
    elif method == "draft_model" and model:
        ours.append(GivenFlag("--speculative-model", model))
    elif method and not _PREDICTION_METHOD.fullmatch(method):  # A prediction layer needs no flag.
        notify(
            f"{SPECULATIVE_CONFIG} has no effect: Stagewise drafts with a whole model, MTP or look-up, not {method}."
        )
        return []

    if "num_speculative_tokens" in config:
        tokens = str(config.pop("num_speculative_tokens"))
        if not tokens.isdecimal():
            raise StagewiseError(f"num_speculative_tokens must be a whole number, not {tokens!r}.")
        ours.append(GivenFlag("--speculative-tokens", str(min(int(tokens), MAX_DRAFT_TOKENS))))
    if config.get("quantization") == "fp8":
        ours.append(GivenFlag("--speculative-quantization", config.pop("quantization")))
    if config:
        notify(f"{SPECULATIVE_CONFIG} has keys with no effect: {', '.join(config)}.")
    return ours


def _merged_config(flags: Sequence[GivenFlag]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name, value in flags:
        if name in SPECULATIVE_KEYS:
            config[SPECULATIVE_KEYS[name]] = value
            continue
        try:
            parsed = json.loads(value)
        except ValueError:
            parsed = None
        if not isinstance(parsed, dict):
            example = '{"model": "NAME", "num_speculative_tokens": 5}'
            raise StagewiseError(f"{SPECULATIVE_CONFIG} must be a JSON object, such as '{example}', not {value!r}.")
        config |= parsed
    return {key: value for key, value in config.items() if value is not None}


def _method_of(model: str) -> str:
    """Return the method that vLLM would infer from a config's model."""
    if head := _HEAD_NAME.search(model.rstrip("/").rpartition("/")[2]):
        return head.group().lower()
    if not model or model in _LOOK_UP_METHODS or _PREDICTION_METHOD.fullmatch(model):
        return model
    return "draft_model"
