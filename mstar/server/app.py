"""The ASGI application."""

import functools
import time
from collections.abc import Sequence
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from mstar import __version__
from mstar.api.sockets import SocketWork
from mstar.engine import Engine
from mstar.errors import Aborted, RequestError
from mstar.server import timelines
from mstar.server.guards import OPEN_PATHS, RequireKey
from mstar.server.openapi import describe_api
from mstar.server.origins import RefuseForeignOrigins
from mstar.server.playground import description
from mstar.server.playground.files import ServePage
from mstar.server.request_ids import RecordRequests
from mstar.server.responses import error_response
from mstar.server.routes import (
    audio,
    generate,
    images,
    models,
    openpi,
    realtime,
    text,
    tokenization,
    websocket,
)
from mstar.server.routes.hints import NameIgnoredHints
from mstar.server.uploads import AdmitBodies, Uploads

_status = APIRouter()
_ROUTERS = (
    _status,
    generate.router,
    websocket.router,
    openpi.router,
    models.router,
    text.router,
    tokenization.router,
    realtime.router,
    images.router,
    audio.router,
    timelines.router,
    description.router,
)


def create_app(
    engine: Engine,
    name: str,
    *,
    api_key: str = "",
    max_body_mb: float = 128,
    upload_dir: Path | None = None,
    allowed_origins: Sequence[str] = (),
) -> FastAPI:
    """`name` is what /v1/models and replies call the model."""
    # The stock documentation pages load their scripts from other hosts.
    app = FastAPI(title="mstar", version=__version__, docs_url=None, redoc_url=None)
    app.state.engine, app.state.name, app.state.created = engine, name, int(time.time())
    app.state.uploads, app.state.socket_work = Uploads(engine, upload_dir), SocketWork()
    routers = [*_ROUTERS, *[models.adapter_router] * engine.config.allow_runtime_lora]
    for router in routers:
        app.include_router(router)
    for failure in (RequestError, HTTPException, ClientDisconnect):
        app.add_exception_handler(failure, _refuse)
    app.add_middleware(NameIgnoredHints)
    app.state.timelines = {}
    app.add_middleware(timelines.RecordTimelines, timelines=app.state.timelines)
    app.add_middleware(AdmitBodies, uploads=app.state.uploads, max_bytes=int(max_body_mb * 2**20))
    if api_key:
        app.add_middleware(RequireKey, key=api_key)
    app.add_middleware(ServePage)
    # Outside the key's check, since browsers send preflights without the key.
    if origins := allowed_origins or ["*"] * bool(api_key):
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    if "*" not in origins:
        app.add_middleware(RefuseForeignOrigins, allowed=origins)
    paths = {getattr(route, "path", "") for router in routers for route in router.routes}
    app.add_middleware(RecordRequests, engine=engine, routes=paths)
    describe = functools.partial(describe_api, app, OPEN_PATHS if api_key else None)
    app.openapi = functools.cache(describe)  # type: ignore[method-assign]
    return app


@_status.get("/health")
async def health(http: Request) -> Response:
    if reason := http.app.state.engine.health():
        return JSONResponse({"status": "unhealthy", "reason": reason}, 503)
    return JSONResponse({"status": "healthy"})


@_status.get("/metrics")
async def metrics(http: Request) -> Response:
    if not (collector := http.app.state.engine.metrics):
        raise RequestError("metrics are off; start the server with --enable-metrics", 404)
    return Response(collector.exposition(), media_type="text/plain; version=0.0.4")


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        error = RequestError(error.detail, error.status_code)
    return error_response(http.url.path, error if isinstance(error, RequestError) else Aborted())
