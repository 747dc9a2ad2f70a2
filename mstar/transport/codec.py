"""Frames to bytes and back. Arrays go inline when small and through an arena when large."""

import logging
import mmap
from collections import defaultdict
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any, Protocol

import numpy as np
from msgspec import Raw, ValidationError, msgpack

from mstar.transport.arena import Arena, Blocks, TransferError
from mstar.transport.buffers import BufferPool, copy_bytes
from mstar.transport.messages import CONDUCTOR, ExecuteStep, Failed, Message, PeersLost, Record
from mstar.transport.mooncake import Mooncake
from mstar.transport.transfer_timer import TransferTimer

log = logging.getLogger(__name__)

INLINE_BYTES = 64 << 10
_INLINE, _SHARED, _MOONCAKE, _DEVICE = 1, 2, 3, 4
# A ticket names a block: its arena's code times this, plus its offset.
_TICKETS_PER_ARENA = 1 << 40
_BFLOAT16 = "bfloat16"


class Frame(Record):
    sender: int
    messages: list[Message]
    # The tickets of blocks in the receiver's arenas that the sender has finished reading.
    pulled: list[int]
    # Tells a restarted sender from the one that it replaces.
    epoch: int = 0


class _Envelope(Record):
    """A frame whose messages are not decoded yet."""

    sender: int
    messages: list[Raw]
    pulled: list[int]
    epoch: int = 0


class BFloat16:
    """A bfloat16 array as its int16 bit patterns, since numpy lacks the type."""

    def __init__(self, bits: np.ndarray) -> None:
        self.bits = bits

    def to_float32(self) -> np.ndarray:
        return (self.bits.astype(np.int32) << 16).view(np.float32)


HostArray = np.ndarray | BFloat16


def describe_array(host: HostArray) -> tuple[str, tuple[int, ...], memoryview]:
    """Its type, its shape and its bytes."""
    array = host.bits if isinstance(host, BFloat16) else host
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or not array.dtype.isnative:
        raise TypeError(f"arrays of {array.dtype} cannot be sent")
    dtype = _BFLOAT16 if isinstance(host, BFloat16) else array.dtype.str
    return dtype, array.shape, np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def typed_array(data: np.ndarray, dtype: str, shape: list[int]) -> HostArray:
    if dtype == _BFLOAT16:
        return BFloat16(data.view(np.int16).reshape(shape))
    return data.view(dtype).reshape(shape)


class DevicePath(Protocol):
    """Moves tensors from one worker's device to another's, without passing through the host."""

    blocks: Blocks

    def offer(self, value: Any, reader: int) -> tuple[int, Any] | None:
        """The block's offset and what `read` needs, or None when the value must go another way."""

    def read(self, offset: int, details: Any) -> Any:
        """A copy of a peer's block, complete on return. Raises `TransferError`."""

    def close_peers(self) -> None:
        """Let go of the peers' memory, until the next `read`."""


