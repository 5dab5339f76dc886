"""A drafter guesses what transformers says it should. No other test could tell, since a wrong guess changes no text."""

from array import array

import pytest
import torch

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import wire
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.remote_drafter import Agreement
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import DrafterKind, SchedulerLimits
from stagewise_stage.drafting.draft_model import DraftModel
from stagewise_stage.drafting.drafter_slot import DrafterSlot
from stagewise_stage.execution.runner import Runner
from stagewise_stage.progress import Progress
from support import tiny
from support.drafters import LAYERS, DraftModelReference, PredictionReference, blurred_copy, with_prediction_layer
from support.reference import TOLERANCE, random_prompt

STEP_TOKENS, PAGES = 48, 24


class OneStage:
    """The real scheduler and one stage with its drafter, in this process. It keeps every chain that is guessed."""

    def __init__(self, folder, drafter_folder, device):
        is_draft_model = drafter_folder != folder
        role = pb.ModelSpec.ROLE_DRAFT_MODEL if is_draft_model else pb.ModelSpec.ROLE_PREDICTION_LAYER
        load = pb.LoadRequest(
            model=pb.ModelSpec(source=pb.ModelSource(name=str(folder)), dtype="float32"),
            drafter=pb.ModelSpec(source=pb.ModelSource(name=str(drafter_folder)), dtype="float32", role=role),
            layers=pb.LayerRange(end=LAYERS),
            limits=pb.StepLimits(tokens=STEP_TOKENS, sequences=4, context=256),
        )
        self._runner, slot = Runner(load, torch.device(device), 1, Progress()), DrafterSlot(torch.device(device), 1)
        self._runner.prepare(load)
        slot.load(load, Progress())
        groups = self._runner.executor.rules.groups
        reply = slot.allocate(pb.AllocateRequest(page_size=16, pages=[PAGES] * len(groups)), self._runner)
        assert not reply.loaded.drafter_error
        self._service = slot.new_service()
        kind = DrafterKind.DRAFT_MODEL if is_draft_model else DrafterKind.PREDICTION_LAYER
        limits = SchedulerLimits(1, 1, STEP_TOKENS, 4, draft_tokens=3, drafter=kind)
        self._cache = Cache(groups, [PAGES] * len(groups), PrefixHasher([], 16), limits.tokens_in_flight)
        self.scheduler = Scheduler(limits, self._cache)
        self.chains = []  # Each is the tokens before it, its guesses and their probabilities.

    def generate(self, prompts, max_tokens, **sampling):
        requests = [Request(prompt, SamplingParams(max_tokens, **sampling)) for prompt in prompts]
        for request in requests:
            self.scheduler.add(request)
        while step := self.scheduler.schedule():
            checked = self._runner.check(wire.encode(step, self._cache, next_tokens=True))
            output = self._runner.run(checked, self._runner.receive_buffer(checked))
            report = self._service.after_step(checked, output)
            assert not report.error
            self.scheduler.observe(step, 1, 1)  # Every step takes as long, so any guess is worth sending.
            self.scheduler.complete(output().tensors.get("token_ids", torch.empty(0)).tolist())
            late = self._service.guess_late() if self._service.has_late_work else None
            for chain in [*report.chains, *(late.chains if late else ())]:
                self._receive(chain, requests)

    def _receive(self, chain, requests):
        guesses, probabilities = array("i", chain.token_ids), array("f", chain.probabilities)
        self.scheduler.receive_guesses(chain.stream, chain.position, guesses, probabilities)
        (request,) = (each for each in requests if each.scheduling.arrival == chain.stream)
        if guesses and not request.finish_reason:
            assert chain.position == len(request.tokens)
            self.chains.append((list(request.tokens), list(guesses), list(probabilities)))

    def check_chains(self, reference):
        assert sum(len(guesses) == 3 for _, guesses, _ in self.chains) > 5
        for tokens, guesses, probabilities in self.chains:
            expected = reference.logprobs_of_chain(tokens, guesses)
            assert guesses == expected.argmax(1).tolist()
            assert torch.tensor(probabilities).log() == pytest.approx(expected.amax(1), abs=TOLERANCE)


