"""Products in FP8 arithmetic, which tensor cores do at twice bfloat16's rate."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, pdl_sync
from mstar.layers.quantization.fp8 import QuantizedWeight

_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


@functools.cache
def has_units(device: torch.device) -> bool:
    """Hopper only. On other cards PyTorch takes other kernels, which we have not tested."""
    return torch.cuda.get_device_capability(device) == (9, 0)


@triton.jit
def _pack_tokens(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside, row = columns < HALF, x + token * 2 * HALF + columns
    pdl_sync(OVERLAP)
    low, high = tl.load(row, inside, 0.0), tl.load(row + HALF, inside, 0.0)
    largest = tl.max(tl.maximum(tl.abs(low), tl.abs(high)).to(tl.float32))
    scale = tl.maximum(largest, 1e-30) / _LARGEST
    tl.store(scales + token, scale)
    # Paired before they are rounded: Triton 3.6's ptxas miscompiles shifts of the rounded bytes.
    pairs, places = tl.interleave(low, high) * (1 / scale), tl.arange(0, 2 * BLOCK)
    tl.store(values + token * 2 * HALF + places, pairs.to(tl.float8e4nv), places < 2 * HALF)


def quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values, in the order of a `QuantizedWeight` row, and their scales."""
    tokens, half = len(x), x.shape[1] // 2
    values = x.new_empty(x.shape, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, dtype=torch.float32)
    block, overlap = triton.next_power_of_2(half), has_pdl(x.device)
    _pack_tokens[(tokens,)](
        x.contiguous(), values, scales, half, block, overlap,
        num_warps=min(max(block // 512, 1), 16), launch_pdl=overlap,
    )  # fmt: skip
    return values, scales


def multiply(x: Tensor, matrix: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Both sides hold their inputs in the same shuffled order, which leaves the sums unchanged."""
    values, scales = quantize_tokens(x)
    return torch._scaled_mm(
        values,
        matrix.words.view(torch.float8_e4m3fn).T,
        scales[:, None],
        matrix.scales[None],
        bias,
        out_dtype=x.dtype,
    )