class Codec:
    """`to_host` and `from_host` translate between host arrays and the owner's own tensor type."""

    def __init__(
        self,
        rank: int,
        segments: Mapping[int, int],
        to_host: Callable[[Any], HostArray],
        from_host: Callable[[HostArray], Any],
        epoch: int = 0,
    ) -> None:
        self._rank, self._epoch = rank, epoch
        self._memories = {owner: mmap.mmap(descriptor, 0) for owner, descriptor in segments.items()}
        self._to_host = to_host
        self._from_host = from_host
        self._encoder = msgpack.Encoder(enc_hook=self._encode_array)
        self._decoder = msgpack.Decoder(Frame, ext_hook=self._decode_array)
        self._buffers = BufferPool()
        if epoch:
            # The worker before us may have left gigabytes there.
            self._memories[rank].madvise(mmap.MADV_REMOVE)
        self._shared = Arena(self._memories[rank])
        self._arenas: dict[int, Blocks] = {_SHARED: self._shared}
        self._mooncake: Mooncake | None = None
        self._device: DevicePath | None = None
        # Of the frame that is being encoded.
        self._reader = CONDUCTOR
        self._offered: list[int] = []
        # By ticket, who has yet to acknowledge each block.
        self._readers: dict[int, int] = {}
        # Per peer that was lost, the least epoch of a frame that still counts.
        self._epochs: dict[int, int] = {}
        self._logged: set[str] = set()
        # Per owner, the tickets of blocks that were read and not yet acknowledged.
        self.pulled: defaultdict[int, set[int]] = defaultdict(set)

    @property
    def offered_bytes(self) -> int:
        return sum(arena.used_bytes for arena in self._arenas.values())

    def use_mooncake(self, mooncake: Mooncake) -> None:
        """Large arrays for other workers go this way from now on."""
        self._mooncake, self._arenas[_MOONCAKE] = mooncake, mooncake.arena

    def use_device(self, device: DevicePath) -> None:
        """Tensors for other workers are offered to this path first."""
        self._device, self._arenas[_DEVICE] = device, device.blocks

    def use_timer(self, timer: TransferTimer) -> None:
        """Time every array from now on."""

        def decode_array(code: int, payload: memoryview) -> Any:
            began = perf_counter()
            array = self._decode_array(code, payload)
            timer.record(array, self._transport_name(code), perf_counter() - began)
            return array

        def encode_array(value: Any) -> Any:
            began = perf_counter()
            if isinstance(encoded := self._encode_array(value), msgpack.Ext):
                timer.record(value, self._transport_name(encoded.code), perf_counter() - began)
            return encoded

        self._decoder = msgpack.Decoder(Frame, ext_hook=decode_array)
        if timer.counts_sends:
            self._encoder = msgpack.Encoder(enc_hook=encode_array)

    def encode(self, frame: Frame, reader: int) -> bytes:
        self._reader, frame.epoch = reader, self._epoch
        self._offered.clear()
        try:
            return self._encoder.encode(frame)
        except Exception:
            self._release(self._offered)
            raise

    def decode(self, data: bytes) -> Frame:
        try:
            frame = self._decoder.decode(data)
        except (ValidationError, TypeError, TransferError):
            raw = msgpack.decode(data, type=_Envelope)
            frame = Frame(raw.sender, list(map(self._salvage, raw.messages)), raw.pulled, raw.epoch)
        self._release(frame.pulled)
        return frame

    def is_stale(self, data: bytes) -> bool:
        """Whether a dead peer sent this frame."""
        if not self._epochs:
            return False
        raw = msgpack.decode(data, type=_Envelope)
        return raw.epoch < self._epochs.get(raw.sender, 0)

    def forget(self, lost: PeersLost) -> None:
        self._release([ticket for ticket, reader in self._readers.items() if reader in lost.ranks])
        for rank in lost.ranks:
            self._epochs[rank] = lost.epoch
            self.pulled.pop(rank, None)
        if self._device:
            self._device.close_peers()

    def close(self) -> None:
        for memory in self._memories.values():
            memory.close()

    def _transport_name(self, code: int) -> str:
        return self._mooncake.protocol if code == _MOONCAKE and self._mooncake else "SHM"

    def _release(self, tickets: list[int]) -> None:
        for ticket in tickets:
            del self._readers[ticket]
            code, offset = divmod(ticket, _TICKETS_PER_ARENA)
            self._arenas[code].release(offset)

    def _salvage(self, data: Raw) -> Message:
        """Encoding checks no types, so a model's mistake shows here, as does a failed read.

        Either fails that request only.
        """
        try:
            return msgpack.Decoder(Message, ext_hook=self._decode_array).decode(data)
        except (ValidationError, TypeError, TransferError) as error:
            tag, request, *_ = msgpack.decode(data, ext_hook=self._skip_array)
            if tag == ExecuteStep.__name__:
                # The leader is already running this step, and would wait for us for ever.
                raise
            if isinstance(error, TransferError):
                return Failed(request, 503, f"a tensor did not pass between workers: {error}")
            return Failed(request, 500, f"the model made a call that cannot be read: {error}")

    def _encode_array(self, value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        to_worker = self._reader != CONDUCTOR
        if self._device and to_worker and (block := self._device.offer(value, self._reader)):
            return self._describe(_DEVICE, *block)
        host = value if isinstance(value, np.ndarray) else self._to_host(value)
        *header, data = describe_array(host)
        if data.nbytes > INLINE_BYTES:
            link = self._mooncake if to_worker else None
            offset = (link.arena if link else self._shared).offer(data)
            if offset is not None:
                where = (link.name, link.base) if link else ()
                return self._describe(
                    _MOONCAKE if link else _SHARED, offset, (*header, data.nbytes, *where)
                )
            # Slower, but the sender never waits.
            self._log_once(logging.WARNING, "a tensor found no room in the arena, and goes inline")
        return msgpack.Ext(_INLINE, msgpack.encode((*header, data)))

    def _describe(self, code: int, offset: int, details: Any) -> msgpack.Ext:
        self._offered.append(ticket := code * _TICKETS_PER_ARENA + offset)
        self._readers[ticket] = self._reader
        return msgpack.Ext(code, msgpack.encode((self._rank, offset, details)))

    def _skip_array(self, code: int, payload: memoryview) -> None:
        if code != _INLINE:
            self._acknowledge(code, payload)

    def _acknowledge(self, code: int, payload: memoryview) -> tuple[int, int, Any]:
        """The owner hears of it at the next flush, by when the read has ended either way."""
        owner, offset, details = msgpack.decode(payload)
        self.pulled[owner].add(code * _TICKETS_PER_ARENA + offset)
        return owner, offset, details

    def _decode_array(self, code: int, payload: memoryview) -> Any:
        if code == _INLINE:
            dtype, shape, source = msgpack.decode(payload)
            data = np.frombuffer(source, np.uint8).copy()
            return self._from_host(typed_array(data, dtype, shape))
        owner, offset, details = self._acknowledge(code, payload)
        if code == _DEVICE:
            if not self._device:
                raise TransferError("this worker has no GPU")
            self._log_once(logging.INFO, f"reading from worker {owner} over CUDA IPC")
            return self._device.read(offset, details)
        dtype, shape, size, *where = details
        data = self._buffers.acquire(size)
        if code == _MOONCAKE:
            assert self._mooncake
            peer, base = where
            protocol = self._mooncake.protocol
            self._log_once(logging.INFO, f"reading from worker {owner} over {protocol}")
            self._mooncake.read(peer, base + offset, data)
        else:
            copy_bytes(data, np.frombuffer(self._memories[owner], np.uint8, size, offset))
        return self._from_host(typed_array(data, dtype, shape))

    def _log_once(self, level: int, text: str) -> None:
        if text not in self._logged:
            self._logged.add(text)
            log.log(level, text)
