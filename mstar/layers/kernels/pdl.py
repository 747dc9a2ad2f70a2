"""Programmatic dependent launch, which hides the launch latency between kernels."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

_PIECE_BYTES = tl.constexpr(4096)


@functools.cache
def has_pdl(device: torch.device) -> bool:
    """Whether a kernel may start up while the one before it ends, as it can from Hopper on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


@triton.jit
def pdl_wait(OVERLAP: tl.constexpr) -> None:
    """Must come before the first read of another kernel's output, and before any write."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()


@triton.jit
def pdl_launch_dependents(OVERLAP: tl.constexpr) -> None:
    """The next kernel may then run up to its own wait, which lasts until this one has ended."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def pdl_sync(OVERLAP: tl.constexpr) -> None:
    pdl_wait(OVERLAP)
    pdl_launch_dependents(OVERLAP)


@triton.jit
def prefetch(starts: tl.tensor, size: tl.tensor) -> None:
    """Loads `size` bytes from each address into the L2 cache. Both are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred any; setp.gt.s32 any, $2, 0; "
        "@any cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0; }",
        "=r,l,r",
        [starts.to(tl.int64), tl.zeros(starts.shape, tl.int32) + size],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


def pieces_of(upcoming: Tensor | None, most_bytes: int, stand_in: Tensor) -> tuple[Tensor, int]:
    """The first two arguments of `prefetch_pieces`."""
    if upcoming is None or upcoming.data_ptr() % 16:
        return stand_in, 0
    return upcoming, min(upcoming.nbytes, most_bytes) // _PIECE_BYTES.value


@triton.jit
def prefetch_pieces(
    upcoming: tl.tensor,
    pieces: tl.tensor,
    own: tl.tensor,
    programs: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    """Memory would stand idle from the end of a GEMM's reads to the start of the next one's.

    So its programs share out the first few megabytes of the next matrix.
    """
    numbers = own + tl.arange(0, THREADS) * programs
    starts = upcoming.to(tl.int64) + numbers.to(tl.int64) * _PIECE_BYTES
    prefetch(starts, tl.where(numbers < pieces, _PIECE_BYTES, 0))
