"""Steps that are padded and replayed, against eager ones. Without a GPU, the capture is a simulation."""

import statistics

import pytest
import torch

from stagewise_kernels.cuda import expansion
from stagewise_kernels.cuda.triton_attention import TritonAttention
from stagewise_kernels.tuning.tuned_ops import TunedOps
from stagewise_router.requests.drafter import Guess
from stagewise_stage.execution import dummy_steps
from stagewise_stage.execution.graphs import StepGraphs
from stagewise_stage.execution.runner import Runner
from stagewise_stage.execution.transfers import CudaTransfers
from stagewise_stage.execution.warm_up import WarmUp
from stagewise_stage.step import metadata
from stagewise_stage.step.metadata import StepSize
from support import in_process, tiny
from support.reference import TOLERANCE, Reference, random_prompt, token_ids
from support.simulated_graphs import SimulatedCapturer

# Their decodes shrink through several batch sizes and cross a page boundary.
PROMPTS = [random_prompt(length) for length in (15, 1, 3, 14, 2, 9, 30)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("small"), num_hidden_layers=2)


@pytest.fixture
def capturing(device, monkeypatch):
    """Makes the interpreter warm up as a GPU does, and replay what it captured then."""
    if device == "cpu":
        SimulatedCapturer(monkeypatch)
        set_up = WarmUp.set_up

        def set_up_and_capture(self, wants_graphs):
            set_up(self, wants_graphs)
            self.capture_graphs()

        monkeypatch.setattr(WarmUp, "set_up", set_up_and_capture)
        monkeypatch.setattr(TunedOps, "graph_sizes", (4, 8))  # Fewer, since each takes two slow passes.
        monkeypatch.setattr(TunedOps, "prompt_graph_sizes", (48,))


@pytest.fixture
def replayed(monkeypatch):
    """Collects the metadata of each step that goes through a graph, once the last stage has warmed up."""
    seen, run, allocate = [], StepGraphs.run, Runner.allocate

    def allocate_and_forget(self, request):
        reply = allocate(self, request)
        seen.clear()
        return reply

    def spy(self, metadata, *rest):
        seen.append(metadata)
        return run(self, metadata, *rest)

    monkeypatch.setattr(Runner, "allocate", allocate_and_forget)
    monkeypatch.setattr(StepGraphs, "run", spy)
    return seen


def logprobs(completion):
    return completion["choices"][0]["logprobs"]["token_logprobs"]


def generate(folder, device, **options):
    return in_process.generate(
        folder, [0, 1, 2], PROMPTS, 3, device=device, attention_backend="triton", sequences=8, **options
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.15)])
def test_replay_matches_eager(small, device, capturing, replayed, dtype, tolerance):
    if device == "cpu" and dtype != "float32":
        pytest.skip("padding does not depend on the dtype, and the interpreter is slow")
    eager = generate(small, device, dtype=dtype, enforce_eager=True)
    assert not replayed
    for ours, theirs in zip(generate(small, device, dtype=dtype), eager, strict=True):
        assert token_ids(ours) == token_ids(theirs)
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=tolerance)
    padded_kinds = {each.size.decodes_only for each in replayed if 1 < len(each.step.token_ids) < each.size.tokens}
    assert padded_kinds == {True, False}


@pytest.mark.parametrize("backend", ["triton", "torch"], ids=["one graph", "cut at attention"])
def test_padding_keeps_nothing_of_an_earlier_step(small, device, capturing, monkeypatch, backend):
    """A router of experts would send each row that differs to experts of its own."""
    if backend == "torch":
        monkeypatch.setattr(TritonAttention, "candidates", lambda *_: [])
    runner = in_process.load(small, 1, 2, device=device, attention_backend="triton", kernel_check="off")
    executor = runner.executor
    for count in 4, 3:
        step = dummy_steps.dummy_step(executor.rules, [1] * count)
        inputs = {"hidden": torch.randn(count, tiny.CONFIG["hidden_size"], device=device)}
        executor.through_layers(step, inputs, StepSize(4, 4, decodes_only=True))
    buffers = {role: buffer for (role, *_), buffer in executor.graphs._fixed._buffers.items()}
    for role in ["input hidden", "result"] if backend == "torch" else ["input hidden"]:
        assert [bool(row.any()) for row in buffers[role][:4]] == [True, True, True, False]


