"""Checks on every request. They are plain ASGI, since other middleware hides disconnects."""

import hmac

from starlette.types import ASGIApp, Receive, Scope, Send

from mstar.errors import RequestError
from mstar.server.responses import error_response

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
