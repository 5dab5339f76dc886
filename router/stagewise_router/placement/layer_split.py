"""Chooses which stage gets which layers, and reads and checks a split that the operator gives."""

import bisect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement import cuts

_SAME_SPEED = 1.35  # Hosts that measure within this factor count as equally fast, so that noise moves no layer.
_WORTH_FETCHING = 1.2  # A split that needs downloads must be this much faster than one that needs none.

_Split = tuple[range, ...]  # Each stage's layers, in ring order.
_CostFunction = Callable[[int, range], float | None]  # The cost of giving a stage some layers, or None to forbid it.
# How many bytes a stage lacks to hold some layers. It is negative if there is room to spare.
Shortfall = Callable[[int, range], int]


class RankShare(NamedTuple):
    """One of the ranks inside a stage."""

    device: pb.Device
    sizes: pb.ModelDescription  # The sizes of its own share of each layer.


@dataclass(frozen=True)
class Host:
    """What placement knows about one stage."""

    device: pb.Device
    speed: float = 1.0
    pin: range | None = None  # The only layers that it accepts, if it was started with --layers.
    present: Sequence[bool] = ()  # For each layer, whether the host has its files.
    can_fetch: bool = True
    ranks: Sequence[RankShare] = ()  # Set if it has several. Otherwise `device` holds whole layers.

    def missing_layers(self, layers: range) -> int:
        """Count the layers whose files it would have to download."""
        return self.present[layers.start : layers.stop].count(False)

    def has(self, layers: range) -> bool:
        return not self.missing_layers(layers)

    def can_load(self, layers: range) -> bool:
        return self.can_fetch or self.has(layers)


def parse_range(text: str) -> range:
    """Read a range of layers, such as 0:16."""
    start, _, end = (part.strip() for part in text.partition(":"))
    if not (start.isdecimal() and end.isdecimal() and int(start) < int(end)):
        raise StagewiseError(f"{text!r} is not a range of layers. Write START:END, such as 0:16 for the first 16.")
    return range(int(start), int(end))


def parse_split(text: str) -> _Split:
    """Read a split, written as layers per stage (10,12,8) or as their ranges (0:10,10:22,22:30)."""
    parts = [part.strip() for part in text.split(",")]
    if ":" in text:
        return tuple(parse_range(part) for part in parts)
    if not all(part.isdecimal() and int(part) for part in parts):
        raise StagewiseError(f"--split {text!r} must give each stage one layer or more, such as 10,12,8.")
    bounds = itertools.accumulate(map(int, parts), initial=0)
    return tuple(range(start, end) for start, end in itertools.pairwise(bounds))


def check_tiling(split: Sequence[range], layers: int) -> None:
    """Raise an error unless the split covers each of the model's layers once, in order."""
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


def weight_bytes(model: pb.ModelDescription, layers: range) -> int:
    """Return the size of the weights on a stage that has these layers."""
    return _embedding_and_head_bytes(model, layers) + sum(model.layers[index].weight_bytes for index in layers)


def fastest_split(model: pb.ModelDescription, hosts: Sequence[Host], shortfall: Shortfall) -> _Split | None:
    """Return the split whose slowest stage is fastest, or None if no split fits."""
    speeds = _rounded_speeds([host.speed for host in hosts])
    weights_before = list(itertools.accumulate((layer.weight_bytes for layer in model.layers), initial=0))

    def seconds(stage: int, layers: range) -> float:
        """Estimate a stage's time by the bytes that it reads. It reads all of the head, but little of the embedding."""
        read_bytes = weights_before[layers.stop] - weights_before[layers.start]
        if layers.stop == len(model.layers):
            read_bytes += model.head_bytes
        return read_bytes / speeds[stage]

    def best(is_allowed: Callable[[Host, range], bool]) -> _Split | None:
        def cost(stage: int, layers: range) -> float | None:
            is_possible = shortfall(stage, layers) <= 0 and is_allowed(hosts[stage], layers)
            return seconds(stage, layers) if is_possible else None

        return _minimise(model, hosts, cost)

    def slowest(split: _Split) -> float:
        return max(seconds(stage, layers) for stage, layers in enumerate(split))

    fastest, without_downloads = best(Host.can_load), best(Host.has)
    if fastest and without_downloads and slowest(without_downloads) <= _WORTH_FETCHING * slowest(fastest):
        return without_downloads
    return fastest


