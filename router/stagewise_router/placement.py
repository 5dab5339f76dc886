"""Which stage gets which layers. Pure arithmetic."""

import itertools
from collections import Counter
from collections.abc import Sequence

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb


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
