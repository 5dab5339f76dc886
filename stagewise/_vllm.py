"""Turns vLLM's flags into ours, before Typer sees them. docs/from-vllm.md lists the same table."""

import re
from collections.abc import Callable, Sequence
from typing import Final

from stagewise_proto.errors import StagewiseError

_PARALLEL: Final = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size"}
_ALIASES: Final = _PARALLEL | {"-q": "--quantization", "--no-enable-log-requests": "--disable-log-requests"}
# Flags that mean nothing here: whether each takes a value, and why.
_IGNORED: Final = {
    "--distributed-executor-backend": (True, "stages talk over gRPC"),
    "--trust-remote-code": (False, "code in a model repository never runs"),
    "--enable-auto-tool-choice": (False, "it is always on"),
    "--enable-prefix-caching": (False, "it is on by default"),
    "--enable-chunked-prefill": (False, "it is always on"),
    "--enable-reasoning": (False, "it is always on"),
    "--enable-prompt-tokens-details": (False, "they are always reported"),
    "--async-scheduling": (False, "steps always overlap"),
    "--enable-log-requests": (False, "it is on by default"),
    "--disable-log-stats": (False, "statistics are only in /metrics"),
    "--disable-custom-all-reduce": (False, "there is no all-reduce"),
    "--enable-expert-parallel": (False, "a layer's experts stay on one stage"),
    "--max-seq-len-to-capture": (True, "graphs serve every length"),
    "--swap-space": (True, "preempted requests are recomputed"),
    "--block-size": (True, "the attention backends set the page size"),
    "--uvicorn-log-level": (True, "there is no access log"),
    "--guided-decoding-backend": (True, "it is always llguidance"),
}
# For flags that we share: vLLM's values as ours. None drops the flag.
_VALUES: Final[dict[str, dict[str, str | None]]] = {
    "--dtype": {"half": "float16", "float": "float32"},
    "--kv-cache-dtype": {"fp8_e4m3": "fp8"},
    "--attention-backend": {"triton_attn": "triton", "triton_mla": "triton", "torch_sdpa": "torch", "cpu_attn": "cpu"},
    "--load-format": dict.fromkeys(("safetensors", "fastsafetensors", "runai_streamer", "bitsandbytes", "hf")),
    "--max-model-len": {"-1": None, "auto": None},
    "--quantization": {"bitsandbytes": "int4"}
    | dict.fromkeys(("none", "awq", "awq_marlin", "gptq", "gptq_marlin", "compressed-tensors", "mxfp4", "moe_wna16")),
}
_SIZES: Final = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def translate(arguments: Sequence[str], notice: Callable[[str], None]) -> list[str]:
    if not arguments or arguments[0] not in ("serve", "router", "plan"):
        return list(arguments)
    ours, degrees, rest = [arguments[0]], dict[str, int](), list(arguments[1:])
    while rest:
        flag, joined, value = (argument := rest.pop(0)).partition("=")
        flag = _ALIASES.get(flag, flag.replace("_", "-"))
        takes_value, why = _IGNORED.get(flag, (flag in (*_VALUES, *_PARALLEL.values(), "--model"), ""))
        if not (takes_value or why):
            ours.append(f"{flag}{joined}{value}" if re.match(r"--[a-z]", flag) else argument)
            continue
        if takes_value and not joined:
            if not rest:
                raise StagewiseError(f"{flag} needs a value. Give one.")
            value = rest.pop(0)
        if why:
            notice(f"{flag} has no effect: {why}.")
        elif flag == "--model":
            ours.append(value)
        elif flag in _VALUES:
            if size := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM])", value):
                value = str(int(float(size[1]) * _SIZES[size[2]]))
            if (own := _VALUES[flag].get(value.lower(), value)) is None:
                notice(f"{flag} {value} has no effect: the checkpoint decides.")
            else:
                ours += flag, own
        elif value.isdecimal() and int(value):
            degrees[flag] = int(value)
        else:
            raise StagewiseError(f"{flag} must be a whole number from 1, not {value!r}.")
    return ours + _stages(arguments[0], degrees, notice)


def _stages(command: str, degrees: dict[str, int], notice: Callable[[str], None]) -> list[str]:
    tensor, pipeline = (degrees.get(_PARALLEL[short], 1) for short in ("-tp", "-pp"))
    if degrees and command != "serve":
        notice(f"{' and '.join(degrees)}: no effect, since each --stage or --memory entry is one stage.")
    elif tensor > 1:
        notice(
            f"--tensor-parallel-size {tensor} gives {tensor * pipeline} pipeline stages. "
            "They fit the same model, but do not cut a token's latency."
        )
    return ["--stages", str(tensor * pipeline)] if degrees and command == "serve" else []
