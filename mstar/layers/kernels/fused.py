"""One kernel each for add + norm, SwiGLU, and rotation + cache write. See `mstar.layers.ops`."""

from itertools import chain

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mstar.layers.kernels.pdl import has_pdl, pdl_launch_dependents, pdl_sync, pdl_wait
from mstar.layers.rotary import HeadNorms, Rotation


@triton.jit
def _add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    pdl_sync(OVERLAP)
    row = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if ADD:
        row += tl.load(residual + at, inside, other=0.0).to(tl.float32)
        tl.store(total + at, row, inside)
    tl.store(normed + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * scale, inside)


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    tokens, width = x.shape
    normed = torch.empty_like(x)
    total = x if residual is None else torch.empty_like(x)
    other = x if residual is None else residual.contiguous()
    block = triton.next_power_of_2(width)
    warps = min(max(block // 256, 1), 16)
    overlap = has_pdl(x.device)
    _add_rms_norm[(tokens,)](
        x, other, weight, normed, total, eps, width, block, residual is not None, overlap,
        num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return normed, total


@triton.jit
def _add_layer_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    total: tl.tensor,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ADD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    scale = tl.load(weight + columns, inside).to(tl.float32)
    shift = tl.load(bias + columns, inside).to(tl.float32)
    pdl_sync(OVERLAP)
    row = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if ADD:
        row += tl.load(residual + at, inside, other=0.0).to(tl.float32)
    tl.store(total + at, row, inside)
    row = tl.where(inside, row - tl.sum(row) / WIDTH, 0.0)
    tl.store(normed + at, row * tl.rsqrt(tl.sum(row * row) / WIDTH + eps) * scale + shift, inside)


def add_layer_norm(
    x: Tensor, residual: Tensor | None, norm: nn.LayerNorm, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    tokens, width = x.shape
    normed, total = torch.empty_like(x), torch.empty_like(x, dtype=dtype)
    block, overlap = triton.next_power_of_2(width), has_pdl(x.device)
    _add_layer_norm[(tokens,)](
        x, total if residual is None else residual, norm.weight, norm.bias, normed, total,
        norm.eps, width, block, residual is not None, overlap,
        num_warps=min(max(block // 256, 1), 16), launch_pdl=overlap,
    )  # fmt: skip
    return normed, total


@triton.jit
def _swiglu(
    both: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    GELU: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    pdl_sync(OVERLAP)
    gate = tl.load(both + token * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(both + token * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    # (1 + tanh(x)) / 2 is the sigmoid of 2x.
    opening = 1.5957691216057308 * (gate + 0.044715 * gate * gate * gate) if GELU else gate
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(opening) * up, inside)


def swiglu(gate_and_up: Tensor, gelu: bool = False) -> Tensor:
    tokens, width, block = gate_and_up.shape[0], gate_and_up.shape[1] // 2, 1024
    out = gate_and_up.new_empty(tokens, width)
    overlap = has_pdl(out.device)
    _swiglu[(tokens, triton.cdiv(width, block))](
        gate_and_up.contiguous(), out, width, block, gelu, overlap, launch_pdl=overlap
    )
    return out


@triton.jit
def _store_kv(
    k: tl.tensor,
    v: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    k_stride: int,
    v_stride: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    cached = tl.load(slots + token).to(tl.int64) * WIDTH + columns
    tl.store(keys + cached, tl.load(k + token * k_stride + columns, inside), inside)
    tl.store(values + cached, tl.load(v + token * v_stride + columns, inside), inside)


def store_kv(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    k, v = _dense_heads(k), _dense_heads(v)
    width = k.shape[1] * k.shape[2]
    block = triton.next_power_of_2(width)
    _store_kv[(k.shape[0],)](k, v, keys, values, slots, k.stride(0), v.stride(0), width, block)


@triton.jit
def _rotate_heads(
    source: tl.tensor,
    target: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    norm: tl.tensor,
    eps: float,
    HEAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    NORM: tl.constexpr,
) -> None:
    heads, channels = tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, HALF_BLOCK)[None, :]
    inside = (heads < HEADS) & (channels < HALF)
    at, read_at = heads * DIM + channels, source + heads * HEAD_STRIDE
    first = tl.load(read_at + channels, inside, other=0.0).to(tl.float32)
    second = tl.load(read_at + channels + HALF, inside, other=0.0).to(tl.float32)
    if DIM > 2 * HALF:
        whole = tl.arange(0, DIM_BLOCK)[None, :]
        is_still = (heads < HEADS) & (whole >= 2 * HALF) & (whole < DIM)
        still = tl.load(read_at + whole, is_still, other=0.0).to(tl.float32)
    if NORM:
        squares = tl.sum(first * first + second * second, axis=1)[:, None]
        if DIM > 2 * HALF:
            squares += tl.sum(still * still, axis=1)[:, None]
        scale = tl.rsqrt(squares / DIM + eps)
        first *= scale * tl.load(norm + channels, channels < HALF).to(tl.float32)
        second *= scale * tl.load(norm + HALF + channels, channels < HALF).to(tl.float32)
    if DIM > 2 * HALF:
        if NORM:
            still *= scale * tl.load(norm + whole, whole < DIM).to(tl.float32)
        tl.store(target + heads * DIM + whole, still, is_still)
    tl.store(target + at, first * cos - second * sin, inside)
    tl.store(target + at + HALF, second * cos + first * sin, inside)


@triton.jit
def _rotate_and_store(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    rotated_q: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    eps: float,
    Q_STRIDE: tl.constexpr,
    Q_HEAD_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KV_BLOCK: tl.constexpr,
    HALF: tl.constexpr,
    HALF_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    NORM: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Per token, one program each for the queries, the keys and the values.

    A GPU starts about one program a nanosecond, which would set a prompt's pace at one per head.
    """
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    channels = tl.arange(0, HALF_BLOCK)[None, :]
    # This kernel is over too soon for attention to start up behind it.
    pdl_launch_dependents(OVERLAP)
    pdl_wait(OVERLAP)
    cos = tl.load(cosines + token * HALF + channels, channels < HALF)
    sin = tl.load(sines + token * HALF + channels, channels < HALF)
    cached = tl.load(slots + token).to(tl.int64) * KV_HEADS * DIM
    if part == 0:
        _rotate_heads(
            q + token * Q_STRIDE, rotated_q + token * HEADS * DIM, cos, sin, q_norm, eps,
            Q_HEAD_STRIDE, HEADS, HEAD_BLOCK, HALF, HALF_BLOCK, DIM, DIM_BLOCK, NORM,
        )  # fmt: skip
    elif part == 1:
        _rotate_heads(
            k + token * K_STRIDE, keys + cached, cos, sin, k_norm, eps,
            DIM, KV_HEADS, KV_BLOCK, HALF, HALF_BLOCK, DIM, DIM_BLOCK, NORM,
        )  # fmt: skip
    else:
        whole = tl.arange(0, KV_BLOCK * DIM_BLOCK)
        inside = whole < KV_HEADS * DIM
        tl.store(values + cached + whole, tl.load(v + token * V_STRIDE + whole, inside), inside)


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation,
    norms: HeadNorms | None,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
) -> Tensor:
    # Gated attention has a gate between each two query heads.
    q, k, v = q if q.stride(2) == 1 else q.contiguous(), _dense_heads(k), _dense_heads(v)
    tokens, kv_heads, head_dim = k.shape
    sizes = q.shape[1], kv_heads, rotation.cos.shape[1], head_dim
    padded = [triton.next_power_of_2(size) for size in sizes]
    rotated_q = q.new_empty(q.shape)
    q_norm, k_norm, eps = norms or (q, k, 0.0)
    warps, overlap = min(max(padded[0] * padded[3] // 512, 1), 8), has_pdl(q.device)
    _rotate_and_store[(tokens, 3)](
        q, k, v, rotated_q, *rotation, q_norm, k_norm, keys, values, slots, eps,
        *q.stride()[:2], k.stride(0), v.stride(0), *chain(*zip(sizes, padded, strict=True)),
        norms is not None, overlap, num_warps=warps, launch_pdl=overlap,
    )  # fmt: skip
    return rotated_q


def _dense_heads(x: Tensor) -> Tensor:
    """The kernels take any stride between tokens, but each token's heads must be contiguous."""
    return x if x.stride()[1:] == (x.shape[2], 1) else x.contiguous()
