"""Routing tokens to experts, and running those: Triton on a GPU, plain PyTorch elsewhere."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers import kernels
from mstar.layers.ops import swiglu
from mstar.layers.quantization.packed import Matrix

NO_EXPERT = -1


class Routes(NamedTuple):
    """Both are [tokens, top_k]."""

    # int32. A token's experts all differ, unless they are `NO_EXPERT`.
    experts: Tensor
    # float32
    weights: Tensor


class HeldExperts(NamedTuple):
    """The run of a layer's `total` experts that begins at `first`."""

    # [experts, 2 * inner, width]
    gate_up: Matrix
    # [experts, width, inner]
    down: Matrix
    first: int
    total: int


def route(
    logits: Tensor, top_k: int, renormalise: bool, wanted: Tensor | None = None, shared: int = 0
) -> Routes:
    """Each token's likeliest experts. A token that is False in `wanted` gets none.

    The last `shared` experts are outside that choice. Every token gets them too, each weighted by
    the sigmoid of its logit.
    """
    if logits.is_cuda:
        return kernels.experts.route(logits, top_k, renormalise, wanted, shared)
    routed = logits.shape[1] - shared
    weights, experts = logits[:, :routed].float().softmax(1).topk(top_k)
    if renormalise:
        weights /= weights.sum(1, keepdim=True)
    if shared:
        weights = torch.cat([weights, logits[:, routed:].float().sigmoid()], dim=1)
        experts = torch.cat([experts, torch.arange(shared).expand(len(logits), -1) + routed], dim=1)
    if wanted is not None:
        experts[~wanted] = NO_EXPERT
    return Routes(experts.int(), weights)


def run_experts(x: Tensor, routes: Routes, held: HeldExperts) -> Tensor:
    """Per token, the weighted sum of those of its experts that are `held`."""
    if x.is_cuda:
        return kernels.experts.run_experts(x, routes, held)
    assert isinstance(held.gate_up, Tensor)
    assert isinstance(held.down, Tensor)
    total, local = torch.zeros_like(x, dtype=torch.float32), routes.experts - held.first
    for expert in local.unique().tolist():
        if 0 <= expert < len(held.down):
            tokens, places = (local == expert).nonzero(as_tuple=True)
            out = F.linear(swiglu(F.linear(x[tokens], held.gate_up[expert])), held.down[expert])
            total.index_add_(0, tokens, out * routes.weights[tokens, places, None])
    return total.to(x.dtype)
