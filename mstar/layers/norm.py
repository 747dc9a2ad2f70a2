"""RMS normalisation, fused with the residual addition before it."""

import torch
from torch import Tensor, nn

from mstar.layers import ops


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width), requires_grad=False)
        self.eps = eps

    def forward(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum. `x` is [tokens, width]."""
        return ops.add_rms_norm(x, residual, self.weight, self.eps)


class GemmaRMSNorm(RMSNorm):
    """Its checkpoint holds each weight less one, as Gemma's do."""

    def after_load(self) -> None:
        # In bfloat16 the sum would lose most of a small weight. The GPU's kernels take either.
        exact = self.weight.float() if self.weight.is_cuda else self.weight
        self.weight = nn.Parameter(exact + 1, requires_grad=False)
