"""Multiplies by a `PackedWeight` in FP8, at twice bfloat16's rate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, is_hopper, pdl_sync
from mstar.layers.quantization.packed import PackedWeight

_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)


def has_fp8_tensor_cores(device: torch.device) -> bool:
    """Hopper only. On other cards PyTorch takes other kernels, which we have not tested."""
    return is_hopper(device)


@triton.jit
def _quantize_tokens(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    pdl_sync(OVERLAP)
    row = tl.load(x + token * INPUTS + columns, columns < INPUTS, 0.0)
    scale = tl.maximum(tl.max(tl.abs(row).to(tl.float32)), 1e-30) / _LARGEST
    tl.store(scales + token, scale)
    # Moved before they are rounded: Triton 3.6's ptxas miscompiles shifts of the rounded bytes.
    lines = tl.permute(tl.reshape(row, (BLOCK // 64, 4, 2, 4, 2)), (0, 3, 1, 4, 2))
    row = tl.reshape(lines, (BLOCK,)) * (1 / scale)
    tl.store(values + token * COLUMNS + columns, row.to(tl.float8e4nv), columns < COLUMNS)


def quantize_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """E4M3 values, in the order and width of a `PackedWeight` row, and their scales."""
    (tokens, inputs), overlap = x.shape, has_pdl(x.device)
    columns = triton.cdiv(inputs, 64) * 64
    values = x.new_empty(tokens, columns, dtype=torch.float8_e4m3fn)
    scales, block = x.new_empty(tokens, dtype=torch.float32), triton.next_power_of_2(columns)
    _quantize_tokens[(tokens,)](
        x.contiguous(), values, scales, inputs, columns, block, overlap,
        num_warps=min(max(block // 1024, 1), 16), launch_pdl=overlap,
    )  # fmt: skip
    return values, scales


def scaled_mm(x: Tensor, matrix: PackedWeight, bias: Tensor | None) -> Tensor:
    """Both sides hold their inputs in the same shuffled order, which leaves the sums unchanged."""
    values, scales = quantize_tokens(x)
    return torch._scaled_mm(
        values,
        matrix.words.view(torch.float8_e4m3fn).T,
        scales[:, None],
        matrix.scales.view(1, -1),
        bias,
        out_dtype=x.dtype,
    )