class Guesses:
    """Drafts the same three tokens every time."""

    def guess(self, tokens, count):
        return [Guess(token, 0.9) for token in (5, 6, 7)][:count]


@pytest.mark.parametrize("backend", ["triton", "torch"], ids=["one graph", "cut at attention"])
def test_replayed_drafts_match_transformers(small, device, capturing, replayed, monkeypatch, backend):
    if backend == "torch":  # As if the Triton backend had been rejected.
        monkeypatch.setattr(TritonAttention, "candidates", lambda *_: [])
    prompts, reference = PROMPTS[1:3], Reference(small)
    options = dict(device=device, attention_backend="triton", kernel_check="off", sequences=2)
    completions = in_process.generate(small, [0, 2], prompts, 6, drafter=Guesses(), **options)
    for prompt, completion in zip(prompts, completions, strict=True):
        reference.check(prompt, completion)
    assert any(each.step.query_lens.tolist() == [4, 4] for each in replayed)


def test_stages_work_where_memory_cannot_be_pinned(small, device, monkeypatch, caplog):
    if device == "cpu":
        pytest.skip("only a GPU stage pins memory")
    empty = torch.empty

    def refusing(*args, pin_memory=False, **options):
        if pin_memory:
            raise RuntimeError("CUDA error: out of memory")
        return empty(*args, **options)

    monkeypatch.setattr(torch, "empty", refusing)
    reference = Reference(small)
    for prompt, completion in zip(PROMPTS, generate(small, device), strict=True):
        reference.check(prompt, completion)
    assert CudaTransfers.__module__ in {record.name for record in caplog.records}


def test_latents_are_expanded_between_two_graphs(tmp_path, device, capturing, monkeypatch):
    expanded, prepare = [], expansion._prepare_expanded
    monkeypatch.setattr(expansion, "_prepare_expanded", lambda *given: expanded.append(given) or prepare(*given))
    monkeypatch.setattr(metadata, "SHORT_STEP_TOKENS", 16)
    sizes = dict(kv_lora_rank=48, qk_nope_head_dim=16, v_head_dim=16, num_hidden_layers=1)
    tiny.build(tmp_path, family="deepseek_v3", **sizes)
    prompts, options = [random_prompt(3), random_prompt(70)], dict(attention_backend="triton", kernel_check="off")
    completions = in_process.generate(tmp_path, [0, 1], prompts, 1, device=device, sequences=2, **options)
    for prompt, completion in zip(prompts, completions, strict=True):
        Reference(tmp_path).check(prompt, completion)
    first_chunk, second_chunk = (prompt for prompt, _ in expanded[-2:])  # A warm-up may come before.
    assert second_chunk.host_context_lens == first_chunk.host_query_lens + second_chunk.host_query_lens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers"), [("deepseek_v3", 2), ("gpt_oss", 2), ("llama4", 4), ("kimi_k3", 4), ("qwen3_next", 4)]
)
def test_hybrid_families_on_the_gpu_path_match_the_cpu_path(tmp_path, device, capturing, family, layers):
    """The CPU path is itself held to each family's reference, one of which a GPU host may not have."""
    tiny.build(tmp_path, family=family, num_hidden_layers=layers)
    prompts, cuts = [random_prompt(length) for length in (36, 1, 3)], [0, layers // 2, layers]
    expected = in_process.generate(tmp_path, cuts, prompts, 2)
    actual = in_process.generate(tmp_path, cuts, prompts, 2, device=device, attention_backend="triton", sequences=4)
    for ours, theirs in zip(actual, expected, strict=True):
        assert token_ids(ours) == token_ids(theirs)
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=TOLERANCE)
    if device == "cpu":
        return
    for dtype, bound in ("float16", 0.03), ("bfloat16", 0.24):  # bfloat16 has three bits fewer.
        narrow = in_process.generate(tmp_path, cuts, prompts, 2, device=device, dtype=dtype, sequences=4)
        errors = (abs(logprobs(a)[0] - logprobs(b)[0]) for a, b in zip(narrow, expected, strict=True))
        assert statistics.median(errors) < bound
