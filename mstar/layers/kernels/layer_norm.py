"""LayerNorm, fused with the residual addition before it."""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from mstar.layers.kernels.pdl import has_pdl, pdl_sync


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
