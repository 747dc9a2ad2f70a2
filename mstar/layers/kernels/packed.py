"""Dequantizes a `PackedWeight`: in the registers of a GEMM's inner loop, or as a whole."""

import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import is_hopper
from mstar.layers.quantization.packed import PackedWeight

# Each makes two bfloat16 weights from two words ($1), their scale and offset, and a shift ($4).
# Four bits become 128 more than their value, from which the offset takes 128 and the zero point.
_INT4 = tl.constexpr("""{
.reg .b32 value, one, zero;
mov.b32 one, 0x3F803F80;
mov.b32 zero, 0x80008000;
shr.b32 value, $1, $4;
lop3.b32 value, value, 0x000F000F, 0x43004300, 0xEA;
fma.rn.bf16x2 value, value, one, $3;
fma.rn.bf16x2 $0, value, $2, zero;
}""")
# A byte's low seven bits become 128 more than their value, and its top bit -128 or -256.
_INT8 = tl.constexpr("""{
.reg .b32 value, offset, one;
mov.b32 one, 0x3F803F80;
shr.b32 value, $1, $4;
lop3.b32 offset, value, 0x00800080, 0xC300C300, 0xEA;
lop3.b32 value, value, 0x007F007F, 0x43004300, 0xEA;
fma.rn.bf16x2 $0, value, one, offset;
}""")
# A byte, widened with its sign and moved, is 2^-120 times its value, for which the scale makes up.
# That takes no FP8 hardware.
_E4M3 = tl.constexpr("""{
.reg .b32 value, zero;
mov.b32 zero, 0x80008000;
shr.u32 value, $4, 3;
mad.lo.u32 value, value, 0x1111, 0xA280;
prmt.b32 value, $1, 0, value;
shl.b32 value, value, 4;
and.b32 value, value, 0x87F087F0;
fma.rn.bf16x2 $0, value, $2, zero;
}""")


def takes_large_tiles(x: Tensor) -> bool:
    """They fill Hopper's shared memory with 16-bit inputs. The interpreter has no such limit."""
    return not x.is_cuda or (x.itemsize == 2 and is_hopper(x.device))


