"""Gives every request an id and a scope, from which come its log line and its spans."""

from collections.abc import Awaitable, Container

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mstar.engine import Engine
from mstar.errors import Aborted, RequestError
from mstar.server.guards import OPEN_PATHS
from mstar.server.responses import error_response
from mstar.telemetry.scope import HEADERS, RequestScope

# The key of the `RequestScope` in an ASGI scope.
REQUEST = "mstar.request"
_NAMES = {name.encode(): name for name in HEADERS}
_HEADER = b"x-request-id"
_WITH_HEADERS = frozenset(
    ("http.response.start", "websocket.accept", "websocket.http.response.start")
)


class RecordRequests:
    """Also echoes X-Request-Id, and counts the requests that the engine never took."""

    def __init__(self, app: ASGIApp, engine: Engine, routes: Container[str]) -> None:
        self._app = app
        self._engine = engine
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        # Of a repeated header, the first counts.
        given = {_NAMES[k]: v.decode("latin-1") for k, v in scope["headers"][::-1] if k in _NAMES}
        # An unknown path is the client's own text.
        route = scope["path"] if scope["path"] in self._routes else "unmatched"
        is_socket, has_started = scope["type"] == "websocket", False

        def name_and_send(message: Message) -> Awaitable[None]:
            nonlocal has_started
            if message["type"] in _WITH_HEADERS:
                has_started = True
                self._note_status(request, scope, message.get("status", 200))
                added = [(_HEADER, request.echoed_id.encode())]
                if b"origin" in dict(scope["headers"]):
                    added.append((b"access-control-expose-headers", _HEADER))
                message = {**message, "headers": [*(message.get("headers") or ()), *added]}
            return send(message)

        with self._engine.request_scope(headers=given, route=route, session=is_socket) as request:
            scope[REQUEST] = request
            try:
                await self._app(scope, receive, name_and_send)
            except Exception:
                # Starlette's own answer would come from outside this class, and have no id.
                if not (has_started or is_socket):
                    answer = error_response(scope["path"], RequestError("internal server error"))
                    await answer(scope, receive, name_and_send)
                raise
            if not (has_started or is_socket):
                request.fail(Aborted().status)

    def _note_status(self, request: RequestScope, scope: Scope, status: int) -> None:
        # A probe's 503 is an answer.
        if status < 400 or (status == 503 and scope["path"] in OPEN_PATHS):
            return
        request.fail(status)
        metrics = self._engine.metrics
        if metrics and request.was_refused and not request.is_session:
            metrics._count_refusal(request.route or "", request.failure)
