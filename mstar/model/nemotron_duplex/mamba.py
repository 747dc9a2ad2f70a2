"""Mamba-2. A call's state is over 100 MiB, so each step changes it where it lies in its pool."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import Linear, Recurrence, RMSNorm, ops
from mstar.layers.recurrence import rows_of
from mstar.model.common.codec.causal import parameter
from mstar.model.nemotron_duplex.config import LLMConfig


class Mamba(nn.Module):
    def __init__(self, config: LLMConfig, layer: int) -> None:
        super().__init__()
        self.config, self._layer = config, layer
        inner, mixed, heads = config.mamba_width, config.conv_width, config.mamba_num_heads
        self.in_proj = Linear(config.hidden_size, inner + mixed + heads)
        self.conv1d = nn.Conv1d(mixed, mixed, config.conv_kernel, groups=mixed)
        self.dt_bias, self.A_log, self.D = (parameter(heads, dtype=torch.float32) for _ in range(3))
        self.norm = RMSNorm(inner, config.layer_norm_epsilon)
        self.out_proj = Linear(inner, config.hidden_size)
        self._ones = torch.ones(inner // config.n_groups)

    def forward(self, x: Tensor, recurrence: Recurrence) -> Tensor:
        projected, pool = self.in_proj(x), recurrence.state[:, self._layer]
        if x.is_cuda:
            from mstar.model.nemotron_duplex import kernels

            gated = kernels.mix(self, projected, pool, recurrence.table, recurrence.only_decodes)
        else:
            gated = self.mix(projected, pool, recurrence.table)
        groups = gated.view(-1, len(self._ones))
        normed, _ = ops.add_rms_norm(groups, None, self._ones, self.norm.eps)
        return self.out_proj(normed.view_as(gated).mul_(self.norm.weight))

    def mix(self, projected: Tensor, pool: Tensor, table: Tensor) -> Tensor:
        """The convolution, the recurrence and the gate. `kernels.mix` does the same on a GPU."""
        rows = list(rows_of(table))
        out = projected.new_zeros(len(projected), self.config.mamba_width)
        # All rows advance together, a token at a time.
        for offset in range(max(tokens.stop - tokens.start for tokens, _ in rows)):
            going = [
                (own.start + offset, slot) for own, slot in rows if own.start + offset < own.stop
            ]
            tokens, slots = torch.tensor(going).T
            out[tokens] = self._step(projected[tokens], pool, slots)
        return out

    def _step(self, projected: Tensor, pool: Tensor, slots: Tensor) -> Tensor:
        config, rows = self.config, len(projected)
        inner, size, groups = config.mamba_width, config.ssm_state_size, config.n_groups
        gate, new, step = projected.float().tensor_split([inner, inner + config.conv_width], dim=1)
        state, before = pool[slots].tensor_split([inner * size], dim=1)

        recent = torch.cat([before, new], dim=1).view(rows, config.conv_kernel, -1)
        assert self.conv1d.bias is not None
        mixed = F.silu((recent * self.conv1d.weight[:, 0].T).sum(1) + self.conv1d.bias)
        x, written, read = mixed.tensor_split([inner, inner + groups * size], dim=1)

        # [rows, groups, heads of a group, channels of a head, state]
        x = x.view(rows, groups, -1, config.mamba_head_dim, 1)
        written, read = (part.view(rows, groups, 1, 1, size) for part in (written, read))
        step = F.softplus(step + self.dt_bias).view(rows, groups, -1, 1, 1)
        rate, skip = (part.view(groups, -1, 1, 1) for part in (self.A_log.exp(), self.D))
        state = state.view(*x.shape[:4], size) * (-rate * step).exp() + step * x * written
        out = (state * read).sum(4, keepdim=True) + skip * x

        pool[slots] = torch.cat([state.flatten(1), recent[:, 1:].flatten(1)], dim=1)
        return (out.flatten(1) * F.silu(gate)).to(projected.dtype)
