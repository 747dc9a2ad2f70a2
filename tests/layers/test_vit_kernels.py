"""The kernels of encoders against their PyTorch twins."""

import copy

import pytest
import torch

from mstar.layers import FeedForward, ops
from mstar.layers.kernels import fused
from mstar.model.common.vjepa import kernels, stack
from tests.layers.test_kernels import DEVICE, DTYPE, assert_close, random, there


@pytest.mark.parametrize("dtype", [torch.float32, DTYPE], ids=["wide", "plain"])
@pytest.mark.parametrize("adds", [False, True])
def test_add_layer_norm(adds, dtype):
    x, residual = random(3, 1408) + 2, random(3, 1408) if adds else None
    x, norm = x.to(DTYPE).float(), torch.nn.LayerNorm(1408, 1e-6).requires_grad_(False)
    norm.weight.data, norm.bias.data = random(2, 1408)
    moved = residual.to(DEVICE, dtype) if adds else None, copy.deepcopy(norm).to(DEVICE, DTYPE)
    results = fused.add_layer_norm(*there(x), *moved, dtype)
    assert results[1].dtype == dtype
    for actual, expected in zip(results, ops.add_layer_norm(x, residual, norm), strict=True):
        assert_close(actual, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["gelu", "gelu_pytorch_tanh"])
def test_gelu_as_part_of_the_gemm(activation):
    layer, x = FeedForward(256, 1024, activation), random(70, 256)
    for weight in layer.parameters():
        weight.data = random(*weight.shape) / weight.shape[-1] ** 0.5
    assert_close(copy.deepcopy(layer).to(DEVICE, DTYPE)(*there(x)), layer(x))


@pytest.mark.parametrize(("heads", "head_dim"), [(22, 64), (12, 32), (2, 80)])
def test_queries_and_keys_turn_in_place_and_values_stay(heads, head_dim):
    expected = random(3, 3 * heads, head_dim)
    [actual] = there(expected)
    rotation = stack.GridRotary(head_dim, 16)(torch.tensor([0, 277, 8191]))
    kernels.rotate_neighbours(actual[:, : 2 * heads], *(part.to(DEVICE) for part in rotation))
    stack.rotate_neighbours(expected[:, : 2 * heads], *rotation)
    assert_close(actual, expected)
