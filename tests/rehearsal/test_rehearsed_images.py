"""Vision towers at their real widths on a null GPU, beside the steps of a real server."""

import json
import os
from pathlib import Path

import null_device
import pytest
from real_widths import CONFIGS, TOWERS
from test_rehearsed_serving import stage_records, wait_until_healthy
from tokenizers import Tokenizer

from gpu_models import write_model
from stagewise_router.media.image_markup import MARKUPS
from support import drawings
from support.processes import Server, wait_for

LIMITS = "--max-num-batched-tokens", 16, "--max-num-seqs", 4, "--max-model-len", 4096
SPECIAL_TOKENS = "<|media_begin|>", "<|media_content|>", "<|media_end|>"


@pytest.mark.parametrize(("model", "ranks"), [(model, 2 if model.startswith("Qwen") else 1) for model in TOWERS])
def test_an_image_breaks_no_rule_and_compiles_nothing(tmp_path, model, ranks):
    vision, processor = TOWERS[model]
    config = CONFIGS[model] | {"vision_config": vision}
    write_model(tmp_path, {"vocab_size": 1000})
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    tokenizer.add_special_tokens([MARKUPS[config["model_type"]].pad, *SPECIAL_TOKENS])
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    flags = "--load-format", "dummy", "--kernel-check", "off", "--chat-template", template, "-tp", ranks, *LIMITS
    variables = null_device.settings(tmp_path, gpus=ranks)
    if config["model_type"] == "qwen3_5":
        variables["PYTHONPATH"] = f"{Path(__file__).parent / 'blind_qwen'}:{os.environ['PYTHONPATH']}"
    with Server("serve", tmp_path, *flags, env=variables) as server:
        wait_until_healthy(server)
        assert server.status()["images_per_prompt"], server.output
        records = stage_records(tmp_path, server)
        ready = {gpu: (record.counts(), record.log("loaded")) for gpu, record in records.items()}
        messages = drawings.for_chat_completions([drawings.user(drawings.noise(700, 400), "w5")])
        body = {"messages": messages, "max_tokens": 24, "ignore_eos": True}
        reply = server.http.post("/v1/chat/completions", json=body)
        assert reply.status_code == 200, reply.text
        assert reply.json()["usage"]["prompt_tokens"] > 200

        for gpu, record in records.items():
            counts, loaded = ready[gpu]
            assert (record.log("violation"), record.log("loaded")[len(loaded) :]) == ([], [])
            assert record.counts().gpus == [gpu], record.log("context")
            serving = record.counts().since(counts)
            assert serving.captured_launches == 0
            assert serving.replays > 0  # The decodes after the image come from graphs.
        wait_for(lambda: records[0].log("collective") == records[ranks - 1].log("collective"))
