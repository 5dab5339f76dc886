"""Assembles the HTTP application from its routes, the key check and the error handlers."""

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from stagewise_proto import VERSION
from stagewise_router.api import dashboard
from stagewise_router.api.access import http_caller
from stagewise_router.api.anthropic.anthropic_errors import error_response
from stagewise_router.api.anthropic.anthropic_routes import add_anthropic_routes
from stagewise_router.api.api_errors import EXPECTED_ERRORS, translate
from stagewise_router.api.cluster_routes import cluster_routes
from stagewise_router.api.connections.body_budget import BodyBudget
from stagewise_router.api.generation_routes import add_generation_routes
from stagewise_router.api.http_input import add_body_schemas
from stagewise_router.api.ignored_fields import IGNORED_HEADER
from stagewise_router.api.intake import Intake
from stagewise_router.api.missing_routes import missing_route
from stagewise_router.api.model_routes import add_model_routes
from stagewise_router.api.monitoring_routes import add_probe_routes, add_status_routes
from stagewise_router.api.reply_schemas import add_reply_schemas
from stagewise_router.api.responses.response_routes import add_response_routes
from stagewise_router.keys.keyring import Keyring
from stagewise_router.router import Router


def create_app(router: Router, bodies: BodyBudget) -> FastAPI:
    """Return the ASGI application that serves the router's HTTP API and dashboard."""
    settings = router.settings
    # FastAPI's own reference pages load their scripts from another host, so `dashboard` serves /docs.
    app = FastAPI(title="Stagewise", version=VERSION, docs_url=None, redoc_url=None)
    app.state.body_budget = bodies
    for kind in *EXPECTED_ERRORS, Exception:
        app.add_exception_handler(kind, _on_error)
    if settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "request-id", "retry-after", IGNORED_HEADER],
        )

    protected = _routes_behind_key(router.keyring)
    intake = Intake(router, settings.strict_requests)
    add_generation_routes(protected, intake)
    add_response_routes(protected, intake)
    add_anthropic_routes(protected, intake)
    add_model_routes(protected, intake)
    add_status_routes(protected, router)
    app.include_router(protected)

    app.include_router(cluster_routes(router))
    app.include_router(dashboard.routes())
    add_probe_routes(app.router, router)
    add_body_schemas(app)
    add_reply_schemas(app)
    return app


def _routes_behind_key(keyring: Keyring) -> APIRouter:
    """Return an empty set of routes that all demand an API key, if there are any."""
    if not keyring.asks_for_key:
        return APIRouter()

    async def authorize(request: Request) -> None:
        http_caller(request, keyring)

    # HTTPBearer checks nothing here. It makes the page at /docs ask for the key.
    return APIRouter(dependencies=[Depends(HTTPBearer(auto_error=False)), Depends(authorize)])


async def _on_error(request: Request, error: Exception) -> Response:
    """Answer any failure, in the shape that the clients of the request's route expect."""
    path = request.scope["path"]
    if isinstance(error, HTTPException):  # Starlette raises these when no route matches.
        failure = missing_route(request.method, path, error.status_code)
    else:
        failure = translate(error)
    return error_response(failure, path)
