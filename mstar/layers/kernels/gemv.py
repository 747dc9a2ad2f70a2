"""One token times a 4-bit matrix, without tensor cores.

Their tiles of 64 rows are too few to fill a GPU, so they need the inputs split and the parts
joined. Here a program takes a few whole rows, and starts on them before the token is ready.
"""

import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, pdl_sync, pieces_of, prefetch_pieces
from mstar.layers.quantization.packed import PackedWeight

# Inputs become 16-bit integers, in units that suit each thread's 32. That errs less than rounding
# weights to bfloat16 would, and one instruction then does two products.
_LARGEST = tl.constexpr(32_000.0)
# Adding this to a float32 leaves its nearest integer in the low bits.
_ROUNDER = tl.constexpr(1.5 * 2**23)
_ADD_PRODUCTS = tl.constexpr("dp2a.lo.s32.u32 $0, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, $0;")
_AHEAD_BYTES = 8 << 20


@triton.jit
def _by_thread(values: tl.tensor, THREADS: tl.constexpr) -> tl.tensor:
    """[threads, n, ...] from a load of [n * threads, ...], which every Triton lays out alike."""
    values = tl.reshape(values, (values.shape[0] // THREADS, THREADS, values.shape[1]))
    return tl.permute(values, (1, 0, 2))


@triton.jit
def _rows_of(places: tl.tensor, outputs: tl.tensor, GATED: tl.constexpr) -> tl.tensor:
    """A gate's row lies beside the row that it opens."""
    return tl.minimum(places // (1 + GATED), outputs - 1) + (places & GATED) * outputs


@triton.jit
def _sum_by_group(values: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1], GROUPS, 4 // GROUPS)), 3)


@triton.jit
def _side_by_side(first: tl.tensor, second: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """Two inputs as the halves of an int32."""
    low = tl.fma(first, factor, _ROUNDER).to(tl.int32, bitcast=True)
    high = tl.fma(second, factor, _ROUNDER).to(tl.int32, bitcast=True)
    return low & 0xFFFF | high << 16


@triton.jit
def _add_products(
    total: tl.tensor, inputs: tl.tuple, weights: tl.tensor, NATIVE: tl.constexpr
) -> tl.tensor:
    """Of the four halves of `inputs` with the four bytes of `weights`."""
    if NATIVE:
        operands = [inputs[0], inputs[1], weights, total]
        total = tl.inline_asm_elementwise(_ADD_PRODUCTS, "=&r,r,r,r,r", operands, tl.int32, True, 1)
    else:
        for place in tl.static_range(4):
            half = inputs[place // 2] << 16 - place % 2 * 16 >> 16
            total += half * (weights >> 8 * place & 0xFF)
    return total


@triton.jit
def _sum_lines(
    pairs: tl.tensor,
    scales: tl.tensor,
    x: tl.tensor,
    line: tl.constexpr,
    INPUTS: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tl.tensor:
    THREADS: tl.constexpr = pairs.shape[0]
    slots = tl.arange(0, 4 * THREADS)[:, None]
    columns = 128 * (line + slots % THREADS // 4) + 32 * (slots // THREADS) + 2 * (slots % 4)
    columns += tl.arange(0, 2)[None, :]
    runs: tl.tuple = ()
    squares = tl.full((THREADS, 1, 4), 1e-30, tl.float32)
    for run in tl.static_range(4):
        own = tl.load(x + columns + 8 * run, columns < INPUTS - 8 * run, 0.0)
        even, odd = tl.split(
            tl.reshape(_by_thread(own, THREADS), (THREADS, 1, 4, 2)).to(tl.float32)
        )
        runs += (even, odd)
        squares = tl.fma(odd, odd, tl.fma(even, even, squares))
    total = tl.sum(squares, 2, keep_dims=True)
    factor = tl.rsqrt(total) * _LARGEST
    # The first and third runs have the low bits of each byte, and the others the high ones.
    low = _side_by_side(runs[0], runs[4], factor), _side_by_side(runs[1], runs[5], factor)
    high = _side_by_side(runs[2], runs[6], factor), _side_by_side(runs[3], runs[7], factor)
    nothing, ones = tl.zeros(squares.shape, tl.int32), tl.full(squares.shape, 0x10101010, tl.int32)
    inputs = _add_products(_add_products(nothing, low, ones, NATIVE), high, ones, NATIVE)
    # All sums are 16 times too large.
    sums = _add_products(nothing, low, pairs & 0x0F0F0F0F, NATIVE) * 16
    sums = _sum_by_group(_add_products(sums, high, pairs & ~0x0F0F0F0F, NATIVE), scales.shape[2])
    sums -= (scales.to(tl.int32, bitcast=True) & 15) * _sum_by_group(inputs, scales.shape[2])
    # The zero points in a scale's last bits change it by two millionths at most.
    return tl.sum(sums.to(tl.float32) * scales * (total * factor / (16 * _LARGEST**2)), 2)


@triton.jit(do_not_specialize=["pieces", "outputs"])
def _multiply(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    upcoming: tl.tensor,
    pieces: int,
    outputs: int,
    INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
    GATED: tl.constexpr,
    NATIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    LINES: tl.constexpr = (INPUTS + 127) // 128
    GROUPS: tl.constexpr = 128 // GROUP
    STEP: tl.constexpr = THREADS // 4
    # Each thread takes a quarter of a line of every row: four pairs of words.
    block, slots = tl.program_id(0), tl.arange(0, ROWS * THREADS)[:, None]
    lines = slots % THREADS // 4
    at = _rows_of(block * ROWS + slots // THREADS, outputs, GATED).to(tl.int64) * LINES + lines
    words = words.to(tl.pointer_type(tl.int32)) + 16 * at + 4 * (slots % 4) + tl.arange(0, 4)
    scales += GROUPS * at + tl.arange(0, GROUPS)
    loaded: tl.tuple = ()
    for line in tl.static_range(0, LINES, STEP):
        pairs = tl.load(words + 16 * line, lines < LINES - line, 0)
        own_scales = tl.load(scales + GROUPS * line, lines < LINES - line, 0.0)
        loaded += ((_by_thread(pairs, THREADS), _by_thread(own_scales, THREADS)),)
    pdl_sync(OVERLAP)
    totals = tl.zeros((THREADS, ROWS), tl.float32)
    for line in tl.static_range(0, LINES, STEP):
        pairs, own_scales = loaded[line // STEP]
        totals += _sum_lines(pairs, own_scales, x, line, INPUTS, NATIVE)
    if OVERLAP:
        prefetch_pieces(upcoming, pieces, block, tl.num_programs(0), THREADS)
    total, columns = tl.sum(totals, 0), block * ROWS + tl.arange(0, ROWS)
    if bias is not None:
        total += tl.load(bias + _rows_of(columns, outputs, GATED)).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS // 2, 2)))
        total, columns = gate * tl.sigmoid(gate) * up, block * ROWS // 2 + tl.arange(0, ROWS // 2)
    tl.store(out + columns, total, columns < outputs)


def _tiling(outputs: int, inputs: int) -> tuple[int, int]:
    """A program's rows and warps. A warp takes 1,024 inputs at a time, and can hold three such."""
    turns = triton.cdiv(inputs, 1024)
    # Few rows would leave most of the GPU idle, so more warps share each.
    warps = max(triton.cdiv(turns, 3), 1 if outputs > 8192 else min(turns, 4))
    return 8 if warps <= 8 else 4, min(triton.next_power_of_2(warps), 8)


def multiply(
    x: Tensor, matrix: PackedWeight, bias: Tensor | None, gated: bool, upcoming: Tensor | None
) -> Tensor:
    words, inputs, overlap = matrix.words, x.shape[-1], has_pdl(x.device)
    rows, warps = _tiling(len(words), inputs)
    out = x.new_empty(*x.shape[:-1], len(words) // (1 + gated))
    _multiply[(triton.cdiv(len(words), rows),)](
        x.contiguous(), words, matrix.scales, bias, out, *pieces_of(upcoming, _AHEAD_BYTES, words),
        out.shape[-1], inputs, matrix.group, rows, 32 * warps, int(gated), x.is_cuda, overlap,
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return out
