"""SNAC's decoder, for a stream.

No convolution pads, so a window of frames shrinks to just the samples that it alone decides, and
those equal a decoding of the whole. The context is used up in the early, cheap layers. Where the
whole would be padded, before its start and after its end, a mask supplies the zeros.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mstar.graph import Window
from mstar.layers import Batch, Capture, NodeModule, Step, Weights
from mstar.layers.staging import to_host
from mstar.model.orpheus.config import (
    CODE_TOKENS,
    CODEBOOK_SIZE,
    DILATIONS,
    FRAME_TOKENS,
    KERNEL,
    SnacConfig,
)

# The places in a frame of the coarse code, the two middle ones and the four fine ones.
_BY_LEVEL = [0, 1, 4, 2, 3, 5, 6]
_NO_CODE = -1
# Overlapping windows must get the same noise, so it is read from a table by position.
_NOISE_LENGTH = 1 << 20


class _Signal(NamedTuple):
    """`values` is [rows, channels, time], and begins `start` steps into the window."""

    values: Tensor
    start: int
    # For the whole window at this rate: 1 within the utterance, and 0 outside it.
    present: Tensor

    def masked(self, values: Tensor) -> Tensor:
        return values * self.present[..., self.start : self.start + values.shape[-1]]


class Snake(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(1, channels, 1))

    def after_load(self) -> None:
        self._gain = 1 / (self.alpha + 1e-9)

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, self._gain, (self.alpha * x).sin_().square_())


class ResidualUnit(nn.Module):
    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self._trim = KERNEL // 2 * dilation
        self.block = nn.Sequential(
            Snake(channels),
            nn.Conv1d(channels, channels, KERNEL, dilation=dilation, groups=channels),
            Snake(channels),
            nn.Conv1d(channels, channels, 1),
        )

    def forward(self, x: _Signal) -> _Signal:
        values = self.block(x.masked(x.values)).add_(x.values[..., self._trim : -self._trim])
        return _Signal(values, x.start + self._trim, x.present)


class Upsampler(nn.Module):
    def __init__(self, channels: int, rate: int) -> None:
        super().__init__()
        self.rate, narrower = rate, channels // 2
        self.block = nn.ModuleList(
            [
                Snake(channels),
                # This padding crops the outputs that lack one of their two inputs.
                nn.ConvTranspose1d(channels, narrower, 2 * rate, rate, padding=rate),
                nn.Conv1d(narrower, narrower, 1, bias=False),
                *(ResidualUnit(narrower, dilation) for dilation in DILATIONS),
            ]
        )

    def forward(self, x: _Signal, noise: Tensor) -> _Signal:
        snake, widen, noise_gain, *units = self.block
        values = widen(snake(x.masked(x.values)))
        start = (x.start + 1) * self.rate - math.ceil(self.rate / 2)
        noise = noise[:, None, start : start + values.shape[-1]]
        values = torch.addcmul(values, noise_gain(values), noise)
        x = _Signal(values, start, x.present.repeat_interleave(self.rate, dim=-1))
        for unit in units:
            x = unit(x)
        return x


class Level(nn.Module):
    def __init__(self, config: SnacConfig, stride: int) -> None:
        super().__init__()
        self._stride = stride
        self.codebook = nn.Embedding(CODEBOOK_SIZE, config.codebook_dim)
        self.out_proj = nn.Conv1d(config.codebook_dim, config.latent_width, 1)

    def forward(self, codes: Tensor) -> Tensor:
        latents = self.out_proj(self.codebook(codes.flatten(1)).transpose(1, 2))
        return latents.repeat_interleave(self._stride, dim=-1)


class SnacDecoder(NodeModule):
    """Every window has one shape: `context_frames` old frames, then `chunk_frames` new ones."""

    def __init__(self, config: SnacConfig, chunk_frames: int) -> None:
        super().__init__()
        self._config, self._chunk_frames = config, chunk_frames
        self._window_frames = config.context_frames + chunk_frames
        self._chunk_samples = chunk_frames * config.frame_samples
        latent, width, rates = config.latent_width, config.decoder_dim, config.decoder_rates
        self.levels = nn.ModuleList(Level(config, stride) for stride in config.vq_strides)
        self.model = nn.ModuleList(
            [
                nn.Conv1d(latent, latent, KERNEL, groups=latent),
                nn.Conv1d(latent, width, 1),
                *(Upsampler(width >> n, rate) for n, rate in enumerate(rates)),
                Snake(width >> len(rates)),
                nn.Conv1d(width >> len(rates), 1, KERNEL),
            ]
        )

    def after_load(self) -> None:
        generator = torch.Generator("cpu").manual_seed(0)
        noise = torch.randn(_NOISE_LENGTH, generator=generator, dtype=torch.float32, device="cpu")
        # It wraps round, so that a window can start anywhere.
        overhang = noise[: self._window_frames * self._config.frame_samples]
        self._noise = torch.cat([noise, overhang]).to(next(self.parameters()).device)

    def captures(self) -> list[Capture]:
        codes = torch.zeros(self._window_frames, FRAME_TOKENS, dtype=torch.int32)
        return [Capture(self.decode, (codes, torch.zeros(2, dtype=torch.int64)))]

    def snac_chunk(self, batch: Batch) -> Step:
        """Each row emits its next samples. Its value is how many tokens it has read."""
        codes: list[np.ndarray] = []
        origins, spans, counts = [], [], []
        for window, step, seed in zip(batch["feed"], batch.steps, batch.seeds, strict=True):
            windows, span = self._cut(window, step)
            offset = len(codes) * self._chunk_samples
            spans.append(slice(offset + span.start, offset + span.stop) if span else None)
            counts.append(step * self._chunk_frames * FRAME_TOKENS + window.fresh)
            origins += [(seed % _NOISE_LENGTH, frame) for frame in windows]
            codes += windows.values()
        if not codes:
            return Step(counts, items=spans)
        inputs = (torch.from_numpy(np.stack(codes)), torch.tensor(origins))
        samples = to_host(batch.replay(self.decode, *inputs)).view(-1)
        return Step(counts, items=[span and samples[span] for span in spans])

    def _cut(self, window: Window, step: int) -> tuple[dict[int, np.ndarray], range]:
        """The windows to decode, by their first frame, and which of their samples are wanted.

        The last step also owes the samples that were held back, which may take further windows.
        """
        config, chunk = self._config, self._chunk_frames
        first_frame = step * chunk - config.context_frames
        first_sample = step * self._chunk_samples - config.reach
        length = self._chunk_samples
        if window.last:
            length = config.reach + window.fresh // FRAME_TOKENS * config.frame_samples
        wanted = range(max(0, -first_sample), length)
        if not wanted:
            return {}, wanted
        count = math.ceil(length / self._chunk_samples)
        frames = len(window.items) // FRAME_TOKENS
        tokens = np.array(window.items[: frames * FRAME_TOKENS], np.int32).reshape(-1, FRAME_TOKENS)
        codes = np.full((config.context_frames + count * chunk, FRAME_TOKENS), _NO_CODE, np.int32)
        known = codes[max(0, -first_frame) :][:frames]
        known[:] = (tokens[:, _BY_LEVEL] - CODE_TOKENS.start) % CODEBOOK_SIZE
        starts = range(0, count * chunk, chunk)
        return {first_frame + at: codes[at : at + self._window_frames] for at in starts}, wanted

    def decode(self, batch: Batch, codes: Tensor, origins: Tensor) -> Tensor:
        """`origins` has each window's key to the noise, and the number of its first frame."""
        spread, widen, *upsamplers, snake, to_samples = self.model
        steps = self._config.vq_strides[0]
        by_level = codes.clamp(min=0).split([1, 2, 4], dim=-1)
        coarse, middle, fine = (
            level(own) for level, own in zip(self.levels, by_level, strict=True)
        )
        present = (codes[:, None, :, 0] != _NO_CODE).float().repeat_interleave(steps, dim=-1)
        x = _Signal(widen(spread((coarse + middle + fine) * present)), KERNEL // 2, present)
        for number, rate in enumerate(self._config.decoder_rates):
            steps *= rate
            x = upsamplers[number](x, self.noise(origins, number, steps, self._window_frames))
        samples = to_samples(snake(x.masked(x.values)))
        return samples[:, 0, -self._chunk_samples :].tanh().contiguous()

    def noise(self, origins: Tensor, layer: int, steps: int, frames: int) -> Tensor:
        """[rows, frames * steps], for a layer that has `steps` to a frame."""
        key, first_frame = origins.unbind(1)
        starts = (key + layer * (_NOISE_LENGTH // 5) + first_frame * steps) % _NOISE_LENGTH
        return self._noise[starts[:, None] + torch.arange(frames * steps, device=starts.device)]


def load_snac(config: SnacConfig, chunk_frames: int, weights: Weights) -> SnacDecoder:
    """It stays in float32, as bfloat16 would leave a waveform eight bits."""
    rename = {"^levels": "quantizer.quantizers", "^model": "decoder.model"}
    rename[".block.2.weight"] = ".block.2.linear.weight"
    encoding = ("encoder.", *(f"quantizer.quantizers.{n}.in_proj." for n in range(3)))
    return weights.part("snac").load(SnacDecoder(config, chunk_frames).float(), rename, encoding)
