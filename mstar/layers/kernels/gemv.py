"""One token times a 4-bit matrix, without tensor cores.

Their tiles of 64 rows are too few to fill a GPU, so they need the inputs split and the parts
joined. Here a program takes a few whole rows, and starts on them before the token is ready.
"""

import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.packed import split_scales
from mstar.layers.kernels.pdl import (
    has_pdl,
    pdl_sync,
    pieces_of,
    prefetch_pieces,
)
from mstar.layers.quantization.packed import PackedWeight

# A weight's four bits, masked where they lie, are a float32 of 2^-149 times its value and place.
# The inputs are raised by 2^80 so that the products are normal numbers.
_RAISED, _SUNK = tl.constexpr(2.0**80), tl.constexpr(2.0**69)


@triton.jit
def _load_lines(
    words: tl.tensor, scales: tl.tensor, lines: tl.tensor, LINES: tl.constexpr, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[threads, rows, 4] pairs of words, a quarter of a line for each thread, and their scales."""
    quarters = tl.arange(0, lines.shape[0])[:, None, None] % 4
    pairs_at = words + 16 * lines + 4 * quarters + tl.arange(0, 4)[None, None, :]
    scales_at = scales + GROUPS * lines + tl.arange(0, GROUPS)[None, None, :]
    return tl.load(pairs_at, lines < LINES, 0), tl.load(scales_at, lines < LINES, 0.0)


@triton.jit
def _sum_by_group(values: tl.tensor, GROUPS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.reshape(values, (values.shape[0], values.shape[1], GROUPS, 4 // GROUPS)), 3)


@triton.jit
def _sum_lines(
    pairs: tl.tensor, scales: tl.tensor, x: tl.tensor, lines: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    quarters = tl.arange(0, lines.shape[0])[:, None, None] % 4
    firsts = 128 * lines + 32 * tl.arange(0, 4)[None, None, :] + 2 * quarters
    for run in tl.static_range(4):
        columns = firsts[:, :, :, None] + 8 * run + tl.arange(0, 2)
        even, odd = tl.split(tl.load(x + columns, columns < INPUTS, 0.0).to(tl.float32))
        low = (pairs & 15 << 4 * run).to(tl.float32, bitcast=True)
        high = (pairs >> 12 & 240 << 4 * run).to(tl.float32, bitcast=True)
        if run == 0:
            products, inputs = low * (even * _RAISED), even + odd
        else:
            products, inputs = (
                tl.fma(low, even * (_RAISED / 16**run), products),
                inputs + even + odd,
            )
        products = tl.fma(high, odd * (_RAISED / 16 ** (run + 1)), products)
    scales, zeros = split_scales(scales)
    sums = _sum_by_group(products, scales.shape[2]) * _SUNK
    return tl.sum((sums - zeros * _sum_by_group(inputs, scales.shape[2])) * scales, 2)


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
    OVERLAP: tl.constexpr,
) -> None:
    LINES: tl.constexpr = (INPUTS + 127) // 128
    STEP: tl.constexpr = THREADS // 4
    block, threads = tl.program_id(0), tl.arange(0, THREADS)
    places = block * ROWS + tl.arange(0, ROWS)
    # A gate's row lies beside the row that it opens.
    columns = places // 2 if GATED else places
    rows = tl.minimum(columns, outputs - 1) + (places % 2 * outputs if GATED else 0)
    words = words.to(tl.pointer_type(tl.uint32)) + rows.to(tl.int64) * (16 * LINES)
    scales += rows[None, :, None] * (LINES * 128 // GROUP)
    lines = threads[:, None, None] // 4
    loaded = ()
    for first in tl.static_range(0, LINES, STEP):
        loaded += (_load_lines(words[None, :, None], scales, lines + first, LINES, 128 // GROUP),)
    pdl_sync(OVERLAP)
    totals = tl.zeros((THREADS, ROWS), tl.float32)
    for first in tl.static_range(0, LINES, STEP):
        pairs, own_scales = loaded[first // STEP]
        totals += _sum_lines(pairs, own_scales, x, lines + first, INPUTS)
    if OVERLAP:
        prefetch_pieces(upcoming, pieces, block, tl.num_programs(0), THREADS)
    total = tl.sum(totals, 0)
    if bias is not None:
        total += tl.load(bias + rows).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(total, (ROWS // 2, 2)))
        total, columns = gate * tl.sigmoid(gate) * up, block * ROWS // 2 + tl.arange(0, ROWS // 2)
    tl.store(out + columns, total, columns < outputs)


def _tiling(outputs: int, inputs: int) -> tuple[int, int, int]:
    """A program's rows and warps, and how many bytes of the next matrix are prefetched."""
    return 4, min(triton.next_power_of_2(triton.cdiv(inputs, 3072)), 16), 8 << 20


def multiply(
    x: Tensor, matrix: PackedWeight, bias: Tensor | None, gated: bool, upcoming: Tensor | None
) -> Tensor:
    words, inputs, overlap = matrix.words, x.shape[-1], has_pdl(x.device)
    rows, warps, ahead = _tiling(len(words), inputs)
    out = x.new_empty(*x.shape[:-1], len(words) // (1 + gated))
    _multiply[(triton.cdiv(len(words), rows),)](
        x.contiguous(), words, matrix.scales, bias, out, *pieces_of(upcoming, ahead, words),
        out.shape[-1], inputs, matrix.group, rows, 32 * warps, gated, overlap,
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return out
