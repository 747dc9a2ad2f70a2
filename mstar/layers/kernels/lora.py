"""LoRA for a batch of many adapters, in two launches a layer.

`shrink` multiplies each token by its adapter's A, and `expand` multiplies that by B and adds it to
the base's output. A program has a block of tokens that share an adapter. It loads its weights
before it waits for the kernel before, so that B arrives while `shrink` still runs.
"""

import itertools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, pdl_launch_dependents, pdl_sync, pdl_wait
from mstar.layers.lora.mapping import CHUNK_RANK, MOST_CHUNKS, LayerSlots, LoRAMapping, block_size

_RANK, _MOST_CHUNKS = tl.constexpr(CHUNK_RANK), tl.constexpr(MOST_CHUNKS)
_PER_STEP = ["length", "blocks", "tokens", "splits"]


class Tiling(NamedTuple):
    depth: int
    # The inputs are split among programs, and `expand` sums their results.
    most_splits: int
    stages: int
    columns: int
    warps: int


# By block size. A decode's program reads all that it needs at once, as latency sets its pace.
TILINGS = {16: Tiling(512, 16, 1, 512, 8), 64: Tiling(128, 4, 3, 64, 4)}


@triton.jit
def _find_block(
    entries: tl.tensor,
    members: tl.tensor,
    length: int,
    blocks: int,
    TOKENS: tl.constexpr,
    GROUPED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's entry, its tokens, and which of those exist."""
    run, block = tl.program_id(2) // blocks, tl.program_id(2) % blocks
    own = block * TOKENS + tl.arange(0, TOKENS)
    if GROUPED:
        entry, own = tl.load(entries + block), tl.load(members + own)
    else:
        entry = tl.load(entries + run)
    return entry, (run * length + own).to(tl.int64), (own >= 0) & (own < length)


@triton.jit
def _leave(OVERLAP: tl.constexpr) -> None:
    """The next kernel waits only for this one, so even an idle grid must outlast the one before."""
    if tl.program_id(0) + tl.program_id(1) + tl.program_id(2) == 0:
        pdl_wait(OVERLAP)


@triton.jit(do_not_specialize=_PER_STEP)
def _shrink(
    x: tl.tensor,
    a: tl.tensor,
    shrunk: tl.tensor,
    chunk_stride: int,
    width: int,
    span: int,
    entries: tl.tensor,
    members: tl.tensor,
    length: int,
    blocks: int,
    tokens: int,
    TOKENS: tl.constexpr,
    GROUPED: tl.constexpr,
    OVERLAP: tl.constexpr,
    CHUNKS: tl.constexpr,
    DEPTH: tl.constexpr,
    LOOKS_UP: tl.constexpr,
) -> None:
    """A program sums `span` inputs for one chunk of one part."""
    pdl_launch_dependents(OVERLAP)
    split, part, chunk = tl.program_id(0), tl.program_id(1) // CHUNKS, tl.program_id(1) % CHUNKS
    entry, own, real = _find_block(entries, members, length, blocks, TOKENS, GROUPED)
    if chunk >= tl.maximum(entry, 0) % _MOST_CHUNKS:
        _leave(OVERLAP)
        return
    ranks = tl.arange(0, _RANK)
    a += (entry // _MOST_CHUNKS + chunk).to(tl.int64) * chunk_stride
    a_at = a + (part * _RANK + ranks[None, :]) * width
    if LOOKS_UP:
        pdl_wait(OVERLAP)
        total = tl.load(a_at + tl.load(x + own, real, 0)[:, None]).to(tl.float32)
    else:
        depths, end = split * span + tl.arange(0, DEPTH), tl.minimum(split * span + span, width)
        a_at += depths[:, None]
        x_at = x + own[:, None] * width + depths[None, :]
        weights = tl.load(a_at, (depths < end)[:, None], 0.0)
        pdl_wait(OVERLAP)
        inputs = tl.load(x_at, real[:, None] & (depths < end)[None, :], 0.0)
        total = tl.dot(inputs.to(weights.dtype), weights, None, "ieee")
        for first in range(DEPTH, span, DEPTH):
            inside = depths < end - first
            inputs = tl.load(x_at + first, real[:, None] & inside[None, :], 0.0)
            weights = tl.load(a_at + first, inside[:, None], 0.0)
            total = tl.dot(inputs.to(weights.dtype), weights, total, "ieee")
    plane = tl.program_id(1) * tl.num_programs(0) + split
    at = (plane.to(tl.int64) * tokens + own[:, None]) * _RANK + ranks[None, :]
    tl.store(shrunk + at, total, real[:, None])


@triton.jit
def _product(splits: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(tl.sum(splits, 0).to(b.dtype), b, None, "ieee")


@triton.jit(do_not_specialize=_PER_STEP)
def _expand(
    shrunk: tl.tensor,
    b: tl.tensor,
    base: tl.tensor,
    out: tl.tensor,
    bounds: tl.tensor,
    chunk_stride: int,
    width: int,
    splits: int,
    entries: tl.tensor,
    members: tl.tensor,
    length: int,
    blocks: int,
    tokens: int,
    TOKENS: tl.constexpr,
    GROUPED: tl.constexpr,
    OVERLAP: tl.constexpr,
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """A program has some outputs of one part. With `GATED` it has both parts, also of the base."""
    part = tl.program_id(1)
    start = tl.load(bounds + part) * ALIGNMENT + tl.program_id(0) * COLUMNS
    end = tl.load(bounds + part + 1) * ALIGNMENT
    entry, own, real = _find_block(entries, members, length, blocks, TOKENS, GROUPED)
    if (entry < (0 if GATED else 1)) | (start >= end):
        _leave(OVERLAP)
        return
    chunks, columns = entry % _MOST_CHUNKS, start + tl.arange(0, COLUMNS)[None, :]
    ranks, inside = tl.arange(0, _RANK), columns < end
    b_at = (
        b + (entry // _MOST_CHUNKS).to(tl.int64) * chunk_stride + ranks[:, None] * width + columns
    )
    # For the base's tokens, neither B nor `shrunk` has anything to read.
    adapted = tl.minimum(chunks, 1)
    weights = tl.load(b_at, columns < end * adapted, 0.0)
    if GATED:
        up_weights = tl.load(b_at + end, columns < end * adapted, 0.0)
    each, per_chunk = (
        tl.arange(0, MOST_SPLITS)[:, None, None],
        tl.cast(splits, tl.int64) * tokens * _RANK,
    )
    shrunk_at = shrunk + part * CHUNKS * per_chunk
    shrunk_at += (each * tokens + own[None, :, None]) * _RANK + ranks[None, None, :]
    exists = (each < splits * adapted) & real[None, :, None]
    base_at, stored = base + own[:, None] * width + columns, real[:, None] & inside
    up_at = shrunk_at + CHUNKS * per_chunk
    pdl_sync(OVERLAP)
    # All reads come before any arithmetic, whose barriers would make them wait for each other.
    parts, given = tl.load(shrunk_at, exists, 0.0), tl.load(base_at, stored, 0.0)
    if GATED:
        up_parts, given_up = tl.load(up_at, exists, 0.0), tl.load(base_at + end, stored, 0.0)
        up = _product(up_parts, up_weights)
    total = _product(parts, weights)
    if CHUNKS > 1:
        for chunk in range(1, chunks):
            to_b, to_shrunk = tl.cast(chunk, tl.int64) * chunk_stride, chunk * per_chunk
            parts = tl.load(shrunk_at + to_shrunk, exists, 0.0)
            total += _product(parts, tl.load(b_at + to_b, inside, 0.0))
            if GATED:
                parts = tl.load(up_at + to_shrunk, exists, 0.0)
                up += _product(parts, tl.load(b_at + to_b + end, inside, 0.0))
    total += given
    if GATED:
        total = total * tl.sigmoid(total) * (up + given_up)
        tl.store(out + own[:, None] * end + columns, total, stored)
    else:
        tl.store(base_at, total, stored)


def _lay_out(x: Tensor, slots: LayerSlots, mapping: LoRAMapping) -> tuple[int, Tiling, list[Any]]:
    """The number of blocks in all runs, their tiling, and the arguments that both kernels take."""
    length, members = mapping.run_length(len(x)), mapping.members
    size = block_size(len(x)) if members is None else members.shape[1]
    blocks = triton.cdiv(length, size) if members is None else len(members)
    tables = mapping.entries, mapping.entries if members is None else members
    constants = size, members is not None, has_pdl(x.device), slots.chunks_per_slot
    return len(x) // length * blocks, TILINGS[size], [*tables, length, blocks, len(x), *constants]


def shrink(x: Tensor, slots: LayerSlots, mapping: LoRAMapping) -> Tensor:
    """Float32 [parts * chunks, splits, tokens, CHUNK_RANK], from inputs or a column of ids."""
    blocks, tiling, shared = _lay_out(x, slots, mapping)
    a, looks_up = slots.a, not x.is_floating_point()
    # Float32 has no tensor cores to keep a deep tile out of the registers.
    depth = tiling.depth if a.element_size() == 2 else 64
    span = triton.cdiv(x.shape[1], tiling.most_splits * depth) * depth
    planes, splits = a.shape[1] * slots.chunks_per_slot, triton.cdiv(x.shape[1], span)
    shrunk = x.new_empty(planes, splits, len(x), CHUNK_RANK, dtype=torch.float32)
    _shrink[(splits, planes, blocks)](
        x, a, shrunk, a.stride(0), a.shape[-1], span, *shared, depth, looks_up,
        num_warps=tiling.warps, num_stages=tiling.stages, launch_pdl=has_pdl(x.device),
    )  # fmt: skip
    return shrunk


def expand(
    base: Tensor, shrunk: Tensor, slots: LayerSlots, mapping: LoRAMapping, gated: bool
) -> Tensor:
    """Adds to `base` in place or, if `gated`, gives the SwiGLU of the two parts' sums."""
    blocks, tiling, shared = _lay_out(base, slots, mapping)
    widths = [end - start for start, end in itertools.pairwise(slots.bounds)]
    out = base.new_empty(len(base), widths[0]) if gated else base
    # With a loop over chunks, two parts would not fit in the registers of fewer threads.
    splits, warps = shrunk.shape[1], tiling.warps * (1 + (gated and slots.chunks_per_slot > 1))
    _expand[(triton.cdiv(max(widths), tiling.columns), 1 if gated else len(widths), blocks)](
        shrunk, slots.b, base, out, slots.bounds_table, slots.b.stride(0), base.shape[1], splits,
        *shared, tiling.columns, triton.next_power_of_2(splits), slots.alignment, gated,
        num_warps=warps, num_stages=1, launch_pdl=has_pdl(base.device),
    )  # fmt: skip
    return out
