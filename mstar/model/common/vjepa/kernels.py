"""RoPE on pairs of neighbouring channels, as a Triton kernel."""

import triton
import triton.language as tl
from torch import Tensor

from mstar.layers.kernels.pdl import has_pdl, pdl_sync

_HEADS_PER_PROGRAM = 16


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
