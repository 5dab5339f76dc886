"""Which stage gets which layers, and how large the cache can be. Pure arithmetic."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from stagewise_proto.errors import StagewiseError, gib
from stagewise_proto.v1 import stage_pb2 as pb

# The host's memory is everyone's, so by default the cache takes only this share of what is left.
_HOST_CACHE_SHARE = 0.25


def parse_range(text: str) -> range:
    start, _, end = (part.strip() for part in text.partition(":"))
    if not (start.isdecimal() and end.isdecimal() and int(start) < int(end)):
        raise StagewiseError(f"{text!r} is not a range of layers. Write START:END, such as 0:16 for the first 16.")
    return range(int(start), int(end))


def parse_split(text: str) -> tuple[range, ...]:
    """Layers per stage, as in 10,12,8, or their ranges, as in 0:10,10:22,22:30."""
    parts = [part.strip() for part in text.split(",")]
    if ":" in text:
        return tuple(parse_range(part) for part in parts)
    if not all(part.isdecimal() and int(part) for part in parts):
        raise StagewiseError(f"--split {text!r} must give each stage one layer or more, such as 10,12,8.")
    return tuple(range(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(map(int, parts))]))


def check_tiling(split: Sequence[range], layers: int) -> None:
    remedy = f"Each of the model's {layers} layers needs exactly one stage, in ring order: fix --split or --layers."
    shown = ",".join(f"{part.start}:{part.stop}" for part in split)
    covered = 0
    for part in split:
        if part.start > covered:
            raise StagewiseError(f"The split {shown} has a gap at layers {covered}:{part.start}. {remedy}")
        if part.start < covered:
            raise StagewiseError(f"The split {shown} has an overlap at layers {part.start}:{covered}. {remedy}")
        covered = part.stop
    if covered < layers:
        raise StagewiseError(f"The split {shown} has a gap at layers {covered}:{layers}. {remedy}")
    if covered > layers:
        raise StagewiseError(f"The split {shown} goes past the last layer. {remedy}")


def _end_bytes(model: pb.ModelDescription, part: range) -> int:
    first, last = part.start == 0, part.stop == len(model.layers)
    return first * model.embedding_bytes * (not (last and model.tied_embedding)) + last * model.head_bytes


def weight_bytes(model: pb.ModelDescription, part: range) -> int:
    return _end_bytes(model, part) + sum(model.layers[i].weight_bytes for i in part)


def _token_bytes(model: pb.ModelDescription, part: range) -> int:
    return sum(model.layers[i].cache_bytes_per_token for i in part)


def choose_split(
    model: pb.ModelDescription, devices: Sequence[pb.Device], pins: Sequence[range | None]
) -> tuple[range, ...]:
    """Minimise the fullest stage's share of its device. Total memory, unlike free, is the same at every start."""
    layers = len(model.layers)
    if len(devices) > layers:
        raise StagewiseError(f"{len(devices)} stages cannot share {layers} layers. Use {layers} stages or fewer.")
    if all(pins):
        return tuple(pin for pin in pins if pin)
    sharing = Counter(device.id for device in devices)
    below = [0, *itertools.accumulate(layer.weight_bytes for layer in model.layers)]
    # For each number of layers placed so far: (the stages' shares, fullest first; their ranges).
    best: dict[int, tuple[list[float], tuple[range, ...]]] = {0: ([], ())}
    for device, pin in zip(devices, pins, strict=True):
        capacity = device.total_bytes / sharing[device.id]
        extended: dict[int, tuple[list[float], tuple[range, ...]]] = {}
        for start, (shares, split) in best.items():
            for end in range(start + 1, layers + 1):
                part = range(start, end)
                if pin in (None, part):
                    share = (below[end] - below[start] + _end_bytes(model, part)) / capacity
                    option = sorted([*shares, share], reverse=True)
                    if end not in extended or option < extended[end][0]:
                        extended[end] = option, (*split, part)
        best = extended
    if layers not in best:
        shown = ", ".join(f"{pin.start}:{pin.stop}" if pin else "any" for pin in pins)
        raise StagewiseError(f"The stages' --layers ({shown}) leave a gap or an overlap in 0:{layers}. Correct them.")
    return best[layers][1]


def cache_room(
    model: pb.ModelDescription,
    split: Sequence[range],
    devices: Sequence[pb.Device],
    used_bytes: Sequence[int],
    gpu_memory_utilization: float,
    needed_tokens: int,
) -> int:
    """How many tokens every stage can cache beside `used_bytes`. Raises if that is under `needed_tokens`."""
    room = math.inf
    for identity in dict.fromkeys(device.id for device in devices):
        ranks = [rank for rank, device in enumerate(devices) if device.id == identity]
        device = devices[ranks[0]]
        usable = min(devices[rank].free_bytes for rank in ranks) + sum(devices[rank].held_bytes for rank in ranks)
        if device.accelerator:
            usable = min(usable, int(device.total_bytes * gpu_memory_utilization))
        used = sum(used_bytes[rank] for rank in ranks)
        per_token = sum(_token_bytes(model, split[rank]) for rank in ranks)
        tokens = (usable - used) // per_token
        if tokens < needed_tokens:
            who = f"stage {ranks[0]}" if len(ranks) == 1 else f"stages {', '.join(map(str, ranks))}"
            raise StagewiseError(
                f"The model does not fit: {device.name} of {who} has {gib(usable)} usable, but needs {gib(used)} "
                f"for the layers and {gib(needed_tokens * per_token)} to cache {needed_tokens} tokens. "
                "Add hosts, change --split, or lower --max-model-len or --kv-cache-tokens."
            )
        room = min(room, tokens if device.accelerator else max(needed_tokens, tokens * _HOST_CACHE_SHARE))
    return int(room)
