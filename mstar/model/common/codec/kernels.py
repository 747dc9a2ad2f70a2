"""A convolution along time, and the snake activation, for [rows, time, channels].

cuDNN has no tensor-core kernel for some of a vocoder's shapes, and then takes a hundred times as
long. It also plans anew for every batch size, which slows a start.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_STEPS, _ELEMENTS = 128, 2048


@triton.jit(do_not_specialize=["total", "length", "taps", "dilation"])
def _convolve(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    total: int,
    length: int,
    taps: int,
    dilation: int,
    inputs: int,
    outputs: int,
    STEPS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Programs that read the same steps run side by side, and so share them in the cache.
    across = tl.cdiv(outputs, OUTPUTS)
    steps = (tl.program_id(0) // across).to(tl.int64) * STEPS + tl.arange(0, STEPS)
    made = tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS)
    # Past the end the last step and the last output are read again, and dropped.
    sources = tl.minimum(steps, total - 1)
    x += (sources + sources // length * (taps - 1) * dilation)[:, None] * inputs
    weight += tl.minimum(made, outputs - 1)[None, :] * taps * inputs
    sums, parts = tl.zeros([STEPS, OUTPUTS], tl.float32), tl.cdiv(inputs, DEPTH)
    for part in range(taps * parts):
        tap, channels = part // parts, part % parts * DEPTH + tl.arange(0, DEPTH)
        known = channels < inputs
        values = tl.load(x + tap * dilation * inputs + channels[None, :], known[None, :], 0.0)
        factors = tl.load(weight + tap * inputs + channels[:, None], known[:, None], 0.0)
        sums = tl.dot(values, factors, sums, input_precision="ieee")
    sums += tl.load(bias + made, made < outputs)[None, :].to(tl.float32)
    inside = (steps < total)[:, None] & (made < outputs)[None, :]
    tl.store(out + steps[:, None] * outputs + made[None, :], sums, inside)


def convolve(x: Tensor, weight: Tensor, bias: Tensor, dilation: int) -> Tensor:
    """With no padding. `weight` is [outputs, taps, inputs]."""
    (rows, given, inputs), (outputs, taps, _) = x.shape, weight.shape
    length = given - (taps - 1) * dilation
    out = x.new_empty(rows, length, outputs)
    width = 16 if outputs <= 16 or x.dtype == torch.float32 else 128
    depth = 32 if inputs % 64 else 64
    programs = triton.cdiv(rows * length, _STEPS) * triton.cdiv(outputs, width)
    _convolve[(programs,)](
        x.contiguous(), weight.contiguous(), bias, out, rows * length, length, taps, dilation,
        inputs, outputs, _STEPS, width, depth, num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit
def _snake(
    x: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    count: int,
    channels: int,
    BLOCK: tl.constexpr,
) -> None:
    first, within = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, BLOCK)
    at, channel = first + within, ((first % channels).to(tl.int32) + within) % channels
    values = tl.load(x + at, at < count).to(tl.float32)
    wave = tl.sin(values * tl.load(frequency + channel).to(tl.float32))
    tl.store(out + at, values + wave * wave * tl.load(gain + channel).to(tl.float32), at < count)


def snake(x: Tensor, frequency: Tensor, gain: Tensor) -> Tensor:
    """x + gain * sin²(frequency * x)."""
    x = x.contiguous()
    out, programs = torch.empty_like(x), triton.cdiv(x.numel(), _ELEMENTS)
    _snake[(programs,)](x, frequency, gain, out, x.numel(), x.shape[-1], _ELEMENTS, num_warps=8)
    return out
