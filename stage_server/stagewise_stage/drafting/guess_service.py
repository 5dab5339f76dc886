"""Answers the guess requests of one epoch's steps. All of it runs on the compute thread.

The router may give a page to another request as soon as it has a step's result. Guessing on after the result is safe
all the same, because it stops before the next step is computed, and only such a step can use the page again.
"""

import logging
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from stagewise_kernels.tuning.tuner import describe
from stagewise_proto.limits import MAX_DRAFT_TOKENS, MAX_DRAFTING_REQUESTS
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.drafting.chain import Chain, Sampler
from stagewise_stage.drafting.local_drafter import LocalDrafter
from stagewise_stage.execution.transfers import PendingOutput
from stagewise_stage.hardware.device import exit_if_broken
from stagewise_stage.step.checked_step import CheckedStep
from stagewise_stage.step.packed_arrays import Ints, require

_log = logging.getLogger(__name__)
_KEPT_CHAINS = 256  # A stream whose chain is forgotten only has its last page computed again.


class GuessService:
    """Keeps the latest chain of each stream. If the drafter fails in any way, that ends only the drafting."""

    def __init__(self, drafter: LocalDrafter, device: torch.device) -> None:
        self._drafter = drafter
        self._device = device
        self._chains = OrderedDict[int, Chain]()  # By stream, least recently used first.
        self._unfinished: list[Chain] = []  # Those of the latest step that want more guesses after its result.
        self._has_failed = False
        self._unreported_error = ""

    @property
    def has_late_work(self) -> bool:
        """Whether `guess_late` has anything to do."""
        return bool(self._unfinished)

    def skip_if_stale(self, step: pb.Step) -> bool:
        """Return True if a step only continues guesses that have missed here. It then counts as missed too."""
        if len(step.guess_requests) != 1 or not step.guess_requests[0].is_ahead:
            return False
        chain = self._chains.get(step.guess_requests[0].stream)
        if chain is None or chain.step != step.guess_requests[0].previous_step:
            return False
        start, first_token = (int(np.frombuffer(packed, np.int32)[0]) for packed in (step.starts, step.token_ids))
        if (start, first_token) == (chain.position, chain.token):
            return False
        chain.step = step.number
        return True

    def after_step(self, step: CheckedStep, output: PendingOutput) -> pb.DrafterReport:
        """Follow a step that the target has begun, and make the guesses that its result is to wait for."""
        # Only a step that asks for guesses waits for the device. An error in that is the step's, not the drafter's.
        sampled = output().tensors.get("token_ids") if step.message.guess_requests else None
        started = time.perf_counter()
        report = pb.DrafterReport()
        self._unfinished = []
        if not self._has_failed:
            with self._ending_drafting_on_error():
                self._drafter.follow(step)
                if sampled is not None:
                    self._guess_for_result(step, sampled.numpy(), report)
        report.seconds = time.perf_counter() - started
        report.error, self._unreported_error = self._unreported_error, ""
        return report

    def guess_late(self) -> pb.LateGuesses | None:
        """Make one more pass for the latest step's chains. Return their guesses if that was the last."""
        chains = self._unfinished
        with self._ending_drafting_on_error():
            self._drafter.extend([chain for chain in chains if chain.wants_more(chain.request.after_result)])
            if not any(chain.wants_more(chain.request.after_result) for chain in chains):
                self._unfinished = []
                return pb.LateGuesses(chains=[chain.message() for chain in chains])
        return None

    def _guess_for_result(self, step: CheckedStep, sampled: Ints, report: pb.DrafterReport) -> None:
        requests = step.message.guess_requests
        require(len(requests) <= MAX_DRAFTING_REQUESTS, f"it may have {MAX_DRAFTING_REQUESTS} guess requests")
        chains = [self._new_chain(step, request, sampled) for request in requests]

        def is_awaited(chain: Chain) -> bool:
            return chain.wants_more(chain.request.before_result) and self._drafter.is_ready(chain)

        while awaited := list(filter(is_awaited, chains)):
            started = time.perf_counter()
            self._drafter.extend(awaited)
            report.pass_seconds.append(time.perf_counter() - started)
        report.chains.extend(chain.message() for chain in chains)
        self._unfinished = [chain for chain in chains if chain.wants_more(chain.request.after_result)]

    def _new_chain(self, step: CheckedStep, request: pb.GuessRequest, sampled: Ints) -> Chain:
        """Check a sequence's guesses against the sampled tokens, as the router will, and begin a chain after them."""
        longest = max(request.before_result.length, request.after_result.length)
        require(longest <= 2 * MAX_DRAFT_TOKENS, "it asks for too many guesses")
        kept = _kept_samples(step, request.sequence, sampled)
        newest = kept[-1]
        row = int(step.rows[newest])
        seeds = np.frombuffer(step.message.sampling.seeds, np.uint64)
        chain = Chain(
            request=request,
            sampler=Sampler(step.temperatures[newest], step.top_ps[newest], step.top_ks[newest], seeds[newest]),
            pages=np.append(self._drafter.pages_of(step, request.sequence), np.frombuffer(request.pages, np.int32)),
            end=min(request.end, self._drafter.context),
            step=step.message.number,
            token=int(sampled[newest]),
            position=int(step.positions[row]) + 1,
        )
        earlier = self._chains.pop(request.stream, None)
        if earlier and (earlier.step, earlier.position) != (request.previous_step, chain.position - len(kept)):
            earlier = None  # It does not lead up to this step.
        self._drafter.begin(chain, row, earlier, sampled[kept].tolist())
        self._chains[request.stream] = chain
        if len(self._chains) > _KEPT_CHAINS:
            self._chains.popitem(last=False)
        return chain

    @contextmanager
    def _ending_drafting_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            _log.error("The drafter has failed, so this stage goes on without it", exc_info=error)
            self._has_failed = True
            self._drafter.failures += 1
            self._unreported_error = describe(error)
            self._unfinished = []
            self._chains.clear()
            exit_if_broken(self._device)


def _kept_samples(step: CheckedStep, sequence: int, sampled: Ints) -> list[int]:
    """List the indices into `sampled` of the tokens that a sequence keeps: those up to its first missed guess."""
    end_row = int(step.query_lens[: sequence + 1].sum())
    is_own = (end_row - step.query_lens[sequence] <= step.rows) & (step.rows < end_row)
    kept = []
    for index in np.flatnonzero(is_own).tolist():
        kept.append(index)
        next_row = step.rows[index] + 1
        if next_row == end_row or sampled[index] != step.token_ids[next_row]:
            break
    return kept
