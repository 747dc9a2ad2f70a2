"""Sends megabytes of data on a WebSocket without copying or compressing them.

Encoding a reply and then framing it would copy the data twice, and compressing 16 MiB of latents
would hold up the event loop for most of a second.
"""

import struct
from typing import Any

import msgspec
from fastapi import WebSocket
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.http11 import Request
from websockets.protocol import State

# An ASGI extension: a `websocket.send` event may have a list of bytes under this key.
_PIECES = "mstar.pieces"
_LARGE_BYTES = 1 << 20
# RFC 6455: a final binary frame, not masked, whose length follows in 64 bits.
_FRAME_START = b"\x82\x7f"
_MSGPACK_BIN32 = b"\xc6"


class LargeFrameProtocol(WebSocketsSansIOProtocol):
    def handle_connect(self, event: Request) -> None:
        super().handle_connect(event)
        # A refused handshake has no scope.
        if scope := getattr(self, "scope", None):
            scope["extensions"][_PIECES] = {}

    async def send(self, message: Any) -> None:
        if pieces := message.get(_PIECES):
            await self.writable.wait()
            if self.conn.state is State.OPEN and not self.transport.is_closing():
                length = struct.pack("!Q", sum(map(len, pieces)))
                self.transport.writelines([_FRAME_START + length, *pieces])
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
    await socket.send({"type": "websocket.send", _PIECES: [msgspec.msgpack.encode(rest), data]})
