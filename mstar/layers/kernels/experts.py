"""Routing and grouped GEMMs for a mixture of experts. See `mstar.layers.moe.ops`.

A pair is one token with one of its experts, numbered token * top_k + place. Shapes and grids depend
on the token count alone, and nothing is read back, so a CUDA graph can hold all of it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.packed import sum_products, takes_large_tiles
from mstar.layers.kernels.pdl import has_pdl, pdl_sync
from mstar.layers.moe.ops import NO_EXPERT, HeldExperts, Routes
from mstar.layers.quantization.packed import Matrix


@triton.jit
def _route(
    logits: tl.tensor,
    wanted: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    SHARED: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_BLOCK: tl.constexpr,
    RENORMALISE: tl.constexpr,
    MASKED: tl.constexpr,
    NONE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    candidates, places = tl.arange(0, EXPERT_BLOCK), tl.arange(0, TOP_BLOCK)
    exists = candidates < EXPERTS
    pdl_sync(OVERLAP)
    scores = tl.load(logits + token * STRIDE + candidates, exists, other=0.0).to(tl.float32)
    # A padding row may hold NaN or infinities. Finite scores always give distinct, real experts.
    scores = tl.where(tl.abs(scores) < 1e30, scores, 0.0)
    scores = tl.where(exists, scores - tl.max(tl.where(exists, scores, -1e30)), -float("inf"))
    total = tl.sum(tl.exp(scores))
    chosen = tl.zeros((TOP_BLOCK,), tl.int32)
    shares = tl.zeros((TOP_BLOCK,), tl.float32)
    for place in tl.static_range(TOP_K):
        best = tl.max(scores)
        expert = tl.min(tl.where(scores == best, candidates, EXPERTS - 1))
        chosen = tl.where(places == place, expert, chosen)
        shares = tl.where(places == place, tl.exp(best), shares)
        scores = tl.where(candidates == expert, -float("inf"), scores)
    if RENORMALISE:
        total = tl.sum(shares)
    shares = shares / total
    count: tl.constexpr = TOP_K + SHARED
    if SHARED > 0:
        is_shared, always = (places >= TOP_K) & (places < count), EXPERTS - TOP_K + places
        gates = tl.load(logits + token * STRIDE + always, is_shared, other=0.0).to(tl.float32)
        chosen = tl.where(is_shared, always, chosen)
        shares = tl.where(is_shared, tl.sigmoid(gates), shares)
    if MASKED:
        chosen = tl.where(tl.load(wanted + token) != 0, chosen, NONE)
    tl.store(experts + token * count + places, chosen, places < count)
    tl.store(weights + token * count + places, shares, places < count)


def route(
    logits: Tensor, top_k: int, renormalise: bool, wanted: Tensor | None = None, shared: int = 0
) -> Routes:
    tokens, count, places = len(logits), logits.shape[1] - shared, top_k + shared
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    experts = logits.new_empty(tokens, places, dtype=torch.int32)
    weights = logits.new_empty(tokens, places, dtype=torch.float32)
    mask = experts if wanted is None else wanted.contiguous().view(torch.int8)
    overlap = has_pdl(logits.device)
    _route[(tokens,)](
        logits, mask, experts, weights, logits.stride(0), shared,
        count, triton.next_power_of_2(count), top_k, triton.next_power_of_2(places),
        renormalise, wanted is not None, NO_EXPERT, overlap, num_warps=1, launch_pdl=overlap,
    )  # fmt: skip
    return Routes(experts, weights)


@triton.jit(do_not_specialize=["tokens"])
def _queue_pairs(
    experts: tl.tensor,
    queues: tl.tensor,
    lengths: tl.tensor,
    tokens: int,
    FIRST: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program per expert lists its pairs. A token's experts differ, so `tokens` places do."""
    expert = tl.program_id(0)
    length = tl.zeros((), tl.int32)
    start = tl.zeros((), tl.int32)
    pdl_sync(OVERLAP)
    while start < tokens * TOP_K:
        pairs = start + tl.arange(0, BLOCK)
        own = tl.load(experts + pairs, pairs < tokens * TOP_K, other=-1) == FIRST + expert
        places = length + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(queues + expert * tokens + places, pairs, own)
        length += tl.sum(own.to(tl.int32))
        start += BLOCK
    tl.store(lengths + expert, length)


