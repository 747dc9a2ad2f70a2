"""What the two attention kernels share."""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def score(
    queries: tl.tensor, keys: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr
) -> tl.tensor:
    """The scores as exponents of 2. A `SOFTCAP` of 0 means none."""
    scores = tl.dot(queries, tl.trans(keys))
    if SOFTCAP > 0:
        tanh = 1 - 2 / (tl.exp2(scores * (2 * SCALE * _LOG2_E / SOFTCAP)) + 1)
        scores = tanh * (SOFTCAP * _LOG2_E)
    else:
        scores *= SCALE * _LOG2_E
    return scores


@triton.jit
def within_head(mask: tl.tensor, DIM: tl.constexpr, DIM_BLOCK: tl.constexpr) -> tl.tensor:
    """Widens a mask of [n, 1] to leave out the channels that pad a head to a power of 2."""
    if DIM < DIM_BLOCK:
        mask = mask & (tl.arange(0, DIM_BLOCK) < DIM)[None, :]
    return mask
