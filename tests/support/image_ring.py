"""The router's parts and stage runners chained in this process, for conversations with images."""

import hashlib
import itertools

import torch

from stagewise_proto import image_files
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.api.messages import ChatFields
from stagewise_router.engine import wire
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.media.image_prompt import CheckedImage, ImagePromptWriter
from stagewise_router.media.model_vision import ModelVision
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import SchedulerLimits
from stagewise_router.settings import RouterSettings
from stagewise_router.text.chat import detection
from stagewise_router.text.chat.conversation import Conversation
from stagewise_router.text.tokenizer import Tokenizer
from stagewise_stage.loader import Loader
from stagewise_stage.progress import Progress
from stagewise_stage.vision.tower_slot import TowerSlot
from support import drawings, in_process


def checked(picture):
    file = drawings.saved(picture)
    return CheckedImage(file, hashlib.sha256(file).digest(), image_files.checked_size(file))


class Prompter:
    """Writes prompts as the router does."""

    def __init__(self, folder, **settings):
        settings = RouterSettings(str(folder), **settings)
        source = pb.ModelSource(name=str(folder))
        self.tokenizer = Tokenizer(source)
        self.vision = ModelVision.read(settings, source)
        renderer = detection.choose_renderer(settings, self.tokenizer)
        self._writer = ImagePromptWriter(self.vision, renderer, self.tokenizer.added)

    def write(self, messages):
        body = ChatFields.from_fields({"messages": drawings.for_chat_completions(messages)})
        images = dict(zip(body.image_urls(), map(checked, drawings.pictures_in(messages)), strict=True))
        chat = Conversation([message.for_template() for message in body.messages])
        return self._writer.write(chat, images, lambda text: None)


def generate(folder, cuts, conversations, max_tokens=6, drafter=None, device="cpu", overrides=None, **options):
    """Return greedy completions, shaped like the API's, from stages that meet at `cuts`.

    `overrides` are the settings of --mm-processor-kwargs.
    """
    prompter = Prompter(folder, processor_overrides=overrides or {})
    spec = prompter.vision.tower_spec(in_process.CONTEXT)
    runners = [
        in_process.load(folder, *ends, tower=spec, device=device, **options) for ends in itertools.pairwise(cuts)
    ]
    slot, model = TowerSlot(torch.device(device), threads=1), runners[0].loaded.model
    slot.load(
        pb.LoadRequest(tower=spec), lambda: (Loader(model, runners[0].device), runners[0].executor.ops), Progress()
    )
    loaded = slot.describe(pb.LoadReply())
    assert not loaded.tower_error
    store = slot.new_store()

    rules = runners[0].executor.rules
    limits = SchedulerLimits(
        1, 1, in_process.STEP_TOKENS, len(conversations), 7 if drafter else 0, image_tokens=spec.most_tokens
    )
    cache = Cache(rules.groups, rules.pools, PrefixHasher([], rules.page_size), limits.tokens_in_flight)
    scheduler = Scheduler(limits, cache)
    tokens = {}
    for prompt, images in map(prompter.write, conversations):
        request = Request(prompt, SamplingParams(max_tokens, top_logprobs=3), images=images)
        request.look_up = drafter or request.look_up
        scheduler.add(request)
        tokens[request] = []

    def fill_images(buffer, step):
        store.copy_into(buffer, step.image_rows)

    while scheduler.running or scheduler.waiting:
        step = scheduler.schedule()
        if step:
            message = wire.encode(step, cache)
            wire.add_images(message, step, scheduler.images)
            sampled = wire.SampledTokens(in_process.pass_through(runners, message, fill_images))
            scheduler.observe(step, 1, 1)
            for new_token in scheduler.complete(sampled.token_ids):
                tokens[new_token.request].append(sampled.token(*new_token))
        else:
            _, image, image_id, kept_ids = scheduler.next_image()
            header = pb.ImagePiece(image_id=image_id, tokens=image.tokens, kept_ids=kept_ids, digest=image.digest)
            assert not slot.encode(header, image.file, store, lambda: True).result().error
            scheduler.images.finish_job()
    return [in_process.as_completion(each) for each in tokens.values()]
