"""Attention of one query per row over a paged cache.

It reads the lengths on the device, so a CUDA graph replays it with no plan from the host. A long
row is divided among several programs, and the last of them to finish joins their parts.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.attention.metadata import PLAIN, Variant
from mstar.layers.kernels.pdl import has_pdl, pdl_sync, prefetch
from mstar.layers.kernels.scores import score, within_head

_MAX_PARTS, _LEAST_TOKENS = tl.constexpr(16), 64
# A part ends with its top score and its sum of weights, padded to keep the next one aligned.
_TAIL = tl.constexpr(16)
_NEVER = tl.constexpr(-1e30)
# Rows are divided into no more programs than these. The short parts of a few rows must all fit on
# a large GPU at once, since a second wave would double their time.
_PROGRAMS, _SHORT_PROGRAMS = 1024, 768


class PageTables(NamedTuple):
    """int32, and written before the step's first kernel starts."""

    # Per row: its tokens, and where its page numbers begin in `pages`.
    lengths: Tensor
    starts: Tensor
    pages: Tensor
    # Per row and KV head, the parts that have finished. Zero between calls.
    finished: Tensor


@triton.jit
def _join(
    parts: tl.tensor, out: tl.tensor, count: tl.tensor, stride: tl.tensor,
    GROUP: tl.constexpr, AT_ONCE: tl.constexpr, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    numbers, channels = tl.arange(0, _MAX_PARTS)[None, :], tl.arange(0, DIM_BLOCK)
    for first in range(0, GROUP, AT_ONCE):
        heads = first + tl.arange(0, AT_ONCE)[:, None]
        real = (numbers < count) & (heads < GROUP)
        at = parts + (heads * stride + numbers) * (DIM_BLOCK + _TAIL)
        # Other processors wrote these, so this one's own cache must not answer.
        tops = tl.load(at + DIM_BLOCK, real, _NEVER, cache_modifier=".cg")
        totals = tl.load(at + DIM_BLOCK + 1, real, 1e-30, cache_modifier=".cg")
        sums = tl.load(
            at[:, :, None] + channels[None, None, :], real[:, :, None], 0.0, cache_modifier=".cg"
        )
        shares = tl.exp2(tops - tl.max(tops, 1)[:, None])
        shares /= tl.sum(shares * totals, 1)[:, None]
        joined = tl.sum(sums * shares[:, :, None], 1)
        stored = within_head(heads < GROUP, DIM, DIM_BLOCK)
        tl.store(out + heads * DIM + channels[None, :], joined, stored)


@triton.jit(do_not_specialize=["least_tokens"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    pages: tl.tensor,
    finished: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    least_tokens: int,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    TOKENS: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    head, row, part, most = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    length, own_pages = tl.load(lengths + row), pages + tl.load(starts + row)
    span = tl.maximum(tl.cdiv(length, most * TOKENS) * TOKENS, least_tokens)
    count = tl.maximum(tl.cdiv(length, span), 1)
    if part >= count:
        return
    end = tl.minimum(length, (part + 1) * span)
    if EARLY:
        # The first keys and values, one for each thread.
        threads = tl.arange(0, 4 * TOKENS)
        early = tl.maximum(tl.minimum(part * span + threads // 2, end - 1), 0)
        page = tl.load(own_pages + early // PAGE, early < end, 0).to(tl.int64)
        offsets = ((page * PAGE + early % PAGE) * KV_HEADS + head) * DIM
        both = tl.where(threads % 2 == 0, keys + offsets, values + offsets)
        prefetch(both, DIM * keys.dtype.element_ty.primitive_bitwidth // 8)
    pdl_sync(OVERLAP)
    group, channels = tl.arange(0, GROUP_BLOCK), tl.arange(0, DIM_BLOCK)[None, :]
    real, slot = group < GROUP, row * KV_HEADS + head
    query_at = q + row * Q_STRIDE + (head * GROUP + group[:, None]) * DIM + channels
    queries = tl.load(query_at, within_head(real[:, None], DIM, DIM_BLOCK), 0.0)
    top = tl.full((GROUP_BLOCK,), _NEVER, tl.float32)
    total = tl.full((GROUP_BLOCK,), 1e-30, tl.float32)
    mix = tl.zeros((GROUP_BLOCK, DIM_BLOCK), tl.float32)
    for first in range(part * span, end, TOKENS):
        tokens = first + tl.arange(0, TOKENS)
        inside = tokens < end
        if WINDOW:
            inside &= tokens >= length - WINDOW
        places = tl.load(own_pages + tokens // PAGE, inside, 0).to(tl.int64) * PAGE + tokens % PAGE
        at = (places[:, None] * KV_HEADS + head) * DIM + channels
        read = within_head(inside[:, None], DIM, DIM_BLOCK)
        k, v = tl.load(keys + at, read, 0.0), tl.load(values + at, read, 0.0)
        scores = tl.where(inside[None, :], score(queries, k, SCALE, SOFTCAP), _NEVER)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * fading + tl.sum(weights, 1), new_top
        mix = tl.dot(weights.to(v.dtype), v, mix * fading[:, None])
    out += slot * GROUP * DIM
    if count == 1:
        stored = within_head(real[:, None], DIM, DIM_BLOCK)
        tl.store(out + group[:, None] * DIM + channels, mix / total[:, None], stored)
    else:
        parts += slot * GROUP * most * (DIM_BLOCK + _TAIL)
        own = parts + (group * most + part) * (DIM_BLOCK + _TAIL)
        tl.store(own[:, None] + channels, mix, real[:, None])
        tl.store(own + DIM_BLOCK, top, real)
        tl.store(own + DIM_BLOCK + 1, total, real)
        tl.debug_barrier()
        if tl.atomic_add(finished + slot, 1) == count - 1:
            _join(parts, out, count, most, GROUP, AT_ONCE, DIM, DIM_BLOCK)
            tl.store(finished + slot, 0)


def attend(
    q: Tensor, keys: Tensor, values: Tensor, tables: PageTables, variant: Variant = PLAIN
) -> Tensor:
    """`q` is [rows, heads, head_dim], and the cache [pages, page size, KV heads, head_dim]."""
    (rows, heads, dim), (_, page_size, kv_heads, _) = q.shape, keys.shape
    q = q if q.stride()[1:] == (dim, 1) else q.contiguous()
    programs, group = rows * kv_heads, heads // kv_heads
    is_few = programs <= _PROGRAMS // 8
    room = _SHORT_PROGRAMS if is_few else _PROGRAMS
    most_parts = min(max(room // programs, 1), _MAX_PARTS.value)
    # The fuller the GPU is with whole rows, the longer a row must be for parts to pay.
    least_tokens = _LEAST_TOKENS * (1 if is_few else programs // 64 if programs < 384 else 16)
    out, dim_block = q.new_empty(q.shape), triton.next_power_of_2(dim)
    parts = q.new_empty(rows * heads, most_parts, dim_block + _TAIL.value, dtype=torch.float32)
    group_block, overlap = triton.next_power_of_2(group), has_pdl(q.device)
    _attend[(kv_heads, rows, most_parts)](
        q, keys, values, *tables, parts, out, least_tokens, variant.scale or dim**-0.5,
        variant.softcap or 0, variant.window or 0, q.stride(0), kv_heads, group,
        max(group_block, 16), min(group_block, 512 // dim_block), dim, dim_block, page_size,
        32 if is_few or dim > 128 else 64, is_few and overlap, overlap,
        num_stages=3, launch_pdl=overlap,
    )  # fmt: skip
    return out
