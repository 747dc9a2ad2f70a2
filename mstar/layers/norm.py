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
