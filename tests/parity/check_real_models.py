"""Serves the real weights of families other than Llama. They take 9 GB to download, so CI does not run this."""

from contextlib import ExitStack, contextmanager

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.processes import Stage, router
from support.reference import TOLERANCE, Reference
from support.smolvlm import check_smolvlm

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
PASSAGE = (
    "A lighthouse keeper kept a diary for forty years. Each evening she wrote down the wind, the state of the sea and "
    "the names of the ships that had passed. When historians read it a century later, they found that"
)
QUESTIONS = {"What is the capital of France?": "Paris", "Which planet is closest to the sun?": "Mercury"}


class ThriftyReference(Reference):
    """Computes in float32, but keeps the weights in their stored 16 bits and widens one module's at a time."""

    def __init__(self, model):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype="auto").eval()
        for module in self.model.modules():
            module.register_forward_pre_hook(self._widen)
            module.register_forward_hook(self._restore)
        self._stored = {weight: weight.data for weight in self.model.parameters()}

    def _widen(self, module, _):
        for weight in module.parameters(recurse=False):
            weight.data = weight.data.to(torch.float32)

    def _restore(self, module, *_):
        for weight in module.parameters(recurse=False):
            weight.data = self._stored[weight]


@contextmanager
def three_stages(model, device, *flags, **options):
    """Serve a model from stages that end with the block, so that their memory is free for the reference."""
    with ExitStack() as running:
        stages = [running.enter_context(Stage(device=device)) for _ in range(3)]
        yield running.enter_context(router(model, stages, "--kv-cache-tokens", 512, *flags, **options)).ready()


@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM3-3B", GRANITE])
def test_real_weights_match_transformers(model, device):
    prompt = AutoTokenizer.from_pretrained(model).encode(PASSAGE)
    with three_stages(model, device, "--max-num-batched-tokens", 32) as server:
        completion = server.complete(prompt, 16)
    error = ThriftyReference(model).errors(prompt, completion).max()
    print(f"{model}: the largest error is {error:.1e}, in {completion['choices'][0]['text']!r}")
    assert error < TOLERANCE


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_granite_answers_when_quantized(quantization, device):
    with three_stages(GRANITE, device, "--quantization", quantization, dtype="auto") as server:
        for question, answer in QUESTIONS.items():
            body = {"messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 100}
            (choice,) = server.http.post("/v1/chat/completions", json=body).json()["choices"]
            print(f"{quantization}: {question} {choice['message']['content']!r}")
            assert answer in choice["message"]["content"]
            assert choice["finish_reason"] == "stop"


def test_smolvlm_with_its_own_settings():
    check_smolvlm()
