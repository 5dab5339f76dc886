"""Whole quantized models on the GPU path against the CPU path. Unlike the formats' tests, this needs no packer."""

import pytest
import torch

from support import in_process, tiny
from support.reference import TOLERANCE, random_prompt


@pytest.mark.parametrize(("quantization", "mode"), [("int4", "eager"), ("fp8", "graphs")])
def test_quantized_while_loading(tmp_path, device, quantization, mode):
    tiny.build(tmp_path, family="gpt_oss", num_hidden_layers=1, num_local_experts=4, num_experts_per_tok=2)
    prompts, spec = [random_prompt(20)], {"quantization": quantization}
    options = dict(device=device, attention_backend="triton", enforce_eager=mode == "eager", sequences=1)
    ours, expected = (
        in_process.generate(tmp_path, [0, 1], prompts, 2, spec=spec, **each)[0]["choices"][0]["logprobs"]
        for each in (options, dict(attention_backend="torch"))
    )
    assert ours["tokens"] == expected["tokens"]
    torch.testing.assert_close(ours["token_logprobs"], expected["token_logprobs"], atol=TOLERANCE, rtol=0)
