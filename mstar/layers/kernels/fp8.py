"""Dequantizes a `QuantizedWeight`, or multiplies by it in FP8, at twice bfloat16's rate."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, pdl_sync
from mstar.layers.quantization.fp8 import QuantizedWeight

_LARGEST = tl.constexpr(torch.finfo(torch.float8_e4m3fn).max)
# A weight's bits move into a bfloat16's, and a factor of 2^120 makes up for the exponents' biases.
# That takes no FP8 hardware, and does two words at once.
_DEQUANTIZE_PAIRS = tl.constexpr("""{
.reg .b32 low, high, sign, factor, zero;
mov.b32 factor, 0x7B807B80;
mov.b32 zero, 0x80008000;
shl.b32 low, $2, 4;
shr.b32 high, $2, 4;
shl.b32 sign, $2, 8;
and.b32 low, low, 0x07F007F0;
and.b32 high, high, 0x07F007F0;
lop3.b32 low, low, sign, 0x80008000, 0xF8;
lop3.b32 high, high, $2, 0x80008000, 0xF8;
fma.rn.bf16x2 $0, low, factor, zero;
fma.rn.bf16x2 $1, high, factor, zero;
}""")
# A byte's low seven bits make a bfloat16 of 128 more, and its top bit one of -128 or -256.
_DEQUANTIZE_INTEGER_PAIRS = tl.constexpr("""{
.reg .b32 high, value, offset, one;
mov.b32 one, 0x3F803F80;
shr.b32 high, $2, 8;
lop3.b32 value, $2, 0x007F007F, 0x43004300, 0xEA;
lop3.b32 offset, $2, 0x00800080, 0xC300C300, 0xEA;
fma.rn.bf16x2 $0, value, one, offset;
lop3.b32 value, high, 0x007F007F, 0x43004300, 0xEA;
lop3.b32 offset, high, 0x00800080, 0xC300C300, 0xEA;
fma.rn.bf16x2 $1, value, one, offset;
}""")


@triton.jit
def _dequantize_byte(byte: tl.tensor, INTEGERS: tl.constexpr) -> tl.tensor:
    if INTEGERS:
        return ((byte & 0x7F) - (byte & 0x80)).to(tl.float32)
    return ((byte & 0x80) << 24 | (byte & 0x7F) << 20).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def dequantize_words(
    words: tl.tensor, DTYPE: tl.constexpr, INTEGERS: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """The weights in the low and in the high bytes, not yet scaled."""
    if DTYPE.is_bf16():
        code: tl.constexpr = _DEQUANTIZE_INTEGER_PAIRS if INTEGERS else _DEQUANTIZE_PAIRS
        low, high = tl.inline_asm_elementwise(
            code, "=r,=r,r", [words], (tl.bfloat16, tl.bfloat16), is_pure=True, pack=2
        )
    else:
        both = words.to(tl.int32)
        low, high = _dequantize_byte(both, INTEGERS), _dequantize_byte(both >> 8, INTEGERS)
    return low, high


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    half: int,
    BLOCK: tl.constexpr,
    INTEGERS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, scale = columns < half, tl.load(scales + row)
    own = tl.load(words + row * half + columns, inside, 0)
    low, high = dequantize_words(own, out.dtype.element_ty, INTEGERS)
    tl.store(out + row * 2 * half + columns, low * scale, inside)
    tl.store(out + (row * 2 + 1) * half + columns, high * scale, inside)


def dequantize(matrix: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    (outputs, half), block = matrix.words.shape, 2048
    out = matrix.words.new_empty(outputs, 2 * half, dtype=dtype)
    _dequantize[(outputs, triton.cdiv(half, block))](
        matrix.words, matrix.scales, out, half, block, matrix.integers
    )
    return out


@functools.cache
def has_fp8_tensor_cores(device: torch.device) -> bool:
    """Hopper only. On other cards PyTorch takes other kernels, which we have not tested."""
    return torch.cuda.get_device_capability(device) == (9, 0)


@triton.jit
def _quantize_tokens(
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
    _quantize_tokens[(tokens,)](
        x.contiguous(), values, scales, half, block, overlap,
        num_warps=min(max(block // 512, 1), 16), launch_pdl=overlap,
    )  # fmt: skip
    return values, scales


def scaled_mm(x: Tensor, matrix: QuantizedWeight, bias: Tensor | None) -> Tensor:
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
