"""Replaces vLLM's flags and values by ours, as `vllm_table.py` says."""

import json
import re
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Final

from stagewise._arguments import vllm_table
from stagewise._arguments.given import GivenFlag, Notify
from stagewise._arguments.vllm_speculation import speculation_flags
from stagewise._arguments.vllm_table import PIPELINE_PARALLEL, SPECULATIVE_CONFIG, SPECULATIVE_KEYS, TENSOR_PARALLEL
from stagewise_proto.errors import StagewiseError

# The suffixes that vLLM allows on a number, as in `--max-model-len 32k`.
_MULTIPLIERS: Final = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


def translate(
    command: str,
    flags: Sequence[GivenFlag],
    model: str | None,
    environment: MutableMapping[str, str],
    notify: Notify,
) -> list[GivenFlag]:
    """Return the flags in our own terms. `model` is the MODEL that will be served, however it was given."""
    values = dict(flags) | {"--model": model or ""}
    ours = []
    parallel_sizes: dict[str, int] = {}
    speculation = []
    refusals = []
    for flag in _join_keys(flags):
        if rule := vllm_table.RULES.get(flag.name):
            if re.fullmatch(rule.harmless, flag.value) or _repeats_another_flag(flag, values):
                notify(f"{flag.name} has no effect: {rule.reason}.")
            else:
                refusals.append(f"{flag.name} is not supported: {rule.reason}.")
        elif flag.name in vllm_table.VALUES:
            ours += _translate_value(flag, notify)
        elif flag.name in (TENSOR_PARALLEL, PIPELINE_PARALLEL):
            parallel_sizes[flag.name] = _parallel_size(flag)
        elif flag.name == SPECULATIVE_CONFIG or flag.name in SPECULATIVE_KEYS:
            speculation.append(flag)
        elif flag.name == "--hf-token":
            environment["HF_TOKEN"] = flag.value
            if command == "router":
                notify("--hf-token is used only by the router. Set HF_TOKEN on the host of each stage.")
        else:
            ours.append(flag)
    if refusals:
        raise StagewiseError(f"{' '.join(refusals)} Start again without {'it' if len(refusals) == 1 else 'them'}.")
    # Of two values for one flag the last counts, so our own flags outrank vLLM's config.
    return speculation_flags(speculation, notify) + ours + _parallel_flags(command, parallel_sizes, notify)


def _join_keys(flags: Sequence[GivenFlag]) -> Iterator[GivenFlag]:
    """Yield the flags, with all `--flag.key value` of each joined into one `--flag '{"key": value}'`."""
    objects: dict[str, dict[str, Any]] = {}
    for flag in flags:
        name, dot, key = flag.name.partition(".")
        if not dot:
            yield flag
            continue
        try:
            value = json.loads(flag.value)
        except ValueError:
            value = flag.value
        objects.setdefault(name, {})[key] = value
    for name, content in objects.items():
        yield GivenFlag(name, json.dumps(content))


def _repeats_another_flag(flag: GivenFlag, values: Mapping[str, str]) -> bool:
    if flag.name not in vllm_table.HARMLESS_IF_EQUAL:
        return False
    others_value = values.get(vllm_table.HARMLESS_IF_EQUAL[flag.name], "")
    return others_value.rstrip("/") == flag.value.rstrip("/")


def _translate_value(flag: GivenFlag, notify: Notify) -> list[GivenFlag]:
    """Return the flag with our value in place of vLLM's, or nothing if that value has no effect here."""
    value = flag.value
    if suffixed := re.fullmatch(r"(\d+(?:\.\d+)?)([kmKM])", value):
        number, suffix = suffixed.groups()
        value = str(int(float(number) * _MULTIPLIERS[suffix]))
    our_value = vllm_table.VALUES[flag.name].get(value.lower(), value)
    if our_value is None:
        notify(f"{flag.name} {value} has no effect: the checkpoint decides.")
        return []
    return [GivenFlag(flag.name, our_value)]


def _parallel_size(flag: GivenFlag) -> int:
    if not flag.value.isdecimal() or int(flag.value) == 0:
        raise StagewiseError(f"{flag.name} must be a whole number from 1, not {flag.value!r}.")
    return int(flag.value)


def _parallel_flags(command: str, parallel_sizes: dict[str, int], notify: Notify) -> list[GivenFlag]:
    """Return our flags for those of vLLM's parallel sizes that this command has a use for."""
    flags = []
    if stages := parallel_sizes.get(PIPELINE_PARALLEL):
        if command == "serve":
            flags.append(GivenFlag("--stages", str(stages)))
        else:
            notify(f"{PIPELINE_PARALLEL} has no effect: the stages are those that --stage or --memory lists.")
    if ranks := parallel_sizes.get(TENSOR_PARALLEL):
        if command == "router":
            notify(f"{TENSOR_PARALLEL} has no effect on a router. Give it to `stage` or `node`, on each host.")
        else:
            flags.append(GivenFlag(TENSOR_PARALLEL, str(ranks)))
    return flags
