"""Moves megabytes of data over a WebSocket with few copies.

Encoding a reply and then framing it would copy the data twice, and compressing 16 MiB of latents
would hold up the event loop for most of a second.
"""

import asyncio
import struct
from collections.abc import Generator
from typing import Any

import msgspec
import numpy as np
from fastapi import WebSocket
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request
from websockets.protocol import State
from websockets.streams import StreamReader

from mstar.api.encoded import as_base64, encode_json
from mstar.server.responses import holding_unsent

# An ASGI extension: a `websocket.send` event may have a frame in pieces under this key.
_PIECES = "mstar.pieces"
_LARGE_BYTES = 1 << 20
# RFC 6455: a final frame, not masked, whose length follows in 64 bits.
_TEXT_START, _BINARY_START = b"\x81\x7f", b"\x82\x7f"
_MSGPACK_BIN32 = b"\xc6"


class _LargeFrameReader(StreamReader):
    """Copies a large payload once. The library grows a buffer to hold it, then cuts it out."""

    # The length of the payload that is arriving, or of a frame's few opening bytes.
    awaited = 0

    def read_exact(self, n: int) -> Generator[None, None, Any]:
        self.awaited = n
        if n < _LARGE_BYTES:
            return (yield from super().read_exact(n))
        # Not cleared, so a length that is only claimed takes no memory.
        payload, filled = np.empty(n, np.uint8).data, 0
        while filled < n:
            if (yield from self.at_eof()):
                raise EOFError(f"the stream ends after {filled} bytes of {n}")
            count = min(len(self.buffer), n - filled)
            payload[filled : filled + count] = memoryview(self.buffer)[:count]
            del self.buffer[:count]
            filled += count
        # A client's frames are masked, and unmasking turns this into bytes.
        return payload


class LargeFrameProtocol(WebSocketsSansIOProtocol):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.conn.reader = self.reader = _LargeFrameReader()
        # The library's parser is already waiting on the first reader.
        self.conn.parser = self.conn.parse()
        next(self.conn.parser)

    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        # A refused handshake has no scope.
        if scope := getattr(self, "scope", None):
            scope["extensions"][_PIECES] = {}

    async def send(self, message: Any) -> None:
        if pieces := message.get(_PIECES):
            await self.writable.wait()
            if self.conn.state is State.OPEN and not self.transport.is_closing():
                self.transport.writelines(pieces)
                # Its request is not over before the client has taken it.
                await self.writable.wait()
                return
            # uvicorn knows what a send on a closed socket should raise.
            message = {"type": "websocket.send", "bytes": b""}
        await super().send(message)


async def send_msgpack(socket: WebSocket, reply: dict[str, Any]) -> None:
    data = reply.get("data", b"")
    if len(data) < _LARGE_BYTES or _PIECES not in socket.scope.get("extensions", ()):
        await socket.send_bytes(msgspec.msgpack.encode(reply))
        return
    # As the last entry, the data can follow the encoded rest.
    rest = {key: value for key, value in reply.items() if key != "data"}
    rest["data"] = msgspec.Raw(_MSGPACK_BIN32 + struct.pack("!I", len(data)))
    await _send_frame(socket, _BINARY_START, [msgspec.msgpack.encode(rest), data])


async def send_json(socket: WebSocket, reply: dict[str, Any]) -> None:
    if data := reply.get("data"):
        reply = reply | {"data": as_base64(data)}
    if isinstance(text := encode_json(reply), bytes):
        await socket.send_text(text.decode())
        return
    pieces = []
    for piece in text.pieces:
        pieces.append(piece)
        await asyncio.sleep(0)
    await _send_frame(socket, _TEXT_START, pieces)


async def _send_frame(socket: WebSocket, start: bytes, pieces: list[bytes]) -> None:
    size = sum(map(len, pieces))
    with holding_unsent(socket.scope, size):
        frame = [start + struct.pack("!Q", size), *pieces]
        await socket.send({"type": "websocket.send", _PIECES: frame})
