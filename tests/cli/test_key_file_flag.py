"""--api-keys-file on the command line. However it is given wrong, no open server starts."""

import pytest


@pytest.fixture
def keys(tmp_path):
    (tmp_path / "keys.yaml").write_text("a: {secrets: hush}")
    return tmp_path / "keys.yaml"


def test_the_file_comes_from_the_flag_a_variable_or_a_config_file(stagewise, keys):
    config = keys.with_name("config.yaml")
    config.write_text(f"api_keys_file: {keys}")
    outcomes = [
        stagewise(f"serve org/m --api-keys-file {keys} --api-key ''"),
        stagewise("serve org/m --api-key ''", STAGEWISE_API_KEYS_FILE=str(keys)),
        stagewise(f"serve org/m --config {config}"),
    ]
    for outcome in outcomes:
        assert outcome.settings.api_keys_file == keys
        assert "asks for no key" not in outcome.logged


def test_a_file_that_is_missing_empty_or_unnamed_stops_start_up(stagewise, keys):
    config = keys.with_name("config.yaml")
    config.write_text("api-keys-file:\n")
    keys.write_text("")
    for flags, problem in [
        (f"--api-keys-file {keys}", "is empty"),
        (f"--api-keys-file {keys}.missing", "No such file"),
        ("--api-keys-file ''", "Cannot read --api-keys-file"),
        (f"--config {config}", "--api-keys-file is empty"),
    ]:
        outcome = stagewise(f"serve org/m {flags}")
        assert outcome.settings is None
        assert problem in outcome.error


def test_vllm_s_flag_for_traces_is_honoured_and_checked(stagewise):
    outcome = stagewise("serve org/m --otlp_traces_endpoint=grpc://otel:4317 --collect-detailed-traces all")
    assert outcome.settings.otlp_traces_endpoint == "grpc://otel:4317"
    assert "not a collector's address" in stagewise("serve org/m --otlp-traces-endpoint otel:port").error
