"""Converts between the transport's host arrays and tensors on the worker's device."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from mstar.transport.arena import TransferError
from mstar.transport.codec import BFloat16, HostArray


class TensorConverter:
    """Copies run on a stream of their own, so that they never wait for the step in flight."""

    def __init__(self) -> None:
        self._device = torch.device("cpu")
        self._stream: torch.cuda.Stream | None = None

    def attach(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def to_host(self, value: Any) -> HostArray:
        if not isinstance(value, Tensor):
            raise TypeError(f"a {type(value).__name__} cannot be sent between processes")
        try:
            with self._own_stream():
                tensor = value.cpu()
        except torch.OutOfMemoryError as error:
            # One that is not contiguous is first copied on the device.
            raise ValueError("the GPU ran out of memory") from error
        if tensor.dtype == torch.bfloat16:
            return BFloat16(tensor.view(torch.int16).numpy())
        return tensor.numpy()

    def from_host(self, array: HostArray) -> Tensor:
        if isinstance(array, BFloat16):
            tensor = torch.from_numpy(array.bits).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        if self._stream is None:
            return tensor
        try:
            with self._own_stream():
                tensor = tensor.to(self._device)
        except torch.OutOfMemoryError:
            raise TransferError("the GPU has no room for it") from None
        tensor.record_stream(torch.cuda.current_stream())
        return tensor

    def _own_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)
