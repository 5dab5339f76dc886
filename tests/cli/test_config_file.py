"""--config reads a YAML file of flags, as vLLM's does and as people save it."""

import re

import pytest

from stagewise_router.settings import RouterSettings

CONFIG = """\
# For the café's chat.
model: org/m
port: 6379
tensor_parallel_size: 2
max-model-len: 32k
kv-cache-tokens:
enforce-eager: true
enable-prefix-caching: no
kernel-check: off
uvicorn-log-level: "info"
revision: 1e10
api-key: [0123, "b c"]
served-model-name:
  - café
  - 3.10
split: [2, 4]
allowed-origins: ["https://a.test", "https://b.test"]
override-generation-config:
  temperature: 0.5
limit-mm-per-prompt: {image: 0}
"""
SETTINGS = RouterSettings(
    "org/m",
    port=6379,
    max_model_len=32000,
    enforce_eager=True,
    prefix_caching=False,
    kernel_check="off",
    revision="1e10",
    api_keys=("0123", "b c"),
    served_model_names=("café", "3.10"),
    split=(range(2), range(2, 6)),
    allowed_origins=("https://a.test", "https://b.test"),
    sampling_overrides={"temperature": 0.5},
    image_limit=0,
)


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "x.yaml").write_text(CONFIG, "utf-8")
    return path


@pytest.mark.parametrize(
    "content",
    [
        CONFIG.encode(),
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", " \r\n").encode(),
        f"---\n{CONFIG.replace('port:', '--port:')}...".encode(),
    ],
    ids=["plain", "byte-order mark", "utf-16", "crlf", "markers and dashes"],
)
def test_the_file_sets_the_flags(stagewise, file, content):
    file.write_bytes(content)
    outcome = stagewise("serve --config x.yaml")
    assert (outcome.error, outcome.settings, outcome.stages) == (None, SETTINGS, 2)
    assert "--uvicorn-log-level has no effect" in outcome.logged


def test_the_command_line_and_variables_override_the_file(stagewise, file):
    line = "serve other --api-key z --no-enforce-eager --split 6 --stages 1"
    outcome = stagewise(line, STAGEWISE_CONFIG="x.yaml", STAGEWISE_PORT="7")
    settings = outcome.settings
    assert (settings.model, settings.api_keys, settings.enforce_eager, settings.port) == ("other", ("z",), False, 7)
    assert (settings.max_model_len, outcome.stages) == (32000, 1)
    assert "--api-key in the config file is overridden by the command line" in outcome.logged
    assert "--port in the config file is overridden by STAGEWISE_PORT" in outcome.logged


def test_a_key_that_is_repeated_is_like_a_repeated_flag(stagewise, file):
    file.write_text("api-key: a\napi-key: b\nport: 1\n")
    file.with_name("y.yaml").write_text("port: 2\napi-key: c\n")
    file.with_name("empty.yaml").write_text("# Nothing yet.\n")
    outcome = stagewise("serve m --config x.yaml --config y.yaml --config empty.yaml")
    assert (outcome.settings.api_keys, outcome.settings.port) == (("a", "b", "c"), 2)
    assert "--port is given more than once" in outcome.logged


def test_plan_takes_a_servers_file(stagewise, file, monkeypatch):
    planned = []
    monkeypatch.setattr("stagewise._fit_report.show", lambda settings, *_: planned.append(settings))
    assert stagewise("plan --config x.yaml --memory 2x24G").error is None
    expected = RouterSettings("org/m", revision="1e10", split=SETTINGS.split, max_model_len=32000, image_limit=0)
    assert planned == [expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"port: 1\napikey: hunter2", "x.yaml, line 2: 'apikey' is not a flag .* Did you mean `api-key:`"),
        (b"api-key: #hunter2", "line 1: --api-key is empty"),
        ("api-key: hunter2\u00a0".encode(), "line 1: --api-key must be printable ASCII"),
        ("host:\u00a0a\nport: 1".encode(), "line 2: This is not valid YAML .* no-break space"),
        ("\u00a0port: 1".encode(), r"line 1: '\\xa0port' is not a flag"),
        (b"api-key: *hunter2", "line 1: This is not valid YAML .*undefined alias"),
        (b"api-key: !hunter2!x", "line 1: This is not valid YAML .*undefined tag handle"),
        (b"api-key: []", "line 1: --api-key is empty"),
        (b"api-key: [a, '']", "line 1: --api-key is empty"),
        (b"port: 1\napi-key: 'hunter2", "line 2: This is not valid YAML"),
        (b"port: 1\n\tapi-key: hunter2", "line 2: This is not valid YAML"),
        (b"port: 1\n---\napi-key: hunter2", "line 2: This is not valid YAML .*single document"),
        (b"api-key:hunter2", "must have a flag and its value on each line"),
        (b"host: a\n  b\nhf-overrides: {a: !!python/name:os.system }", "line 3: --hf-overrides takes only what JSON"),
        (b"hf-overrides: {rope_theta: 1}", "--hf-overrides is not supported"),
        (b"chat-template: {{ messages }}", "--chat-template takes a plain value"),
        (b"enforce-eager: maybe", "line 1: --enforce-eager is either true or false"),
        (b"config: x.yaml", "cannot name another"),
        (b"port: eighty", "--port"),
        (b"served-model-name: caf\xe9 noir", "not text in UTF-8"),
    ],
)
def test_a_mistake_is_named_and_no_secret_is_shown(stagewise, file, content, message):
    file.write_bytes(content)
    error = stagewise("serve m --config x.yaml").error
    assert re.search(message, error)
    assert "hunter2" not in error


def test_with_the_files_model_a_list_keeps_its_last_word(stagewise, file):
    settings = stagewise("serve --config x.yaml --api-key j k").settings
    assert (settings.model, settings.api_keys) == ("org/m", ("j", "k"))


def test_a_missing_file_or_a_doubtful_model_is_named(stagewise, file):
    assert "Cannot read --config y.yaml: No such file" in stagewise("serve m --config y.yaml").error
    assert "could be MODEL" in stagewise("serve --config x.yaml --api-key k org/other").error
