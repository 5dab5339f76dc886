"""Takes a range of layers through its life: loading, measuring, allocating the cache, and running steps."""

import gc
import hashlib
import logging
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from stagewise_kernels import selection
from stagewise_kernels.tuning.cases import Workload
from stagewise_kernels.tuning.tuner import GpuCrashError
from stagewise_proto.errors import StagewiseError
from stagewise_proto.group_kinds import full_group_index
from stagewise_proto.limits import MIN_PAGE_SIZE, working_bytes
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.checkpoint import shards
from stagewise_stage.execution import dummy_steps
from stagewise_stage.execution.activation_encoding import Encoding, Int8Encoding
from stagewise_stage.execution.backend_map import BackendMap
from stagewise_stage.execution.cache_tensors import CacheTensors
from stagewise_stage.execution.forward import ForwardPass
from stagewise_stage.execution.step_executor import StepExecutor
from stagewise_stage.execution.transfers import CudaTransfers, PendingOutput, Transfers
from stagewise_stage.execution.warm_up import WarmUp
from stagewise_stage.hardware.device import exit_if_broken
from stagewise_stage.loader import DTYPES, Loader
from stagewise_stage.models.layer_groups import LayerGroups
from stagewise_stage.parallel.collectives import Collectives
from stagewise_stage.progress import Progress
from stagewise_stage.step import checked_step
from stagewise_stage.step.packed_arrays import entry_count

_log = logging.getLogger(__name__)
# Kernels hold slots and positions in int32. Step limits get half of that range, since two of them may be added.
_MAX_SLOTS = 2**31
_MAX_STEP_LIMIT = 2**30
_SUMS_PER_LAYER = 2  # The ranks add up the outputs of the mixer, and those of the feed-forward block.


class _StepOptions(NamedTuple):
    """The parts of a Load that can change without new weights."""

    limits: pb.StepLimits
    enforce_eager: bool
    int8_activations: bool
    drafter: pb.ModelSpec | None  # Another runner holds it, but the cache must make room.
    takes_images: bool


def _identity(request: pb.LoadRequest) -> tuple[object, ...]:
    """Return everything that decides the weights in memory.

    That includes digests, since a folder's files may change.
    """
    digests = sorted(shards.digests(request.model.source).items())
    return request.model, request.layers, request.attention_backend, request.kernel_check or "auto", digests


def _workload_to_check(request: pb.LoadRequest, device: torch.device) -> Workload | None:
    """Return the size of the steps to test kernels on, or None if the kernel check is off."""
    if request.kernel_check == "off" or (device.type != "cuda" and request.kernel_check != "on"):
        return None
    return Workload(request.limits.tokens, request.limits.sequences, request.limits.context)


@contextmanager
def _exiting_after_a_crash(device: torch.device) -> Iterator[None]:
    """Turn a crash of the GPU into an error for the router, and exit soon after if the GPU is unusable."""
    try:
        yield
    except GpuCrashError as error:
        exit_if_broken(device)
        raise StagewiseError(str(error)) from error


def _check_limits(limits: pb.StepLimits) -> None:
    if not 0 < limits.sequences <= limits.tokens < _MAX_STEP_LIMIT or not 2 <= limits.context < _MAX_STEP_LIMIT:
        raise StagewiseError("Step limits must allow a sequence, a token for each sequence, and two positions.")


