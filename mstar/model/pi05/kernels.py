"""The kernels behind `flow`: fused GEMMs of a few tokens, a gated add + norm, and attention.

Such a GEMM takes about as long to start as to read its weights. On Hopper each kernel starts
during the one before it, and spends the wait on prefetching its weights into the L2 cache.
"""

import functools
import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, pdl_sync, prefetch
from mstar.layers.rotary import Rotation

MAX_TOKENS = 64
# Both sides of a weight must be multiples of it.
TILE = 64
_MAX_PARTS = 8
_QUERY_BLOCK = 64
_MAX_SPLITS = 16
_TOKENS, _TILE, _THREADS = tl.constexpr(MAX_TOKENS), tl.constexpr(TILE), tl.constexpr(128)


@triton.jit
def _await_turn(rows: tl.tensor, LENGTH: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    """`rows` point to `LENGTH` weights each. Every thread asks for one piece of one row."""
    if OVERLAP:
        PIECES: tl.constexpr = _THREADS // rows.shape[0]
        pieces = rows[:, None] + tl.arange(0, PIECES)[None, :] * (LENGTH // PIECES)
        prefetch(pieces, LENGTH // PIECES * rows.dtype.element_ty.primitive_bitwidth // 8)
    pdl_sync(OVERLAP)


@triton.jit
def _gemm(
    x: tl.tensor, rows: tl.tensor, real: tl.tensor, STRIDE: tl.constexpr, LENGTH: tl.constexpr
) -> tl.tensor:
    """Float32 [tokens, rows], over `LENGTH` channels."""
    channels = tl.arange(0, _TILE)[None, :]
    inputs, weights = (
        x + tl.arange(0, _TOKENS)[:, None] * STRIDE + channels,
        rows[:, None] + channels,
    )
    total = tl.zeros((_TOKENS, rows.shape[0]), tl.float32)
    for first in range(0, LENGTH, _TILE):
        total = tl.dot(
            tl.load(inputs + first, real, 0.0), tl.trans(tl.load(weights + first)), total
        )
    return total


@triton.jit
def _paired(first: tl.tensor, APART: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    """Row numbers in an order that leaves both outputs of a pair with the same thread."""
    places = tl.arange(0, 2 * PAIRS)
    return first + places // 2 + places % 2 * APART


@triton.jit
def _project_in_parts(
    x: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    LENGTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns, part = tl.program_id(0) * _TILE + tl.arange(0, _TILE), tl.program_id(1)
    rows, tokens = weight + columns * INPUTS + part * LENGTH, tl.arange(0, _TOKENS)[:, None]
    _await_turn(rows, LENGTH, OVERLAP)
    total = _gemm(x + part * LENGTH, rows, tokens < TOKENS, INPUTS, LENGTH)
    tl.store(parts + (part * TOKENS + tokens) * OUTPUTS + columns[None, :], total, tokens < TOKENS)


def project_in_parts(x: Tensor, weight: Tensor) -> Tensor:
    """There are too few outputs to fill the GPU, so the inputs are split as well."""
    outputs, inputs = weight.shape
    count, overlap = math.gcd(inputs // TILE, _MAX_PARTS), has_pdl(x.device)
    parts = x.new_empty(count, len(x), outputs, dtype=torch.float32)
    _project_in_parts[(outputs // TILE, count)](
        x, weight, parts, len(x), inputs, outputs, inputs // count, overlap,
        num_stages=4, launch_pdl=overlap,
    )  # fmt: skip
    return parts


@triton.jit
def _project_geglu(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    first, tokens = tl.program_id(0) * PAIRS, tl.arange(0, _TOKENS)[:, None]
    rows = weight + _paired(first, OUTPUTS, PAIRS) * INPUTS
    _await_turn(rows, INPUTS, OVERLAP)
    both = _gemm(x, rows, tokens < TOKENS, INPUTS, INPUTS)
    gate, up = tl.split(tl.reshape(both, (_TOKENS, PAIRS, 2)))
    # GELU's tanh form, as a sigmoid.
    opened = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    at = tokens * OUTPUTS + first + tl.arange(0, PAIRS)[None, :]
    tl.store(out + at, opened * up, tokens < TOKENS)


def project_geglu(x: Tensor, weight: Tensor) -> Tensor:
    outputs, pairs, overlap = len(weight) // 2, TILE // 2, has_pdl(x.device)
    out = x.new_empty(len(x), outputs)
    _project_geglu[(outputs // pairs,)](
        x, weight, out, *x.shape, outputs, pairs, overlap, num_stages=5, launch_pdl=overlap
    )
    return out


@triton.jit
def _project_and_store(
    x: tl.tensor,
    weight: tl.tensor,
    q: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    TOKENS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Some channels of one head, with those that they rotate with. The key and value come last."""
    first, head, tokens = tl.program_id(0) * PAIRS, tl.program_id(1), tl.arange(0, _TOKENS)[:, None]
    channels, real = first + tl.arange(0, PAIRS)[None, :], tokens < TOKENS
    rows = weight + _paired(head * 2 * HALF + first, HALF, PAIRS) * INPUTS
    _await_turn(rows, INPUTS, OVERLAP)
    cos = tl.load(cosines + tokens * HALF + channels, real)
    sin = tl.load(sines + tokens * HALF + channels, real)
    cached = tl.load(slots + tokens, real).to(tl.int64) * 2 * HALF + channels
    low, high = tl.split(tl.reshape(_gemm(x, rows, real, INPUTS, INPUTS), (_TOKENS, PAIRS, 2)))
    if head <= HEADS:
        low, high = low * cos - high * sin, high * cos + low * sin
    if head < HEADS:
        target = q + (tokens * HEADS + head) * 2 * HALF + channels
    elif head == HEADS:
        target = keys + cached
    else:
        target = values + cached
    tl.store(target, low, real)
    tl.store(target + HALF, high, real)


def project_and_store(
    x: Tensor, weight: Tensor, rotation: Rotation, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    head_dim, pairs, overlap = keys.shape[-1], 16, has_pdl(x.device)
    heads, half = len(weight) // head_dim - 2, head_dim // 2
    q = x.new_empty(len(x), heads, head_dim)
    _project_and_store[(half // pairs, heads + 2)](
        x, weight, q, *rotation, keys, values, slots, *x.shape, heads, half, pairs, overlap,
        num_stages=5, launch_pdl=overlap,
    )  # fmt: skip
    return q


@triton.jit
def _gated_add_norm(
    residual: tl.tensor,
    branch: tl.tensor,
    gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0) * WIDTH + columns
    scales, shifts = tl.load(scale + columns, inside), tl.load(shift + columns, inside)
    gates = tl.load(gate + columns, inside, other=0.0)
    pdl_sync(OVERLAP)
    row = tl.load(residual + at, inside, other=0.0)
    if PARTS:
        for part in tl.static_range(PARTS):
            added = tl.load(branch + part * tl.num_programs(0) * WIDTH + at, inside, other=0.0)
            row += gates * added.to(tl.float32)
        tl.store(total + at, row, inside)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + eps)
    tl.store(normed + at, row * scales + shifts, inside)


def gated_add_norm(
    residual: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """`gate`, `scale` and `shift` are read early, so they must be constants."""
    tokens, width = residual.shape
    normed, total, parts = torch.empty_like(residual, dtype=dtype), residual, 0
    if branch is not None and gate is not None:
        total, parts = torch.empty_like(residual), len(branch)
    else:
        branch, gate = residual, scale
    overlap = has_pdl(residual.device)
    _gated_add_norm[(tokens,)](
        residual, branch, gate, scale, shift, normed, total, eps,
        width, triton.next_power_of_2(width), parts, overlap, num_warps=4, launch_pdl=overlap,
    )  # fmt: skip
    return normed, total


@triton.jit
def _keys_per_split(count: tl.tensor, splits: tl.tensor, KEY_BLOCK: tl.constexpr) -> tl.tensor:
    return (count + splits * KEY_BLOCK - 1) // (splits * KEY_BLOCK) * KEY_BLOCK


@triton.jit
def _attend(
    q: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    counts: tl.tensor,
    parts: tl.tensor,
    log_sums: tl.tensor,
    row_stride: int,
    row_queries: int,
    HEAD_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One block of a row's queries, whatever their heads, against one split of its keys."""
    split, splits, row = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    queries = tl.program_id(0) * QUERY_BLOCK + tl.arange(0, QUERY_BLOCK)
    channels, real = tl.arange(0, HEAD_DIM)[None, :], queries < row_queries
    pdl_sync(OVERLAP)
    count = tl.load(counts + row)
    query = tl.load(
        q + (row * row_queries + queries[:, None]) * HEAD_DIM + channels, real[:, None], 0.0
    )
    share = _keys_per_split(count, splits, KEY_BLOCK)
    stop = tl.minimum(split * share + share, count)
    if split * share >= stop:
        return
    keys, values = keys + row * row_stride, values + row * row_stride
    best = tl.full((QUERY_BLOCK,), float("-inf"), tl.float32)
    weight = tl.zeros((QUERY_BLOCK,), tl.float32)
    mixed = tl.zeros((QUERY_BLOCK, HEAD_DIM), tl.float32)
    for first in range(split * share, stop, KEY_BLOCK):
        places = first + tl.arange(0, KEY_BLOCK)
        at, seen = places[:, None] * HEAD_DIM + channels, places < stop
        key, value = (
            tl.load(keys + at, seen[:, None], 0.0),
            tl.load(values + at, seen[:, None], 0.0),
        )
        scores = tl.where(seen[None, :], tl.dot(query, tl.trans(key)) * SCALE, float("-inf"))
        new_best = tl.maximum(best, tl.max(scores, 1))
        shares, kept = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
        weight, best = weight * kept + tl.sum(shares, 1), new_best
        mixed = tl.dot(shares.to(value.dtype), value, mixed * kept[:, None])
    part = (row * row_queries + queries) * splits + split
    mixed *= (1 / weight)[:, None]
    tl.store(parts + part[:, None] * HEAD_DIM + channels, mixed, real[:, None])
    tl.store(log_sums + part, best + tl.log2(weight), real)


@triton.jit
def _merge(
    parts: tl.tensor,
    log_sums: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    row_queries: int,
    splits: int,
    HEAD_DIM: tl.constexpr,
    SPLIT_BLOCK: tl.constexpr,
    KEY_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    query, split, channels = tl.program_id(0), tl.arange(0, SPLIT_BLOCK), tl.arange(0, HEAD_DIM)
    # `_attend` has had its turn, so whatever wrote the counts has ended.
    count = tl.load(counts + query // row_queries)
    used, part = split * _keys_per_split(count, splits, KEY_BLOCK) < count, query * splits + split
    pdl_sync(OVERLAP)
    logs = tl.load(log_sums + part, used, float("-inf"))
    mixed = tl.load(parts + part[:, None] * HEAD_DIM + channels[None, :], used[:, None], 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(mixed.to(tl.float32) * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + query * HEAD_DIM + channels, merged)


@functools.cache
def _processors_and_key_block(device: torch.device) -> tuple[int, int]:
    """Only Hopper is sure to have shared memory for the larger block."""
    if device.type != "cuda":
        return 8, 64
    properties = torch.cuda.get_device_properties(device)
    return properties.multi_processor_count, 64 if properties.major == 9 else 32


def attend_to_shared_keys(q: Tensor, keys: Tensor, values: Tensor, counts: Tensor) -> Tensor:
    """A few rows cannot fill the GPU, so their keys are split and the parts merged."""
    rows, _, head_dim = keys.shape
    queries = q.shape[0] * q.shape[1] // rows
    blocks, overlap = triton.cdiv(queries, _QUERY_BLOCK), has_pdl(q.device)
    processors, key_block = _processors_and_key_block(q.device)
    splits = min(max(processors // (rows * blocks), 1), _MAX_SPLITS)
    parts = q.new_empty(rows * queries, splits, head_dim)
    log_sums = q.new_empty(rows * queries, splits, dtype=torch.float32)
    _attend[(blocks, splits, rows)](
        q.contiguous(), keys, values, counts, parts, log_sums, keys.stride(0), queries, head_dim,
        math.log2(math.e) * head_dim**-0.5, _QUERY_BLOCK, key_block, overlap,
        num_warps=4, num_stages=2, launch_pdl=overlap,
    )  # fmt: skip
    if splits == 1:
        return parts.view(len(q), -1)
    out = q.new_empty(len(q), q.shape[1] * head_dim)
    _merge[(rows * queries,)](
        parts, log_sums, counts, out, queries, splits, head_dim, triton.next_power_of_2(splits),
        key_block, overlap, num_warps=1, launch_pdl=overlap,
    )  # fmt: skip
    return out
