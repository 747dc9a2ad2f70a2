"""Matrices and their inputs, quantized to eight bits."""

import torch
from torch import Tensor

from mstar.layers.quantization.packed import Codes

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
# The kernels read inputs 16 bytes at a time, and FP8 GEMMs need twice that.
_ALIGNMENT = 32


def can_quantize(matrix: Tensor, *other_widths: int) -> bool:
    """A GPU's kernels are made for bfloat16, so a matrix that needs more precision keeps it."""
    has_kernel = matrix.is_cpu or matrix.dtype == torch.bfloat16
    return has_kernel and not any(width % _ALIGNMENT for width in (matrix.shape[-1], *other_widths))


def quantize(matrix: Tensor, integers: bool = False) -> Codes:
    """E4M3 values or signed bytes, and each row's scale.

    For E4M3, a power of two as the scale loses nothing. It also makes a rank's part of a row
    round as the whole row would, down to weights of 1/16,000 of the largest.
    """
    largest = matrix.abs().amax(-1, keepdim=True).float().clamp(min=1e-30)
    if integers:
        scales = largest / torch.iinfo(torch.int8).max
        return Codes("int8", (matrix / scales).round_().to(torch.int8).view(torch.uint8), scales)
    scales = (largest / _LARGEST).log2().ceil().exp2()
    wide = matrix.float() if matrix.dtype == torch.float16 else matrix
    values = (wide / scales.to(wide.dtype)).to(torch.float8_e4m3fn)
    return Codes("e4m3", values.view(torch.uint8), scales)


def fake_quantize(matrix: Tensor, integers: bool = False) -> Tensor:
    """The values that `quantize` leaves, in the matrix's own dtype and shape."""
    return quantize(matrix.flatten(0, -2), integers).dequantize().to(matrix.dtype).view_as(matrix)


def fake_quantize_tokens(x: Tensor) -> Tensor:
    """Inputs in E4M3. One channel often dwarfs the rest, so each token's scale keeps that exact."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / _LARGEST
    return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)
