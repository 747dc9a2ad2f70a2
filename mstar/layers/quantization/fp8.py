"""Matrices and their inputs, quantized to eight bits."""

import torch
from torch import Tensor, nn

_LARGEST = torch.finfo(torch.float8_e4m3fn).max
# Each half of a row is read 16 bytes at a time.
_ALIGNMENT = 32


def can_quantize(matrix: Tensor) -> bool:
    """A GPU's kernels multiply in bfloat16, so a matrix that needs more precision keeps it."""
    has_kernel = matrix.is_cpu or matrix.dtype == torch.bfloat16
    return has_kernel and matrix.shape[-1] % _ALIGNMENT == 0


def _encode(matrix: Tensor, integers: bool) -> tuple[Tensor, Tensor]:
    """E4M3 values or signed bytes, and each row's scale.

    For E4M3, a power of two as the scale loses nothing. It also makes a rank's part of a row
    round as the whole row would, down to weights of 1/16,000 of the largest.
    """
    largest = matrix.abs().amax(-1, keepdim=True).float().clamp(min=1e-30)
    if integers:
        scales = largest / torch.iinfo(torch.int8).max
        return (matrix / scales).round_().to(torch.int8), scales
    scales = (largest / _LARGEST).log2().ceil().exp2()
    wide = matrix.float() if matrix.dtype == torch.float16 else matrix
    return (wide / scales.to(wide.dtype)).to(torch.float8_e4m3fn), scales


def fake_quantize(matrix: Tensor, integers: bool = False) -> Tensor:
    """The values that a `QuantizedWeight` holds, in the matrix's own dtype."""
    values, scales = _encode(matrix, integers)
    return (values.float() * scales).to(matrix.dtype)


def fake_quantize_tokens(x: Tensor) -> Tensor:
    """Inputs in E4M3. One channel often dwarfs the rest, so each token's scale keeps that exact."""
    scales = x.abs().amax(-1, keepdim=True).float().clamp(min=1e-30) / _LARGEST
    return ((x / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)


class QuantizedWeight(nn.Module):
    """[..., outputs, inputs] in a byte each, for the GPU's kernels.

    A word holds a weight from the first half of its row in the low byte, and one from the second
    half in the high byte. Tensor cores are fed 16-bit words much faster than single bytes.
    """

    def __init__(self, matrix: Tensor, integers: bool = False) -> None:
        super().__init__()
        values, scales = _encode(matrix, integers)
        pairs = torch.stack(values.view(torch.uint8).chunk(2, dim=-1), dim=-1)
        self.words, self.scales = pairs.view(torch.int16)[..., 0], scales[..., 0]
        self.shape, self.integers = matrix.shape, integers
