"""Decides which stages should make up the ring. It has no clock or network: the caller brings the facts."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

_Stage = TypeVar("_Stage")  # Anything that stands for a stage.

# A lineup that has failed is tried again after a wait, which doubles each time.
_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 10.0
_MOST_ASSIGNMENTS = 24  # Of spares to empty places. Their number grows as a factorial, and this covers four of each.


@dataclass(frozen=True)
class Lineup(Generic[_Stage]):
    """A ring to try: its stages in order, and their layers."""

    stages: tuple[_Stage, ...]
    split: tuple[range, ...] | None  # None asks for a new split.


class _Retry(NamedTuple):
    at: float
    wait: float


class Outage(Generic[_Stage]):
    """Proposes one lineup after another, from when a ring breaks until a new one works.

    Those with the old split come first, with spares in the places of lost stages. A new split moves many layers, so
    it is proposed only `grace` seconds after the last loss of one of the ring's stages, and `settle` seconds after any
    other change. It has at most `most_stages` stages, or by default one for each layer.
    """

    def __init__(
        self, broken: Lineup[_Stage], now: float, grace: float, settle: float, most_stages: int | None = None
    ) -> None:
        self.began = now
        self.broken = broken
        self._most_stages = most_stages or max(layers.stop for layers in broken.split or ())
        self._grace = grace
        self._settle = settle
        self._resplit_at = now + grace
        self._up: set[_Stage] | None = None  # The stages that were up at the last proposal.
        self._suspects: set[_Stage] = set()  # These are up, but an attempt has failed on them.
        self._retries: dict[Lineup[_Stage], _Retry] = {}

    def propose(self, up: Mapping[_Stage, range | None], now: float) -> Lineup[_Stage] | None:
        """Return the best lineup to try now, if any. `up` maps each stage that is up to the layers it has loaded."""
        self._notice_changes(set(up), now)
        trusted = {stage: layers for stage, layers in up.items() if stage not in self._suspects}
        lineups = [*with_old_split(self.broken, trusted), *with_old_split(self.broken, up)]
        if now >= self._resplit_at:
            survivors = {stage: layers for stage, layers in trusted.items() if stage in self.broken.stages}
            choices = up, trusted, survivors
            lineups += [with_new_split(self.broken, usable, self._most_stages) for usable in choices if usable]
        for lineup in lineups:
            if lineup not in self._retries or self._retries[lineup].at <= now:
                return lineup
        return None

    def reject(self, lineup: Lineup[_Stage], culprit: _Stage | None, now: float) -> None:
        """Note that a lineup has failed, and on which stage if that is known."""
        last = self._retries.get(lineup)
        wait = min(2 * last.wait, _LONGEST_RETRY_SECONDS) if last else _FIRST_RETRY_SECONDS
        self._retries[lineup] = _Retry(now + wait, wait)
        if culprit is not None and culprit not in self._suspects:
            self._suspects.add(culprit)
            self._put_off_resplit(now + self._settle)

    def _notice_changes(self, up: set[_Stage], now: float) -> None:
        """If stages have come or gone, put off a new split, and give the lineups that failed another chance."""
        if self._up is not None and up != self._up:
            has_lost_another = any(stage in self._up and stage not in up for stage in self.broken.stages)
            self._put_off_resplit(now + (self._grace if has_lost_another else self._settle))
            self._suspects &= up
            self._retries.clear()
        self._up = up

    def _put_off_resplit(self, until: float) -> None:
        self._resplit_at = max(self._resplit_at, until)


def with_old_split(ring: Lineup[_Stage], usable: Mapping[_Stage, range | None]) -> Iterator[Lineup[_Stage]]:
    """Yield the ways to put spares in the places of a ring's unusable stages, those with the least to load first."""
    stages, split = ring.stages, ring.split or ()
    empty_ranks = [rank for rank, stage in enumerate(stages) if stage not in usable]
    spares = [stage for stage in usable if stage not in stages]
    orders = itertools.islice(itertools.permutations(spares, len(empty_ranks)), _MOST_ASSIGNMENTS)
    assignments = [dict(zip(empty_ranks, order, strict=True)) for order in orders]

    def loads_needed(assignment: dict[int, _Stage]) -> int:
        return len([spare for rank, spare in assignment.items() if usable[spare] != split[rank]])

    for assignment in sorted(assignments, key=loads_needed):
        yield Lineup(tuple(assignment.get(rank, stage) for rank, stage in enumerate(stages)), split)


def with_new_split(ring: Lineup[_Stage], usable: Collection[_Stage], most_stages: int) -> Lineup[_Stage]:
    """Line up every usable stage. Spares take the places of unusable ones, so that the others' layers move least."""
    spares = [stage for stage in usable if stage not in ring.stages]
    stages = []
    for stage in ring.stages:
        if stage in usable:
            stages.append(stage)
        elif spares:
            stages.append(spares.pop(0))
    return Lineup(tuple(stages + spares)[:most_stages], None)


def already_loaded(held: Mapping[_Stage, range | None], model_layers: int) -> list[_Stage]:
    """Return the most stages whose loaded layers join up into the whole model, or none. Earlier stages win a tie."""
    loaded = {stage: layers for stage, layers in held.items() if layers}
    longest: dict[int, list[_Stage]] = {0: []}  # For each number of leading layers, the longest chain that holds them.
    for stage in sorted(loaded, key=lambda stage: loaded[stage].start):
        layers = loaded[stage]
        if layers.start in longest:
            chain = [*longest[layers.start], stage]
            if len(chain) > len(longest.get(layers.stop, [])):
                longest[layers.stop] = chain
    return longest.get(model_layers, [])
