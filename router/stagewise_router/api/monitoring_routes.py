"""The routes that report on the server itself: its status, health, version and metrics."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from stagewise_proto import VERSION
from stagewise_router.api.body import Json
from stagewise_router.api.relay.relay_frames import REPLICA_PATH
from stagewise_router.api.relay.resumption import vocabulary_digest
from stagewise_router.router import Router

_TIMELINE_STEPS = 128  # The dashboard fetches this many every second, and draws the last few trips round the ring.
_MAX_PORT = 65535
_DEFAULT_PORT_OFFSET = 100


def add_status_routes(routes: APIRouter, router: Router) -> None:
    """Add the routes that `stagewise status` and the dashboard read."""

    @routes.get("/status")
    async def status() -> Response:
        """Return the state of the router, its cache and each stage."""
        return JSONResponse(router.status())

    @routes.get("/status/timeline")
    async def timeline() -> Response:
        """Return when each stage received, started, computed and sent each of the latest steps, in seconds from now."""
        return JSONResponse(router.serving().engine.ring.timeline.latest(_TIMELINE_STEPS))


def add_probe_routes(routes: APIRouter, router: Router) -> None:
    """Add the routes that load balancers and Prometheus call, which need no API key."""

    @routes.get("/health")
    async def health() -> Json:
        """Answer 200 while the whole ring can serve, and otherwise 503 with the cause."""
        router.check_health()
        return {"status": "ok"}

    @routes.get(REPLICA_PATH)
    async def replica() -> Json:
        """Tell a gateway which model this router serves, whether it can now, and how busy it is."""
        report = router.describe_replica()
        if report["state"] != "starting":
            serving = router.serving()
            report["vocabulary"] = vocabulary_digest(serving.engine, serving.text).hex()
        return report

    @routes.get("/version")
    async def version() -> Json:
        """Return the router's version."""
        return {"version": VERSION}

    @routes.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        """Return the router's metrics in Prometheus's text format."""
        return Response(generate_latest(router.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @routes.get("/metrics/targets")
    async def metrics_targets(
        port_offset: Annotated[int, Query(ge=1, le=_MAX_PORT)] = _DEFAULT_PORT_OFFSET,
    ) -> list[Json]:
        """List every stage and spare for Prometheus's HTTP service discovery.

        Each one's `--metrics-port` is taken to be its own port plus `port_offset`.
        """
        return [
            {"targets": [str(each.shifted(port_offset))], "labels": {"address": str(each), "host": each.host}}
            for each in router.members()
            if each.port + port_offset <= _MAX_PORT
        ]
