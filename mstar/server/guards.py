"""Checks on every request. They are plain ASGI, since other middleware hides disconnects."""

import hmac
from collections.abc import Awaitable, Container

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mstar.engine import Engine
from mstar.errors import RequestError
from mstar.server.responses import error_response
from mstar.telemetry.recorder import SUBMISSIONS

OPEN_PATHS = ("/health", "/healthz", "/metrics")


class RequireKey:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app = app
        self._key = key.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or scope["path"] in OPEN_PATHS or self._has_key(scope):
            await self._app(scope, receive, send)
            return
        error = RequestError("send the API key as 'Authorization: Bearer <key>'", 401)
        response = error_response(scope["path"], error)
        response.headers["www-authenticate"] = "Bearer"
        await response(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        # The second is what openpi's client sends, to the socket at the root.
        schemes = (b"bearer", b"api-key") if scope["path"] == "/" else (b"bearer",)
        return hmac.compare_digest(key.strip(), self._key) and scheme.lower() in schemes


class CountRefusals:
    """Counts the requests that were turned away before the engine took them."""

    def __init__(self, app: ASGIApp, engine: Engine, routes: Container[str]) -> None:
        self._app = app
        self._engine = engine
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not (metrics := self._engine.metrics):
            await self._app(scope, receive, send)
            return
        submitted: list[str] = []
        SUBMISSIONS.set(submitted)

        def count_and_send(message: Message) -> Awaitable[None]:
            if not submitted and _is_refusal(message.get("status", 200), scope["path"]):
                route = scope["path"] if scope["path"] in self._routes else "unmatched"
                metrics._count_refusal(route, message["status"])
            return send(message)

        await self._app(scope, receive, count_and_send)


def _is_refusal(status: int, path: str) -> bool:
    # 499 is a client that left, and /health's 503 is an answer.
    return 400 <= status < 499 or (status == 503 and path not in OPEN_PATHS)
