"""Loads the last stage's drafter and allocates its cache, in step with the target's layers."""

import gc
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stagewise_proto import files
from stagewise_proto.errors import StagewiseError
from stagewise_proto.group_kinds import full_group_index
from stagewise_proto.limits import MAX_DRAFTING_REQUESTS
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.drafting.draft_model import DraftModel
from stagewise_stage.drafting.guess_service import GuessService
from stagewise_stage.drafting.local_drafter import LocalDrafter
from stagewise_stage.drafting.prediction_drafter import PredictionDrafter
from stagewise_stage.execution.optional_parts import explain_error, without_router
from stagewise_stage.execution.runner import Runner
from stagewise_stage.hardware.device import exit_if_broken
from stagewise_stage.loader import config_of
from stagewise_stage.progress import Progress

_log = logging.getLogger(__name__)
# A draft model catches up in passes of this share of the target's largest step, so that none holds a step up for long.
_CATCH_UP_SHARE = 1 / 4


class DrafterSlot:
    """Holds one drafter or none. If it cannot be had, the replies say why, and the stage serves without."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._threads = threads
        self._runner: Runner | None = None
        self._drafter: LocalDrafter | None = None  # It lasts as long as both caches do, over any number of epochs.
        self._request: pb.LoadRequest | None = None  # The target's Load, for which the drafter was made.
        self._error = ""

    def empty(self) -> None:
        """Free the drafter's memory."""
        had_drafter = self._runner is not None
        self._runner = self._drafter = self._request = None
        self._error = ""
        if had_drafter:
            gc.collect()
            torch.cuda.empty_cache()

    def empty_unless_made_for(self, request: pb.LoadRequest) -> None:
        """Free the drafter if this Load changes anything, so that the target can measure its own memory again."""
        if self._request != without_router(request):
            self.empty()

    def load(self, request: pb.LoadRequest, progress: Progress) -> None:
        """Load the drafter that the target's Load names, unless it is in memory already."""
        if self._runner:
            return
        self._request, self._error = without_router(request), ""
        with self._noting_failure():
            own_request = self._own_request(request)
            self._runner = Runner(own_request, self._device, self._threads, progress)
            self._runner.prepare(own_request)
            _log.info("Loaded the drafter from %s", request.drafter.source.name)

    def allocate(self, request: pb.AllocateRequest, target: Runner) -> pb.AllocateReply:
        """Allocate the target's cache, and then as many pages for the drafter as the target's full group has."""
        if not target.has_cache_for(request):
            self._drafter = None  # It would keep both old caches in memory.
            if self._runner:
                self._runner.free_cache()
        reply = target.allocate(request)
        if self._runner and not self._drafter:
            with self._noting_failure():
                pages = [request.pages[full_group_index(target.executor.rules.groups)]]
                groups = len(self._runner.executor.rules.groups)
                self._runner.allocate(pb.AllocateRequest(page_size=request.page_size, pages=pages * groups))
                is_draft_model = self._runner.loaded.model.role == pb.ModelSpec.ROLE_DRAFT_MODEL
                kind = DraftModel if is_draft_model else PredictionDrafter
                self._drafter = kind(self._runner.executor, target.executor)
        fingerprint = reply.fingerprint
        if self._drafter:  # A change makes the router forget its cached prefixes.
            fingerprint += str(self._drafter.failures).encode()
        return pb.AllocateReply(fingerprint=fingerprint, loaded=self.describe(reply.loaded))

    def describe(self, target: pb.LoadReply) -> pb.LoadReply:
        """Return the target's reply, with the drafter added."""
        loaded = pb.LoadReply(drafter_error=self._error)
        loaded.MergeFrom(target)
        if runner := self._runner:
            loaded.drafter.CopyFrom(runner.loaded)
            loaded.page_multiple = math.lcm(target.page_multiple, runner.loaded.page_multiple)
        return loaded

    def new_service(self) -> GuessService | None:
        """Return what answers the guess requests of a new epoch, if there is a drafter."""
        return GuessService(self._drafter, self._device) if self._drafter else None

    def _own_request(self, request: pb.LoadRequest) -> pb.LoadRequest:
        """Return the Load of the drafter as a whole model, given that of the target."""
        own = pb.LoadRequest(
            model=request.drafter,
            limits=request.limits,
            enforce_eager=request.enforce_eager,
            kernel_check=request.kernel_check,
        )
        if request.drafter.role == pb.ModelSpec.ROLE_PREDICTION_LAYER:
            own.layers.end = 1
            own.attention_backend = request.attention_backend
            return own
        if request.drafter.role != pb.ModelSpec.ROLE_DRAFT_MODEL:
            raise StagewiseError("A drafter needs the role of a draft model, or of a prediction layer.")
        config = config_of(files.read_config(request.drafter.source))
        own.layers.end = config.num_hidden_layers
        own.limits.sequences = min(request.limits.sequences, MAX_DRAFTING_REQUESTS)
        own.limits.tokens = max(int(request.limits.tokens * _CATCH_UP_SHARE), own.limits.sequences)
        own.limits.context = min(request.limits.context, config.max_positions)
        return own

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._runner = self._drafter = None
            self._error = explain_error(error)
            _log.warning("The drafter cannot be used: %s", self._error)
            exit_if_broken(self._device)
