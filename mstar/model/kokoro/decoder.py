"""The sound side: from a sentence's features and durations to samples."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from mstar.layers import Batch, NodeModule, Weights
from mstar.layers.staging import to_device, to_host, upload
from mstar.model.common.batching import split_by_size
from mstar.model.kokoro.blocks import Conv, FrameBlock, SnakeBlock, TwoWayLSTM
from mstar.model.kokoro.config import WEIGHTS_FILE, KokoroConfig
from mstar.model.kokoro.packing import Packing
from mstar.model.kokoro.spectra import HarmonicSource, ShortTimeFourier

# About 200 s of audio. A larger step takes several passes, which bounds its memory.
_FRAMES_PER_PASS = 8192
_RENAME = {"^": "decoder.", "decoder.contours.": "predictor."}
_NOT_OURS = (
    *("bert.", "bert_encoder.", "text_encoder."),
    *("predictor.text_encoder.", "predictor.lstm.", "predictor.duration_proj."),
)


class Sentence(NamedTuple):
    features: Tensor
    frames: np.ndarray
    styles: Tensor
    noise_key: int


class Contours(nn.Module):
    """Pitch in hertz and energy, each twice per frame."""

    def __init__(self, config: KokoroConfig) -> None:
        super().__init__()
        width, half, style_dim = config.hidden_dim, config.hidden_dim // 2, config.style_dim
        self.shared = TwoWayLSTM(width + style_dim, width)
        shapes = [(width, width, False), (width, half, True), (half, half, False)]
        self.F0, self.N = (
            nn.ModuleList(FrameBlock(i, o, style_dim, doubles) for i, o, doubles in shapes)
            for _ in range(2)
        )
        self.F0_proj, self.N_proj = Conv(half, 1, 1), Conv(half, 1, 1)

    def forward(self, x: Tensor, style: Tensor, packing: Packing) -> tuple[Tensor, Tensor]:
        pitch = energy = self.shared.run(x, packing)
        for for_pitch, for_energy in zip(self.F0, self.N, strict=True):
            pitch, energy = for_pitch(pitch, style, packing), for_energy(energy, style, packing)
        return packing.clear_gaps(self.F0_proj(pitch)), packing.clear_gaps(self.N_proj(energy))


class Vocoder(nn.Module):
    """Upsamples to short spectra, adding those of a tone at the pitch after each stage."""

    def __init__(self, config: KokoroConfig) -> None:
        super().__init__()
        sizes, style_dim = config.istftnet, config.style_dim
        width, rates = sizes.upsample_initial_channel, sizes.upsample_rates
        spectrum = sizes.gen_istft_n_fft + 2
        self.m_source = HarmonicSource(sizes)
        self._fourier = ShortTimeFourier(sizes)
        self.ups, self.resblocks = nn.ModuleList(), nn.ModuleList()
        self.noise_convs, self.noise_res = nn.ModuleList(), nn.ModuleList()
        # The frames between sentences that keep every convolution from reaching across.
        self.gap = 1
        for stage, (rate, kernel) in enumerate(
            zip(rates, sizes.upsample_kernel_sizes, strict=True)
        ):
            self.ups.append(Conv(width, width // 2, kernel, stride=rate, upsamples=True))
            width, stride = width // 2, math.prod(rates[stage + 1 :])
            kernels = (1, 11) if stage + 1 == len(rates) else (2 * stride, 7)
            self.noise_convs.append(Conv(spectrum, width, kernels[0], stride=stride))
            shapes = zip(sizes.resblock_kernel_sizes, sizes.resblock_dilation_sizes, strict=True)
            blocks = [SnakeBlock(width, *s, style_dim) for s in [(kernels[1], (1, 3, 5)), *shapes]]
            self.noise_res.append(blocks[0])
            self.resblocks += blocks[1:]
            reach = max(block.reach for block in blocks)
            self.gap = max(self.gap, reach // (2 * math.prod(rates[: stage + 1])) + 1)
        self.conv_post = Conv(width, spectrum, 7)

    def forward(
        self, x: Tensor, style: Tensor, pitch: Tensor, keys: Tensor, packing: Packing
    ) -> Tensor:
        windows, count = packing.with_overhang(), len(self.resblocks) // len(self.ups)
        tone = self._fourier.analyse(self.m_source(pitch, keys, packing), windows).to(x.dtype)
        for stage, upsample in enumerate(self.ups):
            x = upsample(packing.clear_gaps(functional.leaky_relu(x, 0.1)))
            if stage + 1 == len(self.ups):
                # Each row gains a step at its start, by reflection.
                first, packing = packing.starts * (len(x) // packing.size), windows
                x = x.roll(1, 0)
                x[first] = x[first + 2]
            x += self.noise_res[stage](self.noise_convs[stage](tone), style, packing)
            total = self.resblocks[stage * count](x, style, packing)
            for index in range(stage * count + 1, (stage + 1) * count):
                total += self.resblocks[index](x, style, packing)
            x = total.div_(count)
        x = self.conv_post(packing.clear_gaps(functional.leaky_relu(x)).float())
        log_magnitudes, angles = x.chunk(2, 1)
        return self._fourier.synthesise(log_magnitudes.exp(), angles.sin(), packing)


class Decoder(NodeModule):
    def __init__(self, config: KokoroConfig) -> None:
        super().__init__()
        text, style_dim = config.hidden_dim, config.style_dim
        self._text_width = text
        self.contours = Contours(config)
        self.F0_conv, self.N_conv = Conv(1, 1, 3, stride=2), Conv(1, 1, 3, stride=2)
        # The config does not state these two widths, which are 1024 and 64 as published.
        width, hint = 2 * text, text // 8
        self.asr_res = nn.Sequential(Conv(text, hint, 1))
        self.encode = FrameBlock(text + 2, width, style_dim)
        self.decode = nn.ModuleList(
            FrameBlock(width + hint + 2, width, style_dim) for _ in range(3)
        )
        last = config.istftnet.upsample_initial_channel
        self.decode.append(FrameBlock(width + hint + 2, last, style_dim, doubles=True))
        self.generator = Vocoder(config)
        # Errors in pitch add up in the tone's phase, and the last layer's are exponentiated.
        for part in (self.contours, self.F0_conv, self.N_conv, self.generator.conv_post):
            part.float()

    def synthesize(self, batch: Batch) -> list[Tensor]:
        sentences = []
        for window, seed, step in zip(batch["feed"], batch["seed"], batch.steps, strict=True):
            features, frames, styles = window.items[0]
            sentences.append(Sentence(features, frames.cpu().numpy(), styles, hash((seed, step))))
        return [audio for group in _passes(sentences) for audio in self(group)]

    def forward(self, sentences: list[Sentence]) -> list[Tensor]:
        """Each sentence's samples, on their way to the host."""
        features = torch.cat([sentence.features for sentence in sentences])
        device, counts = features.device, [int(sentence.frames.sum()) for sentence in sentences]
        packing = Packing(counts, self.generator.gap, device)
        sources, first = np.zeros(packing.size, np.int32), 0
        for span, sentence in zip(packing.spans, sentences, strict=True):
            sources[span] = first + np.arange(len(sentence.frames)).repeat(sentence.frames)
            first += len(sentence.frames)
        features = features[upload([sources], device)[0]]
        keys = to_device(torch.tensor([sentence.noise_key for sentence in sentences]), device)
        timbre, manner = torch.stack([sentence.styles for sentence in sentences]).chunk(2, 1)

        dtype = self.encode.conv1.weight.dtype
        text, timbre = features[:, : self._text_width].to(dtype).contiguous(), timbre.to(dtype)
        pitch, energy = self.contours(features[:, self._text_width :], manner, packing)
        contours = torch.cat([self.F0_conv(pitch), self.N_conv(energy)], 1).to(dtype)
        x, hint = self.encode(torch.cat([text, contours], 1), timbre, packing), self.asr_res(text)
        for block in self.decode:
            x = block(torch.cat([x, hint, contours], 1), timbre, packing)
        audio = to_host(self.generator(x, timbre, pitch, keys, packing)).view(packing.size, -1)
        return [audio[span].flatten() for span in packing.spans]


def _passes(sentences: list[Sentence]) -> Iterator[list[Sentence]]:
    return split_by_size(sentences, lambda sentence: int(sentence.frames.sum()), _FRAMES_PER_PASS)


def load_decoder(config: KokoroConfig, weights: Weights) -> Decoder:
    # For the whole worker: by default cuDNN gives float32 layers only 10 bits of mantissa.
    torch.backends.cudnn.allow_tf32 = False
    return weights.load(Decoder(config), _RENAME, _NOT_OURS, WEIGHTS_FILE)
