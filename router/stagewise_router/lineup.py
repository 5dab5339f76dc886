"""Which stages make the ring. Pure decisions."""

from collections.abc import Collection, Mapping, Sequence
from typing import TypeVar

_S = TypeVar("_S")


def fill(
    slots: Sequence[_S], split: Sequence[range], usable: Collection[_S], held: Mapping[_S, range | None]
) -> list[_S | None]:
    """Keep each usable stage in its slot, and give the others to spares, best to one that has the layers already."""
    spares, filled = [stage for stage in usable if stage not in slots], list[_S | None]()
    for stage, part in zip(slots, split, strict=True):
        if stage in usable:
            filled.append(stage)
        else:
            spares.sort(key=lambda spare, part=part: held[spare] != part)  # type: ignore[misc]
            filled.append(spares.pop(0) if spares else None)
    return filled


def already_loaded(held: Mapping[_S, range | None], layers: int) -> list[_S]:
    """The most stages whose layers join up into the whole model. Earlier ones are preferred."""
    best: dict[int, list[_S]] = {0: []}
    for stage, part in sorted(((stage, part) for stage, part in held.items() if part), key=lambda each: each[1].start):
        if part.start in best and len(best[part.start]) >= len(best.get(part.stop, [])):
            best[part.stop] = [*best[part.start], stage]
    return best.get(layers, [])
