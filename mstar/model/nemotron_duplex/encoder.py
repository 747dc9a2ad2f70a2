"""The FastConformer, one frame at a time. It gives what it would give for the whole recording."""

import math
from collections import OrderedDict
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Batch, Capture, FusedLinear, Linear, NodeModule, Weights, refuse_lora
from mstar.layers.mel import mel_filters
from mstar.model.common.codec.causal import parameter
from mstar.model.nemotron_duplex.config import (
    Config,
    ConformerConfig,
    LLMConfig,
    PerceptionConfig,
    keys_beside,
)
from mstar.model.nemotron_duplex.framing import HOP, SPAN, TAPER
from mstar.model.nemotron_duplex.pointwise import Pointwise

_FFT, _LEAST_POWER = 512, 2**-24
_KEYS = "stt_model.perception."


class Spectra:
    """Float32 spans in; log-mel [rows, spectra, bins] out."""

    def __init__(self, bins: int) -> None:
        times, frequencies = (torch.arange(n, dtype=torch.float64) for n in (TAPER, _FFT // 2 + 1))
        angles = times[:, None] * frequencies * (2 * math.pi / _FFT)
        taper = torch.hann_window(TAPER, periodic=False, dtype=torch.float64)[:, None]
        self._basis = (torch.cat([angles.cos(), angles.sin()], 1) * taper).float()
        self._filters = torch.tensor(mel_filters(bins, _FFT).T, dtype=torch.float32).repeat(2, 1)

    def __call__(self, spans: Tensor) -> Tensor:
        squares = (spans.unfold(1, TAPER, HOP) @ self._basis).square()
        return (squares @ self._filters + _LEAST_POWER).log()


class Strided(nn.Module):
    """A 3 by 3 convolution of stride 2, per channel, on [rows, time, bins, 1 or channels].

    It is small enough to do without cuDNN, whose choice of kernel can cost a whole frame's time.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(channels, 1, 3, 3), parameter(channels)

    def forward(self, x: Tensor) -> Tensor:
        patches = F.pad(x, (0, 0, 2, 1)).unfold(1, 3, 2).unfold(2, 3, 2)
        return (patches * self.weight[:, 0]).sum((4, 5)) + self.bias


class Subsampling(nn.Module):
    """Three convolutions of stride 2, which take 15 spectra to 7 steps, to 3, and to one frame."""

    def __init__(self, bins: int, channels: int, width: int) -> None:
        super().__init__()
        self.strided = nn.ModuleList(Strided(channels) for _ in range(3))
        self.mixing = nn.ModuleList(Pointwise(channels, channels, True, axes=2) for _ in range(2))
        for _ in self.strided:
            bins = bins // 2 + 1
        self.out = Linear(channels * bins, width, bias=True)

    def forward(self, spectra: Tensor, frame: Tensor) -> Tensor:
        x = spectra[..., None]
        for level, (strided, mixing) in enumerate(
            zip(self.strided, [None, *self.mixing], strict=True)
        ):
            # Steps before the call began are each convolution's padding.
            back = torch.arange(x.shape[1] - 1, -1, -1, device=x.device)
            x = x * (back <= frame[:, None] * (8 >> level))[:, :, None, None]
            x = F.relu(mixing(strided(x)) if mixing else strided(x))
        return self.out(x[:, 0].transpose(1, 2).flatten(1))


class Ring(NamedTuple):
    """Each call's last keys and values. A frame overwrites the oldest, so nothing moves."""

    # [slots, layers, 2, heads, window, head_dim]
    pool: Tensor
    slots: Tensor
    newest: Tensor
    # [rows, heads, window]: how many frames old each place is.
    ages: Tensor
    # Minus infinity at the places that no frame has filled yet.
    hidden: Tensor


class RelativeAttention(nn.Module):
    def __init__(self, config: ConformerConfig, layer: int) -> None:
        super().__init__()
        width, heads = config.d_model, config.n_heads
        self._layer, self._heads, self._window = layer, heads, config.window
        parts = dict.fromkeys(("linear_q", "linear_k", "linear_v"), width)
        self.qkv = FusedLinear(width, parts, config.use_bias)
        self.linear_out = Linear(width, width, config.use_bias)
        self.linear_pos = Linear(width, width)
        refuse_lora(self.linear_pos)
        self.pos_bias_u = parameter(heads, width // heads, dtype=torch.float32)
        self.pos_bias_v = parameter(heads, width // heads, dtype=torch.float32)

    def after_load(self) -> None:
        matrix = self.linear_pos.weight.float()
        ages = torch.arange(self._window, dtype=torch.float32)
        rates = 10_000 ** -(torch.arange(0, len(matrix), 2, dtype=torch.float32) / len(matrix))
        angles = ages[:, None] * rates
        waves = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        self._age_keys = (matrix @ waves.T).view(self._heads, -1, self._window)

    def forward(self, x: Tensor, ring: Ring) -> Tensor:
        qkv = self.qkv(x).float().view(len(x), 3, self._heads, -1)
        ring.pool[ring.slots, self._layer, :, :, ring.newest] = qkv[:, 1:]
        # Gathered apart, so that each is dense for its GEMM.
        keys, values = (ring.pool[ring.slots, self._layer, part] for part in (0, 1))
        q = qkv[:, 0]
        by_age = ((q + self.pos_bias_v).transpose(0, 1) @ self._age_keys).transpose(0, 1)
        scores = (keys @ (q + self.pos_bias_u)[..., None])[..., 0] + by_age.gather(2, ring.ages)
        shares = ring.hidden.add(scores, alpha=q.shape[2] ** -0.5).softmax(2)
        return self.linear_out((shares[:, :, None] @ values).flatten(1).to(x.dtype))


class Convolution(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width, bias = config.d_model, config.use_bias
        self.pointwise_conv1 = Pointwise(width, 2 * width, bias)
        self.depthwise_conv = nn.Conv1d(
            width, width, config.conv_kernel_size, groups=width, bias=bias
        )
        # So the checkpoint calls it.
        self.batch_norm = nn.LayerNorm(width)
        self.pointwise_conv2 = Pointwise(width, width, bias)

    def forward(self, x: Tensor, before: Tensor) -> tuple[Tensor, Tensor]:
        """`before` is [rows, kernel - 1, width]. Also gives the next frame's."""
        recent = torch.cat([before, F.glu(self.pointwise_conv1(x))[:, None]], dim=1)
        x = (recent * self.depthwise_conv.weight[:, 0].T).sum(1)
        if self.depthwise_conv.bias is not None:
            x = x + self.depthwise_conv.bias
        return self.pointwise_conv2(F.silu(self.batch_norm(x))), recent[:, 1:]


def _feed_forward(config: ConformerConfig) -> nn.Sequential:
    width, inner = config.d_model, config.d_model * config.ff_expansion_factor
    up, down = Linear(width, inner, config.use_bias), Linear(inner, width, config.use_bias)
    return nn.Sequential(OrderedDict(linear1=up, activation=nn.SiLU(), linear2=down))


class ConformerLayer(nn.Module):
    def __init__(self, config: ConformerConfig, layer: int) -> None:
        super().__init__()
        width = config.d_model
        self.norm_feed_forward1, self.feed_forward1 = nn.LayerNorm(width), _feed_forward(config)
        self.norm_self_att, self.self_attn = nn.LayerNorm(width), RelativeAttention(config, layer)
        self.norm_conv, self.conv = nn.LayerNorm(width), Convolution(config)
        self.norm_feed_forward2, self.feed_forward2 = nn.LayerNorm(width), _feed_forward(config)
        self.norm_out = nn.LayerNorm(width)

    def forward(self, x: Tensor, ring: Ring, before: Tensor) -> tuple[Tensor, Tensor]:
        x = x.add(self.feed_forward1(self.norm_feed_forward1(x)), alpha=0.5)
        x = x + self.self_attn(self.norm_self_att(x), ring)
        convolved, before = self.conv(self.norm_conv(x), before)
        x = x + convolved
        x = x.add(self.feed_forward2(self.norm_feed_forward2(x)), alpha=0.5)
        return self.norm_out(x), before


class Encoder(NodeModule):
    def __init__(self, perception: PerceptionConfig, output_width: int) -> None:
        super().__init__()
        config, bins = perception.encoder, perception.preprocessor.features
        self._config, self._spectra, self._dtype = config, Spectra(bins), torch.get_default_dtype()
        self.pre_encode = Subsampling(bins, config.subsampling_conv_channels, config.d_model)
        self.layers = nn.ModuleList(ConformerLayer(config, n) for n in range(config.n_layers))
        self.proj = Linear(config.d_model, output_width, bias=True)

    def captures(self) -> list[Capture]:
        example = torch.zeros(SPAN, dtype=torch.float32), torch.tensor(0)
        return [Capture(self.hear, example, state=("encoder_kv", "encoder_state"))]

    def encode(self, batch: Batch) -> Tensor:
        joined = bytearray().join(window.items[0] for window in batch["feed"])
        spans = torch.frombuffer(joined, dtype=torch.float32).view(len(batch), SPAN)
        return batch.replay(self.hear, spans, torch.tensor(batch.steps))

    def hear(self, batch: Batch, spans: Tensor, frame: Tensor) -> Tensor:
        config, (pool, slots) = self._config, batch.slots("encoder_kv")
        now, window = frame[:, None, None], config.window
        ages = (now - torch.arange(window, device=frame.device)).remainder(window)
        hidden = (ages <= now).float().log()
        ring = Ring(pool, slots.long(), frame % window, ages.expand(-1, config.n_heads, -1), hidden)
        x = self.pre_encode(self._spectra(spans).to(self._dtype), frame)
        if config.xscaling:
            x = x * math.sqrt(config.d_model)
        state, kept = batch.read_slots("encoder_state").to(x.dtype), []
        for layer, before in zip(self.layers, state.unbind(1), strict=True):
            x, recent = layer(x, ring, before)
            kept.append(recent)
        batch.write_slots("encoder_state", torch.stack(kept, dim=1))
        return self.proj(x)


def load_encoder(config: Config, llm: LLMConfig, weights: Weights) -> Encoder:
    in_order = "strided.0", "relu", "strided.1", "mixing.0", "relu", "strided.2", "mixing.1"
    names = {f".{name}.": f".conv.{number}." for number, name in enumerate(in_order)}
    names |= {"^pre_encode": "encoder.pre_encode", "^layers": "encoder.layers", "^": _KEYS}
    encoder = Encoder(config.listener.perception, llm.hidden_size).requires_grad_(False)
    return weights.load(encoder, names, keys_beside(_KEYS))
