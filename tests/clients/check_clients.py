"""Other projects' clients against a real model. They are heavy to install, so `make clients` runs them outside CI."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import lm_eval
import pytest
from langchain_openai import ChatOpenAI
from lm_eval.tasks import TaskManager

from support.processes import Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{# <tool_call></think> #}{{ tools | length if tools }}{{ enable_thinking }}"
    "{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.get('tool_calls', 0) | tojson }}{% endfor %}"
)
CAPITALS = {"France": "Paris", "Japan": "Tokyo", "Peru": "Lima", "Bhutan": "Thimphu"}


@pytest.fixture(scope="module")
def server():
    with Server("serve", MODEL, "--device", "cpu", "--dtype", "float32") as server:
        yield server.ready()


def test_the_evaluation_harness_scores_as_it_does_with_transformers(server, tmp_path):
    rows = [{"country": country, "city": city, "index": i} for i, (country, city) in enumerate(CAPITALS.items())]
    (data := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}, "test_split": "test"}
    common["doc_to_text"] = "The capital of {{country}} is"
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": [*CAPITALS.values()], "doc_to_target": "index"},
        "write": {"doc_to_target": "city", "generation_kwargs": {"until": ["."], "max_gen_toks": 8, "temperature": 0}},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps(common | task | {"task": name}))

    def answers(backend, arguments):
        manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        samples = lm_eval.simple_evaluate(backend, arguments, list(tasks), device="cpu", task_manager=manager)[
            "samples"
        ]
        scores = [score for each in samples["choose"] for score, _ in each["filtered_resps"]]
        return scores, [each["filtered_resps"] for each in samples["write"]]

    ours = answers("local-completions", f"model={MODEL},base_url={server.url}/v1/completions")
    theirs = answers("hf", f"pretrained={MODEL},dtype=float32")
    assert len(ours[0]) == len(CAPITALS) ** 2
    assert ours == (pytest.approx(theirs[0], abs=1e-3), theirs[1])


def test_langchain(server):
    client = ChatOpenAI(base_url=f"{server.url}/v1", api_key="none", model=MODEL, temperature=0, max_tokens=12)
    question = "What is the capital of France?"
    whole = client.invoke(question).content
    assert "Paris" in whole
    assert "".join(chunk.content for chunk in client.stream(question)) == whole


def test_schemathesis_reaches_generation_and_finds_no_server_error(model, tmp_path):
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    with Server("serve", model, "--device", "cpu", "--stages", 1, "--chat-template", template) as server:
        flags = ["--max-examples", "60", "--seed", "0", "--phases", "fuzzing"]
        flags += ["--checks", "not_a_server_error,generation_does_not_fail", "--suppress-health-check", "all"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", f"{server.ready().url}/openapi.json", *flags]
        env = os.environ | {"SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzzing_hooks.py"))}
        assert subprocess.run(command, cwd=tmp_path, env=env, check=False).returncode == 0
    outcomes = Counter((tmp_path / "outcomes").read_text().splitlines())
    print(outcomes)
    assert min(outcomes[f"/v1/{route} 200"] for route in ("completions", "chat/completions")) >= 30
