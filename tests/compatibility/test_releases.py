"""Today's code against each earlier release: its whole surface is still there, and their hosts work together."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import surface
import typer

from stagewise._arguments.preparation import prepare
from stagewise.cli import _app
from stagewise_proto.features import Feature
from support import seeing
from support.processes import Process, Stage, cached_tokens, router, wait_for
from support.reference import random_prompt
from support.releases import RELEASED_COMMITS, TODAY, check_out
from support.streams import Streams


@pytest.fixture(scope="module", params=RELEASED_COMMITS)
def commit(request):
    return request.param


@pytest.fixture(scope="module")
def release(commit, tmp_path_factory):
    return check_out(commit, tmp_path_factory.mktemp(commit))


@pytest.fixture(scope="module")
def first_release(tmp_path_factory):
    """The one whose stages list no features."""
    return check_out(RELEASED_COMMITS[0], tmp_path_factory.mktemp("first"))


@pytest.fixture
def snapshot(commit):
    return Path(__file__).with_name(f"{commit}.txt")


def test_nothing_that_was_released_is_lost(snapshot, model):
    assert surface.lost(surface.from_text(snapshot.read_text()), surface.describe(TODAY, model)) == []


def test_a_loss_is_noticed():
    earlier = surface.from_text("flag serve --dtype => auto float32\nmetric up => gauge\nmessage Ready =>\n")
    later = {"flag serve --dtype": {"auto", "float16"}, "message Ready": set(), "metric new": {"gauge"}}
    assert surface.lost(earlier, later) == ["metric up", "flag serve --dtype: float32"]


@pytest.mark.slow
def test_the_snapshot_is_what_the_release_has(snapshot, release, model):
    """With WRITE_SNAPSHOTS=1, this writes the snapshot of a new release."""
    text = surface.to_text(surface.describe(release, model))
    if os.environ.get("WRITE_SNAPSHOTS") and not snapshot.exists():
        snapshot.write_text(text)
    assert snapshot.read_text() == text


def test_the_vllm_flags_that_the_first_release_ignored_are_still_accepted(first_release, model, stages):
    script = "import json, stagewise._vllm as v; print(json.dumps({flag: x[0] for flag, x in v._IGNORED.items()}))"
    takes_value = json.loads(first_release.python("-c", script))
    arguments = [word for flag in takes_value for word in ([flag, "16"] if takes_value[flag] else [flag])]
    with router(model, stages[:1], *arguments) as server:
        assert server.ready().complete([5, 6])["usage"]["completion_tokens"] == 8
    assert len(takes_value) > 10


def test_vllms_values_and_short_flags_mean_what_they_did_in_the_first_release(first_release, monkeypatch):
    monkeypatch.setattr("stagewise._logs.configure", lambda as_json: None)  # Parsing --log-format would call it.
    script = "import json, stagewise._vllm as v; print(json.dumps({flag: list(x) for flag, x in v._VALUES.items()}))"
    values = json.loads(first_release.python("-c", script))
    lines = [["serve", flag, value] for flag in values for value in values[flag]]
    lines += [["serve", *line.split()] for line in ("-tp 2 -pp 3", "-q awq", "--max-model-len 32k", "--model m")]
    lines.append(["serve", "--no-enable-log-requests"])
    script = f"import json, stagewise._vllm as v; print(json.dumps([v.translate(line, len) for line in {lines}]))"
    commands = typer.main.get_command(_app).commands

    def parsed(arguments):
        """Count each rank as a stage, which it was then. Either way, a line uses the same number of GPUs."""
        flags = commands["serve"].make_context("serve", arguments[1:]).params
        if ranks := flags.pop("tensor_parallel_size"):
            flags["stages"] *= ranks
        return flags

    for line, translated in zip(lines, json.loads(first_release.python("-c", script)), strict=True):
        assert parsed(prepare(line, commands, {}, len)) == parsed(translated), line
    assert len(lines) > 20


def assert_serves(server, reference):
    """Check cold, concurrent and cached requests against transformers."""
    prompts = [random_prompt(length) for length in (3, 70, 150)]
    for prompt, completion in zip(prompts, server.complete_all(prompts, 24), strict=True):
        reference.check(prompt, completion)
    again = server.complete(prompts[1], 24)
    reference.check(prompts[1], again)
    assert cached_tokens(again) == 64


def test_its_router_serves_from_todays_stages(commit, release, model, reference, stages):
    with router(model, stages[:3], "--max-num-batched-tokens", 64, **release.options()) as server:
        assert_serves(server.ready(), reference)
        if commit == RELEASED_COMMITS[0]:
            assert "features" not in server.status()["stages"][0]  # So this really is the earlier router.


@pytest.mark.slow
def test_todays_router_serves_from_its_stages(release, model, reference):
    with Stage(**release.options()) as old, Stage() as new, router(model, [old, new]) as server:
        assert_serves(server.ready(), reference)
        for action, stage in ("drain", new), ("add", new), ("drain", old), ("add", old):
            assert server.http.post(f"/cluster/{action}", json={"address": stage.address}).status_code == 200
        assert_serves(server, reference)
        assert (server.status()["changes"], server.status()["recoveries"]) == (4, 0)


def test_todays_stage_does_not_wait_for_a_router_that_knows_no_drain(first_release, model):
    with Stage("--drain-timeout", 1000) as stage, router(model, [stage], **first_release.options()) as server:
        server.ready()
        stage.process.send_signal(signal.SIGTERM)
        assert stage.process.wait(20) == 0


@pytest.mark.slow
def test_a_model_that_sees_serves_text_beside_the_first_release(first_release, tmp_path):
    folder = seeing.build(tmp_path, "llama4")
    with Stage() as new, Stage(**first_release.options()) as old:
        for options in {}, first_release.options():
            with router(folder, [new, old], **options) as server:
                assert server.ready().complete([5, 6])["usage"]["completion_tokens"] == 8
                assert options or re.search("without images. stage 1 .* runs an older release", server.output)
        with router(folder, [new]) as server:  # A ring that has the tower does not give it up.
            refusal = server.ready().http.post("/cluster/add", json={"address": old.address})
            assert (refusal.status_code, server.status()["images_per_prompt"] > 0) == (409, True)
            assert re.search("could not take images.* runs an older release", refusal.text)


@pytest.mark.slow
def test_the_first_releases_stages_are_upgraded_one_by_one(first_release, model, reference):
    with Stage(**first_release.options()) as first, Stage(**first_release.options()) as last:
        flags = "--max-num-batched-tokens", 64, "--kernel-check", "on"
        with router(model, [first, last], *flags) as server:
            assert_serves(server.ready(), reference)
            assert [stage["features"] for stage in server.status()["stages"]] == [[], []]
            server.said("stage 0 .* runs an older release, which does not check its kernels")
            expected = Streams(server).results()

            streams = Streams(server).underway()
            first.process.kill()
            first.process.wait()
            assert streams.unfinished()
            with Stage(port=first.address.rpartition(":")[2]) as upgraded:
                assert streams.results() == expected
                wait_for(lambda: server.status()["recoveries"] == 1)
                assert [stage["features"] for stage in server.status()["stages"]] == [list(Feature), []]
                assert_serves(server, reference)

                with Process("doctor", "--stage", f"{upgraded.address},{last.address}") as doctor:
                    assert doctor.process.wait(60) == 0
                    assert len(re.findall(r"^ +note .*kernel_check", doctor.output, re.MULTILINE)) == 1
