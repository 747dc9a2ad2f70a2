"""An arena in GPU memory that other workers of this host read through CUDA IPC.

It calls the driver itself. PyTorch's own sharing counts references in files under /dev/shm, which
a killed worker would leave behind.
"""

import ctypes
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mstar.transport.arena import Blocks, TransferError
from mstar.transport.codec import INLINE_BYTES

log = logging.getLogger(__name__)

ARENA_BYTES = 256 << 20
_LAZY_ENABLE_PEER_ACCESS = 1
_Address = ctypes.c_uint64


class _Handle(ctypes.Structure):
    _fields_ = (("reserved", ctypes.c_ubyte * 64),)


_SIGNATURES: dict[str, list[Any]] = {
    "cuMemAlloc_v2": [ctypes.POINTER(_Address), ctypes.c_size_t],
    "cuMemFree_v2": [_Address],
    "cuIpcGetMemHandle": [ctypes.POINTER(_Handle), _Address],
    "cuIpcOpenMemHandle_v2": [ctypes.POINTER(_Address), _Handle, ctypes.c_uint],
    "cuIpcCloseMemHandle": [_Address],
    "cuMemcpyAsync": [_Address, _Address, ctypes.c_size_t, ctypes.c_void_p],
}


class CudaIpc:
    """Copies run on a stream of their own, and each has ended before the peer hears of it."""

    def __init__(self, device: torch.device, device_of: Callable[[int], int]) -> None:
        self._device = device
        self._device_of = device_of
        self._stream = torch.cuda.Stream(device)
        self._driver = ctypes.CDLL("libcuda.so.1")
        for name, arguments in _SIGNATURES.items():
            getattr(self._driver, name).argtypes = arguments
        # Driver calls need the device's context to be current, which this ensures.
        torch.cuda.synchronize(device)
        self._opened: dict[bytes, int] = {}
        self._reaches: dict[int, bool] = {device.index: True}
        try:
            self._base, self._handle = self._allocate()
            self.blocks = Blocks(ARENA_BYTES)
        except TransferError as error:
            log.warning("CUDA IPC is off (%s); tensors leave through host memory", error)
            self.blocks = Blocks(0)

    def offer(self, value: Any, reader: int) -> tuple[int, Any] | None:
        if not (isinstance(value, Tensor) and value.is_cuda and value.nbytes > INLINE_BYTES):
            return None
        offset = self.blocks.reserve(value.nbytes) if self._can_read(reader) else None
        if offset is None:
            return None
        try:
            with torch.cuda.stream(self._stream):
                source = value.contiguous()
                self._copy(self._base + offset, source.data_ptr(), source.nbytes)
        except torch.OutOfMemoryError:
            self.blocks.release(offset)
            return None
        return offset, (self._handle, str(value.dtype).removeprefix("torch."), tuple(value.shape))

    def read(self, offset: int, details: Any) -> Tensor:
        handle, dtype, shape = details
        if handle not in self._opened:
            base, opened = _Address(), _Handle.from_buffer_copy(handle)
            self._call(
                "cuIpcOpenMemHandle_v2", ctypes.byref(base), opened, _LAZY_ENABLE_PEER_ACCESS
            )
            self._opened[handle] = base.value
        try:
            with torch.cuda.stream(self._stream):
                tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=self._device)
        except torch.OutOfMemoryError:
            raise TransferError("the reader's GPU is out of memory") from None
        self._copy(tensor.data_ptr(), self._opened[handle] + offset, tensor.nbytes)
        tensor.record_stream(torch.cuda.current_stream(self._device))
        return tensor

    def close_peers(self) -> None:
        while self._opened:
            # This may fail for a dead peer's, and there is then nothing left to do.
            self._driver.cuIpcCloseMemHandle(self._opened.popitem()[1])

    def _allocate(self) -> tuple[int, bytes]:
        base, handle = _Address(), _Handle()
        self._call("cuMemAlloc_v2", ctypes.byref(base), ARENA_BYTES)
        try:
            self._call("cuIpcGetMemHandle", ctypes.byref(handle), base)
        except TransferError:
            self._call("cuMemFree_v2", base)
            raise
        return base.value, bytes(handle)

    def _can_read(self, reader: int) -> bool:
        theirs = self._device_of(reader)
        if theirs not in self._reaches:
            self._reaches[theirs] = torch.cuda.can_device_access_peer(theirs, self._device.index)
        return self._reaches[theirs]

    def _copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyAsync", target, source, size, self._stream.cuda_stream)
        self._stream.synchronize()

    def _call(self, name: str, *arguments: Any) -> None:
        if code := getattr(self._driver, name)(*arguments):
            raise TransferError(f"{name} gave CUDA error {code}")