@triton.jit(do_not_specialize=["tokens"])
def _project(
    source: tl.tensor,
    matrices: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    target: tl.tensor,
    queues: tl.tensor,
    lengths: tl.tensor,
    tokens: int,
    HELD: tl.constexpr,
    HELD_BLOCK: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    WORDS: tl.constexpr,
    GROUPS: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A tile is up to `ROWS` pairs of one queue. With `GATED`, two GEMMs and their SwiGLU."""
    tile, held = tl.program_id(1), tl.arange(0, HELD_BLOCK)
    pdl_sync(OVERLAP)
    all_lengths = tl.load(lengths + held, held < HELD, other=0)
    tiles = (all_lengths + ROWS - 1) // ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    # The grid is sized for the worst routing, so its last tiles are usually spare.
    if expert >= HELD:
        return
    places = (tile - tl.sum(tl.where(earlier, tiles, 0))) * ROWS + tl.arange(0, ROWS)
    filled = places < tl.load(lengths + expert)
    pairs = tl.load(queues + expert * tokens + places, filled, other=0).to(tl.int64)
    columns, depths = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    sources = source + pairs // PAIRS_PER_ROW * INPUTS
    first_row = expert.to(tl.int64) * ((1 + GATED) * OUTPUTS)
    if KIND is not None:
        # A gate's row lies beside the row that it opens.
        sides = tl.program_id(0) * (1 + GATED) * COLUMNS + tl.arange(0, (1 + GATED) * COLUMNS)
        own = first_row + tl.minimum(sides // (1 + GATED), OUTPUTS - 1) + (sides & GATED) * OUTPUTS
        if order is not None:
            order += expert * WORDS * (4 if KIND == "int4" else 2)
        out = sum_products(
            matrices + own * WORDS, scales + own * GROUPS, sources, filled,
            order, INPUTS, 0, WORDS, KIND, GROUP, DEPTH,
        )  # fmt: skip
        out = tl.trans(out if GROUP else out * tl.load(scales + own)[:, None])
        if GATED:
            out, up = tl.split(tl.reshape(out, (ROWS, COLUMNS, 2)))
    else:
        rows_at = sources[:, None] + depths[None, :]
        matrix_at = matrices + first_row * WORDS + columns[None, :] * WORDS + depths[:, None]
        out = tl.zeros((ROWS, COLUMNS), tl.float32)
        up = tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, WORDS, DEPTH):
            inside = depths < WORDS - start
            in_matrix = inside[:, None] & (columns < OUTPUTS)[None, :]
            rows = tl.load(rows_at + start, filled[:, None] & inside[None, :], other=0.0)
            out = tl.dot(rows, tl.load(matrix_at + start, in_matrix, 0), out, "ieee")
            if GATED:
                up = tl.dot(
                    rows, tl.load(matrix_at + OUTPUTS * WORDS + start, in_matrix, 0), up, "ieee"
                )
    if GATED:
        out = out * tl.sigmoid(out) * up
    stored = filled[:, None] & (columns < OUTPUTS)[None, :]
    tl.store(target + pairs[:, None] * OUTPUTS + columns[None, :], out, stored)


@triton.jit
def _combine(
    outputs: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    combined: tl.tensor,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Sums in a fixed order, where atomic adds would make replies vary from run to run."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    pdl_sync(OVERLAP)
    for place in tl.static_range(TOP_K):
        pair = token * TOP_K + place
        expert = tl.load(experts + pair) - FIRST
        # No kernel wrote the rows of the other pairs.
        written = columns < tl.where((expert >= 0) & (expert < HELD), WIDTH, 0)
        row = tl.load(outputs + pair * WIDTH + columns, written, other=0.0)
        total += row.to(tl.float32) * tl.load(weights + pair)
    tl.store(combined + token * WIDTH + columns, total, columns < WIDTH)


class _Tiling(NamedTuple):
    rows: int
    # Of the weights, so a gated GEMM has half as many outputs.
    columns: int
    depth_bytes: int
    warps: int
    stages: int


def _tiling(pairs_per_expert: float) -> _Tiling:
    """Short queues wait on reading weights, so their tiles are narrow enough to occupy every SM."""
    if pairs_per_expert <= 8:
        return _Tiling(16, 64, 256, 4, 4)
    if pairs_per_expert <= 64:
        return _Tiling(64, 128, 128, 4, 3)
    return _Tiling(128, 128, 128, 8, 3)


def _packed_tiling(pairs_per_expert: float, x: Tensor, bits: int) -> _Tiling:
    """Measured on an H200. A depth of 16 bytes a bit is 128 inputs."""
    if not takes_large_tiles(x):
        return _Tiling(16 if pairs_per_expert <= 8 or x.itemsize == 4 else 64, 64, 16 * bits, 4, 3)
    if pairs_per_expert <= 0.5:
        return _Tiling(16, 64, 32 * bits, 4, 4)
    if pairs_per_expert <= 8:
        return _Tiling(16, 64, 16 * bits, 4, 5)
    if pairs_per_expert <= 64:
        return _Tiling(32 if pairs_per_expert <= 28 else 64, 128, 16 * bits, 8, 3)
    return _Tiling(128, 128, 64, bits, 3)


def run_experts(x: Tensor, routes: Routes, held: HeldExperts) -> Tensor:
    (tokens, top_k), (count, width, inner) = routes.experts.shape, held.down.shape
    pairs, overlap = tokens * top_k, has_pdl(x.device)
    queues, lengths = routes.experts.new_empty(count, tokens), routes.experts.new_empty(count)
    _queue_pairs[(count,)](
        routes.experts, queues, lengths, tokens, held.first, top_k, 256 if pairs <= 256 else 2048,
        overlap, launch_pdl=overlap,
    )  # fmt: skip

    def project(source: Tensor, matrices: Matrix, outputs: int, gated: bool) -> Tensor:
        form: tuple[object, ...]
        if isinstance(matrices, Tensor):
            words, scales, order, form = matrices, None, None, (0, None, 0)
            tiling = _tiling(pairs / held.total)
        else:
            words, scales, order = matrices.words, matrices.scales, matrices.order
            form = scales.shape[2], matrices.kind, matrices.group
            tiling = _packed_tiling(pairs / held.total, x, matrices.bits)
        # Each queue ends in at most one tile that is not full.
        tiles = min(pairs, pairs // tiling.rows + count, count * triton.cdiv(tokens, tiling.rows))
        target, columns = x.new_empty(pairs, outputs), tiling.columns // (1 + gated)
        _project[(triton.cdiv(outputs, columns), tiles)](
            source, words, scales, order, target, queues, lengths, tokens,
            count, triton.next_power_of_2(count), top_k if gated else 1, source.shape[1], outputs,
            int(gated), words.shape[2], *form, tiling.rows, columns,
            tiling.depth_bytes // words.itemsize, overlap,
            num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=overlap,
        )  # fmt: skip
        return target

    outputs = project(project(x.contiguous(), held.gate_up, inner, True), held.down, width, False)
    combined, block = x.new_empty(tokens, width), 1024
    _combine[(tokens, triton.cdiv(width, block))](
        outputs, *routes, combined, held.first, count, top_k, width, block, overlap,
        launch_pdl=overlap,
    )  # fmt: skip
    return combined
