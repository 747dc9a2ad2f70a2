"""Qwen's audio encoder."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, EncoderLayer, Linear, NodeModule, encode
from mstar.layers.mel import LogMel
from mstar.layers.staging import upload
from mstar.model.common.qwen_audio.config import HOP, EncoderConfig, LayerConfig, reduced

# The first convolution's output is 3 MB a slice, so a large batch goes through in parts.
_SLICES_AT_ONCE = 256
# What a checkpoint calls the parts of an encoder layer.
LAYER_NAMES = {
    ".layer_norm1": ".self_attn_layer_norm",
    ".layer_norm2": ".final_layer_norm",
    ".mlp.": ".",
}


def build_layers(config: LayerConfig, qkv_bias: bool | tuple[str, ...] = True) -> nn.ModuleList:
    sizes = config.d_model, config.encoder_attention_heads, config.encoder_ffn_dim
    return nn.ModuleList(
        EncoderLayer(*sizes, config.activation_function, qkv_bias=qkv_bias)
        for _ in range(config.encoder_layers)
    )


def _sinusoids(length: int, width: int) -> Tensor:
    steps = torch.arange(width // 2, dtype=torch.float32) / (width // 2 - 1)
    angles = torch.arange(length)[:, None] * torch.exp(-math.log(10_000) * steps)
    return torch.cat([angles.sin(), angles.cos()], dim=1).to(torch.get_default_dtype())


class AudioEncoder(NodeModule):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, channels = config.d_model, config.downsample_hidden_size
        self.config = config
        self.log_mel = LogMel(config.num_mel_bins)
        self.conv2d1 = nn.Conv2d(1, channels, 3, stride=2, padding=1)
        self.conv2d2 = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.conv2d3 = nn.Conv2d(channels, channels, 3, stride=2, padding=1)
        self.conv_out = Linear(channels * reduced(config.num_mel_bins), width)
        self.positions = _sinusoids(reduced(config.slice_frames), width)
        self.layers = build_layers(config)
        self.ln_post = nn.LayerNorm(width)
        self.proj1 = Linear(width, width, bias=True)
        self.proj2 = Linear(width, config.output_dim, bias=True)

    def after_load(self) -> None:
        # cuDNN's and oneDNN's fast kernels would otherwise transpose every activation.
        for convolution in (self.conv2d1, self.conv2d2, self.conv2d3):
            convolution.weight.data = convolution.weight.to(memory_format=torch.channels_last)

    def prefill(self, batch: Batch) -> tuple[Tensor, ...]:
        """A clip of any length per row in, [its tokens, decoder width] per row out."""
        config, clips = self.config, batch["samples"]
        frames = [len(clip) // HOP for clip in clips]
        counts = [config.token_count(length) for length in frames]
        x = self._embed(clips, np.array(frames), np.array(counts))
        blocks = [block for length in frames for block in config.blocks(length)]
        x = encode(x, self.layers, self.ln_post, batch.ragged("encoder_attn", blocks))
        return self.proj2(F.gelu(self.proj1(x))).split_with_sizes(counts)

    def _embed(self, clips: list[Tensor], frames: np.ndarray, counts: np.ndarray) -> Tensor:
        """The clips' tokens, packed. Slices that hold only padding are never convolved."""
        size, tokens_per_slice = self.config.slice_frames, len(self.positions)
        slices = -(-frames // size)
        real_slices, real_tokens = upload(
            [
                _ranges(np.arange(len(clips)) * slices.max(), slices),
                _ranges((slices.cumsum() - slices) * tokens_per_slice, counts),
            ],
            self.positions.device,
        )
        mel = self.log_mel.of_clips(clips, int(slices.max()) * size).to(self.positions.dtype)
        pictures = mel.unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1)[real_slices, None]
        x = torch.cat([self._convolve(part) for part in pictures.split(_SLICES_AT_ONCE)])
        return (x + self.positions).flatten(0, 1)[real_tokens]

    def _convolve(self, x: Tensor) -> Tensor:
        for convolution in (self.conv2d1, self.conv2d2, self.conv2d3):
            x = F.gelu(convolution(x))
        return self.conv_out(x.permute(0, 3, 1, 2).flatten(2))


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`lengths` consecutive numbers from each of `starts`, joined."""
    return np.arange(lengths.sum()) + np.repeat(starts - (lengths.cumsum() - lengths), lengths)