@pytest.fixture(autouse=True)
def trusting(monkeypatch):
    """However often a random drafter is wrong, the scheduler goes on asking it."""
    monkeypatch.setattr(Agreement, "record", lambda *_: None)


@pytest.mark.parametrize(
    ("family", "agreeing"),
    [
        ("deepseek_v3", False),
        ("deepseek_v3", True),
        ("deepseek_v32", False),
        ("glm4_moe", False),
        ("qwen3_5_text", False),
        ("qwen3_5_moe", True),
        ("qwen3_next", False),
        ("qwen4_exp", False),
        ("glm_moe_dsa", False),
    ],
)
def test_a_prediction_layer_guesses_as_that_of_transformers(tmp_path, device, family, agreeing):
    folder = with_prediction_layer(tmp_path, family, agreeing)
    stage = OneStage(folder, folder, device)
    stage.generate([random_prompt(61), random_prompt(3)], 16 if agreeing else 9)  # The first takes two chunks.
    stage.check_chains(PredictionReference(folder))
    assert stage.scheduler.draft_counts.accepted > 5 or not agreeing


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"], ids=["full", "only windows", "both"])
def test_a_draft_model_guesses_as_transformers_does_through_preemption(tmp_path, device, family):
    folder = tiny.build(tmp_path / "target", family=family, num_hidden_layers=LAYERS)
    drafter = blurred_copy(folder, tmp_path / "drafter")
    stage = OneStage(folder, drafter, device)
    stage.generate([random_prompt(70, seed) for seed in range(3)], 80)
    counts = stage.scheduler.draft_counts
    assert stage.scheduler.preemptions
    assert 20 < counts.accepted < counts.drafted - 10
    stage.check_chains(DraftModelReference(drafter))


def test_a_draft_model_computes_a_cached_prefix_once_and_nothing_for_a_busy_ring(tmp_path, device, monkeypatch):
    computed, run = [], DraftModel._run
    monkeypatch.setattr(
        DraftModel, "_run", lambda self, chunks, inputs: computed.extend(chunks) or run(self, chunks, inputs)
    )
    folder = tiny.build(tmp_path / "target", num_hidden_layers=LAYERS)
    drafter = blurred_copy(folder, tmp_path / "drafter")
    stage, prefix = OneStage(folder, drafter, device), random_prompt(64)

    stage.generate([[*prefix, 5]], 1)
    assert not computed
    stage.generate([[*prefix, 6]], 30)  # The target finds the prefix in its cache, and the drafter catches up.
    assert computed[0].start == 0
    computed.clear()
    stage.generate([[*prefix, 7]], 30)
    assert min(chunk.start for chunk in computed) == len(prefix)
    stage.check_chains(DraftModelReference(drafter))


def test_a_request_on_which_the_drafter_overflows_ends_no_other_drafting(tmp_path, device):
    folder = tiny.build(tmp_path / "target", num_hidden_layers=LAYERS)
    drafter = blurred_copy(folder, tmp_path / "drafter")
    tiny.edit_tensors(drafter, lambda tensors: tensors["model.embed_tokens.weight"][0].fill_(torch.nan))
    stage = OneStage(folder, drafter, device)
    stage.generate([[0, 5, 6]], 10)
    assert not stage.chains
    stage.generate([random_prompt(5)], 30)
    stage.check_chains(DraftModelReference(drafter))


@pytest.mark.parametrize("sampling", [{"temperature": 1.5}, {"temperature": 2, "top_k": 40, "top_p": 0.9}])
def test_a_drafter_shares_the_noise_so_that_the_target_itself_would_never_be_wrong(tmp_path, device, sampling):
    folder = tiny.build(tmp_path / "target", num_hidden_layers=LAYERS)
    stage = OneStage(folder, blurred_copy(folder, tmp_path / "drafter", blur=0), device)
    stage.generate([random_prompt(5)], 60, seed=2**63 + 11, **sampling)
    assert stage.scheduler.draft_counts.accepted == stage.scheduler.draft_counts.drafted > 30
