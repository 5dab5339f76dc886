"""A recorded pass on CPU must do what the pass itself would."""

import weakref

import pytest
import torch

from stagewise_kernels.cpu.cpu_ops import CpuOps
from stagewise_kernels.cpu.tape import Tape
from stagewise_router.requests.drafter import Guess
from stagewise_stage.parallel import distributed
from stagewise_stage.parallel.partition import TensorRank
from support import in_process, tiny
from support.families import DISTINCT
from support.reference import random_prompt


def test_a_replay_follows_new_values_without_running_python():
    ops = CpuOps(torch.float32, 2)
    x = torch.randn(2, 8)
    weight = torch.randn(8, 8)
    matrix = ops.matrix(8, 8, torch.float32)
    matrix.fill(0, weight)
    runs = []

    def run():
        runs.append(1)
        hidden = matrix(x * 2).relu_()
        hidden[:, :4] += x[:, 4:]
        return matrix(hidden).t()

    replay = ops.record(run)
    replay()  # The first call records.
    for _ in range(3):
        expected = (2 * x.normal_() @ weight.T).relu() + torch.cat([x[:, 4:], torch.zeros(2, 4)], 1)
        torch.testing.assert_close(replay(), weight @ expected.T)
    assert len(runs) == 1


def test_a_replay_repeats_calls_that_return_several_tensors():
    x = torch.randn(3, 8)

    def run():
        left, right = (x + 1).split(4, 1)
        return left.topk(2).values * right.sort().indices[:, :2]

    replay = CpuOps(torch.float32, 1).record(run)
    for _ in range(3):
        x.normal_()
        assert torch.equal(replay(), run())
    assert replay.is_replayed


def test_a_tape_uses_memory_again_but_not_while_a_view_needs_it():
    ops, x, addresses = CpuOps(torch.float32, 1), torch.randn(2, 8), set()
    weight = torch.rand(8)

    def run():
        hidden, kept = x, (x * 3)[1]
        for _ in range(50):
            hidden = ops.add_rms_norm(hidden, None, weight, 1e-6)[0].sin()
            addresses.add(hidden.data_ptr())
        return hidden + kept

    replay = ops.record(run)
    replay()
    assert len(addresses) <= 3
    x.normal_()
    assert torch.equal(replay(), run())


@pytest.mark.parametrize(
    "looks",
    [lambda x: x * x[0].item(), lambda x: x if x[0] > 0 else -x, lambda x: x[x > 0], lambda x: x.relu().nonzero()],
)
def test_a_pass_that_looks_at_values_is_not_replayed(looks):
    x = torch.tensor([1.0, -2, 3])
    replay = CpuOps(torch.float32, 1).record(lambda: looks(x))
    replay()  # The first call records.
    x.neg_()
    assert torch.equal(replay(), looks(x))


def test_a_pass_that_is_not_replayed_keeps_none_of_its_tensors():
    ops, made = CpuOps(torch.float32, 1), []

    def run():
        x = torch.ones(2, 8) * torch.ones(1).item()
        made.append(weakref.ref(x))
        ops.add_rms_norm(x, None, torch.ones(8), 1e-6)

    tape = ops.record(run)
    tape()
    assert made[0]() is None


def test_a_tape_uses_the_memory_of_summed_tensors_again(monkeypatch):
    monkeypatch.setattr(distributed.dist, "all_reduce", lambda part: part.mul_(2))
    collectives, x, addresses = distributed._Gloo(TensorRank(0, 2), torch.device("cpu")), torch.ones(2, 8), set()

    def run():
        hidden = x
        for _ in range(20):
            hidden = collectives.sum_(hidden + 1)
            addresses.add(hidden.data_ptr())
        return hidden

    replay = CpuOps(torch.float32, 1).record(run)
    replay()
    assert len(addresses) == 2
    x.zero_()
    assert torch.equal(replay(), run())


class SomeGuesses:
    """Drafts up to two tokens, or none, so that steps of one size are made up in several ways."""

    def guess(self, tokens, count):
        return [Guess(5, 0.9)] * min(count, len(tokens) % 3)


@pytest.mark.parametrize("family", DISTINCT)
def test_every_family_is_replayed_bit_for_bit(tmp_path, monkeypatch, family):
    tapes, record = [], Tape._record
    monkeypatch.setattr(Tape, "_record", lambda tape: tapes.append(tape) or record(tape))
    head_size = {"hidden_size": 96} if family in ("granitemoe", "smollm3") else {}  # C needs multiples of 8.
    model = tiny.build(tmp_path, family=family, stored=torch.bfloat16, **head_size)
    cuts, prompts = [0, in_process.allowed_cuts(model)[-1]], [random_prompt(length) for length in (15, 1, 40)]
    eager, replayed = (
        in_process.generate(model, cuts, prompts, 20, SomeGuesses(), dtype="bfloat16", enforce_eager=x)
        for x in (True, False)
    )
    assert eager == replayed
    assert tapes
    assert all(tape.is_replayed for tape in tapes)


def test_replayed_decodes_equal_eager_ones_bit_for_bit(model):
    prompts = [random_prompt(length) for length in (15, 1, 30, 7, 2, 9)]
    eager, replayed = (
        in_process.generate(model, [0, 2, 6], prompts, 20, sequences=6, enforce_eager=x) for x in (True, False)
    )
    assert eager == replayed
