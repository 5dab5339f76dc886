"""The Stage service. Each call is documented in stage.proto."""

import gc
import logging
import secrets
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

import grpc
import torch

from stagewise_kernels import selection
from stagewise_kernels.reference import Ops
from stagewise_proto import PROTOCOL_REVISION, VERSION
from stagewise_proto.channels import CHANNEL_OPTIONS, Address
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.stage_pb2_grpc import StageServicer, StageStub
from stagewise_stage.checkpoint import shards
from stagewise_stage.device import describe_device, open_device
from stagewise_stage.epoch import Epoch, LinkError
from stagewise_stage.loading import DTYPES, Loader
from stagewise_stage.progress import Progress
from stagewise_stage.runner import Runner

_log = logging.getLogger(__name__)
_PROBE_SECONDS = 5
_MAX_DETAIL = 6000  # gRPC drops a status whose text passes about 8 KiB.


@dataclass(frozen=True)
class StageSettings:
    listen: Address
    device: str
    threads: int
    layers: range | None = None
    advertise: Address | None = None
    attention_backend: str | None = None  # Overrides the router's choice.


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[None]:
    """The one place where errors become gRPC statuses."""
    try:
        yield
    except StagewiseError as error:
        _log.warning("%s", error)
        text = str(error) if len(str(error)) <= _MAX_DETAIL else f"{str(error)[:_MAX_DETAIL]}... (see the stage's log)"
        context.abort(
            grpc.StatusCode.ABORTED if isinstance(error, LinkError) else grpc.StatusCode.FAILED_PRECONDITION, text
        )
    except (MemoryError, torch.OutOfMemoryError):
        remedy = "Add stages, or lower --kv-cache-tokens or --max-num-batched-tokens."
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"It ran out of memory. {remedy}")


class StageService(StageServicer):
    def __init__(self, settings: StageSettings) -> None:
        self._settings = settings
        self._device = open_device(settings.device)
        self._id = secrets.token_hex(8)
        # All tensor work shares one thread, so a Load waits for an old epoch's last step.
        self._compute = ThreadPoolExecutor(1, "compute", self._enter_compute_thread)
        self._changing = threading.Lock()
        self._runner: Runner | None = None
        self._epoch: Epoch | None = None
        self._progress: Progress | None = None

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.StageInfo:
        runner, epoch, pinned, progress = self._runner, self._open_epoch(), self._settings.layers, self._progress
        return pb.StageInfo(
            stage_id=self._id,
            protocol_revision=PROTOCOL_REVISION,
            version=VERSION,
            device=describe_device(self._device, runner.held_bytes if runner else 0),
            advertised_address=str(self._settings.advertise or ""),
            pinned_layers=pb.LayerRange(start=pinned.start, end=pinned.stop) if pinned else None,
            loaded=runner.loaded if runner else None,
            epoch=epoch.number if epoch else 0,
            steps_done=epoch.steps_done if epoch else 0,
            progress=progress.report() if progress else None,
        )

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.ModelDescription:
        with _reported(context):
            loader, ops = self._loader(request.model)
            description = loader.describe(ops)
            description.digests.update(shards.digests(request.model.source))
            return description

    def Check(self, request: pb.CheckRequest, context: grpc.ServicerContext) -> pb.CheckReply:
        with _reported(context):
            loader, ops = self._loader(request.model)
            return loader.check(loader.layers(request.layers), ops)

    def Probe(self, request: pb.ProbeRequest, context: grpc.ServicerContext) -> pb.StageInfo:
        with _reported(context), grpc.insecure_channel(str(Address.parse(request.address)), CHANNEL_OPTIONS) as channel:
            try:
                info: pb.StageInfo = StageStub(channel).Info(pb.InfoRequest(), timeout=_PROBE_SECONDS)
            except grpc.RpcError as error:
                raise LinkError(
                    f"It cannot reach the next stage at {request.address}. "
                    "Open that port, or start the next stage with --advertise HOST:PORT."
                ) from error
            return info

    def Load(self, request: pb.LoadRequest, context: grpc.ServicerContext) -> pb.LoadReply:
        with _reported(context), self._between_epochs():
            layers, pinned = range(request.layers.start, request.layers.end), self._settings.layers
            if pinned and layers != pinned:
                raise StagewiseError(f"It was started with --layers {pinned.start}:{pinned.stop} and loads no others.")
            self._runner = self._epoch = None
            self._progress = progress = Progress(wanted=context.is_active)
            try:
                self._runner = self._compute.submit(self._load, request, progress).result()
            finally:
                self._progress = None
            _log.info("Loaded layers %d:%d of %s", layers.start, layers.stop, request.model.source.name)
            return self._runner.loaded

    def Allocate(self, request: pb.AllocateRequest, context: grpc.ServicerContext) -> pb.AllocateReply:
        with _reported(context), self._between_epochs():
            runner = self._loaded(request.load_id)
            self._compute.submit(runner.allocate, request).result()
            return pb.AllocateReply(fingerprint=runner.fingerprint)

    def Open(self, request: pb.OpenRequest, context: grpc.ServicerContext) -> Iterator[pb.Event]:
        with _reported(context):
            with self._between_epochs():
                runner = self._loaded(request.load_id)
                if not runner.fingerprint:
                    raise StagewiseError("It has no cache. Call Allocate first.")
                self._epoch = epoch = Epoch(request, runner, self._compute)
            try:
                if context.add_callback(epoch.end):  # False if the router has already gone.
                    yield from epoch.events()
            finally:
                epoch.end()

    def Forward(self, request_iterator: Iterator[pb.Frame], context: grpc.ServicerContext) -> pb.ForwardReply:
        with _reported(context):
            for frame in request_iterator:
                epoch = self._open_epoch()
                if epoch is None or frame.step.epoch != epoch.number:
                    raise StagewiseError(f"epoch {frame.step.epoch} is not open")
                epoch.receive(frame, request_iterator)
            return pb.ForwardReply()

    def _loader(self, spec: pb.ModelSpec) -> tuple[Loader, Ops]:
        loader = Loader(spec, self._device)
        return loader, selection.select(self._device, DTYPES[loader.dtype], threads=1).ops

    def _loaded(self, load_id: str) -> Runner:
        if self._runner is None or self._runner.loaded.load_id != load_id:
            raise StagewiseError("Another router has loaded it meanwhile. Stop that router, or use other stages.")
        return self._runner

    def _open_epoch(self) -> Epoch | None:
        epoch = self._epoch
        return epoch if epoch and not epoch.ended.is_set() else None

    @contextmanager
    def _between_epochs(self) -> Iterator[None]:
        with self._changing:
            # A router that has just exited may not have been missed yet.
            if self._epoch and not self._epoch.ended.wait(1):
                raise StagewiseError("It is serving another router. Stop that router, or use other stages.")
            yield

    def _enter_compute_thread(self) -> None:
        torch.set_grad_enabled(False)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    def _load(self, request: pb.LoadRequest, progress: Progress) -> Runner:
        gc.collect()  # The old weights must be gone before the new ones come.
        torch.cuda.empty_cache()
        request.attention_backend = self._settings.attention_backend or request.attention_backend
        return Runner(request, self._device, self._settings.threads, progress)
