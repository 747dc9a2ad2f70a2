"""Responses that run engine work, and stop it when the client goes away."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from msgspec.json import encode
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mstar.api.encoded import SLICE_BYTES, Encoded, encode_json, in_slices
from mstar.api.errors import openai_error
from mstar.errors import RequestError

log = logging.getLogger(__name__)

# Their errors have OpenAI's form.
OPENAI_STYLE_PATHS = ("/v1/", "/tokenize", "/detokenize")
# The key of the `Connection` in a scope's state.
CONNECTION = "mstar.connection"


def error_response(path: str, error: RequestError) -> Response:
    body = openai_error(error) if path.startswith(OPENAI_STYLE_PATHS) else {"detail": str(error)}
    headers = {"retry-after": "1"} if error.status == 503 else {}
    return Response(encode(body), error.status, headers, media_type="application/json")


def connection_of(scope: Mapping[str, Any]) -> Any:
    """None when another ASGI server runs the application."""
    return scope.get("state", {}).get(CONNECTION)


@contextlib.contextmanager
def holding_unsent(scope: Mapping[str, Any], size: int) -> Iterator[None]:
    """Counts a reply that waits for its client toward what stalled readers may leave unread."""
    connection = connection_of(scope) or SimpleNamespace(unsent=0)
    connection.unsent += size
    try:
        yield
    finally:
        connection.unsent -= size


async def _send_pieces(scope: Scope, send: Send, body: Encoded) -> None:
    with holding_unsent(scope, body.size):
        for piece in body.pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)


class _Watched(Response):
    def __post_init__(self) -> None:
        super().__init__()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        work = asyncio.ensure_future(self._respond(scope, receive, send))
        watch = asyncio.ensure_future(_disconnect(receive))
        try:
            await asyncio.wait((work, watch), return_when=asyncio.FIRST_COMPLETED)
        finally:
            watch.cancel()
            work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


@dataclass(eq=False)
class Whole(_Watched):
    """Answers with what `produce` returns: a response, plain text for a string, or else JSON."""

    produce: Callable[[], Awaitable[Any]]

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        response, body = _split(await self.produce())
        if isinstance(body, bytes):
            response.body, response.headers["content-length"] = body, str(len(body))
            await response(scope, receive, send)
            return
        response.headers["content-length"] = str(body.size)
        start = {"status": response.status_code, "headers": response.raw_headers}
        with scope["app"].state.engine.keeping_place():
            await send({"type": "http.response.start", **start})
            await _send_pieces(scope, send, body)
            await send({"type": "http.response.body"})


def _split(result: Any) -> tuple[Response, bytes | Encoded]:
    if isinstance(result, str):
        result = Response(result, media_type="text/plain")
    if not isinstance(result, Response):
        return Response(media_type="application/json"), encode_json(result)
    body = bytes(result.body)
    return result, body if len(body) <= SLICE_BYTES else in_slices(body)


@dataclass(eq=False)
class Streamed(_Watched):
    """Holds the headers until the first event, so that an early failure keeps its status."""

    events: AsyncGenerator[Any]
    content_type: str
    template: bytes
    describe_error: Callable[[RequestError], Any]
    closing: bytes = b""
    # Whether a line with each event's `type` comes before it.
    names_events: bool = False

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def write(event: Any) -> None:
            name = b"event: %b\n" % event["type"].encode() if self.names_events else b""
            if isinstance(body := encode_json(event, name + self.template), bytes):
                await send({"type": "http.response.body", "body": body, "more_body": True})
            else:
                await _send_pieces(scope, send, body)

        async with contextlib.aclosing(self.events) as events:
            first = await anext(events)
            await send(_stream_start(self.content_type))
            try:
                await write(first)
                del first
                async for event in events:
                    await write(event)
            except RequestError as error:
                await write(self.describe_error(error))
        await send({"type": "http.response.body", "body": self.closing})


@dataclass(eq=False)
class StreamedFile(_Watched):
    """A file has no place for an error, so a late failure breaks the connection instead."""

    parts: AsyncGenerator[bytes]
    content_type: str

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self.parts) as parts:
            first = await anext(parts, b"")
            await send(_stream_start(self.content_type))
            try:
                await send({"type": "http.response.body", "body": first, "more_body": True})
                async for part in parts:
                    await send({"type": "http.response.body", "body": part, "more_body": True})
            except RequestError as error:
                log.warning(
                    "A reply to %s was broken off with status %d", scope["path"], error.status
                )
                return
        await send({"type": "http.response.body"})


def _stream_start(media_type: str) -> dict[str, Any]:
    headers = [(b"content-type", media_type.encode()), (b"cache-control", b"no-cache")]
    return {"type": "http.response.start", "status": 200, "headers": headers}


def server_sent(events: AsyncGenerator[Any]) -> Streamed:
    return Streamed(events, "text/event-stream", b"data: %b\n\n", openai_error, b"data: [DONE]\n\n")


def named_events(events: AsyncGenerator[Any]) -> Streamed:
    """Server-sent events as the Responses API has them, of which the last one marks the end."""
    return Streamed(events, "text/event-stream", b"data: %b\n\n", openai_error, names_events=True)
