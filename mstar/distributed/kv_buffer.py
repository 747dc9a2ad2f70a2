"""Values that one engine leaves for another to read over Mooncake.

No reader acknowledges a transfer, and no timer frees one. They lie in a ring buffer, where new ones
take the place of the oldest, so a reader that dies or never comes costs nothing. Each begins with a
random nonce that is wiped before its place is reused, so a reader can see that it came too late.
"""

import secrets
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec import msgpack

from mstar.transport.arena import TransferError
from mstar.transport.codec import HostArray, describe_array, typed_array
from mstar.transport.messages import TransferDescriptor
from mstar.transport.mooncake import Mooncake

_NONCE_BYTES = 16
_ALIGNMENT = 64


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class KVBuffer:
    """An entry is its nonce, its arrays, and last the msgpack of the value that holds them."""

    def __init__(self, link: Mooncake, size: int, to_host: Callable[[Any], HostArray]) -> None:
        self._peer = link.name
        self._to_host = to_host
        self._memory, self._base = link.register(size)
        self._next = 0
        # Where each entry starts, oldest first.
        self._starts: deque[int] = deque()

    def put(self, value: Any) -> TransferDescriptor | None:
        """None when it is larger than the ring."""
        pieces: list[tuple[int, memoryview | bytes]] = []
        end = _ALIGNMENT

        def add_array(tensor: Any) -> msgpack.Ext:
            nonlocal end
            dtype, shape, data = describe_array(self._to_host(tensor))
            pieces.append((offset := end, data))
            end += _aligned(data.nbytes)
            return msgpack.Ext(0, msgpack.encode((dtype, shape, offset, data.nbytes)))

        contents = msgpack.encode(value, enc_hook=add_array)
        nonce, size = secrets.token_bytes(_NONCE_BYTES), end + len(contents)
        if size > len(self._memory):
            return None
        start = self._make_room(size)
        for offset, data in (*pieces, (end, contents), (0, nonce)):
            self._memory[start + offset : start + offset + len(data)] = data
        return TransferDescriptor(self._peer, self._base + start, size, end, nonce.hex())

    def _make_room(self, size: int) -> int:
        if self._next + size > len(self._memory):
            self._invalidate(self._next, len(self._memory))
            self._next = 0
        start = self._next
        self._invalidate(start, start + size)
        self._starts.append(start)
        self._next = _aligned(start + size)
        return start

    def _invalidate(self, first: int, end: int) -> None:
        while self._starts and first <= self._starts[0] < end:
            start = self._starts.popleft()
            self._memory[start : start + _NONCE_BYTES] = bytes(_NONCE_BYTES)


def fetch(link: Mooncake, descriptor: TransferDescriptor) -> np.ndarray:
    """Its bytes. It blocks, and raises `TransferError`."""
    data, nonce = np.empty(descriptor.size, np.uint8), np.empty(_NONCE_BYTES, np.uint8)
    link.read(descriptor.peer, descriptor.address, data)
    # A nonce that is still intact now was intact throughout.
    link.read(descriptor.peer, descriptor.address, nonce)
    if nonce.tobytes().hex() != descriptor.nonce:
        raise TransferError("newer handoffs took its place; raise the sender's handoff_mb")
    return data


def unpack(
    descriptor: TransferDescriptor, data: np.ndarray, from_host: Callable[[HostArray], Any]
) -> Any:
    def array(_: int, payload: memoryview) -> Any:
        dtype, shape, offset, size = msgpack.decode(payload)
        return from_host(typed_array(data[offset : offset + size], dtype, shape))

    return msgpack.decode(data[descriptor.contents :].data, ext_hook=array)
