"""Works out what a tree of guesses would gain over a chain, by replaying recorded traces against simulated costs.

Stagewise sends no trees. Here each trip checks one tree of a fixed shape, the best that there is for these traces. The
costs favour it: its attention costs no more than a chain's, and the drafter makes a whole level in one pass.
"""

import heapq
from collections.abc import Sequence
from typing import NamedTuple

from draft_simulator import Setup
from simulator import ROUTER_STEP_SECONDS
from stagewise_proto.limits import MAX_DRAFT_TOKENS
from stagewise_router.scheduling.cost_model import Work
from traces import Trace

_Node = tuple[int, ...]  # The way to a guess: at each level, its rank among the drafter's choices.
_DEEPEST = 8
_CONTEXT = 100  # About the mean of the traces.


class Shape(NamedTuple):
    """A shape of draft, and what it achieves."""

    tokens_per_second: float
    tokens_per_trip: float
    guesses: int
    depth: int


def best_shape(setup: Setup, traces: Sequence[Trace], branches: int) -> Shape:
    """Return the fastest shape in which a guess has up to `branches` children. With 1, that is a chain."""
    ranks = [rank for trace in traces for rank in trace.ranks]
    shares = [ranks.count(rank) / len(ranks) for rank in range(branches)]
    shapes = []
    for depth in range(1, _DEEPEST + 1):
        nodes = _likeliest_nodes(shares, depth)
        for count in range(1, len(nodes) + 1):
            tokens = _tokens_per_trip(set(nodes[:count]), traces)
            levels = max(map(len, nodes[:count]))
            seconds = _trip_seconds(setup, 1 + count) + levels * setup.pass_seconds
            shapes.append(Shape(tokens / seconds, tokens, count, levels))
    return max(shapes)


def _likeliest_nodes(shares: Sequence[float], depth: int) -> list[_Node]:
    """List the nodes of a tree of this depth, likeliest first. So each comes after its parent."""
    nodes: list[_Node] = []
    frontier: list[tuple[float, _Node]] = [(-1.0, ())]
    while frontier and len(nodes) <= MAX_DRAFT_TOKENS:
        negated_chance, node = heapq.heappop(frontier)
        nodes.append(node)
        if len(node) < depth:
            for rank, share in enumerate(shares):
                heapq.heappush(frontier, (negated_chance * share, (*node, rank)))
    return nodes[1:]


def _tokens_per_trip(tree: set[_Node], traces: Sequence[Trace]) -> float:
    trips = 0
    for trace in traces:
        position = 1  # The first token comes with the prompt.
        while position < len(trace.ranks):
            right = 0
            while position + right < len(trace.ranks) and tuple(trace.ranks[position : position + right + 1]) in tree:
                right += 1
            position += right + 1
            trips += 1
    return sum(len(trace.ranks) - 1 for trace in traces) / trips


def _trip_seconds(setup: Setup, rows: int) -> float:
    stages = len(setup.split)
    work = Work(tokens=rows, context=_CONTEXT, pairs=rows * _CONTEXT)
    computing = sum(setup.stage_seconds(rank, work, rows) for rank in range(stages))
    sending = (stages - 1) * setup.activation_bytes(rows) / setup.link.bytes_per_second
    return computing + sending + sum(map(setup.delay, range(stages + 1))) + ROUTER_STEP_SECONDS
