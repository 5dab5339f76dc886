"""Stage runners chained in this process, for tests that need many models or splits."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import grpc
import numpy as np
import torch

from stagewise_proto.channels import SERVER_OPTIONS, Address
from stagewise_proto.files import read_config
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import wire
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import SchedulerLimits
from stagewise_stage import stall_detector
from stagewise_stage.execution.runner import Runner
from stagewise_stage.loader import config_of
from stagewise_stage.models.layer_groups import LayerGroups
from stagewise_stage.progress import Progress
from stagewise_stage.rpc.stage_service import StageService, StageSettings

PAGES, STEP_TOKENS, CONTEXT = 96, 48, 512


@contextmanager
def stage_servers(count):
    """For a real router, when a test must reach into the stages."""
    servers, addresses = [grpc.server(ThreadPoolExecutor(8), options=SERVER_OPTIONS) for _ in range(count)], []
    for server in servers:
        StageService(StageSettings(Address("127.0.0.1", 0), "cpu", threads=1)).add_to(server)
        addresses.append(f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
        server.start()
    try:
        # The children of this process are servers and browsers, whose CPU time says nothing about a step.
        with mock.patch.object(stall_detector, "child_process_seconds", lambda: 0):
            yield addresses
    finally:
        for server in servers:
            server.stop(0)


def _config(folder):
    return config_of(read_config(pb.ModelSource(name=str(folder))))


def _groups(folder):
    return LayerGroups(_config(folder).layer_shapes(torch.float32)).groups


def allowed_cuts(folder):
    """List every layer at which a stage may start, and then the model's end."""
    config = _config(folder)
    layers = config.num_hidden_layers
    return [layer for layer in range(layers) if not config.needs_previous_layer(layer)] + [layers]


def load(folder, start, end, dtype="float32", device="cpu", sequences=4, spec=None, **options):
    request = pb.LoadRequest(
        model=pb.ModelSpec(source=pb.ModelSource(name=str(folder)), dtype=dtype, **spec or {}),
        layers=pb.LayerRange(start=start, end=end),
        limits=pb.StepLimits(tokens=STEP_TOKENS, sequences=sequences, context=CONTEXT),
        **options,
    )
    runner = Runner(request, torch.device(device), threads=2, progress=Progress())
    runner.prepare(request)
    runner.allocate(
        pb.AllocateRequest(page_size=max(16, runner.loaded.page_multiple), pages=[PAGES] * len(_groups(folder)))
    )
    return runner


def generate(folder, cuts, prompts, max_tokens=4, drafter=None, **options):
    """Greedy completions, shaped like the API's, from stages that meet at `cuts`."""
    runners = [load(folder, start, end, **options) for start, end in itertools.pairwise(cuts)]
    page_size = max(16, runners[0].loaded.page_multiple)
    limits = SchedulerLimits(
        stages=1, lanes=1, tokens=STEP_TOKENS, sequences=len(prompts), draft_tokens=7 * bool(drafter)
    )
    groups = _groups(folder)
    cache = Cache(groups, [PAGES] * len(groups), PrefixHasher([], page_size), limits.tokens_in_flight)
    scheduler = Scheduler(limits, cache)
    tokens = {
        Request(prompt, SamplingParams(max_tokens + i % 3, top_logprobs=3)): [] for i, prompt in enumerate(prompts)
    }
    for request in tokens:
        request.look_up = drafter or request.look_up
        scheduler.add(request)
    while step := scheduler.schedule():
        sampled = wire.SampledTokens(pass_through(runners, wire.encode(step, cache)))
        scheduler.observe(step, 1, 1)  # Every step takes as long, so any draft is worth sending.
        for new_token in scheduler.complete(sampled.token_ids):
            tokens[new_token.request].append(sampled.token(*new_token))
    return list(map(as_completion, tokens.values()))


def pass_through(runners, step, fill_images=None):
    tensors = {}
    for runner in runners:
        checked = runner.check(step)
        buffer = runner.receive_buffer(checked)
        if tensors:
            buffer.copy_(torch.cat([tensor.flatten() for tensor in tensors.values()]))
        elif step.image_rows:
            fill_images(buffer, step)
        tensors = runner.run(checked, buffer)().tensors
        runner.declare_outputs(step)
    return pb.Result(**{name: np.asarray(tensor).tobytes() for name, tensor in tensors.items()})


def as_completion(tokens):
    return {"choices": [{"logprobs": _logprobs(tokens)}]}


def _logprobs(tokens):
    return {
        "tokens": [f"token_id:{token.id}" for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{f"token_id:{i}": value for i, value in token.alternatives} for token in tokens],
    }
