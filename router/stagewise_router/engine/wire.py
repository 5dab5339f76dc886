"""Turns the scheduler's steps into gRPC messages, and the results that come back into tokens."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from stagewise_proto.arithmetic import ceil_div
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.kv.allocators import Allocator
from stagewise_router.kv.cache import Cache
from stagewise_router.requests.prompt_images import rotary_positions
from stagewise_router.requests.request import Chunk, FinishReason, Request, ScoredToken
from stagewise_router.scheduling.image_pool import ImagePool
from stagewise_router.scheduling.step import Step
from stagewise_router.scheduling.windows import NOT_FINITE


@dataclass(frozen=True, slots=True)
class Token:
    """A generated token, as the API gets it."""

    id: int
    logprob: float
    alternatives: list[tuple[int, float]]  # The likeliest tokens at its position with their logprobs, likeliest first.
    finish_reason: FinishReason | None


def encode(step: Step, cache: Cache, repeated_bits: bool = False, next_tokens: bool = False) -> pb.Step:
    """Build the message for a step. A "row" is an index into the tokens of all its chunks, laid end to end.

    `repeated_bits` says whether the last stage has the feature of that name, and `next_tokens` whether it has a
    prediction layer, which needs the token after each chunk.
    """
    tokens, starts, lengths, sampled_rows = array("i"), array("i"), array("i"), array("i")
    sampled_requests: list[Request] = []  # One for each sampled row.
    for request, start, end, samples in step.chunks:
        tokens.extend(request.tokens[start:end])
        if guesses := request.draft.guesses:  # A window holds the newest of them.
            tokens.extend(guess.token for guess in guesses[max(0, start - len(request.tokens)) :])
        starts.append(start)
        lengths.append(end - start)
        if samples:
            sampled_rows.extend(range(len(tokens) - samples, len(tokens)))
            sampled_requests += [request] * samples

    sampling = _sampling(sampled_rows, sampled_requests)
    _add_adjustments(sampling, step.chunks, repeated_bits)
    if step.decodes < len(step.chunks):  # Only prompt chunks are ever scored.
        _ask_for_scores(sampling, step.chunks)
    return pb.Step(
        epoch=step.epoch,
        number=step.number,
        token_ids=tokens.tobytes(),
        starts=starts.tobytes(),
        lengths=lengths.tobytes(),
        tables=[_page_table(step, group, allocator) for group, allocator in enumerate(cache.allocators)],
        sampling=sampling,
        guess_requests=_guess_requests(step, cache) if step.guess_requests else (),
        next_token_ids=_next_tokens(step.chunks) if next_tokens else b"",
    )


def add_images(message: pb.Step, step: Step, pool: ImagePool) -> None:
    """Add to a step's message which rows take an image's embeddings, and any positions that images have changed."""
    first_row = 0
    has_position_axes = False
    for request, start, end, _ in step.chunks:
        for image in request.images:
            has_position_axes = has_position_axes or image.grid is not None
            if image.overlaps(start, end):
                message.image_rows.extend(
                    pb.ImageRows(
                        image_id=pool.id_of(request, image),
                        first_embedding=run.first_embedding,
                        first_row=first_row + run.position - start,
                        count=run.length,
                    )
                    for run in image.runs_within(start, end)
                )
        first_row += end - start
    if has_position_axes:
        axes = (rotary_positions(request.images, start, end) for request, start, end, _ in step.chunks)
        message.rotary_positions = b"".join(axes)


def _guess_requests(step: Step, cache: Cache) -> list[pb.GuessRequest]:
    """Complete the step's guess requests with their places in it, and with the pages beyond those of their chunks."""
    completed = []
    for sequence, (request, _, end, _) in enumerate(step.chunks):
        if ask := step.guess_requests.get(request):
            pages = request.kv.holdings[cache.full_group].pages
            ask.sequence = sequence
            ask.pages = pages[ceil_div(end, cache.page_size) : ceil_div(ask.end, cache.page_size)].tobytes()
            completed.append(ask)
    return completed


def _next_tokens(chunks: Sequence[Chunk]) -> bytes:
    """Pack the token after each chunk. Where that is yet to be sampled, any will do."""
    return array("i", [0 if samples else request.tokens[end] for request, _, end, samples in chunks]).tobytes()


def _page_table(step: Step, group: int, allocator: Allocator) -> pb.PageTable:
    counts, pages, copies = array("i"), array("i"), array("i")
    for request, start, end, _ in step.chunks:
        own_pages, copy = allocator.page_table(request.kv.holdings[group], start, end)
        counts.append(len(own_pages))
        pages.extend(own_pages)
        copies.extend(copy)
    return pb.PageTable(counts=counts.tobytes(), pages=pages.tobytes(), copies=copies.tobytes())


