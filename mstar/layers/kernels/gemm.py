"""GEMMs of a few tokens, whose pace is that of reading the weights.

Unlike cuBLAS's, each starts up while the kernel before it ends, and needs no kernel after it to
join its parts or to apply SwiGLU.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers import ops
from mstar.layers.kernels import gemv
from mstar.layers.kernels.packed import sum_products, takes_large_tiles, widen
from mstar.layers.kernels.pdl import (
    has_pdl,
    pdl_launch_dependents,
    pdl_wait,
    pieces_of,
    prefetch,
    prefetch_pieces,
)
from mstar.layers.quantization.packed import Matrix

_MAX_TOKENS, _MAX_PACKED_TOKENS = 16, 256
# A GEMM's inputs are divided only while that makes no more programs than its tiling wants.
_PROGRAMS = 264
# The words of each row that are prefetched into the L2 cache while the kernel before still runs.
# More than these slow that kernel by more than they save.
_EARLY_WORDS = tl.constexpr(128)
# How much of the next matrix is prefetched.
_AHEAD_BYTES = 4 << 20


class _Tiling(NamedTuple):
    tokens: int
    rows: int
    # In words.
    depth: int
    most_parts: int
    stages: int
    warps: int
    programs: int = _PROGRAMS


def _tiling(x: Tensor, bits: int) -> _Tiling:
    """Measured on an H200. A depth of 8 words a bit is 128 inputs."""
    tokens = x.numel() // x.shape[-1]
    if bits == 16:
        return _Tiling(16, 64, 128, 8, 3, 4)
    if not takes_large_tiles(x):
        return _Tiling(16 if tokens <= 16 or x.itemsize == 4 else 64, 64, 8 * bits, 8, 3, 4)
    if tokens <= 16:
        return _Tiling(16, 64, 64, 8, 3, 4, 396) if bits == 4 else _Tiling(16, 64, 128, 8, 4, 4)
    if tokens <= 32:
        return _Tiling(32, 64, 16 * bits, 8, 3, 4)
    if tokens <= 64:
        return _Tiling(64, 128, 16 * bits, 5, 3, 8, 132)
    return _Tiling(128, 128, 8 * bits, 4, 4, 8, 132)


@triton.jit(do_not_specialize=["tokens", "pieces", "groups"])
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
    inputs: int,
    groups: int,
    width: int,
    span: int,
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    MOST_PARTS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    BIASED: tl.constexpr,
    GATED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A program sums `span` words of some rows. The last of a tile's to finish joins the parts."""
    PACKED: tl.constexpr = KIND is not None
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
    scale = tl.load(scales + rows)[:, None] if PACKED and not GROUP else 1.0
    pdl_wait(OVERLAP)
    # Measured: after a long gated GEMM, the next one is faster if it starts as this one ends.
    late: tl.constexpr = GATED and not PACKED
    pdl_launch_dependents(OVERLAP and not late)
    # The weights are the left side, which is the one that tensor cores take from registers.
    if PACKED:
        total = sum_products(
            rows_at - start, scales + rows * groups, x + own.to(tl.int64) * inputs, own < tokens,
            None, inputs, start, start + length, KIND, GROUP, DEPTH,
        )  # fmt: skip
    else:
        words_at = rows_at[:, None] + depths[None, :]
        x_at = x + own[None, :] * width + start + depths[:, None]
        total = tl.zeros((ROWS, TOKENS), tl.float32)
        for first in range(0, length, DEPTH):
            inside = depths < length - first
            real = inside[:, None] & (own < tokens)[None, :]
            weights = tl.load(words_at + first, inside[None, :], 0)
            total = tl.dot(weights, tl.load(x_at + first, real, 0.0), total, "ieee")
    pdl_launch_dependents(OVERLAP and late)
    if OVERLAP:
        prefetch_pieces(
            upcoming, pieces, block * count + part, tl.num_programs(2) * count, 2 * ROWS
        )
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


def suits(x: Tensor, matrix: Tensor) -> bool:
    is_aligned = x.shape[-1] % 16 == 0 and matrix.is_contiguous() and matrix.data_ptr() % 16 == 0
    fits = x.dtype == matrix.dtype == torch.bfloat16 and is_aligned
    return 0 < x.numel() // x.shape[-1] <= _MAX_TOKENS and fits and has_pdl(x.device)


def multiply(
    x: Tensor, matrix: Matrix, bias: Tensor | None, gated: bool, upcoming: Tensor | None = None
) -> Tensor:
    if isinstance(matrix, Tensor):
        return _launch(x, matrix, x, (None, 0), _tiling(x, 16), bias, gated, upcoming)
    x = x if matrix.order is None else x.index_select(-1, matrix.order)
    if (tokens := x.numel() // x.shape[-1]) > _MAX_PACKED_TOKENS:
        # Arithmetic sets the pace here, and cuBLAS is the best at that.
        out = F.linear(x, widen(matrix, x), bias)
        return ops.swiglu(out) if gated else out
    if tokens == 1 and matrix.kind == "int4" and x.itemsize == 2:
        return gemv.multiply(x, matrix, bias, gated, upcoming)
    form, tiling = (matrix.kind, matrix.group), _tiling(x, matrix.bits)
    return _launch(x, matrix.words, matrix.scales, form, tiling, bias, gated, upcoming)


def _launch(
    x: Tensor,
    words: Tensor,
    scales: Tensor,
    form: tuple[str | None, int],
    tiling: _Tiling,
    bias: Tensor | None,
    gated: bool,
    upcoming: Tensor | None,
) -> Tensor:
    """Few outputs cannot fill the GPU, so the inputs are split as well."""
    tokens, outputs, width = x.numel() // x.shape[-1], len(words) // (1 + gated), words.shape[1]
    overlap = has_pdl(x.device)
    runs, blocks = triton.cdiv(tokens, tiling.tokens), triton.cdiv(len(words), tiling.rows)
    room = tiling.programs // max(runs * blocks, 1)
    wanted = 1 if gated else min(max(room, 1), tiling.most_parts)
    span = triton.cdiv(width, wanted * tiling.depth) * tiling.depth
    count, out = triton.cdiv(width, span), x.new_empty(*x.shape[:-1], outputs)
    parts = x.new_empty((count, tokens, outputs) if count > 1 else 1, dtype=torch.float32)
    ahead = 0 if runs > 1 else _AHEAD_BYTES
    _multiply[(runs, count, blocks)](
        x.contiguous(), words, scales, x if bias is None else bias, parts, _finished(x.device), out,
        *pieces_of(upcoming, ahead, words), tokens, outputs, x.shape[-1], scales.shape[-1], width,
        span, *tiling[:4], *form, bias is not None, gated, overlap,
        num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=overlap,
    )  # fmt: skip
    return out
