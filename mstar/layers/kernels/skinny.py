"""Products of a few tokens, each fused with what follows it. See `layers.flow`.

Such a product takes about as long to start as to read its weights. On Hopper each kernel starts
during the one before it, and spends the wait on drawing its weights into the L2 cache.
"""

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
def _product(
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
    total = _product(x + part * LENGTH, rows, tokens < TOKENS, INPUTS, LENGTH)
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
    both = _product(x, rows, tokens < TOKENS, INPUTS, INPUTS)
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
    low, high = tl.split(tl.reshape(_product(x, rows, real, INPUTS, INPUTS), (_TOKENS, PAIRS, 2)))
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
