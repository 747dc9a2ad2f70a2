"""Add + LayerNorm, and a rotation of neighbouring channels."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mstar.layers.kernels.pdl import has_pdl, pdl_sync

_HEADS_PER_PROGRAM = 16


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
def _rotate_neighbours(
    x: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEAD_BLOCK + tl.arange(0, HEAD_BLOCK)[:, None]
    channels = tl.arange(0, DIM_BLOCK)[None, :]
    inside = (heads < HEADS) & (channels < DIM)
    at = x + token * STRIDE + heads * DIM + channels
    pdl_sync(OVERLAP)
    cos = tl.load(cosines + token * DIM + channels, channels < DIM)
    sin = tl.load(sines + token * DIM + channels, channels < DIM)
    own = tl.load(at, inside, other=0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(own, (HEAD_BLOCK, DIM_BLOCK // 2, 2)))
    partner = tl.reshape(tl.join(-odd, even), (HEAD_BLOCK, DIM_BLOCK))
    tl.store(at, own * cos + partner * sin, inside)


def rotate_neighbours(x: Tensor, cos: Tensor, sin: Tensor) -> None:
    """In place. Each token's heads must be contiguous, as must `cos` and `sin`."""
    tokens, heads, head_dim = x.shape
    overlap = has_pdl(x.device)
    _rotate_neighbours[(tokens, triton.cdiv(heads, _HEADS_PER_PROGRAM))](
        x, cos, sin, x.stride(0), heads, _HEADS_PER_PROGRAM,
        head_dim, triton.next_power_of_2(head_dim), overlap, launch_pdl=overlap,
    )  # fmt: skip
