"""The response header that names the hints which a request's model could not follow."""

from collections.abc import Awaitable

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mstar.api.hints import IGNORED_HINTS

_HEADER = b"x-mstar-ignored"


class NameIgnoredHints:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ignored: set[str] = set()
        IGNORED_HINTS.set(ignored)

        def name_and_send(message: Message) -> Awaitable[None]:
            if ignored and message["type"] == "http.response.start":
                names = ", ".join(sorted(ignored)).encode()
                headers = [(_HEADER, names), (b"access-control-expose-headers", _HEADER)]
                message = {**message, "headers": [*message["headers"], *headers]}
            return send(message)

        await self._app(scope, receive, name_and_send)
