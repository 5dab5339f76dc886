"""Gets a stage ready to serve: captures and tests its graphs, compiles every kernel, and measures its memory."""

import gc
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from stagewise_kernels.tuning.cases import Randomness
from stagewise_kernels.tuning.tuner import GpuCrashError, Report, describe, is_usable
from stagewise_proto.errors import StagewiseError
from stagewise_stage.execution import dummy_steps
from stagewise_stage.execution.graphs import StepGraphs, graph_sizes
from stagewise_stage.execution.step_executor import StepExecutor
from stagewise_stage.models.base import Activations
from stagewise_stage.step.checked_step import CheckedStep
from stagewise_stage.step.metadata import StepSize

_CUDA_SLACK_BYTES = 768 << 20  # For the driver's copies of graphs and kernels, and the allocator's fragments.
# Two runs of a probe launch the same kernels on the same values. But some libraries add in whichever order their
# threads finish, and a deep model magnifies that. A faulty run is off by about 1.
_MAX_PROBE_ERROR = 0.05
# Such noise can also tip a near tie between two experts, which changes a row entirely. A real fault shows every time.
_PROBE_ATTEMPTS = 3
# All rows of a small probe. In a long one only the last rows read every page, and the others would dilute an error.
_COMPARED_ROWS = 8


class WarmUp:
    """Runs the dummy steps that get one executor ready.

    There is a `report` if the kernel check is on. Graphs are then tested too, and give way to eager steps if they
    fail.

    The ranks of a stage must run the same steps and capture the same graphs, in the same order, or they would wait for
    each other for ever. So whatever decides the next step is agreed among them first.
    """

    def __init__(self, executor: StepExecutor, report: Report | None) -> None:
        self._executor = executor
        self._rules = executor.rules
        self._report = report
        self._collectives = executor.collectives

    def set_up(self, wants_graphs: bool) -> None:
        """Run a first step, in which the tuner chooses the remaining kernels. Then use graphs if those allow it."""
        executor = self._executor
        executor.run_dummy_step(dummy_steps.dummy_step(self._rules, [1], adjusted=True))
        if not wants_graphs or not self._collectives.can_be_captured:  # These two are the same on every rank.
            return
        failed_before = self._report is not None and self._report.graphs_failed
        has_sizes = bool(graph_sizes(executor.forward, executor.ops, self._rules))
        if self._holds_on_every_rank(has_sizes and not failed_before):
            executor.graphs = StepGraphs(executor.forward, self._rules, executor.ops)

    def measure_working_bytes(self, weight_bytes: int) -> int:
        """Run the largest steps on a GPU, and return how much memory they need beside the weights."""
        device = self._executor.ops.device
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        if self._executor.graphs:
            self._capture([max(self._executor.graphs.sizes)])
        for step in dummy_steps.largest_steps(self._rules):
            self._executor.run_dummy_step(step)
        # Weights in 12 bits are counted as 16, so the peak may be less than `weight_bytes`.
        return max(0, torch.cuda.max_memory_reserved(device) - weight_bytes) + _CUDA_SLACK_BYTES

    def capture_graphs(self) -> None:
        """Capture a graph of every size, if the executor uses graphs."""
        if self._executor.graphs:
            # The largest comes first, so that the others fit in its memory.
            self._capture(sorted(self._executor.graphs.sizes, reverse=True))

    def check_last_pages(self) -> None:
        """Raise unless a step gives the same result on the last pages of each pool as on the first.

        Kernels are checked on a small cache. One that computes offsets in 32 bits goes wrong only far into a large one.
        """
        if self._holds_on_every_rank(self._report is None):  # A rank on an old GPU has no report, but must take part.
            return
        started = time.perf_counter()
        names = ", ".join(sorted(set(self._executor.forward.backends.names.values())))
        remedy = "Lower --kv-cache-tokens, or use --attention-backend triton."
        on_first_pages = dummy_steps.probes_of_each_kind(self._rules, on_last_pages=False)
        on_last_pages = dummy_steps.probes_of_each_kind(self._rules, on_last_pages=True)
        pairs = zip(on_first_pages, on_last_pages, strict=True)
        try:
            errors = [self._persistent_error(partial(self._last_pages_error, *pair)) for pair in pairs]
        except RuntimeError as failure:
            if is_usable(self._executor.ops.device):
                raise
            raise GpuCrashError(
                f"A step on the last pages of the cache crashed the GPU ({describe(failure)}). "
                f"One of this stage's backends ({names}) may be unable to address so large a cache. {remedy}"
            ) from failure
        if self._report:
            self._report.seconds += time.perf_counter() - started
        if max(errors) > _MAX_PROBE_ERROR:
            raise StagewiseError(
                "A step gives another result on the last pages of the cache than on the first. "
                f"One of this stage's backends ({names}) cannot address so large a cache. {remedy} "
                "--kernel-check off skips this test, and uses only the plainest kernels."
            )

    def compile_kernels(self) -> None:
        """Run steps of every kind and size, so that no request has to wait for a compiler."""
        for step in dummy_steps.every_kind(self._rules):
            self._executor.run_dummy_step(step)

    def _capture(self, sizes: Sequence[StepSize]) -> None:
        for size in sizes:
            if self._report is None:
                self._capture_one(size)
            elif fault := self._capture_and_test(size, self._report):
                self._report.reject(f"the graph for {size}, so all steps run without graphs", fault)
                self._report.graphs_failed = True
                self._executor.graphs = None
                gc.collect()  # Graphs refer to themselves, and the eager steps that follow need their memory.
                torch.cuda.empty_cache()
                return

    def _capture_one(self, size: StepSize) -> None:
        step = dummy_steps.dummy_step(self._rules, [1])
        self._executor.through_layers(step, self._inputs(step), size)

    def _capture_and_test(self, size: StepSize, report: Report) -> str | None:
        """Capture the graph of this size, and return what is wrong with it, if anything is."""
        try:
            self._capture_one(size)
            started = time.perf_counter()
            error = self._persistent_error(partial(self._replay_error, size))
            report.seconds += time.perf_counter() - started
        except (torch.OutOfMemoryError, GpuCrashError):
            raise
        except RuntimeError as failure:
            if not is_usable(self._executor.ops.device):
                outcome = "crashed the GPU"
            elif self._collectives.rank.count > 1:  # The other ranks have gone on, and wait for this one.
                outcome = "failed on one rank"
            else:
                return f"it did not run ({describe(failure)})"
            message = f"The graph for {size} {outcome} ({describe(failure)}). Start again with --enforce-eager."
            raise GpuCrashError(message) from failure
        if error > _MAX_PROBE_ERROR:
            return f"its result differs from an eager step's by {error:.0%}"
        return None

    def _holds_on_every_rank(self, condition: bool) -> bool:
        return self._collectives.maximum(0.0 if condition else 1.0) == 0

    def _persistent_error(self, measure: Callable[[], float]) -> float:
        """Return the worst rank's error in a comparison. A failure is repeated, so that only a lasting one counts."""
        for _ in range(_PROBE_ATTEMPTS):
            error = self._collectives.maximum(measure())
            if error <= _MAX_PROBE_ERROR:
                break
        return error

    def _replay_error(self, size: StepSize) -> float:
        """Replay a step unlike the one that was captured, launch its kernels one by one, and compare the two."""
        step = dummy_steps.probe(self._rules, size.sequences, size.decodes_only)
        replayed = self._run_probe(step, size, replay=True)
        eager = self._run_probe(step, size, replay=False)
        return _relative_error(replayed, eager)

    def _last_pages_error(self, on_first_pages: CheckedStep, on_last_pages: CheckedStep) -> float:
        """Run the same probe eagerly at both ends of the cache, and compare the two results."""
        expected = self._run_probe(on_first_pages, pad_to=None)
        if not self._holds_on_every_rank(math.isfinite(expected.norm())):
            return 0.0  # The made-up inputs have overflowed the dtype, which says nothing about pages.
        # An offset that wraps around to the first pages must not find the right values there.
        self._zero_pages_of(on_first_pages)
        return _relative_error(self._run_probe(on_last_pages, pad_to=None), expected)

    def _run_probe(self, step: CheckedStep, pad_to: StepSize | None, replay: bool = False) -> torch.Tensor:
        """Run a probe on zeroed pages, and return the last rows of its outputs as one vector."""
        self._zero_pages_of(step)
        outputs, _, _ = self._executor.through_layers(step, self._inputs(step), pad_to, replay)
        return torch.cat([tensor[-_COMPARED_ROWS:].flatten() for tensor in outputs.values()]).float()

    def _zero_pages_of(self, step: CheckedStep) -> None:
        for group, table in step.tables.items():
            pages = slice(int(table.pages[0]), int(table.pages[-1]) + 1)  # A probe's are consecutive.
            self._executor.forward.cache.zero_pages(group, pages)

    def _inputs(self, step: CheckedStep) -> Activations:
        """Make up a step's incoming activations. They are random, but the same at every call."""
        ops = self._executor.ops
        random = Randomness(ops.device)
        return {
            name: random.normal(len(step.token_ids), width, dtype=ops.activation_dtype)
            for name, width in self._rules.activations.items()
        }


def _relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the distance between two vectors as a share of the expected one's length. Two of zeros give 0."""
    distance = (actual - expected).norm()
    if float(distance) == 0:
        return 0.0
    return float((distance / expected.norm()).nan_to_num(nan=torch.inf))
