"""Decides which image the first stage encodes next, and which images' embeddings it keeps.

The stage encodes one image at a time, beside its steps. A request computes its prompt up to the first image that is
not ready, and waits there without holding anybody up. Images within a cached prefix are never needed at all.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from stagewise_router.requests.prompt_images import PromptImage
from stagewise_router.requests.request import Request
from stagewise_router.scheduling.step import Step


class ImageKey(NamedTuple):
    """Names an image's embeddings. Requests share them only if they may share the prefix cache."""

    cache_salt: str
    digest: bytes

    @classmethod
    def of(cls, request: Request, image: PromptImage) -> "ImageKey":
        return cls(request.cache_salt, image.digest)


class ImageJob(NamedTuple):
    """An image for the first stage to encode."""

    key: ImageKey
    image: PromptImage
    image_id: int
    kept_ids: Sequence[int]  # The stage drops all other images to make room.


class _KeptImage(NamedTuple):
    image_id: int
    tokens: int


class ImagePool:
    """Knows which embeddings the first stage has in this epoch. Any one image must fit into `capacity` tokens."""

    def __init__(self, capacity: int) -> None:
        self.job: ImageJob | None = None  # The one that is under way.
        self._capacity = capacity
        self._kept = OrderedDict[ImageKey, _KeptImage]()  # Least recently needed first.
        self._last_id = 0
        self._last_id_of_key: dict[str, int] = {}  # By the name of an API key. The one with the lowest is next.

    def id_of(self, request: Request, image: PromptImage) -> int:
        """Return the id under which the stage keeps an image that is ready."""
        return self._kept[ImageKey.of(request, image)].image_id

    def ready_tokens(self, request: Request) -> int:
        """Count a request's unscheduled tokens up to its first image that is not ready."""
        for key, image in _unscheduled_images(request):
            if key not in self._kept:
                return max(0, image.start - request.scheduling.scheduled)
        return request.unscheduled_tokens

    def is_waiting(self, request: Request) -> bool:
        """Say whether a request can go no further until an image is encoded."""
        return bool(request.images) and not request.scheduling.decoding and not self.ready_tokens(request)

    def start_job(self, running: Sequence[Request], in_flight: Iterable[Step]) -> ImageJob | None:
        """Return the next image that these requests lack, if the tower is free and there is room.

        API keys take turns, and each asks for its images in the order of its requests. Room is never taken from an
        image that its key needs sooner, or that another key is about to use. Those are ready, so they are soon used.
        """
        if self.job:
            return None
        prompts = _prompts_by_key(running)
        for key_name in sorted(prompts, key=lambda name: self._last_id_of_key.get(name, 0)):
            needed_sooner, missing = self._up_to_first_missing(prompts[key_name])
            if missing is None:
                continue
            key, image = missing
            if not self._fits_beside(needed_sooner, image.tokens):  # Only its own images are in the way.
                continue
            for other_name, requests in prompts.items():
                if other_name != key_name:
                    needed_sooner |= self._about_to_be_used(requests)
            if self._make_room(image.tokens, needed_sooner, _images_in(in_flight)):
                self._last_id += 1
                self._last_id_of_key[key_name] = self._last_id
                self.job = ImageJob(key, image, self._last_id, [each.image_id for each in self._kept.values()])
            return self.job
        return None

    def finish_job(self) -> None:
        """Note that the stage has the embeddings of the job that was under way."""
        assert self.job
        self._kept[self.job.key] = _KeptImage(self.job.image_id, self.job.image.tokens)
        self.job = None

    def drop_job(self) -> None:
        """Note that the job has failed or been cancelled. Any request that still needs its image gets a new one."""
        self.job = None

    def is_for(self, request: Request) -> bool:
        """Say whether the job under way is for one of a request's images."""
        return self.job is not None and any(ImageKey.of(request, image) == self.job.key for image in request.images)

    def _up_to_first_missing(
        self, requests: Iterable[Request]
    ) -> tuple[set[ImageKey], tuple[ImageKey, PromptImage] | None]:
        """Return the first image that these requests lack, if any, after those that they need before it."""
        ready: set[ImageKey] = set()
        for request in requests:
            for key, image in _unscheduled_images(request):
                if key not in self._kept:
                    return ready, (key, image)
                self._kept.move_to_end(key)
                ready.add(key)
        return ready, None

    def _about_to_be_used(self, requests: Sequence[Request]) -> set[ImageKey]:
        """Return the ready images of one API key's most urgent prompts. Its other prompts may wait for ever."""
        priority = requests[0].sampling.priority
        ready, _ = self._up_to_first_missing(each for each in requests if each.sampling.priority == priority)
        return ready

    def _fits_beside(self, images: set[ImageKey], tokens: int) -> bool:
        return sum(self._kept[key].tokens for key in images) + tokens <= self._capacity

    def _make_room(self, tokens: int, needed_sooner: set[ImageKey], being_read: set[ImageKey]) -> bool:
        """Forget images until so many more tokens fit, and say whether the stage may now drop all that are forgotten.

        If need be, this forgets an image that steps in flight still read. No further step takes it then, so newer
        requests cannot keep it in use for ever.
        """
        if not self._fits_beside(needed_sooner, tokens):
            return False
        excess = sum(each.tokens for each in self._kept.values()) + tokens - self._capacity
        candidates = [key for key in self._kept if key not in needed_sooner]
        for key in sorted(candidates, key=lambda key: key in being_read):
            if excess <= 0:
                break
            excess -= self._kept.pop(key).tokens
        return being_read <= self._kept.keys()


def _prompts_by_key(running: Iterable[Request]) -> dict[str, list[Request]]:
    """Group the requests that have some of their prompt left to send by the name of their API key, in their order."""
    prompts: dict[str, list[Request]] = {}
    for request in running:
        if not request.scheduling.decoding:
            prompts.setdefault(request.scheduling.key_name, []).append(request)
    return prompts


def _unscheduled_images(request: Request) -> Iterator[tuple[ImageKey, PromptImage]]:
    """Yield a request's images of which some embeddings have yet to go into a step."""
    for image in request.images:
        if image.end > request.scheduling.scheduled:
            yield ImageKey.of(request, image), image


def _images_in(steps: Iterable[Step]) -> set[ImageKey]:
    """Return the images that these steps read. A job could overtake them on the way to the stage."""
    chunks = (chunk for step in steps for chunk in step.chunks)
    return {
        ImageKey.of(request, image)
        for request, start, end, _ in chunks
        for image in request.images
        if image.overlaps(start, end)
    }
