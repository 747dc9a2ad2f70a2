"""Programmatic dependent launch, which hides the gap between one kernel and the next."""

import functools

import torch
import triton
import triton.language as tl


@functools.cache
def can_overlap(device: torch.device) -> bool:
    """Whether a kernel may start up while the one before it ends, as it can from Hopper on."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """Must come before the first read of another kernel's output, and before any write."""
    if OVERLAP:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
