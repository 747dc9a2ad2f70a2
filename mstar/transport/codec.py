"""Frames to bytes and back. Arrays go inline when small and through an arena when large."""

import mmap
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from msgspec import Raw, ValidationError, msgpack

from mstar.transport.arena import Arena
from mstar.transport.messages import Failed, Frame, Message

INLINE_BYTES = 64 << 10
_INLINE, _OFFERED = 1, 2
_BFLOAT16 = "bfloat16"


class BFloat16:
    """A bfloat16 array as its int16 bit patterns, since numpy lacks the type."""

    def __init__(self, bits: np.ndarray) -> None:
        self.bits = bits

    def to_float32(self) -> np.ndarray:
        return (self.bits.astype(np.int32) << 16).view(np.float32)


HostArray = np.ndarray | BFloat16


class Codec:
    """`to_host` and `from_host` translate between host arrays and the owner's own tensor type."""

    def __init__(
        self,
        rank: int,
        segments: Mapping[int, int],
        to_host: Callable[[Any], HostArray],
        from_host: Callable[[HostArray], Any],
    ) -> None:
        self._rank = rank
        self._memories = {owner: mmap.mmap(descriptor, 0) for owner, descriptor in segments.items()}
        self._to_host = to_host
        self._from_host = from_host
        self._encoder = msgpack.Encoder(enc_hook=self._encode_array)
        self._decoder = msgpack.Decoder(Frame, ext_hook=self._decode_array)
        self._offered: list[int] = []
        self.arena = Arena(self._memories[rank])
        # Per owner, the blocks that were read and not yet acknowledged.
        self.pulled: defaultdict[int, set[int]] = defaultdict(set)

    def encode(self, frame: Frame) -> bytes:
        self._offered.clear()
        try:
            return self._encoder.encode(frame)
        except Exception:
            for offset in self._offered:
                self.arena.release(offset)
            raise

    def decode(self, data: bytes) -> Frame:
        try:
            frame = self._decoder.decode(data)
        except (ValidationError, TypeError):
            sender, messages, pulled = msgpack.decode(data, type=tuple[int, list[Raw], list[int]])
            frame = Frame(sender, [self._salvage(message) for message in messages], pulled)
        for offset in frame.pulled:
            self.arena.release(offset)
        return frame

    def close(self) -> None:
        for memory in self._memories.values():
            memory.close()

    def _salvage(self, data: Raw) -> Message:
        """Encoding checks no types, so a model's mistake shows here. It fails that request only."""
        try:
            return msgpack.Decoder(Message, ext_hook=self._decode_array).decode(data)
        except (ValidationError, TypeError) as error:
            _tag, request, *_ = msgpack.decode(data, ext_hook=self._decode_array)
            return Failed(request, 500, f"the model made a call that cannot be read: {error}")

    def _encode_array(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        host = value if isinstance(value, np.ndarray) else self._to_host(value)
        array = host.bits if isinstance(host, BFloat16) else host
        if array.dtype.kind not in "biuf" or array.itemsize > 8 or not array.dtype.isnative:
            raise TypeError(f"arrays of {array.dtype} cannot be sent")
        header = (_BFLOAT16 if isinstance(host, BFloat16) else array.dtype.str, array.shape)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        # A full arena falls back to the socket: slower, but the sender never waits.
        offset = self.arena.offer(data) if data.nbytes > INLINE_BYTES else None
        if offset is None:
            return msgpack.Ext(_INLINE, msgpack.encode((*header, data)))
        self._offered.append(offset)
        return msgpack.Ext(_OFFERED, msgpack.encode((*header, (self._rank, offset, data.nbytes))))

    def _decode_array(self, code: int, payload: memoryview) -> Any:
        dtype, shape, source = msgpack.decode(payload)
        if code == _OFFERED:
            owner, offset, size = source
            data = np.frombuffer(self._memories[owner], np.uint8, size, offset).copy()
            self.pulled[owner].add(offset)
        else:
            data = np.frombuffer(source, np.uint8).copy()
        if dtype == _BFLOAT16:
            return self._from_host(BFloat16(data.view(np.int16).reshape(shape)))
        return self._from_host(data.view(dtype).reshape(shape))
