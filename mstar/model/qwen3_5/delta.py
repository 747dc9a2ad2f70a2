"""Gated DeltaNet: each head keeps a matrix from keys to values, which every token corrects."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.distributed.parallel import current_parallel
from mstar.graph import StartupError
from mstar.layers import Batch, FusedLinear, Linear, RMSNorm, Rotation
from mstar.layers.quantization.base import Projection
from mstar.layers.recurrence import BLOCK, rows_of
from mstar.model.qwen3_5.config import TextConfig
from mstar.model.qwen3_5.mixer import L2_EPS, Mixer


class _InputProjection(FusedLinear):
    """The checkpoint's `in_proj_qkv` is three runs of rows, and the ranks divide each of them."""

    def __init__(self, width: int, runs: list[int], heads: int) -> None:
        parts = {"in_proj_qkv": sum(runs), "in_proj_z": runs[-1]}
        super().__init__(width, parts | {"in_proj_b": heads, "in_proj_a": heads}, split_unit=1)
        group = current_parallel().tensor
        self.own_rows = [range(sum(runs))]
        if group.size > 1:
            shares = [(sum(runs[:n]), group.partition(run, "rows")) for n, run in enumerate(runs)]
            self.own_rows = [range(at + own.start, at + own.stop) for at, own in shares]

    def projections(self, path: str) -> Iterator[Projection]:
        qkv, *others = super().projections(path)
        offset = 0
        for rows in self.own_rows:
            place = slice(offset, offset := offset + len(rows))
            yield qkv._replace(start=rows.start, place=(place,))
        yield from others


class GatedDeltaNet(nn.Module):
    """`layer` counts only the layers of this kind. Tensor parallelism divides the key heads."""

    def __init__(self, config: TextConfig, layer: int) -> None:
        super().__init__()
        self._layer, heads = layer, config.linear_num_value_heads
        key_heads, group = config.linear_num_key_heads, current_parallel().tensor
        if key_heads % group.size:
            raise StartupError(
                f"{key_heads} key heads of linear attention cannot be divided among "
                f"{group.size} ranks"
            )
        self._keys = key_heads // group.size, config.linear_key_head_dim
        self._own_heads = group.partition(heads, "value heads")
        keys, values = key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
        self.in_proj = _InputProjection(config.hidden_size, [keys, keys, values], heads)
        # These are small, so every rank loads them whole.
        channels, taps = 2 * keys + values, config.linear_conv_kernel_dim
        self.conv1d = nn.Conv1d(channels, channels, taps, groups=channels, bias=False)
        self.A_log = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.dt_bias = nn.Parameter(torch.empty(heads, dtype=torch.float32))
        self.norm = RMSNorm(config.linear_value_head_dim, config.rms_norm_eps)
        self.out_proj = Linear(values, config.hidden_size, split="inputs")

    def after_load(self) -> None:
        taps = [self.conv1d.weight[rows.start : rows.stop, 0] for rows in self.in_proj.own_rows]
        own = slice(self._own_heads.start, self._own_heads.stop)
        rates = self.A_log[own].clone(), self.dt_bias[own].clone()
        self._own_weights = torch.cat(taps).T.contiguous(), *rates

    def forward(self, x: Tensor, batch: Batch, rotation: Rotation) -> Tensor:
        recurrence = batch.recurrence("recurrent_state")
        mixer = Mixer(*self._keys, *self._own_weights, self.norm.weight, self.norm.eps)
        inputs = self.in_proj(x), recurrence.state[:, self._layer], recurrence.table, mixer
        if not x.is_cuda:
            return self.out_proj(mix_on_host(*inputs))
        from mstar.model.qwen3_5.kernels import mix

        return self.out_proj(mix(*inputs, recurrence.only_decodes))


def mix_on_host(projected: Tensor, state: Tensor, table: Tensor, mixer: Mixer) -> Tensor:
    """Run each row's tokens through its slot of `state`, which is [slots, heads, size].

    `projected` has, per token, the queries, keys, values and output gates of all heads, and then
    each head's writing strength and rate of decay.
    """
    heads, key_dim, value_dim = len(mixer.log_rate), mixer.key_dim, len(mixer.norm)
    taps, channels = mixer.convolution.shape
    inputs, gates, strengths, rates = projected.float().split_with_sizes(
        [channels, heads * value_dim, heads, heads], dim=1
    )
    inputs, weights = (_by_head(x, mixer) for x in (inputs, mixer.convolution.float()))
    strengths = strengths.T.sigmoid()
    log_decays = (-mixer.log_rate.exp() * F.softplus(rates + mixer.rate_bias)).T
    out = inputs.new_zeros(heads, len(projected), value_dim)
    for tokens, slot in rows_of(table):
        matrix = state[slot, :, : key_dim * value_dim].unflatten(1, (key_dim, value_dim))
        tail = state[slot, :, key_dim * value_dim :].unflatten(1, (taps - 1, -1))
        for start in range(tokens.start, tokens.stop, BLOCK):
            block = slice(start, min(start + BLOCK, tokens.stop))
            window = torch.cat([tail, inputs[:, block]], dim=1)
            tail.copy_(window[:, 1 - taps :])
            mixed = F.silu((window.unfold(1, taps, 1) * weights.mT[:, None]).sum(-1))
            q, k, v = mixed.split_with_sizes([key_dim, key_dim, value_dim], dim=-1)
            q, k = _unit(q) * key_dim**-0.5, _unit(k)
            out[:, block] = _apply_block(matrix, q, k, v, strengths[:, block], log_decays[:, block])
    normed = F.rms_norm(out.transpose(0, 1), (value_dim,), mixer.norm.float(), mixer.eps)
    return (normed.flatten(1) * F.silu(gates)).to(projected.dtype)


def _by_head(channels: Tensor, mixer: Mixer) -> Tensor:
    """[n, channels] to [value heads, n, the head's query, key and value]."""
    heads, keys = len(mixer.log_rate), mixer.key_heads * mixer.key_dim
    shared = channels[:, : 2 * keys].unflatten(1, (2, mixer.key_heads, -1))
    q, k = shared.repeat_interleave(heads // mixer.key_heads, dim=2).unbind(1)
    return torch.cat([q, k, channels[:, 2 * keys :].unflatten(1, (heads, -1))], -1).transpose(0, 1)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS).rsqrt()


def _apply_block(
    matrix: Tensor, q: Tensor, k: Tensor, v: Tensor, strengths: Tensor, log_decays: Tensor
) -> Tensor:
    """Update `matrix` with several tokens at once, and give what each of them reads.

    Each token's correction depends on those before it, which makes a triangular system.
    """
    logs, strengths = log_decays.cumsum(1)[:, :, None], strengths[:, :, None]
    since_start, between = logs.exp(), (logs - logs.mT).tril().exp().tril()
    corrections = strengths * (v - since_start * (k @ matrix))
    if k.shape[1] > 1:
        overlaps = strengths * (k @ k.mT) * between
        corrections = torch.linalg.solve_triangular(
            overlaps, corrections, upper=False, unitriangular=True
        )
    out = since_start * (q @ matrix) + (q @ k.mT * between) @ corrections
    matrix.mul_(since_start[:, -1:]).add_((k * between[:, -1, :, None]).mT @ corrections)
    return out
