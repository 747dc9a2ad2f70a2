"""The codec's decoder. A slot keeps what a stream's next chunk looks back on."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import (
    Batch,
    Capture,
    FusedLinear,
    Linear,
    NodeModule,
    RMSNorm,
    Rotary,
    Rotation,
    ops,
)
from mstar.model.common.codec.causal import Conv, Past, Snake, Upsample, parameter
from mstar.model.common.codec.config import DILATIONS, KERNEL, CodecConfig

# What a checkpoint calls the parts of a `TransformerLayer`.
LAYER_NAMES = {
    ".o_proj": ".self_attn.o_proj",
    ".down_proj": ".mlp.down_proj",
    "_layer_scale": "_layer_scale.scale",
}


class TransformerLayer(nn.Module):
    def __init__(self, config: CodecConfig) -> None:
        super().__init__()
        width, inner, self._config = config.hidden_size, config.intermediate_size, config
        queries = config.num_attention_heads * config.head_dim
        keys = config.num_key_value_heads * config.head_dim
        parts = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
        self.input_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.qkv = FusedLinear(width, parts, config.attention_bias)
        self.o_proj = Linear(queries, width, config.attention_bias)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.gate_up = FusedLinear(width, {"mlp.gate_proj": inner, "mlp.up_proj": inner})
        self.down_proj = Linear(inner, width)
        self.self_attn_layer_scale, self.mlp_layer_scale = parameter(width), parameter(width)

    def forward(self, x: Tensor, past: Past, rotation: Rotation, visible: Tensor) -> Tensor:
        """`x` is [rows * frames, width], and `visible` [rows, 1, frames, keys]."""
        config, rows = self._config, len(visible)
        q, k, v = self.qkv.heads(self.input_layernorm(x)[0], config.head_dim)
        keys, values = k.new_empty(2, *k.shape)
        slots = torch.arange(len(x), dtype=torch.int32, device=x.device)
        q = ops.rotate_and_store(q, k, v, rotation, None, keys, values, slots)
        k, v = (
            past.prepend(new.view(rows, len(x) // rows, -1), config.sliding_window - 1)
            .unflatten(2, (-1, config.head_dim))
            .transpose(1, 2)
            for new in (keys, values)
        )
        q = q.unflatten(0, (rows, -1)).transpose(1, 2)
        out = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=q.shape[1] > k.shape[1])
        out = self.o_proj(out.transpose(1, 2).reshape(len(x), -1))
        normed, x = self.post_attention_layernorm(out * self.self_attn_layer_scale, x)
        out = self.down_proj(self.gate_up.swiglu(normed))
        return torch.addcmul(x, out, self.mlp_layer_scale)


class WindowedTransformer(nn.Module):
    def __init__(self, config: CodecConfig, projects: bool) -> None:
        super().__init__()
        self._window, outer, inner = config.sliding_window, config.latent_dim, config.hidden_size
        self.input_proj = Linear(outer, inner, bias=True) if projects else nn.Identity()
        self.layers = nn.ModuleList(
            TransformerLayer(config) for _ in range(config.num_hidden_layers)
        )
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.output_proj = Linear(inner, outer, bias=True) if projects else nn.Identity()
        self.rotary = Rotary(config.head_dim, {"rope_theta": config.rope_theta})

    def forward(self, x: Tensor, past: Past, frames_before: Tensor) -> Tensor:
        rows, frames, _ = x.shape
        keys = frames_before + torch.arange(1 - self._window, frames, device=x.device)
        queries = keys[:, -frames:]
        distance = queries[:, :, None] - keys[:, None]
        visible = (distance >= 0) & (distance < self._window) & (keys[:, None] >= 0)
        rotation, x = self.rotary(queries.reshape(1, -1)), self.input_proj(x.flatten(0, 1))
        for layer in self.layers:
            x = layer(x, past, rotation, visible[:, None])
        return self.output_proj(self.norm(x)[0]).view(rows, frames, -1)


class ConvNeXt(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dwconv = Conv(width, width, KERNEL, groups=width)
        self.norm = nn.LayerNorm(width, eps=1e-6)
        self.pwconv1 = Linear(width, 4 * width, bias=True)
        self.pwconv2 = Linear(4 * width, width, bias=True)
        self.gamma = parameter(width)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        out = self.pwconv2(F.gelu(self.pwconv1(self.norm(self.dwconv(x, past)))))
        return torch.addcmul(x, out, self.gamma)


class ResidualUnit(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.act1, self.conv1 = Snake(width), Conv(width, width, KERNEL, dilation)
        self.act2, self.conv2 = Snake(width), Conv(width, width, 1)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        out = self.conv1(self.act1(x, past), past)
        return x + self.conv2(self.act2(out, past), past)


class Chain(nn.ModuleList):
    def forward(self, x: Tensor, past: Past) -> Tensor:
        for layer in self:
            x = layer(x, past)
        return x


class Stage(nn.Module):
    """More samples, of half as many channels."""

    def __init__(self, width: int, rate: int) -> None:
        super().__init__()
        units = (ResidualUnit(width // 2, dilation) for dilation in DILATIONS)
        self.block = Chain([Snake(width), Upsample(width, width // 2, rate, taps=2), *units])

    def forward(self, x: Tensor, past: Past) -> Tensor:
        return self.block(x, past)


def _vocoder(config: CodecConfig) -> Iterator[nn.Module]:
    width = config.decoder_dim
    yield Conv(config.latent_dim, width, KERNEL)
    for rate in config.upsample_rates:
        yield Stage(width, rate)
        width //= 2
    yield Snake(width)
    yield Conv(width, 1, KERNEL)


class ChunkDecoder(NodeModule):
    """From frames of codes to samples. A subclass supplies the codes' embeddings."""

    # [codebooks * size, width]
    _entries: Tensor

    def __init__(self, config: CodecConfig, chunk_sizes: Sequence[int], projects: bool) -> None:
        super().__init__()
        self._config, self._chunk_sizes, latent = config, chunk_sizes, config.latent_dim
        self.pre_transformer = WindowedTransformer(config, projects)
        self.upsample = Chain(
            Chain([Upsample(latent, latent, ratio, taps=1), ConvNeXt(latent)])
            for ratio in config.upsampling_ratios
        )
        self.decoder = Chain(_vocoder(config))
        self._offsets = torch.arange(config.num_quantizers) * config.codebook_size

    def join_codes(self, entries: Tensor, past: Past) -> Tensor:
        """[rows, frames, codebooks, width] to one vector per frame."""
        raise NotImplementedError

    def synthesize(self, x: Tensor, past: Past, is_first: Tensor) -> Tensor:
        return self.decoder(x, past)

    def captures(self) -> list[Capture]:
        groups, length = self._config.num_quantizers, torch.ones((), dtype=torch.int32)
        return [
            Capture(
                self.decode,
                (torch.zeros(frames, groups, dtype=torch.int32), length, length.bool()),
                state=("codec_state",),
            )
            for frames in self._chunk_sizes
        ]

    def codec_chunk(self, batch: Batch) -> list[Tensor]:
        lengths = [window.fresh for window in batch["feed"]]
        frames = next(size for size in self._chunk_sizes if size >= max(lengths))
        codes = np.zeros((len(batch), frames, self._config.num_quantizers), np.int32)
        for row, window in zip(codes, batch["feed"], strict=True):
            row[: window.fresh] = window.items
        audio = batch.replay(
            self.decode,
            torch.from_numpy(codes),
            torch.tensor(lengths, dtype=torch.int32),
            torch.tensor(batch.steps) == 0,
        )
        samples = self._config.frame_samples
        return [row[: length * samples] for row, length in zip(audio, lengths, strict=True)]

    def decode(self, batch: Batch, codes: Tensor, lengths: Tensor, is_first: Tensor) -> Tensor:
        """`codes` is [rows, frames, codebooks], each row padded beyond its length."""
        state = batch.read_slots("codec_state").masked_fill_(is_first[:, None], 0)
        frames_before = state[:, -1:]
        past = Past(state[:, :-1].to(self._entries.dtype), lengths, codes.shape[1])
        x = self.join_codes(self._entries[codes + self._offsets], past)
        x = self.pre_transformer(x, past, frames_before)
        audio = self.synthesize(self.upsample(x, past), past, is_first)[..., 0].float().clamp(-1, 1)
        state[:, :-1] = torch.cat(past.kept, dim=1)
        frames_before += lengths[:, None]
        batch.write_slots("codec_state", state)
        return audio