def roomiest_split(model: pb.ModelDescription, hosts: Sequence[Host], shortfall: Shortfall) -> _Split:
    """Return the split that comes closest to fitting. When none fits, later checks can then say what is lacking."""
    count = len(model.layers)
    cuts.check_enough_pieces(model, len(hosts))
    pins = tuple(host.pin for host in hosts if host.pin)
    cuts.check_cuts(model, pins, "--layers")
    if len(pins) == len(hosts):
        return pins

    def missing_bytes(stage: int, layers: range) -> float | None:
        return shortfall(stage, layers) if hosts[stage].can_load(layers) else None

    def missing_files(stage: int, layers: range) -> float:
        return hosts[stage].missing_layers(layers)

    split = _minimise(model, hosts, missing_bytes) or _minimise(model, hosts, missing_files)
    if not split:
        shown = ", ".join(f"{host.pin.start}:{host.pin.stop}" if host.pin else "any" for host in hosts)
        fault = f"The stages' --layers ({shown}) leave a gap or an overlap in 0:{count}"
        if cuts.most_stages(model) < count:
            fault += f", or too few pieces of the model for the other stages: {cuts.describe_cuts(model)}"
        raise StagewiseError(f"{fault}. Correct them.")
    return split


def _embedding_and_head_bytes(model: pb.ModelDescription, layers: range) -> int:
    has_embedding, has_head = layers.start == 0, layers.stop == len(model.layers)
    size = model.head_bytes + model.drafter_bytes if has_head else 0
    if has_embedding and not (has_head and model.tied_embedding):  # A tied head is the embedding's own table.
        size += model.embedding_bytes
    return size + model.tower_bytes if has_embedding else size


def memory_function(model: pb.ModelDescription, cache_bytes: Sequence[int]) -> Callable[[range], int]:
    """Return a quick function from some layers to their bytes of weights and cache, given each layer's cache."""
    sizes = (layer.weight_bytes + cache for layer, cache in zip(model.layers, cache_bytes, strict=True))
    before = list(itertools.accumulate(sizes, initial=0))
    return lambda layers: before[layers.stop] - before[layers.start] + _embedding_and_head_bytes(model, layers)


def _rounded_speeds(speeds: Sequence[float]) -> list[float]:
    """Sort hosts into classes of about the same speed, and give each the speed of the fastest in its class."""
    classes = [max(speeds)]
    for speed in sorted(speeds, reverse=True):
        if speed * _SAME_SPEED < classes[-1]:
            classes.append(speed)
    return [min(each for each in classes if each >= speed) for speed in speeds]


class _PartialSplit(NamedTuple):
    costs: list[float]  # Each stage's, greatest first, so that comparing two lists compares their worst stages.
    split: _Split


def _minimise(model: pb.ModelDescription, hosts: Sequence[Host], cost_of: _CostFunction) -> _Split | None:
    """Return the split whose greatest cost is least, then its second greatest, and so on, by dynamic programming."""
    layers, ends = len(model.layers), cuts.allowed_ends(model)
    # For each number of leading layers, the best way for the hosts so far to hold it.
    best = {0: _PartialSplit([], ())}
    for stage, host in enumerate(hosts):
        with_this_host: dict[int, _PartialSplit] = {}
        for start, earlier in best.items():
            for end in ends[bisect.bisect_right(ends, start) :]:
                own = range(start, end)
                cost = cost_of(stage, own) if host.pin in (None, own) else None
                if cost is None:
                    continue
                costs = sorted([*earlier.costs, cost], reverse=True)
                if end not in with_this_host or costs < with_this_host[end].costs:
                    with_this_host[end] = _PartialSplit(costs, (*earlier.split, own))
        best = with_this_host
    return best[layers].split if layers in best else None
