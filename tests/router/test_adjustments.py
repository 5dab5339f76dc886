"""Penalties and biases, from the router's builder through the stage's check, against transformers' processors."""

import random

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor

from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.requests.adjustments import AdjustmentBuilder
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_stage.execution import logits
from stagewise_stage.step.checked_sampling import check_adjustments


def adjust(scores, adjustment):
    checked = check_adjustments(pb.Sampling(adjustments=[adjustment]), 1, scores.shape[1])
    return logits._adjusted(scores, checked, torch.ones(1), lambda array: torch.tensor(array))


@pytest.mark.parametrize("repeated_bits", [False, True])
@pytest.mark.parametrize("prompt_length", [2, 200])
def test_every_adjustment_at_every_token(prompt_length, repeated_bits):
    generator, vocab = random.Random(prompt_length), 301
    tokens, stops, biases = generator.choices(range(150), k=prompt_length), frozenset([4, 9]), {9: 2.5, 20: -1.0}
    penalties = dict(repetition_penalty=1.3, presence_penalty=0.5, frequency_penalty=0.25)
    sampling = SamplingParams(99, stop_token_ids=stops, min_tokens=5, logit_bias=biases, **penalties)
    builder, used_bits = AdjustmentBuilder(sampling, prompt_length), False
    for generated in range(60):
        scores = torch.randn(1, vocab, generator=torch.Generator().manual_seed(generated))
        expected = RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([tokens]), scores.clone())
        counts = torch.bincount(torch.tensor(tokens[prompt_length:], dtype=torch.long), minlength=vocab)
        expected -= 0.5 * counts.clamp(max=1) + 0.25 * counts
        expected[0, list(biases)] += torch.tensor(list(biases.values()))
        if generated < 5:
            expected[0, list(stops)] = -1e20
        builder.build(tokens, [5, 9, 5], repeated_bits)  # Wrong guesses leave no trace.
        (adjustment,) = builder.build(tokens, [], repeated_bits)
        fresh = AdjustmentBuilder(sampling, prompt_length)
        as_guesses = fresh.build(tokens[:prompt_length], tokens[prompt_length:], repeated_bits)[-1]
        torch.testing.assert_close(adjust(scores, as_guesses), expected)
        torch.testing.assert_close(adjust(scores, adjustment), expected)
        used_bits |= bool(adjustment.repeated_bits)
        tokens.append(generator.choice([9, 20, vocab - 1, generator.randrange(vocab)]))
    assert used_bits == repeated_bits


def test_a_repetition_penalty_on_a_long_prompt_adds_only_a_bit_for_each_token_of_the_vocabulary():
    prompt = random.Random(0).choices(range(49_152), k=120_000)
    builder = AdjustmentBuilder(SamplingParams(9, repetition_penalty=1.1), len(prompt))
    assert builder.build(prompt, [], repeated_bits=False)[0].ByteSize() > 170_000
    assert builder.build(prompt, [], repeated_bits=True)[0].ByteSize() < 6200


@pytest.mark.parametrize(
    "fields",
    [{"repeated_bits": b"\0\x04"}, {"repeated_bits": bytes(3)}, {"repeated_bits": b"1", "repeated_ids": bytes(4)}],
)
def test_bits_outside_the_vocabulary_are_refused(fields):
    with pytest.raises(StagewiseError, match="repeated_bits"):
        adjust(torch.zeros(1, 10), pb.Adjustment(repetition_penalty=2, **fields))
