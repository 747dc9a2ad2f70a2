"""Chooses what multiplies a step's tokens by a matrix: our kernel, cuBLAS or oneDNN."""

import functools
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers import ops
from mstar.layers.quantization import fp8
from mstar.layers.quantization.fp8 import QuantizedWeight

Matrix = Tensor | QuantizedWeight
# The size of the largest decode step that is captured, so that those keep their inputs exact.
_MOST_EXACT_TOKENS = 512
_FP8_OUTPUT_ALIGNMENT = 16


@functools.cache
def _kernels() -> ModuleType:
    from mstar.layers.kernels import gemm

    return gemm


@functools.cache
def _fp8_kernels() -> ModuleType:
    from mstar.layers.kernels import fp8_gemm

    return fp8_gemm


def multiply(
    x: Tensor,
    matrix: Matrix,
    bias: Tensor | None = None,
    decodes: bool = False,
    gated: bool = False,
    upcoming: Matrix | None = None,
) -> Tensor:
    """`decodes` allows our kernel for plain weights too. With `gated`, a SwiGLU follows.

    `upcoming` is the matrix of a product that comes straight after this one.
    """
    if (
        x.is_cuda
        and (decodes or isinstance(matrix, QuantizedWeight))
        and _kernels().suits(x, matrix)
    ):
        flat = x.reshape(-1, x.shape[-1])
        out: Tensor = _kernels().multiply(flat, matrix, bias, gated, upcoming)
        return out.view(*x.shape[:-1], -1)
    if isinstance(matrix, QuantizedWeight):
        from mstar.layers.kernels.fp8 import unpack

        # Arithmetic sets the pace here, and cuBLAS is the best at that.
        matrix = unpack(matrix, x.dtype)
    if matrix.is_mkldnn:
        out = torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    else:
        out = F.linear(x, matrix, bias)
    return ops.swiglu(out) if gated else out


def multiply_in_fp8(x: Tensor, matrix: Matrix, bias: Tensor | None, gated: bool) -> Tensor:
    """Rounds `x`, which is [tokens, inputs], as well. For steps that `suits_fp8` accepts."""
    if not isinstance(matrix, QuantizedWeight):
        return multiply(fp8.fake_quantize_tokens(x), matrix, bias, gated=gated)
    out: Tensor = _fp8_kernels().multiply(x, matrix, bias)
    return ops.swiglu(out) if gated else out


def suits_fp8(x: Tensor, matrix: Matrix) -> bool:
    if len(x) <= _MOST_EXACT_TOKENS or matrix.shape[0] % _FP8_OUTPUT_ALIGNMENT:
        return False
    return x.is_cpu or _fp8_kernels().has_units(x.device)