def _sampling(rows: "array[int]", requests: Sequence[Request]) -> pb.Sampling:
    params = [request.sampling for request in requests]
    return pb.Sampling(
        rows=rows.tobytes(),
        temperatures=array("f", [each.temperature for each in params]).tobytes(),
        top_ps=array("f", [each.top_p for each in params]).tobytes(),
        top_ks=array("i", [each.top_k for each in params]).tobytes(),
        seeds=array("Q", [each.seed for each in params]).tobytes(),
        top_logprobs=max((each.top_logprobs for each in params), default=0),
    )


def _add_adjustments(sampling: pb.Sampling, chunks: Sequence[Chunk], repeated_bits: bool) -> None:
    """Add the penalties and masks of every sampled row. A row after a guess gets them as if the guess were right."""
    first_row = 0
    for request, _, _, samples in chunks:
        if samples and (request.adjustments or request.grammar):
            for row, adjustment in enumerate(_adjustments(request, samples, repeated_bits), first_row):
                adjustment.draw = row
                sampling.adjustments.append(adjustment)
        first_row += samples


def _adjustments(request: Request, rows: int, repeated_bits: bool) -> list[pb.Adjustment]:
    """Return the adjustments of a request's newest rows."""
    if request.adjustments:
        guesses = [guess.token for guess in request.draft.guesses]
        adjustments = request.adjustments.build(request.tokens, guesses, repeated_bits)[-rows:]
    else:
        adjustments = [pb.Adjustment() for _ in range(rows)]
    if request.grammar:
        masks = [request.grammar.mask, *request.draft.masks[: rows - 1]]
        for adjustment, mask in zip(adjustments, masks, strict=True):
            adjustment.allowed = mask
    return adjustments


def _scored_positions(chunk: Chunk) -> range:
    """Return the chunk's positions whose next token belongs to a prompt that is to be scored."""
    request = chunk.request
    if request.sampling.prompt_logprobs is None:
        return range(0)
    return range(chunk.start, min(chunk.end, request.prompt_tokens - 1))


def _ask_for_scores(sampling: pb.Sampling, chunks: Sequence[Chunk]) -> None:
    rows, next_tokens = array("i"), array("i")
    first_row = 0
    for chunk in chunks:
        if positions := _scored_positions(chunk):
            rows.extend(range(first_row, first_row + len(positions)))
            next_tokens.extend(chunk.request.tokens[positions.start + 1 : positions.stop + 1])
            alternatives = chunk.request.sampling.prompt_logprobs or 0
            sampling.scored_top_logprobs = max(sampling.scored_top_logprobs, alternatives)
        first_row += chunk.end - chunk.start
    sampling.scored_rows = rows.tobytes()
    sampling.scored_ids = next_tokens.tobytes()


class _Alternatives:
    """A result's table of the likeliest tokens, which has as many for each row as any request asked for."""

    def __init__(self, ids: bytes, logprobs: bytes, rows: int) -> None:
        self._ids = array("i", ids)
        self._logprobs = array("f", logprobs)
        self._width = len(self._ids) // rows if rows else 0

    def of(self, row: int, count: int) -> list[tuple[int, float]]:
        """Return a row's likeliest `count` tokens, each with its logprob."""
        start = row * self._width
        end = start + min(self._width, count)
        return list(zip(self._ids[start:end], self._logprobs[start:end], strict=True))


class SampledTokens:
    """The tokens that one step sampled."""

    def __init__(self, result: pb.Result) -> None:
        self.token_ids = array("i", result.token_ids)
        self._logprobs = array("f", result.logprobs)
        if not math.isfinite(sum(self._logprobs)):
            for row, logprob in enumerate(self._logprobs):
                if not math.isfinite(logprob):
                    self.token_ids[row] = NOT_FINITE
        self._alternatives = _Alternatives(result.top_token_ids, result.top_logprobs, len(self.token_ids))

    def token(self, row: int, request: Request, finish_reason: FinishReason | None) -> Token:
        """Return the token at index `row`, with as many alternatives as its request asked for."""
        count = request.sampling.top_logprobs
        alternatives = self._alternatives.of(row, count) if count else []
        return Token(self.token_ids[row], self._logprobs[row], alternatives, finish_reason)


def record_scores(result: pb.Result, step: Step) -> None:
    """Give the step's requests the scores of their prompt tokens."""
    logprobs, ranks = array("f", result.scored_logprobs), array("i", result.scored_ranks)
    alternatives = _Alternatives(result.scored_top_token_ids, result.scored_top_logprobs, len(ranks))
    scored = ((chunk.request, position) for chunk in step.chunks for position in _scored_positions(chunk))
    for row, (request, position) in enumerate(scored):
        likeliest = alternatives.of(row, request.sampling.prompt_logprobs or 0)
        request.record_score(position, ScoredToken(request.tokens[position + 1], logprobs[row], ranks[row], likeliest))
