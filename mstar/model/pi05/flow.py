"""The operations of a flow step over a cached prefix: Triton on a GPU, plain PyTorch elsewhere."""

from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from mstar.layers import ops
from mstar.layers.linear import FusedLinear, Linear
from mstar.layers.rotary import Rotation

_KERNEL_HEAD_DIMS = (32, 64, 128, 256)


def _has_kernels(x: Tensor) -> bool:
    return x.is_cuda


def _has_tensor_cores(x: Tensor) -> bool:
    """The GEMMs' tiles are sized for bfloat16, and for the GPUs that have it."""
    return x.is_cuda and x.dtype == torch.bfloat16


def _fused_gemms(x: Tensor, linear: Linear) -> ModuleType | None:
    """The fused GEMMs, if they suit. With more tokens cuBLAS does better."""
    is_plain = linear.bias is None and linear.method.plain_weight(linear) is not None
    if not (is_plain and _has_tensor_cores(x)):
        return None
    from mstar.model.pi05 import kernels

    is_even = not any(side % kernels.TILE for side in linear.weight.shape)
    fits = len(x) <= kernels.MAX_TOKENS and x.is_contiguous()
    return kernels if is_even and fits else None


def project_in_parts(x: Tensor, linear: Linear) -> Tensor:
    """[parts, tokens, outputs], which sum to `linear(x)`."""
    if kernels := _fused_gemms(x, linear):
        return kernels.project_in_parts(x, linear.weight)
    return linear(x)[None]


def project_geglu(x: Tensor, gate_and_up: FusedLinear) -> Tensor:
    if kernels := _fused_gemms(x, gate_and_up):
        return kernels.project_geglu(x, gate_and_up.weight)
    return ops.geglu(gate_and_up(x))


def project_and_store(
    x: Tensor, qkv: FusedLinear, rotation: Rotation, keys: Tensor, values: Tensor, slots: Tensor
) -> Tensor:
    """`ops.rotate_and_store` of the projections, which have one KV head and rotate all of it."""
    head_dim = keys.shape[-1]
    if head_dim in _KERNEL_HEAD_DIMS and (kernels := _fused_gemms(x, qkv)):
        return kernels.project_and_store(x, qkv.weight, rotation, keys, values, slots)
    q, k, v = qkv.heads(x, head_dim)
    return ops.rotate_and_store(q, k, v, rotation, None, keys, values, slots)


def gated_add_norm(
    residual: Tensor,
    branch: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The scaled and shifted RMS norm of `residual + gate * branch` as `dtype`, and that sum.

    `branch` comes in parts, as from `project_in_parts`.
    """
    if _has_kernels(residual):
        from mstar.model.pi05 import kernels

        return kernels.gated_add_norm(residual, branch, gate, scale, shift, eps, dtype)
    total = residual if branch is None or gate is None else residual + gate * branch.sum(0)
    return (F.rms_norm(total, scale.shape, scale, eps) + shift).to(dtype), total


def attend_to_shared_keys(q: Tensor, keys: Tensor, values: Tensor, counts: Tensor) -> Tensor:
    """Full attention with one KV head, of each row's queries to the first `counts` of its keys.

    `q` is [rows * tokens, heads, head_dim], and `keys` and `values` are [rows, width, head_dim].
    Returns [rows * tokens, heads * head_dim].
    """
    rows, width, head_dim = keys.shape
    if _has_tensor_cores(q) and head_dim in _KERNEL_HEAD_DIMS:
        from mstar.model.pi05 import kernels

        return kernels.attend_to_shared_keys(q, keys, values, counts)
    visible = torch.arange(width, device=q.device) < counts[:, None, None, None]
    queries = q.reshape(rows, 1, -1, head_dim)
    out = F.scaled_dot_product_attention(queries, keys[:, None], values[:, None], visible)
    return out.reshape(len(q), -1)