@triton.jit
def split_scales(both: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The scales and the zero points of 4-bit weights."""
    bits = both.to(tl.int32, bitcast=True)
    # These are the last bits of a float32 of 2^23 more, which spares a slow conversion.
    zeros = (bits & 15 | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    return (bits & -16).to(tl.float32, bitcast=True), zeros


@triton.jit
def _spread(values: tl.tensor, words: tl.tensor) -> tl.tensor:
    """From one value a group to one a word."""
    ROWS: tl.constexpr = values.shape[0]
    GROUPS: tl.constexpr = values.shape[1]
    each = tl.broadcast_to(values[:, :, None], (ROWS, GROUPS, words.shape[1] // GROUPS))
    return tl.reshape(each, words.shape)


@triton.jit
def _weights_at(
    SHIFT: tl.constexpr,
    words: tl.tensor,
    scales: tl.tensor,
    KIND: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    zeros = tl.zeros(scales.shape, tl.float32)
    if KIND == "int4":
        scales, zeros = split_scales(scales)
    if DTYPE.is_bf16():
        code: tl.constexpr = _INT4 if KIND == "int4" else _INT8 if KIND == "int8" else _E4M3
        scales = _spread((scales * (2.0**120 if KIND == "e4m3" else 1.0)).to(DTYPE), words)
        offsets = _spread((-128 - zeros).to(DTYPE), words)
        operands = [words, scales, offsets, tl.full(words.shape, SHIFT, tl.int32)]
        values = tl.inline_asm_elementwise(code, "=r,r,r,r,r,r", operands, tl.bfloat16, True, 2)
    else:
        bits = words.to(tl.int32) >> SHIFT
        if KIND == "int4":
            values = (bits & 15) - _spread(zeros, words)
        elif KIND == "int8":
            values = (bits & 0x7F) - (bits & 0x80)
        else:
            values = ((bits & 0x80) << 24 | (bits & 0x7F) << 20).to(
                tl.float32, bitcast=True
            ) * 2.0**120
        values = (values * _spread(scales, words)).to(DTYPE)
    return values


@triton.jit
def dequantize(
    words: tl.tensor, scales: tl.tensor, KIND: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """Whole lines, in their inputs' order. Before a product, none of this moves between threads.

    Triton sees that only while every value here comes from a load or a constant.
    """
    ROWS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    RUNS: tl.constexpr = 4 if KIND == "int4" else 2
    lines = tl.permute(tl.reshape(words, (ROWS, WORDS // 32, 4, 4, 2)), (0, 1, 3, 2, 4))
    words = tl.reshape(lines, (ROWS, WORDS))
    runs = tl.join(
        _weights_at(0, words, scales, KIND, DTYPE), _weights_at(8, words, scales, KIND, DTYPE)
    )
    if KIND == "int4":
        second = _weights_at(4, words, scales, KIND, DTYPE)
        runs = tl.join(runs, tl.join(second, _weights_at(12, words, scales, KIND, DTYPE)))
    runs = tl.permute(tl.reshape(runs, (ROWS, WORDS // 8, 8, RUNS)), (0, 1, 3, 2))
    return tl.reshape(runs, (ROWS, WORDS * RUNS))


@triton.jit
def _load_scales(
    scales: tl.tensor,
    step: tl.tensor,
    stop: tl.tensor,
    RUNS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    own = tl.full((scales.shape[0], 1), 1.0, tl.float32)
    if GROUP:
        groups = tl.arange(0, (DEPTH * RUNS + GROUP - 1) // GROUP)[None, :]
        groups += step * DEPTH * RUNS // GROUP
        own = tl.load(scales[:, None] + groups, groups * GROUP < stop * RUNS, 0.0)
    return own


@triton.jit
def sum_products(
    words: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    real: tl.tensor,
    order: tl.tensor,
    inputs: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[rows, tokens], over the words from `start` to `stop`, `DEPTH` at a time.

    The first two point to the rows, and `x` to the tokens, of which some are `real`.
    With no `GROUP`, each row has one scale, which is left for the caller to apply.
    """
    RUNS: tl.constexpr = 4 if KIND == "int4" else 2
    ROWS: tl.constexpr = words.shape[0]
    LINES: tl.constexpr = DEPTH // 32
    # Threads read a line of two rows at once, so in shared memory those must be neighbours.
    pairs = tl.broadcast_to(tl.reshape(words, (ROWS // 2, 1, 2)), (ROWS // 2, LINES, 2))
    lines = tl.arange(0, ROWS * LINES)[:, None] // 2 % LINES * 32
    words_at = tl.multiple_of(tl.reshape(pairs, (ROWS * LINES,)), 16)[:, None] + lines
    total = tl.zeros((ROWS, x.shape[0]), tl.float32)
    for step in range(start // DEPTH, tl.cdiv(stop, DEPTH)):
        places = step * DEPTH + tl.arange(0, 32)[None, :]
        tile = tl.load(words_at + places, lines < stop - step * DEPTH, 0)
        tile = tl.permute(tl.reshape(tile, (ROWS // 2, LINES, 2, 32)), (0, 2, 1, 3))
        tile = tl.reshape(tile, (ROWS, DEPTH))
        own_scales = _load_scales(scales, step, stop, RUNS, GROUP, DEPTH)
        columns = step * DEPTH * RUNS + tl.arange(0, DEPTH * RUNS)
        if order is not None:
            columns = tl.load(order + columns, columns < stop * RUNS, inputs)
        tokens = tl.load(
            x[None, :] + columns[:, None], (columns < inputs)[:, None] & real[None, :], 0.0
        )
        total = tl.dot(dequantize(tile, own_scales, KIND, tokens.dtype), tokens, total, "ieee")
        if not tokens.dtype.is_fp32():
            # This waits for the product. Triton 3.6 would let the next step overwrite its weights.
            total = tl.inline_asm_elementwise("", "=r,0", [total], tl.float32, True, 1)
    return total


@triton.jit(do_not_specialize=["outputs", "groups"])
def _widen(
    words: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    outputs: int,
    groups: int,
    width: int,
    inputs: int,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = 4 if KIND == "int4" else 2
    step, first = tl.program_id(0), tl.program_id(1).to(tl.int64) * ROWS
    rows = tl.minimum(first + tl.arange(0, ROWS), outputs - 1)
    places = step * DEPTH + tl.arange(0, DEPTH)[None, :]
    tile = tl.load(words + rows[:, None] * width + places, places < width, 0)
    own_scales = _load_scales(scales + rows * groups, step, width, RUNS, GROUP, DEPTH)
    values = dequantize(tile, own_scales, KIND, out.dtype.element_ty)
    if not GROUP:
        values *= tl.load(scales + rows)[:, None]
    columns = step * DEPTH * RUNS + tl.arange(0, DEPTH * RUNS)[None, :]
    tl.store(out + rows[:, None] * inputs + columns, values, columns < inputs)


def widen(matrix: PackedWeight, x: Tensor) -> Tensor:
    """The plain matrix for `x`, whose inputs are in the matrix's `order` already."""
    (outputs, width), rows, depth = matrix.words.shape, 16, 128
    out = x.new_empty(outputs, x.shape[-1])
    _widen[(triton.cdiv(width, depth), triton.cdiv(outputs, rows))](
        matrix.words, matrix.scales, out, outputs, matrix.scales.shape[1], width, x.shape[-1],
        matrix.kind, matrix.group, rows, depth,
    )  # fmt: skip
    return out
