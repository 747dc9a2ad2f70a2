"""The Mamba kernels against their PyTorch twin. With no GPU, Triton's interpreter runs them."""

import copy

import numpy as np
import pytest
import torch

from mstar.layers.recurrence import _table
from mstar.model.nemotron_duplex import kernels
from mstar.model.nemotron_duplex.config import LLMConfig
from mstar.model.nemotron_duplex.mamba import Mamba
from tests.layers.test_kernels import DEVICE, DTYPE, ON_GPU, assert_close, random

SMALL = LLMConfig(
    hybrid_override_pattern="MM",
    hidden_size=8,
    mamba_num_heads=4,
    mamba_head_dim=20,
    ssm_state_size=12,
    n_groups=2,
)


@pytest.mark.parametrize("lengths", [[1, 1], [5, 1], [2, 1, 3, 1, 2]])
def test_the_kernels_update_only_their_rows_state(lengths):
    config = LLMConfig(hybrid_override_pattern="MM", hidden_size=8) if ON_GPU else SMALL
    layer = Mamba(config, 1).requires_grad_(False)
    for parameter in layer.parameters():
        parameter.copy_(random(*parameter.shape) / 4)
    pool, projected = (
        random(7, *config.state_shape),
        random(sum(lengths), len(layer.in_proj.weight)),
    )
    table = torch.tensor(_table(np.array([3, 1, 6, 2, 5][: len(lengths)]), np.array(lengths))).int()

    twin, their_pool = copy.deepcopy(layer).to(DEVICE), pool.to(DEVICE, copy=True)
    twin.conv1d.to(DTYPE)
    given = projected.to(DEVICE, DTYPE), their_pool[:, 1], table.to(DEVICE), max(lengths) == 1
    assert_close(kernels.mix(twin, *given), layer.mix(projected, pool[:, 1], table))
    assert_close(their_pool, pool)
