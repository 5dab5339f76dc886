"""The Stage service. Each call is documented in stage.proto."""

import gc
import itertools
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import grpc
import torch

from stagewise_kernels import selection
from stagewise_kernels.reference import Ops
from stagewise_proto import PROTOCOL_REVISION, VERSION, framing, shared_memory
from stagewise_proto.channels import Address
from stagewise_proto.checksums import DamagedMessage
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import StagewiseError, describe_layers
from stagewise_proto.features import Feature
from stagewise_proto.limits import MAX_IMAGE_BYTES
from stagewise_proto.links import LinkError
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_proto.v1.stage_pb2_grpc import StageServicer, add_StageServicer_to_server
from stagewise_stage.checkpoint import shards
from stagewise_stage.drafting.drafter_slot import DrafterSlot
from stagewise_stage.execution.runner import Runner
from stagewise_stage.group.leading_runner import LeadingRunner
from stagewise_stage.group.own_rank import OwnRank
from stagewise_stage.group.rank_group import RankGroup
from stagewise_stage.group.rank_link import MessageKind
from stagewise_stage.group.rank_setup import RankSetup
from stagewise_stage.hardware.device import OUT_OF_MEMORY, exit_if_broken
from stagewise_stage.hardware.speed import measure_speed
from stagewise_stage.loader import DTYPES, Loader
from stagewise_stage.progress import Progress
from stagewise_stage.rpc import next_stage
from stagewise_stage.rpc.compute_thread import PATIENCE_SECONDS, ComputeThread, wait_while_wanted
from stagewise_stage.rpc.epoch import Epoch
from stagewise_stage.rpc.farewell import Farewell
from stagewise_stage.rpc.lease import TAKEN, Lease
from stagewise_stage.rpc.ledger import Ledger
from stagewise_stage.rpc.prefetch import fetch_files
from stagewise_stage.rpc.step_worker import StepWorker
from stagewise_stage.stall_detector import StallDetector
from stagewise_stage.vision.tower_loader import TowerLoader
from stagewise_stage.vision.tower_slot import TowerSlot

_log = logging.getLogger(__name__)
_MAX_DETAIL = 6000  # gRPC drops a status whose text passes about 8 KiB.
_MAX_LEASE_SECONDS = 3600  # A router that dies can keep others from the stage for no longer than this.
# A supervised stage exits once a step has been stuck for this many leases. By then its router has given up on it.
_STUCK_LEASES_BEFORE_EXIT = 12
# While a group of ranks serves, it gives up on one of them after this share of a lease, and so within --stage-timeout.
_STUCK_RANK_LEASES = 0.7


@dataclass(frozen=True)
class StageSettings:
    """What a stage is started with. Everything about the model comes later, from a router."""

    listen: Address
    device: str
    threads: int
    layers: range | None = None  # If set, the stage loads these and no others.
    advertise: Address | None = None
    attention_backend: str | None = None  # Overrides the router's choice.
    credentials: Credentials = field(default_factory=Credentials)
    metrics_port: int | None = None
    takes_every_core: bool = False
    kernel_check: str | None = None  # Overrides the router's choice.
    supervised: bool = False  # Whether a parent process starts the stage again when it exits.
    rank_setup: RankSetup | None = None  # Set if this is rank 0 of several.
    expert_parallel: bool = False  # If set, it applies whatever the router asks for.


def _status_of(error: StagewiseError) -> grpc.StatusCode:
    if isinstance(error, DamagedMessage):  # The link into this stage is at fault.
        return grpc.StatusCode.DATA_LOSS
    if isinstance(error, next_stage.DamagedOnTheWayOut):  # The link out of it is at fault.
        return grpc.StatusCode.OUT_OF_RANGE
    if isinstance(error, LinkError):  # The link out of it is at fault, or the next stage.
        return grpc.StatusCode.ABORTED
    return grpc.StatusCode.FAILED_PRECONDITION


