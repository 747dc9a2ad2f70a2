"""Sends replies of megabytes over a WebSocket, neither copied nor compressed.

The frame's header is written here because the libraries would copy the data twice: on loopback, a
reply of 16 MiB then takes 5.9 ms of the event loop, and not 2.3 ms. Deflating it takes far longer.
"""

import asyncio
import struct
from typing import Any

import msgspec
from fastapi import WebSocket

from mstar.api.encoded import as_base64, encode_json
from mstar.server.responses import connection_of, holding_unsent
from mstar.server.socket_protocol import FRAME

_LARGE_BYTES = 1 << 20
# RFC 6455: a final frame, not masked, whose length follows in 64 bits.
_TEXT_START, _BINARY_START = b"\x81\x7f", b"\x82\x7f"
_MSGPACK_BIN32 = b"\xc6"


async def send_msgpack(socket: WebSocket, reply: dict[str, Any]) -> None:
    data = reply.get("data", b"")
    if len(data) < _LARGE_BYTES or not connection_of(socket.scope):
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
    elif connection_of(socket.scope):
        pieces = [await asyncio.sleep(0, piece) for piece in text.pieces]
        await _send_frame(socket, _TEXT_START, pieces)
    else:
        await socket.send_text(b"".join(text.pieces).decode())


async def _send_frame(socket: WebSocket, start: bytes, pieces: list[bytes]) -> None:
    size = sum(map(len, pieces))
    with holding_unsent(socket.scope, size):
        frame = [start + struct.pack("!Q", size), *pieces]
        await socket.send({"type": "websocket.send", "bytes": b"", FRAME: frame})
