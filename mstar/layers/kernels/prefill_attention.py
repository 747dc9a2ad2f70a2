"""Attention of any number of queries per row over a paged cache.

The query heads that share a KV head are packed with their tokens into one dimension, so a block of
it reads each key once.
"""

from typing import NamedTuple

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.attention.metadata import PLAIN, Variant
from mstar.layers.kernels.scores import score, within_head

_BLOCK, _KEYS = 64, 64
_NEVER = tl.constexpr(-1e30)


class PrefillTables(NamedTuple):
    """All int32."""

    # Per row: its tokens in the cache, and where its page numbers begin in `pages`.
    lengths: Tensor
    starts: Tensor
    pages: Tensor
    # Where each row's queries begin, and then their total.
    query_starts: Tensor
    # [blocks, 2], from `list_blocks`.
    blocks: Tensor


def list_blocks(query_lengths: np.ndarray, group: int) -> np.ndarray:
    """Each block's row and first packed query. Late blocks see the most keys, so they go first."""
    counts = -(-query_lengths * group // _BLOCK)
    rows = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
    return np.stack([rows, numbers * _BLOCK], axis=1)[::-1]


@triton.jit
def _accumulate(
    mix: tl.tensor, top: tl.tensor, total: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    values: tl.tensor, pages: tl.tensor, start: tl.tensor, end: tl.tensor, limits: tl.tensor,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, WINDOW: tl.constexpr, TOKEN_STRIDE: tl.constexpr,
    DIM: tl.constexpr, DIM_BLOCK: tl.constexpr, PAGE: tl.constexpr, KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    channels = tl.arange(0, DIM_BLOCK)[None, :]
    for first in range(start, end, KEYS):
        tokens = first + tl.arange(0, KEYS)
        # Repeat the last key: unwritten memory may hold NaN, which a weight of 0 would keep.
        read = tl.minimum(tokens, end - 1) if MASKED else tokens
        places = tl.load(pages + read // PAGE).to(tl.int64) * PAGE + read % PAGE
        at = places[:, None] * TOKEN_STRIDE + channels
        if DIM < DIM_BLOCK:
            k, v = (
                tl.load(keys + at, channels < DIM, 0.0),
                tl.load(values + at, channels < DIM, 0.0),
            )
        else:
            k, v = tl.load(keys + at), tl.load(values + at)
        scores = score(queries, k, SCALE, SOFTCAP)
        if MASKED:
            visible = tokens[None, :] < limits[:, None]
            if WINDOW:
                visible &= tokens[None, :] >= limits[:, None] - WINDOW
            scores = tl.where(visible, scores, _NEVER)
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, fading = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total, top = total * fading + tl.sum(weights, 1), new_top
        mix = tl.dot(weights.to(v.dtype), v, mix * fading[:, None])
    return mix, top, total


@triton.jit(do_not_specialize=["causal"])
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    pages: tl.tensor,
    query_starts: tl.tensor,
    blocks: tl.tensor,
    out: tl.tensor,
    q_stride: int,
    causal: int,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    block, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, packed = tl.load(blocks + 2 * block), tl.load(blocks + 2 * block + 1) + tl.arange(0, BLOCK)
    first_query, length = tl.load(query_starts + row), tl.load(lengths + row)
    count = tl.load(query_starts + row + 1) - first_query
    # The rest of a row's last block repeats its last token, and is not stored.
    tokens = tl.minimum(packed // GROUP, count - 1)
    places = (first_query + tokens).to(tl.int64)[:, None]
    channels = (head * GROUP + packed % GROUP)[:, None] * DIM + tl.arange(0, DIM_BLOCK)[None, :]
    real = within_head((packed < count * GROUP)[:, None], DIM, DIM_BLOCK)
    queries = tl.load(q + places * q_stride + channels, real, 0.0)
    limits = length - causal * (count - 1 - tokens)
    top = tl.full((BLOCK,), _NEVER, tl.float32)
    total, mix = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK, DIM_BLOCK), tl.float32)
    keys, values, pages = keys + head * DIM, values + head * DIM, pages + tl.load(starts + row)
    if WINDOW:
        first_masked = tl.maximum(tl.min(limits) - WINDOW, 0) // KEYS * KEYS
    else:
        first_masked = tl.min(limits) // KEYS * KEYS
        mix, top, total = _accumulate(
            mix, top, total, queries, keys, values, pages, 0, first_masked, limits,
            SCALE, SOFTCAP, WINDOW, KV_HEADS * DIM, DIM, DIM_BLOCK, PAGE, KEYS, False,
        )  # fmt: skip
    mix, top, total = _accumulate(
        mix, top, total, queries, keys, values, pages, first_masked, tl.max(limits), limits,
        SCALE, SOFTCAP, WINDOW, KV_HEADS * DIM, DIM, DIM_BLOCK, PAGE, KEYS, True,
    )  # fmt: skip
    tl.store(out + places * (KV_HEADS * GROUP * DIM) + channels, mix / total[:, None], real)


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: PrefillTables,
    causal: bool,
    out: Tensor,
    variant: Variant = PLAIN,
) -> None:
    """`q` and `out` are [tokens, heads, head_dim] and the cache as in `decode_attention.attend`."""
    (_, heads, dim), (_, page_size, kv_heads, _) = q.shape, keys.shape
    q = q if q.stride()[1:] == (dim, 1) else q.contiguous()
    # Wider heads would not fit in the 99 KiB of shared memory that consumer cards have.
    keys_at_once = _KEYS if dim <= 128 else _KEYS // 2
    _attend[(len(tables.blocks) * kv_heads,)](
        q, keys, values, *tables, out, q.stride(0), int(causal), variant.scale or dim**-0.5,
        variant.softcap or 0, variant.window or 0, kv_heads, heads // kv_heads, dim,
        triton.next_power_of_2(dim), page_size, _BLOCK, keys_at_once, num_stages=3,
    )  # fmt: skip
