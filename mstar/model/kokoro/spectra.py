"""The vocoder's two ends, both in float32: a tone at the predicted pitch in, and samples out."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from mstar.model.kokoro.config import SAMPLE_RATE, VocoderConfig
from mstar.model.kokoro.packing import Packing

HARMONICS = 9
_VOICED_ABOVE_HERTZ = 10
_AMPLITUDE, _VOICED_NOISE = 0.1, 0.003
# SplitMix64's constants as signed integers, since int64 arithmetic wraps around.
_GAMMA = 0x9E3779B97F4A7C15 - 2**64
_MIXERS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def normal_noise(keys: Tensor, places: Tensor) -> Tensor:
    """A standard normal sample that depends only on its int64 key and place."""
    bits = keys + places * _GAMMA
    for shift, multiplier in _MIXERS:
        bits = (bits ^ ((bits >> shift) & ((1 << 64 - shift) - 1))) * multiplier
    return torch.erfinv(((bits >> 41) + 0.5) / 2**22) * math.sqrt(2)


class HarmonicSource(nn.Module):
    def __init__(self, config: VocoderConfig) -> None:
        super().__init__()
        self.l_linear = nn.Linear(HARMONICS, 1, dtype=torch.float32)
        self._samples = config.samples_per_pitch

    def forward(self, pitch: Tensor, keys: Tensor, packing: Packing) -> Tensor:
        """Samples for `pitch`, which is [2 * cells, 1] in hertz with clear gaps."""
        mix, device = self.l_linear.weight[0], pitch.device
        tone = self._cycles(pitch, packing).mul_(2 * math.pi).sin_().mul_(mix).sum(2)
        per_cell = 2 * self._samples
        first = torch.arange(packing.size, device=device)[:, None]
        first = (first - packing.spread(packing.starts[:, None])) * per_cell
        places = first + torch.arange(per_cell, device=device)
        # Each harmonic has noise of its own, and their mix is one normal sample.
        noise = normal_noise(packing.spread(keys[:, None]), places).view_as(tone) * mix.norm()
        voiced = _AMPLITUDE * tone + _VOICED_NOISE * noise
        signal = torch.where(pitch > _VOICED_ABOVE_HERTZ, voiced, _AMPLITUDE / 3 * noise)
        return (signal + self.l_linear.bias).tanh().flatten()

    def _cycles(self, pitch: Tensor, packing: Packing) -> Tensor:
        """Phases [pitches, samples, harmonics]: a running sum, interpolated between centres."""
        multiples = torch.arange(1, HARMONICS + 1, device=pitch.device)
        rates = (pitch.double() * multiples / SAMPLE_RATE) % 1
        # In float32 the sum would lose the fraction, and more so late in a batch.
        running = (rates * self._samples % 1).T.contiguous().cumsum(1).T
        before = packing.spread(running[2 * packing.starts - 1])
        centres = ((packing.cells(running) - before[:, None]) % 1).flatten(0, 1).float()
        # The phase stands still before a row's first centre and after its last.
        continues = packing.is_real.repeat_interleave(2).roll(1)[:, None]
        slopes = torch.stack([rates * continues, rates.roll(-1, 0)], 1).float()
        offsets = torch.arange(self._samples, device=pitch.device) + (1 - self._samples) / 2
        slopes = torch.where(offsets[:, None] < 0, slopes[:, :1], slopes[:, 1:])
        return torch.addcmul(centres[:, None], offsets[:, None], slopes)


class ShortTimeFourier:
    """With windows this short, a GEMM serves, and needs no plan for each length.

    A row of n hops has n + 1 windows, so its packing overhangs.
    """

    def __init__(self, config: VocoderConfig) -> None:
        size = self._size = config.gen_istft_n_fft
        self._hop = config.gen_istft_hop_size
        window = torch.hann_window(size, dtype=torch.float64, device="cpu")
        basis = torch.fft.rfft(window.diag())
        units = torch.eye(basis.shape[1], dtype=torch.complex128, device="cpu")
        inverse = torch.fft.irfft(torch.cat([units, units * 1j]), size) * window
        self._basis, self._inverse, self._energy = (
            torch.as_tensor(table, dtype=torch.float32)
            for table in (torch.cat([basis.real, basis.imag], 1), inverse, window.square())
        )

    def analyse(self, signal: Tensor, packing: Packing) -> Tensor:
        """Magnitudes and angles. Overwrites the gaps of `signal`."""
        half, per_cell = self._size // 2, len(signal) // packing.size
        reach = torch.arange(1, half + 1, device=signal.device)
        first, last = packing.starts[:, None] * per_cell, packing.ends[:, None] * per_cell - 1
        signal[first - reach], signal[last + reach] = signal[first + reach], signal[last - reach]
        windows = functional.pad(signal, (half, half - 1)).unfold(0, self._size, self._hop)
        real, imaginary = (windows @ self._basis).chunk(2, 1)
        # A row's first window is symmetric. Rounding must not choose between angles of ±π there,
        # nor the sign of a zero anywhere.
        imaginary.index_fill_(0, (first[:, 0] // self._hop).long(), 0)
        polar = [torch.hypot(real, imaginary), torch.atan2(imaginary + 0.0, real)]
        return packing.clear_gaps(torch.cat(polar, 1))

    def synthesise(self, magnitudes: Tensor, angles: Tensor, packing: Packing) -> Tensor:
        spectra = torch.cat([magnitudes * angles.cos(), magnitudes * angles.sin()], 1)
        windows = packing.clear_gaps(spectra) @ self._inverse
        energy = packing.clear_gaps(self._energy.expand_as(windows))
        return self._overlap(windows) / self._overlap(energy).clamp(min=1e-11)

    def _overlap(self, windows: Tensor) -> Tensor:
        length, half = len(windows) * self._hop, self._size // 2
        whole = (1, length + self._size - self._hop)
        added = functional.fold(windows.T, whole, (1, self._size), stride=(1, self._hop))
        return added.flatten()[half : half + length]
