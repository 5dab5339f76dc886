"""vLLM commands with one word changed."""

import shlex

import pytest

from support.processes import Server


@pytest.mark.parametrize(
    ("command", "stage_count", "notice"),
    [
        (
            "--model MODEL --served-model-name R1 --dtype bfloat16 --quantization None --pipeline-parallel-size 3 "
            "--gpu-memory-utilization 0.95 --enable-auto-tool-choice --tool-call-parser deepseek_v31 "
            "--reasoning-parser deepseek_v3 --enforce-eager --chat-template FILE",
            3,
            "--enable-auto-tool-choice has no effect",
        ),
        (
            "MODEL -tp 2 --load-format fastsafetensors --enable-prefix-caching --reasoning-parser kimi_k3 "
            "--enable-auto-tool-choice --tool-call-parser kimi_k3",
            2,
            "do not cut a token's latency",
        ),
        (
            "MODEL --disable-log-requests --override-generation-config '{\"temperature\": 0.6}' "
            "--tool-call-parser llama4_pythonic --max-seq-len-to-capture 130000 --dtype auto",
            2,
            "--max-seq-len-to-capture has no effect",
        ),
    ],
    ids=["deepseek", "kimi", "llama4"],
)
def test_the_command_serves(model, tmp_path, command, stage_count, notice):
    (template := tmp_path / "chat.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    arguments = [{"MODEL": model, "FILE": template}.get(word, word) for word in shlex.split(command)]
    with Server("serve", *arguments, "--device", "cpu") as server:
        assert server.ready().complete([5], 2)["usage"]["completion_tokens"] == 2
        assert len(server.status()["stages"]) == stage_count
        assert notice in server.output


def test_a_backend_that_the_machine_lacks_is_named(model):
    flags = "--tensor-parallel-size 1 --distributed-executor-backend ray --attention-backend FLASH_ATTN --device cpu"
    with Server("serve", model, *flags.split(), "--trust-remote-code") as server:
        assert "flash_attn" in server.refusal().lower()
