"""Serves the files of the dashboard and of /docs. They hold no data, so they need no key: the pages ask for one."""

from importlib import resources
from pathlib import PurePath

from fastapi import APIRouter, HTTPException, Response

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def routes() -> APIRouter:
    """Return the routes for the pages and their files, which are read into memory once."""
    router = APIRouter(include_in_schema=False)
    files = {}
    for file in resources.files(__name__).iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            files[file.name] = file.read_bytes(), media_type

    @router.get("/dashboard/{name}")
    async def asset(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        content, media_type = files[name]
        return Response(content, media_type=media_type, headers=_HEADERS)

    @router.get("/")
    async def page() -> Response:
        return await asset("index.html")

    @router.get("/docs")
    async def reference() -> Response:
        return await asset("reference.html")

    return router
