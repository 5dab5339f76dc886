"""The padded, fixed-buffer decode path against the eager one. On a GPU that is graph replay."""

import statistics

import pytest
import torch

from stagewise_stage.graphs import DecodeGraphs
from stagewise_stage.transfers import CudaTransfers
from support import in_process, tiny
from support.reference import TOLERANCE, Reference, random_prompt, token_ids

# Their decodes shrink through several batch sizes and cross a page boundary.
PROMPTS = [random_prompt(length) for length in (15, 1, 3, 14, 2, 9, 30)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("small"), num_hidden_layers=2)


def logprobs(completion):
    return completion["choices"][0]["logprobs"]["token_logprobs"]


def generate(folder, device, **options):
    return in_process.generate(
        folder, [0, 1, 2], PROMPTS, 3, device=device, attention_backend="triton", sequences=8, **options
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.15)])
def test_replay_matches_eager(small, device, monkeypatch, dtype, tolerance):
    if device == "cpu" and dtype != "float32":
        pytest.skip("padding does not depend on the dtype, and the interpreter is slow")
    replayed, run = [], DecodeGraphs.run

    def spy(self, metadata, inputs, rows):
        replayed.append((rows, len(metadata.query_lens)))
        return run(self, metadata, inputs, rows)

    monkeypatch.setattr(DecodeGraphs, "run", spy)
    eager = generate(small, device, dtype=dtype, enforce_eager=True)
    assert not replayed
    for ours, theirs in zip(generate(small, device, dtype=dtype), eager, strict=True):
        assert token_ids(ours) == token_ids(theirs)
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=tolerance)
    assert any(rows < size for rows, size in replayed), "no step was padded"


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


@pytest.mark.parametrize(
    ("family", "layers"), [("deepseek_v3", 2), ("gpt_oss", 2), ("llama4", 4), ("kimi_k3", 4), ("qwen3_next", 4)]
)
def test_hybrid_families_on_the_gpu_path_match_the_cpu_path(tmp_path, device, family, layers):
    """The CPU path is itself held to each family's reference, one of which a GPU host may not have."""
    tiny.build(tmp_path, family=family, num_hidden_layers=layers)
    prompts, cuts = [random_prompt(length) for length in (36, 1, 3)], [0, layers // 2, layers]
    expected = in_process.generate(tmp_path, cuts, prompts, 2)
    actual = in_process.generate(tmp_path, cuts, prompts, 2, device=device, attention_backend="triton", sequences=4)
    for ours, theirs in zip(actual, expected, strict=True):
        assert token_ids(ours) == token_ids(theirs)
        assert logprobs(ours) == pytest.approx(logprobs(theirs), abs=TOLERANCE)
    for dtype, bound in [] if device == "cpu" else [("float16", 0.03), ("bfloat16", 0.24)]:  # Three bits fewer.
        narrow = in_process.generate(tmp_path, cuts, prompts, 2, device=device, dtype=dtype, sequences=4)
        errors = (abs(logprobs(a)[0] - logprobs(b)[0]) for a, b in zip(narrow, expected, strict=True))
        assert statistics.median(errors) < bound
