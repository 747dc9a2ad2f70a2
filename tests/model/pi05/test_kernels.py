"""The flow step's kernels against their PyTorch twins. With no GPU, the interpreter runs them."""

import pytest
import torch

from mstar.layers import FusedLinear, Linear, Rotary, Rotation, ops
from mstar.layers.kernels import fused
from mstar.model.pi05 import flow, kernels
from tests.layers.test_kernels import DEVICE, DTYPE, ON_GPU, assert_close, random, there

# The published action expert's on a GPU, and small ones for the interpreter.
TOKENS, WIDTH, INNER, HEADS, HEAD_DIM = (50, 1024, 4096, 8, 256) if ON_GPU else (9, 128, 384, 3, 64)


def filled(linear):
    linear.weight.copy_(
        (torch.randn(linear.weight.shape) / linear.weight.shape[1] ** 0.5).to(DTYPE)
    )
    return linear


def test_project_in_parts():
    x, linear = random(TOKENS, INNER), filled(Linear(INNER, WIDTH))
    parts = kernels.project_in_parts(*there(x, linear.weight))
    assert len(parts) > 1
    assert_close(parts.sum(0), flow.project_in_parts(x, linear)[0])


def test_project_geglu():
    x, linear = random(TOKENS, WIDTH), filled(FusedLinear(WIDTH, {"gate": INNER, "up": INNER}))
    assert_close(kernels.project_geglu(*there(x, linear.weight)), flow.project_geglu(x, linear))


def test_project_and_store():
    x, cache = random(TOKENS, WIDTH), random(2, 99, 1, HEAD_DIM)
    qkv = filled(FusedLinear(WIDTH, {"q": HEADS * HEAD_DIM, "k": HEAD_DIM, "v": HEAD_DIM}))
    slots = torch.randperm(99)[:TOKENS]
    rotation = Rotary(HEAD_DIM, {"rope_theta": 1e4})(7 * slots[None])
    x_there, weight, cache_there = there(x, qkv.weight, cache)
    angles = Rotation(*(part.to(DEVICE) for part in rotation))
    q = kernels.project_and_store(x_there, weight, angles, *cache_there, slots.to(DEVICE))
    assert_close(q, flow.project_and_store(x, qkv, rotation, *cache, slots))
    assert_close(cache_there, cache)


def test_geglu():
    both = 2 * random(3, 2 * 1536)
    assert_close(fused.swiglu(*there(both), gelu=True), ops.geglu(both))


@pytest.mark.parametrize("adds", [False, True])
def test_gated_add_norm(adds):
    residual, branch, (gate, scale, shift) = random(3, 96), random(2, 3, 96), random(3, 96)
    inputs = [residual, branch if adds else None, gate if adds else None, scale, shift]
    moved = [None if tensor is None else tensor.to(DEVICE) for tensor in inputs]
    moved[1:2] = there(inputs[1])
    results = kernels.gated_add_norm(*moved, 1e-6, DTYPE)
    expected = flow.gated_add_norm(*inputs, 1e-6, torch.float32)
    for actual, twin in zip(results, expected, strict=True):
        assert_close(actual, twin)


# One row is split over more blocks than it has keys for, and the last case is not split.
@pytest.mark.parametrize("counts", [[1], [300], [64, 193], [5, 128, 70] * (4 if ON_GPU else 1)])
def test_attention_reads_only_the_keys_that_a_row_has(counts):
    rows, (tokens, heads, head_dim) = len(counts), (50, 8, 256) if ON_GPU else (9, 8, 32)
    q, cache = random(rows * tokens, heads, head_dim), random(rows, 2, 300, head_dim)
    counts = torch.tensor(counts, dtype=torch.int32)
    expected = flow.attend_to_shared_keys(q, *cache.unbind(1), counts)
    for row, count in zip(cache, counts, strict=True):
        row[:, count:] = torch.nan
    q, cache = there(q, cache)
    assert_close(kernels.attend_to_shared_keys(q, *cache.unbind(1), counts.to(DEVICE)), expected)
