"""What a stage does before it serves, and the buffers of its graphs."""

import contextlib
import gc
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch

from stagewise_kernels.attention_backend import TorchAttention
from stagewise_kernels.layout import StepKind
from stagewise_kernels.tuning.tuner import Report
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.execution import capture, dummy_steps, graphs, warm_up
from stagewise_stage.execution.runner import Runner
from stagewise_stage.step.checked_step import StepRules
from stagewise_stage.step.metadata import StepSize
from support import in_process, tiny


def test_padding_is_zeroed_once_in_a_step_and_only_if_there_is_any(monkeypatch):
    zeroed = []
    monkeypatch.setattr(torch.Tensor, "zero_", lambda rows: zeroed.append(len(rows.fill_(0))))
    fixed = graphs._FixedRows(8)
    fixed.copy_of(torch.ones(8, 1), "result")
    fixed.begin_step(padded_rows=4)
    fixed.padded_copy_of(torch.ones(4, 1), "result")
    assert zeroed == []
    fixed.begin_step(padded_rows=6)
    for value in 2.0, 3.0:  # Two layers share the buffer.
        buffer = fixed.padded_copy_of(torch.full((2, 1), value), "result")
    assert zeroed == [4]
    assert buffer.flatten().tolist() == [3, 3, 0, 0, 0, 0, 1, 1]


@pytest.fixture
def checking(monkeypatch):
    """Makes a CPU stage test its graphs and its last pages, as a GPU stage does when the kernel check is on."""
    prepare = Runner.prepare

    def with_a_report(self, request):
        self._report = Report()
        return prepare(self, request)

    monkeypatch.setattr(Runner, "prepare", with_a_report)


def test_graphs_that_fail_their_test_are_freed_at_once(model, checking, monkeypatch):
    made = []

    def failing(self, size):
        made.append(weakref.ref(self._executor.graphs))
        return 1.0

    monkeypatch.setattr(warm_up.WarmUp, "_replay_error", failing)
    monkeypatch.setattr(graphs, "capturer_for", lambda _: lambda forward: lambda: forward(capture.run_now))
    gc.disable()
    try:
        runner = in_process.load(model, 0, 1)
        assert not runner.loaded.graphs
        assert {each() for each in made} == {None}
    finally:
        gc.enable()


def test_an_invalidated_capture_is_an_error_and_not_a_reason_for_eager_steps(model, checking, monkeypatch):
    cuda = mock.MagicMock()
    cuda.stream.return_value = contextlib.nullcontext()
    cuda.CUDAGraph().capture_end.side_effect = RuntimeError("operation failed due to a previous error during capture")
    monkeypatch.setattr(capture, "torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(graphs, "capturer_for", lambda ops: capture._CudaCapturer(ops.device).capture)
    with pytest.raises(StagewiseError, match=r"previous error during capture.*start again with --enforce-eager"):
        in_process.load(model, 0, 1)


def rules_for(tokens, sequences, pools=(40, 3)):
    return StepRules(
        limits=pb.StepLimits(tokens=tokens, sequences=sequences, context=512),
        vocab_size=100,
        page_size=16,
        groups=[pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL), pb.CacheGroup(kind=pb.CacheGroup.KIND_RECURRENT)],
        pools=pools,
        own_groups=[0, 1],
        dtype="float32",
        activations={},
        outputs={},
        has_logits=True,
    )


@pytest.mark.parametrize(("tokens", "sequences", "prompts"), [(1, 1, 0), (8, 8, 4), (15, 8, 7), (16, 8, 8), (99, 8, 8)])
def test_the_largest_steps_include_as_many_prompts_as_a_step_can_have(tokens, sequences, prompts):
    steps = dummy_steps.largest_steps(rules_for(tokens, sequences))
    assert max((step.query_lens > 1).sum() for step in steps) == prompts


@pytest.mark.parametrize(("pools", "kinds"), [((40, 3), list(StepKind)), ((16, 3), [StepKind.DECODES, StepKind.SHORT])])
def test_each_kind_of_step_that_fits_is_probed_on_the_last_pages(pools, kinds):
    probes = list(dummy_steps.probes_of_each_kind(rules_for(300, 4, pools), on_last_pages=True))
    assert [StepSize.of(step).kind for step in probes] == kinds
    for step in probes:
        assert [table.pages[-1] + 1 for table in step.tables.values()] == list(pools)


@pytest.mark.parametrize("family", ["llama", "gpt_oss", "kimi_k3"])
def test_right_backends_pass_on_the_last_pages(tmp_path, checking, monkeypatch, family):
    monkeypatch.setattr(in_process, "STEP_TOKENS", 300)
    assert in_process.load(tiny.build(tmp_path, family=family), 1, 4, enforce_eager=True).pools


@pytest.mark.parametrize("fewest_rows", [1, 257], ids=["in every step", "in long steps"])
def test_a_backend_whose_offsets_wrap_around_stops_the_stage(model, checking, monkeypatch, fewest_rows):
    prepare = TorchAttention.prepare

    def wrapping(self, layout):
        if len(layout.slots) >= fewest_rows:  # The last two pages become the first two, which the first probe wrote.
            layout = replace(layout, pages=layout.pages % (in_process.PAGES - 2))
        return prepare(self, layout)

    monkeypatch.setattr(TorchAttention, "prepare", wrapping)
    monkeypatch.setattr(in_process, "STEP_TOKENS", 300)
    with pytest.raises(StagewiseError, match=r"\(torch\).*Lower --kv-cache-tokens, or use --attention-backend triton"):
        in_process.load(model, 0, 2, attention_backend="torch")


def test_a_difference_that_does_not_repeat_stops_nothing(model, checking, monkeypatch):
    errors, relative_error = [1.0, 1.0], warm_up._relative_error
    monkeypatch.setattr(warm_up, "_relative_error", lambda *pair: errors.pop() if errors else relative_error(*pair))
    assert in_process.load(model, 0, 2, enforce_eager=True).pools
    assert errors == []


def test_two_results_of_zero_agree_and_one_of_nan_does_not():
    zeros, ones = torch.zeros(3), torch.ones(3)
    assert warm_up._relative_error(zeros, zeros) == 0
    assert warm_up._relative_error(ones, zeros) > 1
    assert warm_up._relative_error(ones * torch.nan, ones) > 1
