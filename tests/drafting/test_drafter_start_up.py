"""A drafter that was asked for must work at start-up. One that comes by default gives way."""

import json

import pytest

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement.drafter_memory import PlannedDrafter
from stagewise_stage.drafting import drafter_slot
from stagewise_stage.group import own_rank
from support import in_process, tiny
from support.drafters import LAYERS, blurred_copy, with_prediction_layer
from support.processes import Process, router
from support.reference import random_prompt


def drafter_of(server):
    return server.ready().status()["speculation"]["drafter"]


def test_another_vocabulary_is_refused(model, own_model, stages):
    path = own_model / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(tokenizer))
    with router(model, stages[:1], "--speculative-model", own_model) as server:
        assert "has another vocabulary: it has 327 tokens, and 2 of the served model's 327" in server.refusal()


@pytest.mark.parametrize("padding", [(0, 54), (54, 0)])
def test_vocabularies_may_differ_in_their_padding(tmp_path, stages, padding):
    target, drafter = (tiny.build(tmp_path / str(extra), vocab_size=tiny.VOCAB + extra) for extra in padding)
    with router(target, stages[:1], "--speculative-model", drafter) as server:
        server.ready().complete(random_prompt(5), 100, temperature=2, seed=0)
        assert drafter_of(server) == "draft model"


@pytest.mark.parametrize(
    ("drafter", "reason"),
    [
        ("recurrent", "recurrent layers"),
        ("damaged", "do not match its config.json"),
        ("mtp", "has no prediction layer"),
    ],
)
def test_a_named_drafter_that_cannot_work_stops_start_up(tmp_path, model, own_model, stages, drafter, reason):
    if drafter == "recurrent":
        drafter = tiny.build(tmp_path / "hybrid", family="qwen3_next", num_hidden_layers=LAYERS)
    elif drafter == "damaged":
        tiny.edit_tensors(drafter := own_model, lambda tensors: tensors.pop("model.norm.weight"))
    with router(model, stages[:2], "--speculative-model", drafter) as server:
        message = server.refusal()
    assert reason in message
    assert message.endswith("Or leave out --speculative-model.")


@pytest.fixture
def tight_stage(monkeypatch):
    """A stage with room for a tiny model and the memory that it works in, but not for a drafter's too."""
    describe = own_rank.describe_device

    def little_memory(*arguments):
        device = describe(*arguments)
        device.free_bytes, device.held_bytes = 400 << 20, 0
        return device

    monkeypatch.setattr(own_rank, "describe_device", little_memory)
    with in_process.stage_servers(1) as addresses:
        yield addresses


def test_a_drafter_that_does_not_fit_stops_start_up_only_if_it_was_asked_for(tmp_path, tight_stage):
    folder = with_prediction_layer(tmp_path / "target", "glm4_moe")
    for drafter in "mtp", blurred_copy(folder, tmp_path / "drafter"):
        with router(folder, tight_stage, "--speculative-model", drafter) as server:
            assert "on the last stage, and a cache. The model does not fit" in server.refusal()
    with router(folder, tight_stage, "--stage-timeout", 1) as server:
        assert drafter_of(server) is None
        assert "The prediction layer is not used, so only look-up drafts. It needs" in server.output


def test_a_prediction_layer_that_fails_to_load_is_left_out(tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    monkeypatch.setattr(drafter_slot, "Runner", out_of_memory)
    with (
        in_process.stage_servers(2) as addresses,
        router(with_prediction_layer(tmp_path, "glm4_moe"), addresses) as server,
    ):
        assert drafter_of(server) is None
        assert "The prediction layer is not used" in server.output
        server.complete(random_prompt(5))


def test_one_router_after_another_changes_the_drafter_and_keeps_the_layers(tmp_path, stages):
    folder, loads = with_prediction_layer(tmp_path, "glm4_moe"), set()
    choices = [
        ((), "prediction layer"),
        (("--speculative-model", "ngram"), None),
        (("--speculative-config", json.dumps({"model": str(folder), "num_speculative_tokens": 3})), "draft model"),
        (("--speculative-tokens", 0), None),
    ]
    for flags, drafter in choices:
        with router(folder, stages[:2], *flags) as server:
            server.ready().complete(random_prompt(5), 20)
            assert drafter_of(server) == drafter
            loads.add(tuple(stage["load_id"] for stage in server.status()["stages"]))
    assert len(loads) == 1


def test_a_drafter_is_counted_on_the_last_stage_and_in_the_full_group():
    window = pb.CacheGroup(kind=pb.CacheGroup.KIND_WINDOW, span=8)
    target = pb.ModelDescription(groups=[window], layers=[pb.Layer(weight_bytes=100)] * 2)
    own = pb.ModelDescription(layers=[pb.Layer(weight_bytes=7, cache_bytes_per_token=3)] * 4, head_bytes=5)
    both = PlannedDrafter(pb.ModelSpec(), own).added_to(target, pb.Device())
    assert both.drafter_bytes == 33 + (256 << 20)
    assert [group.kind for group in both.groups] == [window.kind, pb.CacheGroup.KIND_FULL]
    assert [list(layer.side_caches) for layer in both.layers] == [[], [pb.SideCache(group=1, bytes_per_token=12)]]


def test_plan_counts_a_named_drafter(model):
    with Process("plan", model, "--memory", "2G,2G", "--speculative-model", model) as plan:
        assert "The model does not fit" in plan.refusal()
        assert "include 1.50 GiB for the draft model" in plan.output
