"""Deadlines for clients that do not send or do not read, and a limit on connections.

One sweep a second checks them all, so a request pays for no timers. Seconds are counted in sweeps:
a stalled event loop then costs no client its connection.
"""

import asyncio
import logging
import resource
from collections import Counter
from http import HTTPStatus
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mstar.engine.outputs import delivery
from mstar.errors import RequestError
from mstar.heap import return_freed_memory
from mstar.server.request_ids import REQUEST
from mstar.server.responses import CONNECTION, error_response
from mstar.telemetry.scope import RequestScope

log = logging.getLogger(__name__)

SWEEP_SECONDS = 1.0
# In sweeps. A body must bring `MIN_BODY_BYTES` in each of its periods.
HEADER_SECONDS, BODY_SECONDS, KEEP_ALIVE_SECONDS = 10, 20, 75
MIN_BODY_BYTES, _MAX_HEADER_BYTES = 16 << 10, 64 << 10
# After the timeout, a client that reads gets this long to receive the error.
_GRACE_SECONDS = 2


class Connection:
    """What the sweep knows of one client's connection, over HTTP or a WebSocket."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        # What the client owes: "headers", "body", "request" or nothing.
        self.awaited: str | None = None
        self.waited = self.received = 0
        # Since the request arrived. It stays None on a WebSocket, which has many.
        self.replying: int | None = None
        # Bytes that the application holds, until the transport has room for them.
        self.unsent = 0
        # The bytes in the transport at the last sweep, and the sweeps since any of them left.
        self.buffered = self.stalled = 0

    def expect(self, awaited: str | None) -> None:
        self.awaited, self.waited, self.received = awaited, 0, 0

    def count_sweep(self) -> None:
        self.waited += 1
        if self.awaited == "body" and self.received >= MIN_BODY_BYTES:
            self.waited = self.received = 0
        if self.replying is not None:
            self.replying += 1
        before, self.buffered = self.buffered, self.transport.get_write_buffer_size()
        self.stalled = self.stalled + 1 if 0 < before <= self.buffered else 0


class SweptProtocol:
    """What a protocol class adds to be watched. It comes before uvicorn's class."""

    config: Any
    app_state: dict[str, Any]

    def connection_made(self, transport: Any) -> None:
        self.connection = Connection(transport)
        self.app_state = self.app_state | {CONNECTION: self.connection}
        super().connection_made(transport)  # type: ignore[misc]

    def resume_writing(self) -> None:
        self.connection.stalled = self.connection.buffered = 0
        super().resume_writing()  # type: ignore[misc]

    def close_if_late(self) -> str | None:
        """Called once a sweep. Says why, if it has closed the connection."""
        raise NotImplementedError

    def idleness(self) -> tuple[int, float] | None:
        """The highest are closed first when descriptors run short. None is never closed."""
        raise NotImplementedError


