"""Every family and every flag, at real widths: once a stage is ready, no step compiles, waits or breaks a rule."""

import null_device
import pytest
from real_widths import CONFIGS

from stagewise_stage.models import FAMILIES
from support.families import RENAMED

# Launches in traffic.TYPICAL_MIXED and TYPICAL_DRAFT at commit 5c697a0, with every kernel, copy and fill of the step.
# They come from `rehearse.py Llama-3.1-8B` on a null sm90, with that commit's packages first on the PYTHONPATH.
EAGER_LAUNCHES = {"mixed": 369, "draft": 305}
LARGEST_SHARE = 1 / 4

SMALL_LLAMA = "Llama-3.1-8B, 2 layers"
# The card, the model and its flags. The kernel check compiles every candidate, so only a few models have it on.
STAGES = [
    (90, "Qwen3-Next-80B-A3B", "--kernel-check on"),
    (90, "DeepSeek-V3.1 FP8", "--kernel-check on"),
    (90, "Kimi-K3", "--kernel-check off --layers 1 3 --int8-activations"),
    (89, "Kimi-Linear-48B-A3B", "--kernel-check off"),
    (89, "gpt-oss-120b", "--kernel-check on"),
    (90, "Llama-4-Maverick FP8", "--kernel-check off"),
    (90, "Llama-4-Scout", "--kernel-check off"),
    (89, "Qwen3-30B-A3B", "--kernel-check off"),
    (90, "Qwen3.5-27B", "--kernel-check off"),
    (90, "Qwen3.5-35B-A3B", "--kernel-check off"),
    (90, "GLM-4.5-Air", "--kernel-check off"),
    (90, "MiniMax-M2.5 FP8", "--kernel-check off"),
    (90, "SmolVLM-256M", "--kernel-check off"),
    (90, "SmolLM3-3B", "--kernel-check off"),
    (90, "Granite-3.1-1B-A400M", "--kernel-check off"),
    (90, "DeepSeek-V3.2 FP8", "--kernel-check off"),
    (90, "GLM-5.2", "--kernel-check off"),
    (90, "GLM-5.3-Flash", "--kernel-check off"),
    (90, "DeepSeek-V4-Flash", "--kernel-check off"),
    (90, "Qwen3.8-Flash-Next", "--kernel-check off"),
    (89, "Qwen2.5-7B GPTQ", "--kernel-check off"),
    (90, "Qwen3-8B", "--kernel-check off --quantization int4"),
    (90, "Mistral-7B", "--kernel-check off --fp8-cache"),
    (90, "Mistral-7B", "--kernel-check on --attention-backend flash_attn"),
]


@pytest.fixture
def rehearse(tmp_path):
    """Run a stage on the second of two GPUs, and return the report of rehearse.py."""

    def run(model, flags, **card):
        variables = null_device.settings(tmp_path, gpus=2, **card) | {"XDG_CACHE_HOME": str(tmp_path)}
        (report,) = null_device.run_script("rehearse.py", [model, "--device", "cuda:1", *flags.split()], variables)
        return report

    return run


def per_kind(report, counter):
    """Return the counter for each kind of step in which it is not zero."""
    return {kind: counts[counter] for kind, counts in report["kinds"].items() if counts[counter]}


def assert_clean(report, pinning=True):
    """Check that the stage ran our kernels on its own GPU, and that no step compiled, waited or broke a rule."""
    assert report["kernels"] != "torch"
    assert report["violations"] == []
    assert report["rejections"] == []
    assert report["gpus"] == [1], report["contexts"]
    assert report["loaded_at_start"] > 0  # This shows that a late compile would have been logged.
    assert per_kind(report, "compiled") == {}
    assert per_kind(report, "module_loads") == {}
    assert per_kind(report, "captured_launches") == {}
    assert per_kind(report, "host_syncs") == {}
    if pinning:
        assert per_kind(report, "pageable_copies") == {}
    assert per_kind(report, "event_waits") == per_kind(report, "steps")  # The one wait is for the step's result.


def test_every_family_is_rehearsed():
    models = {SMALL_LLAMA, *(model for _, model, _ in STAGES)}
    assert {CONFIGS[model]["model_type"] for model in models} == set(FAMILIES) - set(RENAMED)


@pytest.mark.xdist_group("Llama 8B")  # These share their kernels, so two workers would compile them twice.
class TestLlama8B:
    @pytest.mark.parametrize("check", ["on", "off"])
    def test_mixed_and_draft_steps_take_a_quarter_of_the_eager_launches(self, rehearse, check):
        report = rehearse("Llama-3.1-8B", f"--kernel-check {check}")
        assert_clean(report)
        assert bool(report["chosen"]) == (check == "on")
        for kind, eager in EAGER_LAUNCHES.items():
            assert report["typical"][kind]["launches"] <= LARGEST_SHARE * eager, kind

    def test_enforce_eager(self, rehearse):
        report = rehearse(SMALL_LLAMA, "--kernel-check off --enforce-eager")
        assert_clean(report)
        assert per_kind(report, "replays") == {}

    def test_flash_attn(self, rehearse):
        report = rehearse(SMALL_LLAMA, "--kernel-check on --attention-backend flash_attn")
        assert_clean(report)
        assert report["backends"] == ["flash_attn"]
        assert report["kinds"]["decode"]["replays"] == report["kinds"]["decode"]["steps"]

    def test_no_pinned_memory(self, rehearse):
        report = rehearse(SMALL_LLAMA, "--kernel-check off", pinning=False)
        assert_clean(report, pinning=False)
        assert per_kind(report, "pageable_copies").keys() == report["kinds"].keys()


@pytest.mark.parametrize(("sm", "model", "flags"), STAGES)
def test_a_ready_stage_never_compiles_or_waits(rehearse, sm, model, flags):
    report = rehearse(model, flags, sm=sm)
    assert_clean(report)
    assert report["kinds"]["decode"]["replays"] >= report["kinds"]["decode"]["steps"]
