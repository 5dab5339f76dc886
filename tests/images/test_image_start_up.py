"""A checkpoint that sees is planned with its tower, and still serves text where the tower cannot be had."""

import json
import re
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import Llama4VisionConfig, Llama4VisionModel

from stagewise import _fit_report
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.placement.layer_split import Host
from stagewise_router.placement.plan import Plan
from stagewise_router.placement.tower_fit import check_room_for_tower
from stagewise_router.placement.tower_memory import PlannedTower
from stagewise_router.settings import RouterSettings
from stagewise_stage.loader import config_of
from stagewise_stage.models.idefics3 import Idefics3Config
from support import seeing, tiny
from support.drawings import noise, user
from support.image_chat import QUESTION, body_of, chat
from support.processes import router
from support.real_configs import MODELS
from support.seeing import SeeingReference

GIB = 2**30
TEXT = [user(QUESTION)]
LLAMA4_VISION = dict(hidden_size=1408, image_size=336, vision_output_dim=4096)


def edit_processor(folder, **changes):
    path = folder / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def drop_one_tensor(folder):
    tiny.edit_tensors(folder, lambda tensors: tensors.pop("multi_modal_projector.linear_1.weight"))


def make_the_tower_huge(folder):
    """Its weights are as before, but its largest image would need terabytes."""
    edit_processor(folder, size=dict(shortest_edge=256, longest_edge=2**40))
    text = json.loads((folder / "config.json").read_text())["text_config"]
    tiny.edit_config(folder, text_config=text | {"max_position_embeddings": 2**29})


@pytest.mark.parametrize(
    ("family", "damage", "notice"),
    [
        ("llama4", seeing.remove_tower, "no weights for its vision tower"),
        ("llama4", drop_one_tensor, "missing: multi_modal_projector.linear_1.weight"),
        ("llama4", lambda folder: (folder / "preprocessor_config.json").unlink(), "no preprocessor_config.json"),
        ("qwen3_5", lambda folder: edit_processor(folder, temporal_patch_size=1), "stage 0 .*RuntimeError"),
        ("qwen3_5", make_the_tower_huge, r"The vision tower needs [\d.]+ GiB on the first stage"),
    ],
    ids=["absent", "incomplete", "no settings", "failing", "too large"],
)
def test_text_is_served_with_a_notice_if_the_tower_cannot_be_had(tmp_path, stages, family, damage, notice):
    folder = seeing.build(tmp_path, family)
    reference = SeeingReference(folder)
    damage(folder)
    with router(folder, stages[:2]) as server:
        reference.check(TEXT, chat(server.ready(), TEXT))
        assert re.search(f"Only text is served, without images.*{notice}", server.output)
        assert server.status()["images_per_prompt"] == 0
        refusal = server.http.post("/v1/chat/completions", json=body_of([user(noise(30, 30))]))
        assert refusal.status_code == 400
        assert "runs without this model's vision tower" in refusal.text


def test_a_limit_of_0_leaves_the_tower_unloaded(tmp_path, stages):
    folder = seeing.build(tmp_path, "idefics3")
    stored = load_file(folder / "model.safetensors")
    size = sum(tensor.nbytes for name, tensor in stored.items() if re.match(r"model\.(vision|connector)", name))
    for flags, limit, tower_bytes in ([], 100, size), (["--limit-mm-per-prompt", '{"image": 0}'], 0, 0):
        with router(folder, stages[:2], *flags) as server:
            status = server.ready().status()
            assert status["images_per_prompt"] == limit
            assert [stage["tower_bytes"] for stage in status["stages"]] == [tower_bytes, 0]
            answer = server.http.post("/v1/chat/completions", json=body_of([user(noise(30, 30))]))
            assert answer.status_code == (200 if limit else 400)
            assert "Only text is served" not in server.output
    assert "--limit-mm-per-prompt of 0 images" in answer.text


def test_an_idefics3_around_another_text_model_keeps_the_generic_path():
    def config(text):
        return config_of({"model_type": "idefics3", "text_config": tiny.text_config(text)})

    assert isinstance(config("llama"), Idefics3Config)
    assert type(config("qwen2")).__name__ == "GenericConfig"


def plans(free_gib, tower_gib, **settings):
    """Plan 20 layers of 1 GiB on two GPUs, with a tower and without. A token's cache takes 1 MiB in each."""
    layers = [pb.Layer(weight_bytes=GIB, cache_bytes_per_token=2**20, present=True)] * 20
    model = pb.ModelDescription(max_positions=4096, groups=[pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL)], layers=layers)
    devices = [
        pb.Device(id=name, accelerator=True, total_bytes=free_gib * GIB, free_bytes=free_gib * GIB) for name in "ab"
    ]
    settings = RouterSettings("model", gpu_memory_utilization=1, **settings)
    tower = PlannedTower(pb.TowerSpec(), pb.TowerMemory(weight_bytes=tower_gib * GIB, kept_tokens=9))
    hosts = list(map(Host, devices))
    return settings, *(Plan.make(settings, pb.ModelSpec(), model, hosts, None, tower=each) for each in (tower, None))


def test_layers_move_to_make_room_for_the_tower():
    settings, seeing_plan, text_only = plans(free_gib=24, tower_gib=3, max_model_len=1024)
    assert [len(plan.split[0]) for plan in (seeing_plan, text_only)] == [9, 10]
    check_room_for_tower(settings, seeing_plan, text_only)


def test_only_a_tower_that_was_asked_for_may_halve_the_longest_request():
    settings, *both = plans(free_gib=22, tower_gib=13)
    with pytest.raises(StagewiseError, match=r"would limit requests to \d+ tokens.*--limit-mm-per-prompt"):
        check_room_for_tower(settings, *both)
    check_room_for_tower(replace(settings, image_limit=10), *both)


def test_plan_counts_llama_4s_tower_from_its_configs_alone(tmp_path, capsys):
    config = MODELS["Llama-4-Maverick"][0] | {"vision_config": LLAMA4_VISION, "torch_dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text("{}")
    with torch.device("meta"):
        parameters = Llama4VisionModel(Llama4VisionConfig(**LLAMA4_VISION)).num_parameters() + 4096 * 5120

    def plan(**settings):
        _fit_report.show(
            RouterSettings(str(tmp_path), split=(range(24), range(24, 48)), **settings), [500 * GIB] * 2, 1
        )
        output = capsys.readouterr().out
        return output, [float(size) for size in re.findall(r"500.00 GiB +([\d.]+) GiB", output)]

    (output, with_tower), (other_output, without) = plan(), plan(image_limit=0)
    weights, work = re.search(r"include ([\d.]+) GiB for the vision tower, and ([\d.]+) MiB", output).groups()
    assert float(weights) == pytest.approx(2 * parameters / GIB, abs=0.005)
    assert with_tower == pytest.approx([without[0] + float(weights) + float(work) / 1024, without[1]], abs=0.02)
    assert "tower" not in other_output
