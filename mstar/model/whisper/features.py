"""Whisper's log-mel spectrogram, batched on the encoder's device."""

import math

import numpy as np
import torch
from torch import Tensor

from mstar.model.whisper.config import HOP, SAMPLE_RATE

_FFT = 400
# Slaney's mel scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
_KNEE_HZ, _KNEE_MELS, _MELS_PER_LOG = 1000, 15, 27 / math.log(6.4)


def _mel_filters(bins: int) -> np.ndarray:
    """[bins, frequencies]: triangles of equal area, evenly spaced in mels."""
    top = _KNEE_MELS + _MELS_PER_LOG * math.log(SAMPLE_RATE / 2 / _KNEE_HZ)
    mels = np.linspace(0, top, bins + 2)
    above_knee = np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    corners = _KNEE_HZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, above_knee)
    frequencies = np.linspace(0, SAMPLE_RATE / 2, _FFT // 2 + 1)
    triangles = (corners[first : first + 3] for first in range(bins))
    return np.stack([np.interp(frequencies, t, [0, 2 / (t[2] - t[0]), 0]) for t in triangles])


class LogMel:
    def __init__(self, bins: int, window_samples: int) -> None:
        self._window_samples = window_samples
        self._filters = torch.tensor(_mel_filters(bins), dtype=torch.float32)
        self._taper = torch.hann_window(_FFT, dtype=torch.float32)

    def __call__(self, clips: list[Tensor]) -> Tensor:
        """Float32 [clips, bins, frames]. Each clip is padded with silence to the window."""
        samples = self._taper.new_zeros(len(clips), self._window_samples)
        for row, clip in zip(samples, clips, strict=True):
            row[: len(clip)] = clip
        spectrum = torch.stft(samples, _FFT, HOP, window=self._taper, return_complex=True)
        levels = (self._filters @ spectrum[..., :-1].abs().square()).clamp(min=1e-10).log10()
        return (levels.maximum(levels.amax(dim=(1, 2), keepdim=True) - 8) + 4) / 4
