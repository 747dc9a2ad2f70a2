"""Matrix products. Weights start uninitialised, for `Weights.load` to fill."""

from collections.abc import Collection, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# cuBLAS takes a much slower kernel when a product's width is not aligned.
_VOCAB_ALIGNMENT = 64


def _parameter(data: Tensor) -> nn.Parameter:
    return nn.Parameter(data, requires_grad=False)


def _packed(matrix: Tensor) -> Tensor:
    """oneDNN's blocked layout, where there is one. Small CPU batches run nearly twice as fast."""
    if matrix.is_cpu and matrix.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._reorder_linear_weight(matrix, 8)
    return matrix


def _product(x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    if matrix.is_mkldnn:
        return torch.ops.mkldnn._linear_pointwise(x, matrix, bias, "none", [], "")
    return F.linear(x, matrix, bias)


def _padded_table(size: int, width: int) -> Tensor:
    return torch.zeros(-(-size // _VOCAB_ALIGNMENT) * _VOCAB_ALIGNMENT, width)


class Linear(nn.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.weight = _parameter(torch.empty(outputs, inputs))
        self.bias = _parameter(torch.zeros(outputs)) if bias else None

    def after_load(self) -> None:
        self.weight = _parameter(_packed(self.weight))

    def forward(self, x: Tensor) -> Tensor:
        return _product(x, self.weight, self.bias)


class FusedLinear(Linear):
    """Several projections of one input as one product.

    `parts` gives each one's name in the checkpoint, beside this module's own, and its width.
    `bias` is True for all of them, or names those that have one.
    """

    def __init__(
        self, inputs: int, parts: Mapping[str, int], bias: bool | Collection[str] = False
    ) -> None:
        super().__init__(inputs, sum(parts.values()), bool(bias))
        self.parts = dict(parts)
        self.biased_parts = set(parts if bias is True else bias or ())
        self._widths = list(parts.values())

    def heads(self, x: Tensor, head_dim: int) -> tuple[Tensor, ...]:
        """Each part's output, as a view shaped [tokens, heads, head_dim]."""
        fused: Tensor = self.forward(x).view(x.shape[0], -1, head_dim)
        return tuple(fused.split_with_sizes([width // head_dim for width in self._widths], dim=1))


class Embedding(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.table = _padded_table(size, width)
        self.weight = _parameter(self.table[:size])

    def forward(self, ids: Tensor) -> Tensor:
        return self.weight.index_select(0, ids)


class OutputHead(nn.Module):
    """Hidden states to logits, through its own matrix or that of the embedding it is tied to."""

    def __init__(self, size: int, width: int, tied_to: Embedding | None = None) -> None:
        super().__init__()
        self._size = size
        self._matrix = _padded_table(size, width) if tied_to is None else tied_to.table
        self.weight = _parameter(self._matrix[:size]) if tied_to is None else None

    def after_load(self) -> None:
        self._matrix, self.weight = _packed(self._matrix), None

    def forward(self, hidden: Tensor) -> Tensor:
        return _product(hidden, self._matrix, None)[:, : self._size]
