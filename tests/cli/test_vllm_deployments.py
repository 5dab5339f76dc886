"""The command lines of five deployments that failed on vLLM work with `stagewise serve`.

Apart from their paths, DeepSeek's and Kimi's are those of vllm-project/vllm#30017 and #53584. The AWQ and Llama 4 lines
are put together from the flags known for those deployments. No line is known for gpt-oss, so it has typical flags.
"""

import shlex

import pytest

from stagewise_router.settings import RouterSettings
from support import quantized, tiny
from support.processes import Server
from support.reference import random_prompt, reference_for

LINES = {
    "awq": "MODEL --tensor-parallel-size 1 --pipeline-parallel-size 4 --distributed-executor-backend ray "
    "--quantization awq_marlin --attention-backend FLASH_ATTN --max-model-len 8192 --trust-remote-code",
    "deepseek": "--model MODEL --served-model-name DeepSeek-R1 --dtype bfloat16 --trust-remote-code "
    "--quantization None --tensor-parallel-size 8 --pipeline-parallel-size 3 --port 8000 --gpu-memory-utilization 0.95 "
    "--enable-auto-tool-choice --tool-call-parser deepseek_v31 --reasoning-parser deepseek_v3 --enforce-eager True "
    "--chat-template chat.jinja --distributed-executor-backend ray",
    "kimi": "MODEL --trust-remote-code -tp 8 --load-format fastsafetensors --enable-prefix-caching "
    "--reasoning-parser kimi_k3 --enable-auto-tool-choice --tool-call-parser kimi_k3 --host 0.0.0.0 --port 30000",
    "llama4": "MODEL --disable-log-requests --override-generation-config='{\"attn_temperature_tuning\": true}' "
    "--enable-auto-tool-choice --tool-parser-plugin plugin.py --tool-call-parser llama4_pythonic "
    "--limit-mm-per-prompt '{\"images\": 10}' --max-seq-len-to-capture 130000 --dtype auto --enable-prefix-caching "
    "--disable-hybrid-kv-cache-manager",
    "gpt-oss": "MODEL --quantization bitsandbytes --load-format bitsandbytes --tensor-parallel-size 2",
}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
# For each line: its stages and their ranks, the settings that differ from the defaults, and what gets a notice.
MEANINGS = {
    "awq": (
        (4, 1),
        dict(attention_backend="flash_attn", max_model_len=8192),
        ["--distributed-executor-backend", "--quantization awq_marlin", "--trust-remote-code"],
    ),
    "deepseek": (
        (3, 8),
        dict(
            served_model_names=("DeepSeek-R1",),
            dtype="bfloat16",
            gpu_memory_utilization=0.95,
            tool_call_parser="deepseek_v31",
            reasoning_parser="deepseek_v3",
            enforce_eager=True,
            chat_template=TEMPLATE,
        ),
        ["--trust-remote-code", "--quantization None", "--enable-auto-tool-choice", "--distributed-executor-backend"],
    ),
    "kimi": (
        (1, 8),
        dict(reasoning_parser="kimi_k3", tool_call_parser="kimi_k3", host="0.0.0.0", port=30000),
        ["--trust-remote-code", "--load-format fastsafetensors", "--enable-auto-tool-choice"],
    ),
    "llama4": (
        (None, 1),
        dict(tool_call_parser="llama4_pythonic", image_limit=10),
        [
            "attn_temperature_tuning in --override-generation-config",
            "--tool-parser-plugin",
            "--max-seq-len-to-capture",
            "--disable-hybrid-kv-cache-manager",
        ],
    ),
    "gpt-oss": ((1, 2), dict(quantization="int4"), ["--load-format bitsandbytes"]),
}
# What a test's machine cannot have: a GPU's backend, dozens of ranks, and an address beyond loopback.
# The model is replaced too, and so is the port, by a later --port 0.
STAND_INS = {
    "--attention-backend FLASH_ATTN": "--attention-backend CPU_ATTN",
    "--tensor-parallel-size 8": "--tensor-parallel-size 1",
    "-tp 8": "-tp 2",
    "--host 0.0.0.0": "--host 127.0.0.1",
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with the files that the lines name. The plugin leaves a file behind if it is ever run."""
    (tmp_path / "chat.jinja").write_text(TEMPLATE)
    (tmp_path / "plugin.py").write_text(f"open({str(tmp_path / 'plugin ran')!r}, 'w')")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", LINES)
def test_the_whole_line_is_understood(stagewise, folder, name):
    shape, settings, ignored = MEANINGS[name]
    outcome = stagewise(f"serve {LINES[name]}")
    assert (outcome.error, outcome.settings) == (None, RouterSettings("MODEL", **settings))
    assert (outcome.stages, outcome.ranks) == shape
    assert [flag for flag in ignored if f"{flag} has no effect" not in outcome.logged] == []
    assert not (folder / "plugin ran").exists()


def build(name, root):
    """Return a tiny checkpoint of the deployment's family and format, and a plain one that has the same numbers."""
    sizes = dict(hidden_size=192, intermediate_size=64, num_hidden_layers=4)
    if name == "awq":
        with quantized.AutoRound() as packer:
            sizes |= dict(intermediate_size=192, max_position_embeddings=16384)
            return quantized.build(root, packer.awq(), **sizes)
    if name == "llama4":
        return quantized.build(root, quantized.w4a16(), "llama4", layout="apart", intermediate_size_mlp=320, **sizes)
    if name == "gpt-oss":
        modules = r"_proj$|_projs\.|linear$"
        return quantized.build(root, quantized.nf4(), "gpt_oss", modules, "unsloth", **sizes)
    plain = tiny.build(root / "model", family={"deepseek": "deepseek_v3", "kimi": "kimi_k3"}[name])
    return plain, plain


@pytest.mark.slow
@pytest.mark.parametrize("name", LINES)
def test_the_line_serves(folder, name):
    line = LINES[name]
    for original, stand_in in STAND_INS.items():
        line = line.replace(original, stand_in)
    checkpoint, twin = build(name, folder)
    arguments = [checkpoint if word == "MODEL" else word for word in shlex.split(line)]
    with Server("serve", *arguments, "--device", "cpu") as server:
        completion = server.ready().complete(prompt := random_prompt(40))
        assert completion["usage"]["completion_tokens"] == 8
        if name != "deepseek":  # Its line asks for bfloat16, whose logprobs differ by more than the check allows.
            reference_for(twin).check(prompt, completion)
        ranks = [len(stage["ranks"]) for stage in server.status()["stages"]]
        assert ranks == {"awq": [1] * 4, "deepseek": [1] * 3, "llama4": [1] * 2}.get(name, [2])
    assert not (folder / "plugin ran").exists()


def test_a_backend_that_the_machine_lacks_is_named(model, stages):
    arguments = [model if word == "MODEL" else word for word in shlex.split(LINES["awq"].replace("8192", "1024"))]
    with Server("router", *arguments, "--stage", stages[0].address) as server:
        assert "flash_attn" in server.refusal().lower()
