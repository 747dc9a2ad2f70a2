"""The small operations between GEMMs: Triton on a GPU, plain PyTorch elsewhere."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mstar.layers import kernels
from mstar.layers.rotary import HeadNorms, Rotation


def add_rms_norm(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    if x.is_cuda:
        return kernels.fused.add_rms_norm(x, residual, weight, eps)
    total = x if residual is None else x + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


def add_layer_norm(
    x: Tensor, residual: Tensor | None, norm: nn.LayerNorm, dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum, in `dtype` if one is given."""
    dtype = dtype or x.dtype
    if x.is_cuda:
        return kernels.fused.add_layer_norm(x, residual, norm, dtype)
    total = x.to(dtype) if residual is None else x + residual
    weight, bias = norm.weight.to(dtype), norm.bias.to(dtype)
    return F.layer_norm(total, weight.shape, weight, bias, norm.eps).to(x.dtype), total


def swiglu(gate_and_up: Tensor, gelu: bool = False) -> Tensor:
    """SiLU of the first half of each row times the second half. Gemma has GELU's tanh form."""
    if gate_and_up.is_cuda:
        return kernels.fused.swiglu(gate_and_up, gelu)
    gate, up = gate_and_up.chunk(2, dim=-1)
    return (F.gelu(gate, approximate="tanh") if gelu else F.silu(gate)).mul_(up)


geglu = functools.partial(swiglu, gelu=True)


def store_kv(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """Write [tokens, heads, head_dim] keys and values to their slots in a flat cache."""
    if k.is_cuda:
        kernels.fused.store_kv(k, v, keys, values, slots)
    else:
        keys[slots], values[slots] = k, v


def rotate_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rotation: Rotation,
    norms: HeadNorms | None,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
) -> Tensor:
    """Rotate `q` and `k`, cache `k` and `v`, and return the rotated `q`."""
    if q.is_cuda:
        return kernels.fused.rotate_and_store(q, k, v, rotation, norms, keys, values, slots)
    if norms:
        q = F.rms_norm(q, norms.query.shape, norms.query, norms.eps)
        k = F.rms_norm(k, norms.key.shape, norms.key, norms.eps)
    store_kv(rotate(k, rotation), v, keys, values, slots)
    return rotate(q, rotation)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """`x` is [tokens, heads, head_dim]."""
    cos, sin, half = rotation.cos[:, None], rotation.sin[:, None], rotation.cos.shape[1]
    first, second, rest = x.split_with_sizes([half, half, x.shape[-1] - 2 * half], dim=-1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1).to(x.dtype)
