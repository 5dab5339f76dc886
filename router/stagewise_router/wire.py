"""Scheduler steps as messages, and results as tokens."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.groups import Group
from stagewise_router.request import FinishReason, Request
from stagewise_router.scheduler import Step


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    logprob: float
    alternatives: list[tuple[int, float]]  # Likeliest first.
    finish_reason: FinishReason | None


def _table(step: Step, index: int, group: Group) -> pb.PageTable:
    counts, pages, copies = array("i"), array("i"), array("i")
    for request, start, end, _ in step.chunks:
        live, copy = group.table(request.holdings[index], start, end)
        counts.append(len(live))
        pages.extend(live)
        copies.extend(copy)
    return pb.PageTable(counts=counts.tobytes(), pages=pages.tobytes(), copies=copies.tobytes())


def encode(step: Step, groups: Sequence[Group]) -> pb.Step:
    tokens, starts, lengths, rows = (array("i") for _ in range(4))
    sampled = []
    for request, start, end, samples in step.chunks:
        tokens.extend(request.tokens[start:end])
        starts.append(start)
        lengths.append(end - start)
        if samples:
            rows.append(len(tokens) - 1)
            sampled.append(request.sampling)
    return pb.Step(
        epoch=step.epoch,
        number=step.number,
        token_ids=tokens.tobytes(),
        starts=starts.tobytes(),
        lengths=lengths.tobytes(),
        tables=[_table(step, index, group) for index, group in enumerate(groups)],
        sampling=pb.Sampling(
            rows=rows.tobytes(),
            temperatures=array("f", [each.temperature for each in sampled]).tobytes(),
            top_ps=array("f", [each.top_p for each in sampled]).tobytes(),
            top_ks=array("i", [each.top_k for each in sampled]).tobytes(),
            seeds=array("Q", [each.seed for each in sampled]).tobytes(),
            top_logprobs=max((each.top_logprobs for each in sampled), default=0),
        ),
    )


class Sampled:
    def __init__(self, result: pb.Result) -> None:
        self.token_ids = array("i", result.token_ids)
        self._logprobs = array("f", result.logprobs)
        self._top_ids, self._top_logprobs = array("i", result.top_token_ids), array("f", result.top_logprobs)
        self._width = len(self._top_ids) // max(1, len(self.token_ids))

    def token(self, row: int, request: Request) -> Token:
        top = slice(row * self._width, row * self._width + min(self._width, request.sampling.top_logprobs))
        alternatives = list(zip(self._top_ids[top], self._top_logprobs[top], strict=True))
        return Token(self.token_ids[row], self._logprobs[row], alternatives, request.finish_reason)
