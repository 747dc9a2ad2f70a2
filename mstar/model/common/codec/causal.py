"""Layers that look only back in time, and so can run a chunk at a time with no seams.

Tensors are [rows, time, channels]: the channels-last layout that convolutions run fastest in.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers.loading.shard import Shard


class Past:
    """Hands each layer, in the order they run, the end of its input from the chunk before.

    `state` is [rows, size]. Of this chunk's `frames`, each row has `lengths` and then padding.
    """

    def __init__(self, state: Tensor, lengths: Tensor, frames: int) -> None:
        self._state, self._lengths, self._frames = state, lengths[:, None], frames
        self._rows = torch.arange(len(state), device=state.device)[:, None]
        self._ends: dict[tuple[int, int], Tensor] = {}
        self.kept: list[Tensor] = []

    def prepend(self, x: Tensor, count: int) -> Tensor:
        """`x` after the `count` steps before it."""
        if not count:
            return x
        rows, time, channels = x.shape
        before, self._state = self._state.tensor_split([count * channels], dim=1)
        joined = torch.cat([before.view(rows, count, channels), x], dim=1)
        if (time, count) not in self._ends:
            real_steps = self._lengths * (time // self._frames)
            self._ends[time, count] = real_steps + torch.arange(count, device=x.device)
        self.kept.append(joined[self._rows, self._ends[time, count]].flatten(1))
        return joined


def parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, dtype=dtype), requires_grad=False)


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor, dilation: int, groups: int) -> Tensor:
    if x.is_cuda and groups == 1:
        from mstar.model.common.codec.kernels import convolve

        return convolve(x, kernel[:, :, 0].mT, bias, dilation)
    if x.is_cuda and groups == len(kernel) == x.shape[2]:
        taps = x.unfold(1, (kernel.shape[3] - 1) * dilation + 1, 1)[..., ::dilation]
        return ((taps * kernel[:, 0, 0].float()).sum(3) + bias).to(x.dtype)
    out = F.conv2d(x.transpose(1, 2)[:, :, None], kernel, bias, 1, 0, (1, dilation), groups)
    return out[:, :, 0].transpose(1, 2)


def _as_kernel(weight: Tensor) -> nn.Parameter:
    kernel = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    return nn.Parameter(kernel, requires_grad=False)


class _Filter(nn.Module):
    weight: nn.Parameter
    bias: nn.Parameter

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        for name, tensor in self.named_parameters(f"{path}.conv"):
            yield name, Shard(tensor, tuple(tensor.shape))


class Conv(_Filter):
    def __init__(
        self, inputs: int, outputs: int, kernel: int, dilation: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        self.weight, self.bias = parameter(outputs, inputs // groups, kernel), parameter(outputs)
        self._reach, self._dilation, self._groups = (kernel - 1) * dilation, dilation, groups

    def after_load(self) -> None:
        self.weight = _as_kernel(self.weight)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        x = past.prepend(x, self._reach)
        return _convolve(x, self.weight, self.bias, self._dilation, self._groups)


class Upsample(_Filter):
    """A transposed convolution that is trimmed on the right, with a kernel of `taps` strides.

    It runs as a plain one over `taps` inputs, whose channels are `rate` steps of output.
    """

    def __init__(self, inputs: int, outputs: int, rate: int, taps: int) -> None:
        super().__init__()
        self.weight, self.bias = parameter(inputs, outputs, taps * rate), parameter(outputs)
        self._rate, self._taps, self._outputs = rate, taps, outputs

    def after_load(self) -> None:
        by_tap = self.weight.unflatten(2, (self._taps, self._rate)).flip(2)
        self.weight = _as_kernel(by_tap.permute(3, 1, 0, 2).flatten(0, 1))
        self.bias = nn.Parameter(self.bias.repeat(self._rate), requires_grad=False)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        out = _convolve(past.prepend(x, self._taps - 1), self.weight, self.bias, 1, 1)
        return out.reshape(len(x), -1, self._outputs)


class Snake(nn.Module):
    """x + sin²(ax) / b. A checkpoint holds the logarithms of a and b."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.alpha, self.beta = parameter(channels), parameter(channels)

    def after_load(self) -> None:
        self._frequency, self._gain = self.alpha.exp(), 1 / (self.beta.exp() + 1e-9)

    def forward(self, x: Tensor, past: Past) -> Tensor:
        if x.is_cuda:
            from mstar.model.common.codec.kernels import snake

            return snake(x, self._frequency, self._gain)
        wave = (x * self._frequency).sin_()
        return torch.addcmul(x, wave.mul_(wave), self._gain)