class Sweeper:
    def __init__(self, protocols: set[Any], timeout: float) -> None:
        self._protocols: set[SweptProtocol] = protocols
        self._timeout = timeout
        # The rest is for uploads on disk, fetched URLs and the workers.
        self.limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4
        self._closed: Counter[str] = Counter()

    async def run(self) -> None:
        had_closed = False
        while True:
            await asyncio.sleep(SWEEP_SECONDS)
            self._sweep()
            for reason, count in self._closed.items():
                log.warning("Closed %d connection%s: %s", count, "s" * (count > 1), reason)
            # The engine does this when it rests, which may be long before it lets go of a reply.
            if had_closed and not self._closed:
                return_freed_memory()
            had_closed = bool(self._closed)
            self._closed.clear()

    def make_room(self) -> None:
        """Without a free descriptor, nobody could connect, not even a health check."""
        if len(self._protocols) < self.limit:
            return
        staying = [p for p in self._protocols if not p.connection.transport.is_closing()]
        if len(staying) >= self.limit:
            idle = {p: rank for p in staying if (rank := p.idleness())}
            for protocol in sorted(idle, key=idle.__getitem__)[-1 - self.limit // 16 :]:
                reason = f"idle at the limit of {self.limit} connections; raise `ulimit -n`"
                self._abort(protocol.connection, reason)

    def _sweep(self) -> None:
        stalled = {}
        for protocol in list(self._protocols):
            connection = protocol.connection
            connection.count_sweep()
            age = max(connection.stalled, connection.replying or 0) * SWEEP_SECONDS
            if connection.buffered and age > self._timeout + _GRACE_SECONDS:
                self._abort(connection, "the reply was not read within --timeout")
            elif reason := protocol.close_if_late():
                self._closed[reason] += 1
            elif connection.stalled * SWEEP_SECONDS >= delivery.STALL_SECONDS:
                stalled[connection] = connection.buffered + connection.unsent
        for connection in delivery.past_stalled_limit(stalled):
            self._abort(connection, "too much of the replies was left unread")

    def _abort(self, connection: Connection, reason: str) -> None:
        # `close` would wait until the client has read what is buffered.
        connection.transport.abort()
        self._closed[reason] += 1


class HttpProtocol(SweptProtocol, HttpToolsProtocol):
    def connection_made(self, transport: Any) -> None:
        self.config.app.state.sweeper.make_room()
        super().connection_made(transport)
        self.connection.expect("headers")
        self.connection.replying = 0
        self._opened = self.loop.time()

    def data_received(self, data: bytes) -> None:
        connection = self.connection
        if connection.awaited == "headers":
            connection.received += len(data)
        super().data_received(data)
        if connection.awaited == "headers" and connection.received > _MAX_HEADER_BYTES:
            self._refuse(RequestError("the headers are over the limit of 64 KiB", 431))

    def on_message_begin(self) -> None:
        if self.connection.awaited != "headers":
            self.connection.expect("headers")
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self.connection.expect("body")
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self.connection.received += len(body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        self.connection.expect("request")
        self.connection.replying = 0
        super().on_message_complete()

    def close_if_late(self) -> str | None:
        connection = self.connection
        if self.transport.is_closing():
            return None
        if self._is_our_turn():
            connection.waited = 0
        elif connection.awaited == "body" and connection.waited > BODY_SECONDS:
            pace = f"{MIN_BODY_BYTES >> 10} KiB in {BODY_SECONDS} s"
            return self._refuse(RequestError(f"the body brought less than {pace}", 408))
        elif connection.awaited == "headers" and connection.waited > HEADER_SECONDS:
            return self._refuse(RequestError(f"no whole headers within {HEADER_SECONDS} s", 408))
        elif connection.waited > KEEP_ALIVE_SECONDS:
            # Any stray byte stops uvicorn's own timer for good.
            self.transport.close()
        return None

    def idleness(self) -> tuple[int, float] | None:
        connection = self.connection
        if self._is_our_turn() or self.transport.get_write_buffer_size():
            return None
        is_uploading = connection.awaited == "body" and connection.received >= MIN_BODY_BYTES
        return None if is_uploading else (1 + connection.waited, -self._opened)

    def _is_our_turn(self) -> bool:
        if self.connection.awaited == "body":
            return self.flow.read_paused
        return self.cycle is not None and not self.cycle.response_complete

    def _refuse(self, error: RequestError) -> str:
        is_body = self.connection.awaited == "body"
        # A client that has sent nothing would take it for the answer to its first request.
        if (not self.cycle.response_started) if is_body else self.connection.received:
            body = error_response(self.scope["path"] if is_body else "", error).body
            named = ""
            if is_body and isinstance(request := self.scope.get(REQUEST), RequestScope):
                request.fail(error.status)
                named = f"x-request-id: {request.echoed_id}\r\n"
            head = (
                f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\n"
                "connection: close\r\ncontent-type: application/json\r\n"
                f"{named}content-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
        return str(error)
