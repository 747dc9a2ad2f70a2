"""The codec's decoder, one frame at a time. It runs in float32, as its makers run it."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, Capture, NodeModule, Weights
from mstar.layers.loading.shard import Shard
from mstar.layers.staging import to_host
from mstar.model.common.codec.causal import Conv, Past
from mstar.model.nemotron_duplex.config import CodecConfig, keys_beside
from mstar.model.nemotron_duplex.mixture import Quantiser
from mstar.model.nemotron_duplex.pointwise import Pointwise, Upsample

_KEYS = "tts_model.audio_codec."
_MAX_MAGNITUDE = 100


class Codebooks(Quantiser):
    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        for number, book in enumerate(self.books):
            yield f"{path}.mus_list.{number}", Shard(book, tuple(book.shape))


class ConvNeXt(nn.Module):
    def __init__(self, width: int, kernel: int) -> None:
        super().__init__()
        self.dwconv = Conv(width, width, kernel, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1 = Pointwise(width, 4 * width, bias=True)
        self.pwconv2 = Pointwise(4 * width, width, bias=True)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return x + self.pwconv2(F.gelu(self.pwconv1(self.norm(self.dwconv(x, past)))))


class Waveform:
    """The inverse STFT. Its output lags by a few samples, until all that overlaps them is known."""

    def __init__(self, config: CodecConfig) -> None:
        self._config, size, hop = config, config.n_fft, config.hop_length
        # Per bin, the samples of a real and of an imaginary unit.
        units = torch.eye(size // 2 + 1, dtype=torch.float32, device="cpu")
        basis = torch.fft.irfft(torch.cat([units + 0j, units * 1j]), size)
        self._taper = torch.hann_window(size, dtype=torch.float32)
        self._basis = basis.to(self._taper)
        overlap = self._taper.square().view(-1, hop).sum(0)
        self._synthesis = self._taper / overlap.repeat(size // hop)

    def __call__(self, x: Tensor, past: Past) -> Tensor:
        config, (levels, phases) = self._config, x.chunk(2, dim=2)
        magnitudes = _MAX_MAGNITUDE * (levels - math.log(_MAX_MAGNITUDE)).sigmoid()
        spectra = torch.cat([magnitudes * phases.cos(), magnitudes * phases.sin()], dim=2)
        pieces = (spectra @ self._basis).clamp(-self._taper, self._taper) * self._synthesis
        pieces = past.prepend(pieces, config.spectra_held)
        size, hop = config.n_fft, config.hop_length
        length = (pieces.shape[1] - 1) * hop + size
        wave = F.fold(pieces.transpose(1, 2), (1, length), (1, size), stride=(1, hop))
        start = (length - config.frame_samples) // 2
        return wave[:, 0, 0, start : start + config.frame_samples]


class Codec(NodeModule):
    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        self._config, self._waveform = config, Waveform(config)
        self.prvq = Codebooks(config.num_quantizers, config.codebook_size, config.latent_size)
        self.layers, width = nn.ModuleList(), config.latent_size
        for multiple, rate in zip(config.channel_mult[::-1], config.rates[::-1], strict=True):
            self.layers.append(Upsample(width, width := multiple * config.base_hidden_size, rate))
            self.layers.extend(
                ConvNeXt(width, config.kernel_size) for _ in range(config.num_blocks)
            )
        self.layers.append(Pointwise(width, config.n_fft + 2, bias=False))

    def captures(self) -> list[Capture]:
        codes = torch.zeros(self._config.num_quantizers, dtype=torch.long)
        return [Capture(self.sound, (codes,), state=("codec_state",))]

    def codec_chunk(self, batch: Batch) -> Tensor:
        codes = torch.tensor([window.items[0][:-1] for window in batch["feed"]])
        return to_host(batch.replay(self.sound, codes))

    def sound(self, batch: Batch, codes: Tensor) -> Tensor:
        past = Past(batch.read_slots("codec_state"), torch.ones_like(codes[:, 0]), 1)
        x = self.prvq.look_up(codes)[:, None]
        for layer in self.layers:
            x = layer(x, past) if isinstance(layer, ConvNeXt) else layer(x)
        samples = self._waveform(x, past)
        batch.write_slots("codec_state", torch.cat(past.kept, dim=1))
        return samples


def load_codec(config: CodecConfig, weights: Weights) -> Codec:
    names = {"dwconv.conv": "dwconv", "^layers": "decoder.layers", "^": _KEYS}
    return weights.load(Codec(config).float().requires_grad_(False), names, keys_beside(_KEYS))
