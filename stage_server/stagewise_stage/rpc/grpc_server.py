"""Puts a stage on the network, with the standard health and reflection services."""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from stagewise_proto.channels import SERVER_OPTIONS, Address, favour_latency
from stagewise_proto.errors import StagewiseError
from stagewise_proto.v1 import stage_pb2
from stagewise_stage.rpc import stage_metrics
from stagewise_stage.rpc.farewell import Farewell
from stagewise_stage.rpc.stage_service import StageService, StageSettings

_log = logging.getLogger(__name__)
_RPC_THREADS = 64  # Each open stream holds one, and those of a lost router linger until they time out.


def start(settings: StageSettings, farewell: Farewell | None = None) -> tuple[grpc.Server, Address]:
    """Start a stage. Return its server and the address that it listens on, which matters if port 0 was asked for."""
    favour_latency()
    server = grpc.server(
        ThreadPoolExecutor(_RPC_THREADS, "rpc"),
        interceptors=settings.credentials.interceptors(),
        options=SERVER_OPTIONS,
    )
    try:
        port = settings.credentials.listen(server, settings.listen)
    except RuntimeError as error:
        raise StagewiseError(
            f"Cannot listen on {settings.listen}: the port is in use or the address is not this host's. "
            "Choose another with --listen."
        ) from error
    service = StageService(settings, farewell)
    service.add_to(server)
    if settings.metrics_port is not None:
        where = stage_metrics.serve(Address(settings.listen.host, settings.metrics_port), service.inspect)
        _log.info("Metrics at http://%s/metrics", where)

    name = stage_pb2.DESCRIPTOR.services_by_name["Stage"].full_name
    checks = health.HealthServicer()
    checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection([name, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    gc.freeze()  # Without this, a full collection would walk all of torch's objects in the middle of a step.
    server.start()
    return server, Address(settings.listen.host, port)
