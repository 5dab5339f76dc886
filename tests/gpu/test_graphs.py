"""The padded, fixed-buffer decode path against the eager one. On a GPU that is graph replay."""

import pytest
import torch

from stagewise_stage.graphs import DecodeGraphs
from stagewise_stage.transfers import CudaTransfers
from support import in_process, tiny
from support.reference import Reference, random_prompt, token_ids

# Their decodes shrink through several batch sizes and cross a page boundary.
PROMPTS = [random_prompt(length) for length in (15, 1, 3, 14, 2, 9, 30)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return tiny.build(tmp_path_factory.mktemp("small"), num_hidden_layers=2)


def generate(folder, device, **options):
    return in_process.generate(folder, [0, 1, 2], PROMPTS, 3, device=device, attention_backend="triton", **options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.15)])
def test_replay_matches_eager(small, device, monkeypatch, dtype, tolerance):
    replayed, run = [], DecodeGraphs.run

    def spy(self, metadata, inputs, rows):
        replayed.append((rows, len(metadata.query_lens)))
        return run(self, metadata, inputs, rows)

    monkeypatch.setattr(DecodeGraphs, "run", spy)
    eager = generate(small, device, dtype=dtype, enforce_eager=True)
    assert not replayed
    for ours, theirs in zip(generate(small, device, dtype=dtype), eager, strict=True):
        assert token_ids(ours) == token_ids(theirs)
        logprobs = [each["choices"][0]["logprobs"]["token_logprobs"] for each in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=tolerance)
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
