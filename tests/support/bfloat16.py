"""Bounds the engine's error in bfloat16 by the error that its oracle makes in bfloat16."""

import copy

import pytest
import torch

# A CPU case runs the GPU's bounds where there is no GPU.
PRECISIONS = [
    ("cpu", "float32"),
    ("cpu", "bfloat16"),
    pytest.param("cuda", "bfloat16", marks=pytest.mark.gpu),
]


def in_bfloat16(model):
    """A copy as transformers would load it, which leaves buffers such as RoPE's in float32."""
    model = copy.deepcopy(model)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    return model


def assert_as_close(errors, *oracle_errors, factor=2):
    """All are distances from float32. At each quantile, the oracle's largest sets the bound."""
    levels = torch.tensor([0.5, 0.8, 0.95, 1])
    ours, *theirs = (e.flatten().float().quantile(levels) for e in (errors, *oracle_errors))
    theirs = torch.stack(theirs).amax(0)
    print(f"errors from the median to the worst: the engine's {ours}, the oracle's {theirs}")
    assert (ours <= factor * theirs).all(), (ours, theirs)