@contextmanager
def _reported(context: grpc.ServicerContext) -> Iterator[None]:
    """Turn the block's errors into the gRPC status of a call. This is the one place that does so."""
    try:
        yield
    except StagewiseError as error:
        _log.warning("%s", error)
        text = str(error)
        if len(text) > _MAX_DETAIL:
            text = f"{text[:_MAX_DETAIL]}... (see the stage's log)"
        context.abort(_status_of(error), text)
    except (MemoryError, torch.OutOfMemoryError):
        context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, OUT_OF_MEMORY)


class StageService(StageServicer):
    """Answers a router's calls. It holds at most one range of layers, and one open epoch."""

    def __init__(self, settings: StageSettings, farewell: Farewell | None = None) -> None:
        self._settings = settings
        self._farewell = farewell or Farewell()
        self._own = OwnRank(settings.device, settings.threads, settings.takes_every_core, settings.rank_setup)
        self._group = RankGroup(self._own)
        self._device = self._own.device
        self._id = secrets.token_hex(8)
        self._lease = Lease()
        self._stall_detector = StallDetector()
        self._ledger = Ledger()
        self._compute = ComputeThread(self._group, self._stall_detector)
        self._changing = threading.Lock()  # Held by a Load, an Allocate or the start of an Open.
        self._runner: Runner | None = None
        self._drafter = DrafterSlot(self._device, settings.threads)
        self._tower = TowerSlot(self._device, settings.threads)
        self._epoch: Epoch | None = None
        self._speed = 0.0
        self._fetches: list[Progress] = []  # One that its router has given up still finishes the file in hand.

    def add_to(self, server: grpc.Server) -> None:
        """Register this service with a gRPC server."""
        # Frames and events pass through these two as bytes, since that is what their checksums cover.
        handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Forward": grpc.stream_unary_rpc_method_handler(self.Forward, None, pb.ForwardReply.SerializeToString),
            "Open": grpc.unary_stream_rpc_method_handler(self.Open, pb.OpenRequest.FromString, None),
        }
        name = pb.DESCRIPTOR.services_by_name["Stage"].full_name
        # Being added first, they replace the generated handlers.
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        add_StageServicer_to_server(self, server)

    def Info(self, request: pb.InfoRequest, context: grpc.ServicerContext) -> pb.StageInfo:
        """Return the stage's identity, its device, and what it has loaded."""
        runner = self._runner
        epoch = self._open_epoch()
        pinned = self._settings.layers
        return pb.StageInfo(
            stage_id=self._id,
            protocol_revision=PROTOCOL_REVISION,
            version=VERSION,
            features=list(Feature),
            device=self._own.describe_device(has_model=runner is not None),
            advertised_address=str(self._settings.advertise or ""),
            pinned_layers=pb.LayerRange(start=pinned.start, end=pinned.stop) if pinned else None,
            loaded=self._tower.describe(self._drafter.describe(runner.loaded)) if runner else None,
            epoch=epoch.number if epoch else 0,
            steps_done=epoch.steps_done if epoch else 0,
            pulse=self._pulse(),
            free_shared_bytes=shared_memory.free_bytes(),
        )

    def Inspect(self, request: pb.InspectRequest, context: grpc.ServicerContext) -> pb.Inspection:
        """Return the stage's state, counters and latest steps."""
        return self.inspect()

    def inspect(self) -> pb.Inspection:
        """Return the reply to Inspect, from which the metrics are made too."""
        runner = self._runner
        epoch = self._open_epoch()
        pulse = self._pulse()
        if epoch:
            state = "serving"
        elif runner:
            state = "loaded"
        else:
            state = pulse.progress.phase or "empty"
        loaded = runner.loaded if runner else pb.LoadReply()
        inspection = pb.Inspection(
            state=state,
            model=loaded.model.source.name,
            layers=f"{loaded.layers.start}:{loaded.layers.end}" if runner else "",
            backends=loaded.backends,
            device=self._own.describe_device(has_model=runner is not None),
            weight_bytes=loaded.weight_bytes,
            ranks=loaded.ranks,
            pools=runner.pools if runner else (),
            next_stage=epoch.next_address if epoch else "",
            pulse=pulse,
        )
        self._ledger.fill(inspection)
        return inspection

    def Watch(self, request_iterator: Iterator[pb.Beat], context: grpc.ServicerContext) -> Iterator[pb.Pulse]:
        """Keep the lease for a router while its heartbeats arrive, and answer each of them."""
        with _reported(context):
            first = next(request_iterator, pb.Beat())
            if not first.router_id or not 0 < first.lease_seconds <= _MAX_LEASE_SECONDS:
                raise StagewiseError("A heartbeat needs a router_id, and a lease of up to an hour.")
            with self._lease.held_by(first.router_id, first.lease_seconds), self._farewell.listening() as hear:
                for beat in itertools.chain([first], request_iterator):
                    self._lease.renew(first.router_id, first.lease_seconds)
                    hear(beat)
                    pulse = self._pulse()
                    self._exit_if_stuck(pulse, first.lease_seconds)
                    yield pulse

    def Measure(self, request: pb.MeasureRequest, context: grpc.ServicerContext) -> pb.Speed:
        """Return the device's speed. It is measured at the first call."""
        with _reported(context):
            if not self._speed:
                self._lease.admit(request.router_id)
                self._speed = self._compute.run(self._measure_speed, context)
            return pb.Speed(bytes_per_second=self._speed)

    def Describe(self, request: pb.DescribeRequest, context: grpc.ServicerContext) -> pb.ModelDescription:
        """Return the sizes of a model's layers, and digests of its files."""
        with _reported(context):
            loader, ops = self._loader(request.model)
            description = loader.describe(ops, self._group.size)
            description.digests.update(shards.digests(request.model.source))
            return description

    def Check(self, request: pb.CheckRequest, context: grpc.ServicerContext) -> pb.CheckReply:
        """Check a range of layers against the checkpoint's headers, without loading it."""
        with _reported(context):
            loader, ops = self._loader(request.model)
            return loader.check(loader.layers(request.layers), ops, self._group.size)

    def CheckTower(self, request: pb.CheckTowerRequest, context: grpc.ServicerContext) -> pb.CheckTowerReply:
        """Check a model's vision tower against the checkpoint's headers, and return its sizes."""
        with _reported(context):
            loader, ops = self._loader(request.model)
            return TowerLoader(loader, request.tower, ops, accelerator=self._device.type == "cuda").check()

    def Probe(self, request: pb.ProbeRequest, context: grpc.ServicerContext) -> pb.StageInfo:
        """Return the Info of another stage, which shows that this one can reach it."""
        with _reported(context), next_stage.probing(request, self._settings.credentials) as dialled:
            return dialled.info

    def MeasureLink(self, request: pb.ProbeRequest, context: grpc.ServicerContext) -> pb.Link:
        """Time the link from this stage to another."""
        with _reported(context), next_stage.probing(request, self._settings.credentials) as dialled:
            return dialled.measure()

    def Discard(self, request_iterator: Iterator[pb.Frame], context: grpc.ServicerContext) -> pb.ForwardReply:
        """Drop the frames that another stage sends to time its link."""
        for _ in request_iterator:
            pass
        return pb.ForwardReply()

    def Fetch(self, request: pb.LoadRequest, context: grpc.ServicerContext) -> pb.FetchReply:
        """Download the files of a later Load, while steps go on."""
        with _reported(context):
            self._lease.admit(request.router_id)
            progress = Progress(wanted=context.is_active)
            self._fetches.append(progress)
            try:
                fetch_files(request, self._loader, progress)
            finally:
                self._fetches.remove(progress)
            return pb.FetchReply()

    def Load(self, request: pb.LoadRequest, context: grpc.ServicerContext) -> pb.LoadReply:
        """Load a range of layers, unless it is in memory already."""
        with _reported(context), self._between_epochs(request.router_id, context):
            layers = range(request.layers.start, request.layers.end)
            pinned = self._settings.layers
            if pinned and layers != pinned:
                raise StagewiseError(f"It was started with --layers {pinned.start}:{pinned.stop} and loads no others.")
            return self._compute.run(lambda: self._load(request, Progress(wanted=context.is_active)), context)

    def Allocate(self, request: pb.AllocateRequest, context: grpc.ServicerContext) -> pb.AllocateReply:
        """Create the cache, and warm up on it."""
        with _reported(context), self._between_epochs(request.router_id, context):
            return self._compute.run(lambda: self._allocate(request), context)

    def Open(self, request: pb.OpenRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        """Open an epoch, and stream its events until it ends."""
        with _reported(context):
            with self._between_epochs(request.router_id, context):
                # On the compute thread, this comes after all steps of older epochs.
                runner = self._compute.run(lambda: self._tested_runner(request), context)
                worker = StepWorker(runner, self._drafter.new_service(), self._compute, self._stall_detector)
                images = self._tower.new_store()
                epoch = self._epoch = Epoch(request, worker, images, self._ledger, self._settings.credentials)
            try:
                epoch.adopt(context)
                if context.add_callback(epoch.close):  # False if the router has already gone.
                    yield from epoch.events()
            finally:
                epoch.end()

    def Forward(self, request_iterator: Iterator[bytes], context: grpc.ServicerContext) -> pb.ForwardReply:
        """Take steps from the router or the previous stage. The first says which epoch the call belongs to."""
        with _reported(context):
            first = next(request_iterator, None)
            if first is None:
                return pb.ForwardReply()
            epoch = self._open_epoch()
            if epoch is None or not epoch.owns(first):
                raise StagewiseError(f"epoch {framing.parse(first).step.epoch} is not open")
            epoch.adopt(context)
            epoch.receive(itertools.chain([first], request_iterator))
            return pb.ForwardReply()

    def Cancel(self, request: pb.CancelRequest, context: grpc.ServicerContext) -> pb.CancelReply:
        """Skip these steps of the open epoch, unless they have begun already."""
        epoch = self._open_epoch()
        if epoch and epoch.number == request.epoch:
            epoch.cancel(request.numbers)
        return pb.CancelReply()

    def EncodeImage(
        self, request_iterator: Iterator[pb.ImagePiece], context: grpc.ServicerContext
    ) -> pb.EncodeImageReply:
        """Run the vision tower on an image, and keep the embeddings for the open epoch's steps."""
        with _reported(context):
            first = next(request_iterator, pb.ImagePiece())
            epoch = self._open_epoch()
            if epoch is None or epoch.number != first.epoch:
                raise StagewiseError(f"epoch {first.epoch} is not open")
            file = bytearray(first.data)
            for piece in request_iterator:
                file += piece.data
                if len(file) > MAX_IMAGE_BYTES:
                    raise StagewiseError(f"An image may have {MAX_IMAGE_BYTES} bytes.")
            images, ended = epoch.images, epoch.ended
            del epoch  # It holds the layers, which a Load may want to free while this call still waits.
            reply = self._tower.encode(first, bytes(file), images, lambda: context.is_active() and not ended.is_set())
            wait_while_wanted(lambda: futures.wait([reply], PATIENCE_SECONDS).done, context)
            return reply.result()

    def _exit_if_stuck(self, pulse: pb.Pulse, lease_seconds: float) -> None:
        """Give up on a step that is stuck. No thread can be stopped from outside, so only a new process helps."""
        long_limit = _STUCK_LEASES_BEFORE_EXIT * lease_seconds  # A rank that is loading may well be slow to answer.
        self._group.exit_if_stuck(pulse, _STUCK_RANK_LEASES * lease_seconds if self._open_epoch() else long_limit)
        if self._settings.supervised and pulse.stalled_seconds > long_limit:
            _log.error("A step has been stuck for %.0f s, so this stage exits.", pulse.stalled_seconds)
            os._exit(1)

    def _pulse(self) -> pb.Pulse:
        pulse = self._group.pulse()
        pulse.stalled_seconds = self._stall_detector.stalled_seconds()
        if self._group.size > 1 and self._device.type == "cpu":  # This rank sleeps while it waits for a slower one.
            pulse.stalled_seconds = min(pulse.stalled_seconds, self._group.hung_seconds(pulse))
        if epoch := self._open_epoch():
            pulse.idle_seconds = epoch.idle_seconds()
            pulse.steps_received = epoch.steps_received
        fetches = [progress.report() for progress in self._fetches.copy()]
        if fetches and not pulse.progress.total_bytes:
            pulse.progress.CopyFrom(max(fetches, key=lambda report: report.done_bytes))
        pulse.is_leaving = self._farewell.is_leaving
        pulse.compute_seconds = self._ledger.compute_seconds
        pulse.clock = time.perf_counter()
        return pulse

    def _loader(self, spec: pb.ModelSpec) -> tuple[Loader, Ops]:
        loader = Loader(spec, self._device, self._settings.expert_parallel)
        return loader, selection.select(self._device, DTYPES[loader.dtype], threads=1).ops

    def _measure_speed(self) -> float:
        with self._own.launch_stalls.busy(), self._group.on_all_ranks(MessageKind.MEASURE):
            speed = measure_speed(self._device, self._settings.threads, self._own.collectives)
        self._group.answers()
        return speed

    def _runner_of(self, load_id: str) -> Runner:
        if self._runner is None or self._runner.loaded.load_id != load_id:
            raise StagewiseError("Another router has loaded it meanwhile. Stop that router, or use other stages.")
        return self._runner

    def _tested_runner(self, request: pb.OpenRequest) -> Runner:
        """Return the runner for a new epoch, once it has run a dummy step.

        Without that test, a stage that fails every step would get the requests blamed, one by one.
        """
        runner = self._runner_of(request.load_id)
        runner.check_cache_user(request.router_id)
        try:
            runner.run_dummy_step([1])
        except Exception as error:
            exit_if_broken(self._device)
            raise StagewiseError(f"It cannot run a step ({error}). See its log, and restart it.") from error
        return runner

    def _open_epoch(self) -> Epoch | None:
        epoch = self._epoch
        return epoch if epoch and not epoch.ended.is_set() else None

    @contextmanager
    def _between_epochs(self, router: str, context: grpc.ServicerContext) -> Iterator[None]:
        """Let one call at a time change the stage, while no epoch is open. The lease's holder may end an open one."""
        wait_while_wanted(lambda: self._changing.acquire(timeout=PATIENCE_SECONDS), context)
        try:
            is_holder = self._lease.admit(router)
            if self._epoch and is_holder:  # If the network failed, the old epoch may not know yet that it is over.
                self._epoch.close()
            if self._epoch and not self._epoch.ended.wait(PATIENCE_SECONDS):
                raise StagewiseError(TAKEN)
            self._epoch = None
            self._own.is_loading_or_warming_up = True
            yield
        finally:
            self._own.is_loading_or_warming_up = False
            self._changing.release()

    def _load(self, request: pb.LoadRequest, progress: Progress) -> pb.LoadReply:
        request.attention_backend = self._settings.attention_backend or request.attention_backend
        request.kernel_check = self._settings.kernel_check or request.kernel_check
        request.expert_parallel = self._settings.expert_parallel
        self._drafter.empty_unless_made_for(request)
        self._tower.empty_unless_made_for(request)
        if not (self._runner and self._runner.holds(request)):
            self._runner = None
            self._drafter.empty()
            self._tower.empty()
            self._own.progress = progress
            gc.collect()  # The old weights must be gone before the new ones come.
            torch.cuda.empty_cache()
            try:
                if self._group.size > 1:
                    self._runner = LeadingRunner(request, self._group, progress)
                else:
                    self._runner = Runner(request, self._device, self._settings.threads, progress)
            finally:
                self._own.progress = None
            layers = describe_layers(range(request.layers.start, request.layers.end), self._runner.loaded.model_layers)
            _log.info("Loaded layers %s of %s", layers, request.model.source.name)
        loaded = self._runner.prepare(request)
        self._own.progress = progress
        try:
            if request.HasField("tower") and self._runner.is_first:
                self._tower.load(request, lambda: self._loader(request.model), progress)
            if request.HasField("drafter") and self._runner.is_last:
                self._drafter.load(request, progress)
        finally:
            self._own.progress = None
        return self._tower.describe(self._drafter.describe(loaded))

    def _allocate(self, request: pb.AllocateRequest) -> pb.AllocateReply:
        reply = self._drafter.allocate(request, self._runner_of(request.load_id))
        return pb.AllocateReply(fingerprint=reply.fingerprint, loaded=self._tower.describe(reply.loaded))
