"""Agent frameworks and coding agents each finish a tool loop with their default settings, against a scripted model.

The model gives its final answer only once the tool's result has reached its prompt. `make clients` runs this.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import scripted
from support.processes import Server
from support.programs import ROOT
from support.scripted import call

NPM = ROOT / "build/clients"
PROGRAMS = Path(__file__).with_name("agent_programs")
KEY = "test-key"
SECRET, ANSWER = "19 degrees", "It is warm today."
SCRIPTS = {
    SECRET: ANSWER,
    "weather in Oslo?": call("weather", city="Oslo"),
    "Codex, read": call("exec_command", cmd="cat note.txt"),
    "Claude, read": call("Bash", command="cat note.txt"),
}
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DISABLE_TELEMETRY": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
}
CODEX_CONFIG = """
model = "m"
model_provider = "stagewise"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.stagewise]
name = "Stagewise"
base_url = "{url}/v1"
env_key = "OPENAI_API_KEY"
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = scripted.build(tmp_path_factory.mktemp("scripted"), SCRIPTS)
    with Server("serve", model, "--device", "cpu", "--served-model-name", "m", "--api-key", KEY) as server:
        yield server.ready()


@pytest.fixture
def run(server, tmp_path):
    """Runs a client in an empty home that has `note.txt`, and returns what it prints."""
    (tmp_path / "note.txt").write_text(SECRET)
    env = NO_TELEMETRY | {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    env |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": KEY}
    env |= {"ANTHROPIC_BASE_URL": server.url, "ANTHROPIC_API_KEY": KEY, "ANTHROPIC_MODEL": "m"}

    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    return run


@pytest.mark.parametrize("program", ["with_openai_agents", "with_pydantic_ai", "with_litellm"])
def test_a_python_framework(run, program):
    lines = run(sys.executable, PROGRAMS / f"{program}.py").splitlines()
    assert len(lines) > 1
    assert set(lines) == {ANSWER}


def test_vercels_sdk(run, tmp_path):
    (tmp_path / "node_modules").symlink_to(NPM / "node_modules")
    (tmp_path / "program.mjs").write_text((PROGRAMS / "with_vercel.mjs").read_text())
    assert run("node", "program.mjs").splitlines() == [ANSWER] * 4


def test_codex(run, server, tmp_path):
    (tmp_path / ".codex").mkdir()
    (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(url=server.url))
    flags = "--skip-git-repo-check", "--sandbox", "read-only"
    assert run(NPM / "node_modules/.bin/codex", "exec", *flags, "Codex, read the note.") == ANSWER


def test_claude_code(run):
    assert (
        run(NPM / "node_modules/.bin/claude", "-p", "Claude, read the note.", "--allowedTools", "Bash(cat *)") == ANSWER
    )
