"""The levels of reasoning effort, and the choice of the one that a model applies."""

from collections.abc import Collection
from typing import Final

NO_EFFORT = "none"
EFFORTS: Final = NO_EFFORT, "minimal", "low", "medium", "high", "xhigh", "max"


def nearest_level(effort: str, levels: Collection[str]) -> str | None:
    """Return `effort` if it is one of a model's `levels`, or else the nearest of them. A tie goes to the higher one.

    A request for some reasoning never turns it off. The result is None if there is no level to choose from.
    """
    if effort in levels:
        return effort
    wanted = EFFORTS.index(effort)
    highest_first = [level for level in reversed(EFFORTS) if level in levels and level != NO_EFFORT]
    return min(highest_first, key=lambda level: abs(EFFORTS.index(level) - wanted), default=None)
