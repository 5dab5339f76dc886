"""Each of vLLM's flags and variables is honoured, ignored with a notice, or refused with the reason."""

import re

import pytest
import typer

from stagewise._arguments import vllm_table
from stagewise._arguments.given import Arity
from stagewise._arguments.preparation import prepare
from stagewise.cli import _app
from stagewise_proto.errors import StagewiseError
from stagewise_router.settings import RouterSettings
from support.programs import ROOT


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--enforce-eager m", dict(enforce_eager=True)),
        ("--enforce_eager=true m", dict(enforce_eager=True)),
        ("m --enforce-eager False", {}),
        ("m --enforce-eager --no-enforce-eager", {}),
        ("m --enable-prefix-caching=False", dict(prefix_caching=False)),
        ("m --no-enable-prefix-caching --enable-prefix-caching", {}),
        ("m --revision v1.0 --seed 0 --tokenizer m/ --tokenizer-revision v1.0", dict(revision="v1.0", seed=0)),
        ("m --served-model-name a org/b --port 1", dict(served_model_names=("a", "org/b"), port=1)),
        ("m --shutdown-timeout 5 --max-num-batched-tokens 8K", dict(drain_timeout=5, max_num_batched_tokens=8192)),
        (
            "m --override-generation-config.temperature 0.5 --override-generation-config.top_k=3",
            dict(sampling_overrides={"temperature": 0.5, "top_k": 3}),
        ),
        (
            "m -O3 -cc.mode=3 --limit-mm-per-prompt.image 0 --cudagraph-capture-sizes 1 2 4 --port 1",
            dict(port=1, image_limit=0),
        ),
        ("m -dp 1 --no-enable-lora --tokenizer-mode auto --hf-overrides {} --ssl-cert-reqs 0", {}),
        ("m --structured-outputs-config.backend xgrammar", {}),
        (
            """m --speculative-config '{"model": "org/small", "num_speculative_tokens": 5, "quantization": "fp8"}'""",
            dict(speculative_model="org/small", speculative_tokens=5, speculative_quantization="fp8"),
        ),
        ("m -sc.method draft_model -sc.model s --speculative-model ours", dict(speculative_model="ours")),
        ("m --spec-model s --num-speculative-tokens 99", dict(speculative_model="s", speculative_tokens=32)),
        ("""m -sc '{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}'""", dict(speculative_tokens=2)),
        ("""m -sc '{"method": "ngram", "prompt_lookup_max": 4}'""", dict(speculative_model="ngram")),
        ("m --speculative-model [ngram] --ngram-prompt-lookup-max 4", dict(speculative_model="ngram")),
        ("""m -sc '{"method": "eagle3", "model": "org/head", "num_speculative_tokens": 2}'""", {}),
        ("""m -sc '{"model": "org/EAGLE-LLaMA3-8B"}'""", {}),
        ("m --speculative-quantization none", dict(speculative_quantization=None)),
        *((f"m --quantization {name}", {}) for name in ("modelopt", "modelopt_fp4", "modelopt_mixed", "mxfp8")),
        (
            "m --chat-template '{{ a_b }}' --served-model-name=--c_d",
            dict(chat_template="{{ a_b }}", served_model_names=("--c_d",)),
        ),
    ],
)
def test_what_the_flags_mean(stagewise, flags, settings):
    outcome = stagewise(f"serve {flags}")
    assert (outcome.error, outcome.settings) == (None, RouterSettings("m", **settings))


def test_a_switch_that_is_turned_off_overrides_its_variable(stagewise):
    assert stagewise("serve m", STAGEWISE_ENFORCE_EAGER="1").settings.enforce_eager
    assert not stagewise("serve m --enforce-eager False", STAGEWISE_ENFORCE_EAGER="1").settings.enforce_eager


def test_other_keys_of_the_generation_config_get_a_notice(stagewise):
    outcome = stagewise("""serve m --override-generation-config '{"temperature": 0.6, "do_sample": true}'""")
    assert outcome.settings.sampling_overrides == {"temperature": 0.6}
    assert "do_sample in --override-generation-config has no effect" in outcome.logged


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hf-overrides '{\"rope_theta\": 1}'", "--hf-overrides is not supported: the model runs as its config.json"),
        ("--tokenizer other", "--tokenizer is not supported"),
        ("--ssl-cert-reqs 2", "--ssl-cert-reqs is not supported"),
        ("--middleware auth.Check", "--middleware is not supported: Stagewise runs no code"),
        ("--enable-lora --lora-modules a=b c=d", "--enable-lora is not supported.*--lora-modules is not supported"),
        ("-dp 2", "--data-parallel-size is not supported"),
        ("--structured-outputs-config.disable_any_whitespace true", "--structured-outputs-config is not supported"),
        ("--override-generation-config.attn_temperature_tuning false", "cannot turn attn_temperature_tuning off"),
        ("--enforce-eager=maybe", "--enforce-eager is either true or false"),
        ("--swap-space --api-key k", "--swap-space needs a value"),
        ("--speculative-config org/small", "--speculative-config must be a JSON object"),
        ("--spec-tokens five", "num_speculative_tokens must be a whole number"),
        ("--no-such-flag", "No such option"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(stagewise, flags, message):
    assert re.search(message, stagewise(f"serve m {flags}").error)


def test_no_flag_of_the_table_is_passed_over_in_silence_or_swallows_the_next():
    commands = typer.main.get_command(_app).commands
    values = {Arity.SWITCH: [], Arity.ONE: ["7"], Arity.LIST: ["7", "8"]}
    for name, rule in vllm_table.RULES.items():
        said = []
        try:
            prepared = prepare(["serve", "m", name, *values[rule.arity], "--api-key", "k"], commands, {}, said.append)
            assert prepared == ["serve", "--api-key=k", "--", "m"]
        except StagewiseError as error:
            said.append(str(error))
        assert {sentence.split()[0] for sentence in said} == {name}


def test_the_table_hides_none_of_our_flags_and_agrees_with_the_manual():
    ours = {
        flag.opts[0]
        for command in ("serve", "router")
        for flag in typer.main.get_command(_app).commands[command].params
    }
    assert ours & vllm_table.ARITIES.keys() == {"--tensor-parallel-size"}  # The router has no use for it.
    assert set(vllm_table.ALIASES.values()) - ours - vllm_table.ARITIES.keys() == set()
    page = (ROOT / "docs/from-vllm.md").read_text()
    for heading, rules in ("Ignored", vllm_table._IGNORED), ("Refused", vllm_table._REFUSED):
        section = page.partition(f"## {heading}")[2].partition("\n## ")[0]
        named = set(re.findall(r"`(--[a-z-]+)", section)) - ours
        assert len(named) > 10
        assert named - rules.keys() == set()


def test_hf_token_reaches_the_hub_and_is_not_logged(stagewise):
    outcome = stagewise("router m --stage 127.0.0.1:1 --hf-token hf_secret")
    assert outcome.environment["HF_TOKEN"] == "hf_secret"
    assert "Set HF_TOKEN on the host of each stage" in outcome.logged
    assert "hf_secret" not in outcome.logged


def test_vllms_other_variables_get_a_notice(stagewise):
    logged = stagewise("serve m", VLLM_PP_LAYER_PARTITION="2,4", VLLM_USE_V1="1", VLLM_API_KEY="k").logged
    assert "VLLM_PP_LAYER_PARTITION has no effect: --split" in logged
    assert "VLLM_USE_V1" in logged
    assert "VLLM_API_KEY" not in logged
