"""Holds the first stage's vision tower, and runs it on a thread of its own.

An image can take as long as hundreds of steps. On the compute thread it would stop every stream for that long. Here
it only shares the cores, or the GPU, with the steps.
"""

import gc
import hashlib
import logging
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from PIL import Image
from torch import Tensor

from stagewise_kernels.reference import Ops
from stagewise_proto import image_files
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_stage.execution.optional_parts import explain_error, without_router
from stagewise_stage.hardware.device import exit_if_broken
from stagewise_stage.loader import Loader
from stagewise_stage.progress import Progress
from stagewise_stage.vision.embedding_store import EmbeddingStore
from stagewise_stage.vision.tower_loader import TowerLoader
from stagewise_stage.vision.vision_tower import VisionTower

_log = logging.getLogger(__name__)


class _ImageAbandoned(Exception):
    """Nobody waits for the image any longer."""


class TowerSlot:
    """Holds one vision tower or none. If it cannot be had, the replies say why."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self._device = device
        self._thread = ThreadPoolExecutor(1, "tower", _enter_tower_thread, (device, threads))
        self._tower: VisionTower | None = None
        self._memory = pb.TowerMemory()
        self._request: pb.LoadRequest | None = None  # The Load for which the tower was made.
        self._error = ""
        self._is_wanted: Callable[[], bool] = lambda: True  # Whether somebody waits for the image in hand.

    def empty(self) -> None:
        """Free the tower's memory."""
        had_tower = self._tower is not None
        self._tower = self._request = None
        self._error = ""
        if had_tower:
            self._thread.submit(gc.collect).result()  # This comes after any image of the last epoch.
            torch.cuda.empty_cache()

    def empty_unless_made_for(self, request: pb.LoadRequest) -> None:
        """Free the tower if this Load changes anything, so that the layers can measure their own memory again."""
        if self._request != without_router(request):
            self.empty()

    def load(self, request: pb.LoadRequest, open_model: Callable[[], tuple[Loader, Ops]], progress: Progress) -> None:
        """Load the tower that a Load asks for and test it on an image, unless it is in memory already."""
        if self._tower:
            return
        self._request, self._error = without_router(request), ""
        try:
            loader, ops = open_model()
            tower_loader = TowerLoader(loader, request.tower, ops, accelerator=self._device.type == "cuda")
            tower = tower_loader.load(progress)
            if self._device.type == "cuda":  # The tower's own stream must find the weights complete.
                torch.cuda.current_stream(self._device).synchronize()
            self._thread.submit(_try_out, tower, loader.config.hidden_size).result()
        except Exception as error:
            self._error = explain_error(error)
            _log.warning("The vision tower cannot be used: %s", self._error)
            exit_if_broken(self._device)
            return
        for module in tower.modules():
            module.register_forward_pre_hook(self._stop_if_unwanted)
        self._tower, self._memory = tower, tower_loader.memory
        _log.info("Loaded the vision tower")

    def describe(self, loaded: pb.LoadReply) -> pb.LoadReply:
        """Return the reply about the layers, with the tower added."""
        both = pb.LoadReply(tower=self._memory if self._tower else None, tower_error=self._error)
        both.MergeFrom(loaded)
        return both

    def new_store(self) -> EmbeddingStore:
        """Return the store for a new epoch. Without a tower it has no room."""
        return EmbeddingStore(self._memory.kept_tokens if self._tower else 0)

    def encode(
        self, image: pb.ImagePiece, file: bytes, store: EmbeddingStore, is_wanted: Callable[[], bool]
    ) -> Future[pb.EncodeImageReply]:
        """Queue an image, whose embeddings go into `store`. The work stops soon after `is_wanted` turns false."""
        if hashlib.sha256(file).digest() != image.digest:
            raise StagewiseError(f"The link from the router has damaged image {image.image_id}.")
        return self._thread.submit(self._encode, image, file, store, is_wanted)

    def _encode(
        self, image: pb.ImagePiece, file: bytes, store: EmbeddingStore, is_wanted: Callable[[], bool]
    ) -> pb.EncodeImageReply:
        started = time.perf_counter()
        tower = self._tower
        if tower is None:
            raise StagewiseError("It has no vision tower.")
        store.make_room(image.image_id, image.tokens, image.kept_ids)
        self._is_wanted = is_wanted
        try:
            self._stop_if_unwanted()
            store.add(image.image_id, _embed(tower, image_files.decode(file), image.tokens))
        except _ImageAbandoned:
            raise StagewiseError(f"Image {image.image_id} is no longer wanted.") from None
        except Exception as error:  # Steps never see this image, so it harms only the requests that have it.
            _log.error("An image could not be encoded", exc_info=error)
            exit_if_broken(self._device)
            return pb.EncodeImageReply(error=explain_error(error))
        finally:
            self._is_wanted = lambda: True
        return pb.EncodeImageReply(seconds=time.perf_counter() - started)

    def _stop_if_unwanted(self, *_: object) -> None:
        if not self._is_wanted():
            raise _ImageAbandoned


def _enter_tower_thread(device: torch.device, threads: int) -> None:
    """Set up the tower's thread. The compute thread keeps its own stream and its own number of threads."""
    torch.set_grad_enabled(False)
    torch.get_num_threads()  # A thread's first call into torch resets its number of threads.
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.set_stream(torch.cuda.Stream(device))
        # cuDNN would plan anew for each size of image, and load kernels into memory that no plan has counted. These two
        # settings hold for the whole process, in which nothing else needs it.
        torch.backends.cudnn.enabled = False
        torch.backends.cuda.enable_cudnn_sdp(False)


def _embed(tower: VisionTower, image: Image.Image, tokens: int) -> Tensor:
    """Return an image's embeddings on the host. Raise unless they are as many as its prompt has room for."""
    expected = tower.geometry.tokens(image_files.ImageSize(image.height, image.width))
    if expected != tokens:  # This comes first, since the tower's memory is planned for that number.
        raise StagewiseError(f"It has {expected} tokens here, but {tokens} on the router. Run one release on both.")
    return _on_host(tower(image), tokens)


def _try_out(tower: VisionTower, hidden_size: int) -> None:
    _, width = _on_host(*tower.trial()).shape
    if width != hidden_size:
        raise StagewiseError(f"Its embeddings have {width} values, but the model's have {hidden_size}.")


def _on_host(embeddings: Tensor, tokens: int) -> Tensor:
    if len(embeddings) != tokens:
        raise StagewiseError(
            f"The vision tower gave {len(embeddings)} embeddings, where preprocessor_config.json promises {tokens}. "
            "Check that this file belongs to the model."
        )
    return embeddings.cpu().contiguous()
