"""GEMMs of a few tokens, whose pace is that of reading the weights.

Unlike cuBLAS's, each starts up while the kernel before it ends, and needs no kernel after it to
join its parts or to apply SwiGLU.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.fp8 import dequantize_words
from mstar.layers.kernels.pdl import has_pdl, pdl_launch_dependents, pdl_wait, prefetch
from mstar.layers.quantization.fp8 import QuantizedWeight

_MAX_TOKENS, _MAX_PACKED_TOKENS = 16, 256
# A GEMM's inputs are divided only while that makes no more programs than this.
_PROGRAMS = 264
# The words of each row that are prefetched into the L2 cache while the kernel before still runs.
# More than these slow that kernel by more than they save.
_EARLY_WORDS = tl.constexpr(128)
# Memory would stand idle from the end of a GEMM's reads to the start of the next one's. So the
# first few megabytes of the next matrix are prefetched meanwhile, in pieces.
_PIECE_BYTES, _MOST_PIECES, _MOST_PACKED_PIECES = tl.constexpr(4096), 1024, 2048


class _Tiling(NamedTuple):
    tokens: int
    rows: int
    depth: int
    most_parts: int
    stages: int


def _tiling(tokens: int, packed: bool) -> _Tiling:
    if tokens <= 16:
        return _Tiling(16, 64, 128, 8, 4 if packed else 3)
    if tokens <= 32:
        return _Tiling(32, 64, 64, 8, 5)
    return _Tiling(64, 128, 64, 4, 3)


@triton.jit
def _prefetch_next(upcoming: tl.tensor, pieces: tl.tensor, THREADS: tl.constexpr) -> None:
    programs = tl.num_programs(1) * tl.num_programs(2)
    own = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    numbers = own + tl.arange(0, THREADS) * programs
    starts = upcoming.to(tl.int64) + numbers.to(tl.int64) * _PIECE_BYTES
    prefetch(starts, tl.where(numbers < pieces, _PIECE_BYTES, 0))


@triton.jit(do_not_specialize=["tokens", "pieces"])
def _multiply(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    parts: tl.tensor,
    finished: tl.tensor,
    out: tl.tensor,
    upcoming: tl.tensor,
    pieces: int,
    tokens: int,
    outputs: int,
    width: int,
    span: int,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    PACKED: tl.constexpr,
    INTEGERS: tl.constexpr,
    BIASED: tl.constexpr,
    GATED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program sums `span` words of some rows. The last of a tile's to finish joins the parts."""
    run, part, block = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    count, own = tl.num_programs(1), run * TOKENS + tl.arange(0, TOKENS)
    places, depths, start = block * ROWS + tl.arange(0, ROWS), tl.arange(0, DEPTH), part * span
    # A gate's row lies beside the row that it opens.
    columns = places // 2 if GATED else places
    rows = tl.minimum(columns, outputs - 1) + (places % 2 * outputs if GATED else 0)
    length, rows_at = tl.minimum(span, width - start), words + rows.to(tl.int64) * width + start
    if OVERLAP:
        # Two threads to a row.
        half = tl.minimum(length, _EARLY_WORDS) // 2
        prefetch(rows_at[:, None] + tl.arange(0, 2)[None, :] * half, 2 * half)
    scale = tl.load(scales + rows)[:, None] if PACKED else 1.0
    pdl_wait(OVERLAP)
    # Measured: after a long gated GEMM, the next one is faster if it starts as this one ends.
    late: tl.constexpr = GATED and not PACKED
    pdl_launch_dependents(OVERLAP and not late)
    # The weights are the left side, which is the one that tensor cores take from registers.
    words_at = rows_at[:, None] + depths[None, :]
    x_at = x + own[None, :] * (1 + PACKED) * width + start + depths[:, None]
    total = tl.zeros((ROWS, TOKENS), tl.float32)
    for first in range(0, length, DEPTH):
        inside = depths < length - first
        real = inside[:, None] & (own < tokens)[None, :]
        weights = tl.load(words_at + first, inside[None, :], 0)
        if PACKED:
            low, high = dequantize_words(weights, x.dtype.element_ty, INTEGERS)
            total = tl.dot(low, tl.load(x_at + first, real, 0.0), total, "ieee")
            total = tl.dot(high, tl.load(x_at + width + first, real, 0.0), total, "ieee")
        else:
            total = tl.dot(weights, tl.load(x_at + first, real, 0.0), total, "ieee")
    pdl_launch_dependents(OVERLAP and late)
    if OVERLAP:
        _prefetch_next(upcoming, pieces, 2 * ROWS)
    total *= scale
    if BIASED:
        total += tl.where(part == 0, tl.load(bias + rows).to(tl.float32), 0.0)[:, None]
    at = own[None, :] * outputs + columns[:, None]
    stored = (columns < outputs)[:, None] & (own < tokens)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(tl.trans(total), (TOKENS, ROWS // 2, 2)))
        pairs = block * (ROWS // 2) + tl.arange(0, ROWS // 2)[None, :]
        exists = (own < tokens)[:, None] & (pairs < outputs)
        tl.store(out + own[:, None] * outputs + pairs, gate * tl.sigmoid(gate) * up, exists)
    elif count == 1:
        tl.store(out + at, total, stored)
    else:
        tl.store(parts + part * tokens * outputs + at, total, stored)
        tl.debug_barrier()
        finished += block * tl.num_programs(0) + run
        if tl.atomic_add(finished, 1) == count - 1:
            joined = tl.zeros((ROWS, TOKENS), tl.float32)
            for other in tl.static_range(MOST_PARTS):
                # Other processors wrote these, so this one's own cache must not answer.
                theirs = parts + other * tokens * outputs + at
                exists = stored & (own < tl.where(other < count, tokens, 0))[None, :]
                joined += tl.load(theirs, exists, 0.0, cache_modifier=".cg")
            tl.store(out + at, joined, stored)
            tl.store(finished, 0)


@functools.cache
def _finished(device: torch.device) -> Tensor:
    """Per tile, how many of its parts have finished. Zero between GEMMs.

    All matrices share it, so a process must keep its GEMMs on one stream at a time.
    """
    return torch.zeros(_PROGRAMS, dtype=torch.int32, device=device)


def suits(x: Tensor, matrix: Tensor | QuantizedWeight) -> bool:
    tokens = x.numel() // x.shape[-1]
    if isinstance(matrix, QuantizedWeight):
        return 0 < tokens <= _MAX_PACKED_TOKENS
    is_aligned = x.shape[-1] % 16 == 0 and matrix.is_contiguous() and matrix.data_ptr() % 16 == 0
    fits = x.dtype == matrix.dtype == torch.bfloat16 and is_aligned
    return 0 < tokens <= _MAX_TOKENS and fits and has_pdl(x.device)


def multiply(
    x: Tensor,
    matrix: Tensor | QuantizedWeight,
    bias: Tensor | None,
    gated: bool,
    upcoming: Tensor | None = None,
) -> Tensor:
    """Few outputs cannot fill the GPU, so the inputs are split as well."""
    words, scales, integers, packed = (
        (matrix.words, matrix.scales, matrix.integers, True)
        if isinstance(matrix, QuantizedWeight)
        else (matrix, x, False, False)
    )
    tokens, outputs, width = x.numel() // x.shape[-1], len(words) // (1 + gated), words.shape[1]
    overlap = has_pdl(x.device)
    tiling = _tiling(tokens, packed)
    runs, blocks = triton.cdiv(tokens, tiling.tokens), triton.cdiv(len(words), tiling.rows)
    wanted = 1 if gated else min(max(_PROGRAMS // (runs * blocks), 1), tiling.most_parts)
    span = triton.cdiv(width, wanted * tiling.depth) * tiling.depth
    count, out = triton.cdiv(width, span), x.new_empty(*x.shape[:-1], outputs)
    parts = x.new_empty((count, tokens, outputs) if count > 1 else 1, dtype=torch.float32)
    ahead = words if upcoming is None else upcoming
    fetches = upcoming is not None and runs == 1 and ahead.data_ptr() % 16 == 0
    most_pieces = _MOST_PACKED_PIECES if packed else _MOST_PIECES
    pieces = min(ahead.nbytes // _PIECE_BYTES.value, most_pieces) if fetches else 0
    _multiply[(runs, count, blocks)](
        x.contiguous(), words, scales, x if bias is None else bias, parts, _finished(x.device), out,
        ahead, pieces, tokens, outputs, width, span,
        *tiling[:4], int(packed), integers, bias is not None, gated, overlap,
        num_warps=tiling.rows // 16, num_stages=tiling.stages, launch_pdl=overlap,
    )  # fmt: skip
    return out