class Runner:
    """One rank's share of a range of layers in memory, with its cache.

    A router takes it through these calls, in this order:

    1. The constructor loads the weights.
    2. `prepare` takes the step limits, and measures how much memory steps need.
    3. `allocate` creates the cache, and warms up on it.
    4. For each step: `check`, `receive_buffer`, `run`, and on all stages but the last `declare_outputs`.

    `check`, `receive_buffer` and `declare_outputs` may be called on any thread. The rest belong to the compute thread.
    """

    # Set by `prepare`.
    _limits: pb.StepLimits
    _wants_graphs: bool
    _encoding: Encoding
    _has_drafter: bool
    _takes_images: bool
    _groups: LayerGroups
    executor: StepExecutor

    def __init__(
        self,
        request: pb.LoadRequest,
        device: torch.device,
        threads: int,
        progress: Progress,
        collectives: Collectives | None = None,
    ) -> None:
        _check_limits(request.limits)
        self._collectives = collectives or Collectives()
        loader = Loader(request.model, device, request.expert_parallel)
        self.device = device
        is_beside_a_target = request.model.role != pb.ModelSpec.ROLE_TARGET and device.type == "cuda"
        self._target_bytes = torch.cuda.memory_reserved(device) if is_beside_a_target else 0
        self._identity = _identity(request)
        self._config = loader.config
        self._layers = loader.layers(request.layers)
        own_shapes = loader.shapes_on(self._collectives.rank)
        self._shapes = {layer: own_shapes[layer] for layer in self._layers}
        self._all_shapes = loader.layer_shapes
        self.is_first = self._layers.start == 0
        self.is_last = self._layers.stop == self._config.num_hidden_layers

        workload = _workload_to_check(request, device)
        kernels = selection.select(device, DTYPES[loader.dtype], threads, request.attention_backend, workload)
        torch.set_num_threads(kernels.torch_threads)
        self._ops = kernels.ops
        # Only the GPU's kernels have a tuner, and there is a workload only if the kernel check is on.
        self._report = kernels.tuner.report if kernels.tuner and workload else None
        self._checked_workload = workload if kernels.tuner else None
        self._backends = BackendMap(self._shapes, kernels, request.attention_backend)
        if kernels.slow_because:
            _log.warning("Using the slow torch reference: %s.", kernels.slow_because)
        self._transfers = CudaTransfers(device) if device.type == "cuda" else Transfers()
        with _exiting_after_a_crash(device):
            self._model, self._weight_bytes = loader.load(self._layers, self._ops, progress, self._collectives)
            if loader.generic:
                from stagewise_stage.execution.generic_proof import prove  # It imports transformers.

                prove(self._model, kernels, request.attention_backend)

        self._options: _StepOptions | None = None  # Those of the last `prepare` that succeeded.
        self._allocation: pb.AllocateRequest | None = None  # The request that the cache was made for.
        self._made_graphs = False  # Whether the present cache has had graphs, even if they then failed their test.
        self._fingerprint = b""
        self.pools: Sequence[pb.Pool] = ()
        self.loaded = pb.LoadReply(
            model=request.model,
            model_layers=len(loader.layer_shapes),
            layers=request.layers,
            backends=self._backends.names,
            page_multiple=self._backends.page_multiple,
            weight_bytes=self._weight_bytes,
            kernels=self._ops.name,
            generic_path=loader.generic is not None,
            load_id=secrets.token_hex(8),
        )

    def holds(self, request: pb.LoadRequest) -> bool:
        """Say whether the weights in memory can serve this request.

        They are laid out for the kernels that the check chose, so larger steps than were checked need a new load.
        """
        checked = self._checked_workload
        wanted = _workload_to_check(request, self.device)
        if checked and wanted and not checked.covers(wanted):
            return False
        return _identity(request) == self._identity

    def prepare(self, request: pb.LoadRequest) -> pb.LoadReply:
        """Take on the parts of a Load that need no new weights. If they have changed, the cache is dropped."""
        drafter = request.drafter if request.HasField("drafter") else None
        takes_images = request.HasField("tower")
        options = _StepOptions(request.limits, request.enforce_eager, request.int8_activations, drafter, takes_images)
        if options != self._options:
            _check_limits(options.limits)
            # Such a model may look its positions up in a table, whose kernel takes them on trust.
            if self.loaded.generic_path and options.limits.context > self._config.max_positions:
                raise StagewiseError(
                    f"Step limits must stay within the model's {self._config.max_positions} positions."
                )
            self._options = None
            self._limits = options.limits
            self._has_drafter = drafter is not None
            self._takes_images = takes_images
            self._groups = LayerGroups(self._all_shapes, self._has_drafter)
            # The library's code may wait for the device, or branch on a value, which a graph would not repeat.
            self._wants_graphs = not options.enforce_eager and not self.loaded.generic_path
            self._encoding = Int8Encoding() if options.int8_activations else Encoding(self._ops.dtype)
            with _exiting_after_a_crash(self.device):
                self._measure_working_bytes()
            self._options = options
        return self.loaded

    def allocate(self, request: pb.AllocateRequest) -> pb.AllocateReply:
        """Create the cache, unless one of this size exists.

        The reply's fingerprint tells a router whether its cached prefixes are still there. It stays the same only
        while both the tensors and the router do.
        """
        last = self._allocation
        if not self.has_cache_for(request):
            with _exiting_after_a_crash(self.device):
                self._make_cache(request.page_size, list(request.pages))
        if not request.router_id or request != last:
            self._fingerprint = hashlib.sha256(repr(self._identity).encode() + secrets.token_bytes(16)).digest()
        self._allocation = request
        return pb.AllocateReply(fingerprint=self._fingerprint, loaded=self.loaded)

    def has_cache_for(self, request: pb.AllocateRequest) -> bool:
        """Say whether a cache of this size exists already."""
        last = self._allocation
        return last is not None and last.page_size == request.page_size and last.pages == request.pages

    def free_cache(self) -> None:
        """Give up the cache and the graphs, until the next `allocate`."""
        self._start_over(self.executor.rules.page_size)

    def check_cache_user(self, router_id: str) -> None:
        """Raise unless the cache was allocated by this router."""
        if not self._allocation or self._allocation.router_id != router_id:
            raise StagewiseError("It has no cache for this router. Call Allocate first.")

    def check(self, step: pb.Step) -> checked_step.CheckedStep:
        """Return a step from the wire as arrays, or raise if it is malformed."""
        return checked_step.check(step, self.executor.rules)

    def receive_buffer(self, step: checked_step.CheckedStep) -> Tensor:
        """Make room for the bytes of the step's incoming activations, or on the first stage for its images."""
        return self.executor.receive_buffer(step)

    def declare_outputs(self, step: pb.Step) -> None:
        """List this stage's outputs in place of the step's inputs, for the next stage."""
        del step.activations[:]
        for name, width in self.executor.rules.outputs.items():
            step.activations.add(name=name, dtype=self._encoding.name, shape=[entry_count(step.token_ids), width])

    def run(self, step: checked_step.CheckedStep, received: Tensor) -> PendingOutput:
        """Start a step, and return a function that waits for its output.

        On a GPU this returns once the work is queued, so that the next step can be prepared meanwhile.
        """
        step_bytes = len(step.token_ids) * self._config.hidden_size * self._ops.activation_dtype.itemsize
        self._collectives.count_step(_SUMS_PER_LAYER * len(self._layers), step_bytes)
        return self.executor.run(step, received)

    def run_dummy_step(self, lengths: list[int]) -> None:
        """Run a made-up step with sequences of these lengths. It touches no request's pages."""
        step = dummy_steps.dummy_step(self.executor.rules, lengths)
        wait = self.run(step, self.receive_buffer(step).zero_())
        wait()

    def _measure_working_bytes(self) -> None:
        self._start_over(max(MIN_PAGE_SIZE, self._backends.page_multiple))
        if self.device.type == "cuda":
            needed = self._begin_warm_up().measure_working_bytes(self._weight_bytes + self._target_bytes)
        else:
            needed = working_bytes(accelerator=False)
        self._update_reply(needed)

    def _make_cache(self, page_size: int, pools: list[int]) -> None:
        most_slots = _MAX_SLOTS - page_size  # The spare page takes slots too.
        if len(pools) != len(self._groups.groups) or not all(0 < pages * page_size < most_slots for pages in pools):
            raise StagewiseError("Each cache group needs between 1 and 2^31 slots.")
        if page_size % self._backends.page_multiple:
            raise StagewiseError(f"This stage's page size must be a multiple of {self._backends.page_multiple}.")
        self._start_over(page_size)
        self._use_cache(page_size, pools)
        warm_up = self._begin_warm_up()
        warm_up.check_last_pages()
        # A CPU records each size of step when it first meets one. In Triton's interpreter there is nothing to
        # capture, but the kernel check can still test its padded steps.
        if self._report or self.device.type == "cuda":
            warm_up.capture_graphs()
        if self.device.type == "cuda":
            warm_up.compile_kernels()
        self._update_reply(self.loaded.working_bytes)

    def _begin_warm_up(self) -> WarmUp:
        warm_up = WarmUp(self.executor, self._report)
        warm_up.set_up(self._wants_graphs)
        self._made_graphs = self.executor.graphs is not None
        return warm_up

    def _start_over(self, page_size: int) -> None:
        """Free the cache and the graphs, and use the room to choose attention kernels. Each group keeps one page."""
        self._use_cache(page_size, [1] * len(self._groups.groups))
        if self._made_graphs:
            gc.collect()  # Graphs refer to themselves, and to the cache.
            self._made_graphs = False
        self._backends.tune(page_size)
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    def _use_cache(self, page_size: int, pools: Sequence[int]) -> None:
        """Allocate cache tensors, and replace the executor with one that runs steps on them."""
        groups = self._groups
        layers = self._layers
        self._allocation = None  # Until the new tensors are warmed up.
        cache = CacheTensors(self._shapes, groups, page_size, pools, self.device)
        self.pools = cache.pools
        own_groups = set(groups.used_by(layers))
        if self._has_drafter and self.is_last:  # The drafter reads that group's page table.
            own_groups.add(full_group_index(groups.groups))
        rules = checked_step.StepRules(
            limits=self._limits,
            vocab_size=self._config.vocab_size,
            page_size=page_size,
            groups=groups.groups,
            pools=pools,
            own_groups=sorted(own_groups),
            dtype=self._encoding.name,
            activations=self._config.activations(layers.start),
            outputs={} if self.is_last else self._config.activations(layers.stop),
            has_logits=self.is_last,
            image_width=self._config.hidden_size if self._takes_images and self.is_first else 0,
            has_position_axes=self._takes_images and self._config.has_position_axes,
        )
        forward = ForwardPass(self._model, layers, self._backends, cache, groups)
        self.executor = StepExecutor(forward, rules, self._ops, self._transfers, self._encoding, self._collectives)

    def _update_reply(self, working: int) -> None:
        """Bring `loaded` up to date. It is replaced rather than changed, since other threads read it."""
        loaded = pb.LoadReply()
        loaded.CopyFrom(self.loaded)
        loaded.working_bytes = working
        loaded.backends.update(self._backends.names)
        loaded.graphs = self.executor.graphs is not None
        if report := self._report:
            check = pb.KernelCheck(chosen=report.chosen, rejections=report.rejections, seconds=report.seconds)
            loaded.kernel_check.CopyFrom(check)
        self.loaded = loaded
