"""Made-up weights with which a model of any size runs on a CPU, quickly and in little memory."""

import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import moe
from transformers.pytorch_utils import Conv1D

from mstar.model.transformers.skeleton import materialize


def fill(model: nn.Module) -> None:
    generator = torch.Generator().manual_seed(0)
    materialize(model, functools.partial(_made_up, generator))
    for module in model.modules():
        if shape := linear_shape(module):
            chosen = torch.randint(shape[0], shape[1:], generator=generator)
            gains = torch.randn(shape[1], generator=generator).sign()
            module.forward = functools.partial(_select, chosen, gains)
        elif are_plain_experts(module):
            module.forward = _weigh


def _made_up(generator: torch.Generator, name: str, like: Tensor) -> Tensor:
    if like.ndim < 2:
        return torch.randn(like.shape, generator=generator) * 0.1 + (not name.endswith("bias"))
    # Each row is the row before, moved by one place.
    values = torch.randn(sum(like.shape), generator=generator) * like.shape[-1] ** -0.5
    return values.as_strided(like.shape, [1] * like.ndim)


def _select(chosen: Tensor, gains: Tensor, x: Tensor) -> Tensor:
    return x[..., chosen] * gains


def _weigh(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return hidden_states * top_k_weights.mean(-1, keepdim=True)


def linear_shape(module: nn.Module) -> tuple[int, int] | None:
    """The inputs and outputs of a module that is a plain linear layer."""
    if type(module) is Conv1D:
        return module.nx, module.nf
    if not isinstance(module, nn.Linear):
        return None
    if type(module).forward is not nn.Linear.forward:
        small, x = copy.copy(module), torch.linspace(-1e3, 1e3, 6).view(2, 3)
        small._parameters = {"weight": nn.Parameter(x), "bias": nn.Parameter(x[:, 0])}
        if not gives(lambda: type(module).forward(small, x), F.linear(x, x, x[:, 0])):
            return None
    return module.in_features, module.out_features


def are_plain_experts(module: Any) -> bool:
    """transformers' experts interface states what they compute, and here that is SwiGLU."""
    x = torch.linspace(-20, 20, 64)
    return (
        getattr(type(module), "_apply_gate", None) is moe._default_apply_gate
        and {name for name, _ in module.named_parameters()} == {"gate_up_proj", "down_proj"}
        and getattr(module, "is_concatenated", True)
        and not module.is_transposed
        and gives(lambda: module.act_fn(x), F.silu(x))
    )


def gives(compute: Any, expected: Tensor, tolerance: float = 1e-5) -> bool:
    """Whether it runs, and each row of its result is the expected one but for rounding."""
    try:
        actual = compute()
        errors = (actual - expected).norm(dim=-1)
    # Any of the model's code may run here, on inputs that it was not written for.
    except Exception:
        return False
    is_close = (errors <= tolerance * expected.norm(dim=-1)).all()
    return actual.shape == expected.shape and bool(is_close)
