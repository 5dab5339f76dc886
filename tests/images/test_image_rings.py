"""Images on rings of real processes: every family, drafters, ranks and faults."""

import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from stagewise_stage.vision.idefics3_tower import Idefics3Tower
from support import fixed_costs, in_process, seeing
from support.drafters import blurred_copy, with_prediction_layer
from support.drawings import noise, user
from support.image_chat import (
    LIMITS,
    QUESTION,
    body_of,
    chat,
    check_cold_warm_concurrent_and_preempted,
    encoded_images,
    streamed_tokens,
)
from support.processes import Stage, router, wait_for
from support.seeing import SEEING, SeeingReference

COMMAND = sys.executable, "-P", fixed_costs.__file__  # Under these costs, drafts always pay.
MESSAGES = [user(noise(90, 60), QUESTION, noise(30, 70), QUESTION)]


@pytest.mark.parametrize(
    "family",
    [pytest.param(each, marks=pytest.mark.slow) if each in ("idefics3", "qwen3_5_moe") else each for each in SEEING],
)
def test_three_stages_cold_warm_concurrent_and_preempted(tmp_path, family, stages):
    folder = seeing.build(tmp_path, family)
    check_cold_warm_concurrent_and_preempted(folder, SeeingReference(folder), stages[:3])


@pytest.mark.slow
def test_two_stages_of_two_ranks(tmp_path, device):
    with Stage("-tp", 2, device=device) as first, Stage("-tp", 2, device=device) as last:
        for family in "qwen3_5", "llama4":
            folder = seeing.build(tmp_path / family, family)
            check_cold_warm_concurrent_and_preempted(folder, SeeingReference(folder), [first, last])


@pytest.mark.parametrize("drafter", ["draft model", "prediction layer"])
def test_a_drafter_changes_no_token_after_an_image(tmp_path, stages, drafter):
    if drafter == "draft model":
        folder = seeing.build(tmp_path / "target", "idefics3")
        flags = "--speculative-model", blurred_copy(folder, tmp_path / "draft")
    else:
        folder = with_prediction_layer(tmp_path, "qwen3_5", agreeing=True, vocab_size=seeing.VOCAB)
        seeing.add_tower(folder, "qwen3_5")
        flags = "--speculative-model", "mtp"
    with router(folder, stages[:2], *LIMITS, *flags, "--speculative-quantization", "none", command=COMMAND) as server:
        SeeingReference(folder).check(MESSAGES, chat(server.ready(), MESSAGES, 80))
        counts = server.status()["speculation"]
        assert counts["drafter"] == drafter
        assert counts["accepted"] > 0


@pytest.mark.slow
def test_a_stream_survives_a_killed_first_stage_with_the_same_text(tmp_path, stages):
    folder = seeing.build(tmp_path, "qwen3_5")
    sampled = dict(temperature=0.9, seed=1)
    with Stage() as doomed, router(folder, [doomed, *stages[:2]], *LIMITS) as server:
        expected = list(streamed_tokens(server.ready(), MESSAGES, 400, **sampled))
        stream = streamed_tokens(server, MESSAGES, 400, **sampled)
        received = list(itertools.islice(stream, 3))
        doomed.process.kill()
        doomed.process.wait()
        assert server.status()["requests"] != {"running": 0, "waiting": 0}
        with Stage(port=doomed.address.rpartition(":")[2]):
            received += stream
            assert (server.status()["recoveries"], encoded_images(server)) == (1, 4)
    assert [token for token, _ in received] == [token for token, _ in expected]
    assert "".join(text for _, text in received) == "".join(text for _, text in expected)
    assert len(received) == 400


class HeldTower:
    """Makes the tower of a stage in this process wait at a gate, and fail on images of one width."""

    FAILING_WIDTH = 41

    def __init__(self, monkeypatch):
        self.gate, self.begun, self.completed = threading.Event(), [], []
        self.gate.set()
        forward = Idefics3Tower.forward

        def held_forward(tower, image):
            self.begun.append(image.width)
            assert self.gate.wait(60)
            if image.width == self.FAILING_WIDTH:
                raise MemoryError
            embeddings = forward(tower, image)
            self.completed.append(image.width)
            return embeddings

        monkeypatch.setattr(Idefics3Tower, "forward", held_forward)


def test_a_slow_failing_or_abandoned_image_harms_no_other_request(tmp_path, monkeypatch):
    folder = seeing.build(tmp_path, "idefics3")
    reference, tower = SeeingReference(folder), HeldTower(monkeypatch)
    text, slow, abandoned = [user(QUESTION * 5)], [user(noise(50, 50))], [user(noise(60, 50))]
    with in_process.stage_servers(2) as stages, router(folder, stages, *LIMITS) as server, ThreadPoolExecutor() as pool:
        server.ready()
        tower.gate.clear()
        waiting = pool.submit(chat, server, slow)
        wait_for(lambda: 50 in tower.begun)
        reference.check(text, chat(server, text, 30))
        assert not waiting.done()
        tower.gate.set()
        reference.check(slow, waiting.result())

        tower.gate.clear()
        with server.http.stream("POST", "/v1/chat/completions", json=body_of(abandoned, stream=True)):
            wait_for(lambda: 60 in tower.begun)
        server.wait_until_idle()
        failing = body_of([user(noise(HeldTower.FAILING_WIDTH, 50))])
        refusal = pool.submit(server.http.post, "/v1/chat/completions", json=failing)
        reference.check(text, chat(server, text, 30))
        tower.gate.set()
        assert refusal.result().status_code == 500
        assert "An image could not be encoded" in refusal.result().json()["error"]["message"]
        assert 60 not in tower.completed

        reference.check(abandoned, chat(server, abandoned))
        assert (server.status()["recoveries"], encoded_images(server)) == (0, 2)
