"""Has the first stage encode the images that the scheduler asks for, and tells the scheduler what came of each."""

import asyncio
import logging
from collections.abc import Callable, Collection

import grpc

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine.streams import GenerationFailed
from stagewise_router.requests.request import Request
from stagewise_router.scheduling.image_pool import ImageJob
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.telemetry.metrics import Metrics
from stagewise_router.transport.ring import Ring

_log = logging.getLogger(__name__)
# A call that fails most likely means that the ring is breaking. If it has not after this long, the image is sent again.
_RETRY_SECONDS = 1
# A crash is seldom an image's doing. But one that keeps exhausting a stage's memory must not break the ring for ever.
_MOST_LOST_ENCODINGS = 3
_EPOCH_HAS_ENDED = grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.CANCELLED


class ImageFeed:
    """Runs one job at a time. `requests` is the engine's collection of open requests, which changes as they come."""

    def __init__(
        self,
        scheduler: Scheduler,
        requests: Collection[Request],
        metrics: Metrics,
        fail: Callable[[Request, Exception], None],
        go_on: Callable[[], None],
    ) -> None:
        self._scheduler = scheduler
        self._requests = requests
        self._metrics = metrics
        self._fail = fail
        self._go_on = go_on  # Called after each job, since more steps or another job may then be possible.
        self._task: asyncio.Task[None] | None = None

    def feed(self, ring: Ring) -> None:
        """Start the next job, if there is one."""
        if job := self._scheduler.next_image():
            self._task = asyncio.create_task(self._run(job, ring))

    def stop(self) -> None:
        """Cancel the job under way, if any."""
        if self._task:
            self._task.cancel()
            self._task = None
            self._scheduler.images.drop_job()

    def stop_if_unwanted(self, ended: Request) -> None:
        """Cancel the job under way, if it was only for a request that has now ended."""
        if self._scheduler.images.is_for(ended) and not self._waiting_requests():
            self.stop()

    async def _run(self, job: ImageJob, ring: Ring) -> None:
        header = pb.ImagePiece(
            image_id=job.image_id, tokens=job.image.tokens, kept_ids=job.kept_ids, digest=job.image.digest
        )
        pool = self._scheduler.images
        try:
            reply = await ring.encode_image(header, job.image.file)
        except grpc.aio.AioRpcError as error:
            _log.warning("The first stage did not encode an image: %s", error.details())
            if error.code() not in _EPOCH_HAS_ENDED:
                self._count_loss(error.details())
                self._go_on()
            await asyncio.sleep(_RETRY_SECONDS)
            self._task = None
            pool.drop_job()
        else:
            self._task = None
            if reply.error:
                for request in self._waiting_requests():
                    self._fail(request, GenerationFailed(f"An image could not be encoded. {reply.error}"))
                pool.drop_job()
            else:
                self._metrics.record_image(reply.seconds)
                pool.finish_job()
        self._go_on()

    def _count_loss(self, cause: str | None) -> None:
        for request in self._waiting_requests():
            request.blame.lost_encodings += 1
            if request.blame.lost_encodings >= _MOST_LOST_ENCODINGS:
                message = (
                    f"The first stage was lost {_MOST_LOST_ENCODINGS} times while it encoded this request's images"
                )
                self._fail(request, GenerationFailed(f"{message} ({cause}). Send smaller ones, or see its log."))

    def _waiting_requests(self) -> list[Request]:
        """List the open requests that have the job's image, and have not yet sent all of their prompt."""
        pool = self._scheduler.images
        return [request for request in self._requests if not request.scheduling.decoding and pool.is_for(request)]
