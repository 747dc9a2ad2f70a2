"""Scales, crops and normalises frames on the device."""

import functools
import math

import torch
from torch import Tensor

from mstar.model.common.vjepa.config import Normalisation, VJepa2Config

# So many source pixels are held in float32 at once.
_PIXELS_AT_ONCE = 1 << 24


class Cropper:
    """Bilinear scaling as one matrix per axis, which computes only what the crop keeps.

    With a `shortest_edge` it follows transformers: scale with antialiasing, then cut out the
    centre. With none it follows the makers' robot code: cut out the central square, then scale.
    """

    def __init__(self, config: VJepa2Config, normalisation: Normalisation) -> None:
        self._crop, self._edge = config.crop_size, config.shortest_edge
        mean, deviation = (
            torch.tensor(values, dtype=torch.float32).view(3, 1, 1)
            for values in (normalisation.mean, normalisation.std)
        )
        self._gain, self._offset = 1 / (255 * deviation), -mean / deviation
        self._taps = functools.lru_cache(16)(self._work_out_taps)

    def __call__(self, pieces: list[Tensor], order: list[int]) -> Tensor:
        """The frames of a `Clip`, as float32 [frames, 3, crop, crop]."""
        parts = [part for piece in pieces for part in self._scale(piece)]
        frames = torch.cat(parts) if parts[1:] else parts[0]
        if order != list(range(len(frames))):
            frames = torch.stack([frames[number] for number in order])
        return torch.addcmul(self._offset, frames, self._gain)

    def _scale(self, frames: Tensor) -> list[Tensor]:
        shortest = min(frames.shape[1:3])
        (rows, down), (columns, across) = (self._taps(n, shortest) for n in frames.shape[1:3])
        planes = frames[:, rows, columns].permute(0, 3, 1, 2)
        return [
            down @ (part.to(torch.float32, memory_format=torch.contiguous_format) @ across.T)
            for part in planes.split(max(1, _PIXELS_AT_ONCE // shortest**2))
        ]

    def _work_out_taps(self, length: int, shortest: int) -> tuple[slice, Tensor]:
        """The part of an axis that the crop reads, and the weights [crop, part] over it."""
        if self._edge:
            scaled = int(self._edge * length / shortest)
            step = length / scaled
            start, reach = (scaled - self._crop) // 2 * step, max(step, 1.0)
            low = max(0, math.floor(start - reach))
            high = min(length, math.ceil(start + self._crop * step + reach))
        else:
            step, reach = shortest / self._crop, 1.0
            start = low = (length - shortest) // 2
            high = low + shortest
        count = functools.partial(torch.arange, dtype=torch.float64, device=self._gain.device)
        centres = start + (count(self._crop) + 0.5) * step
        weights = (1 - (count(low, high) + 0.5 - centres[:, None]).abs() / reach).clamp(min=0)
        return slice(low, high), (weights / weights.sum(1, keepdim=True)).float()
