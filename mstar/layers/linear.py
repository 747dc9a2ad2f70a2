"""Matrix products. Weights start uninitialised, for `Weights.load` to fill."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from mstar.distributed.parallel import Group, current_parallel
from mstar.errors import StartupError
from mstar.layers import gemm
from mstar.layers.loading.shard import Shard
from mstar.layers.quantization import fp8

# cuBLAS takes a much slower kernel when a product's width is not aligned.
_VOCAB_ALIGNMENT = 64


def _parameter(data: Tensor) -> nn.Parameter:
    return nn.Parameter(data, requires_grad=False)


def _packed(matrix: Tensor) -> Tensor:
    """oneDNN's blocked layout, where there is one. Small CPU batches run nearly twice as fast."""
    if matrix.is_cpu and matrix.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return torch.ops.mkldnn._reorder_linear_weight(matrix, 8)
    return matrix


def _in_eight_bits(matrix: Tensor, integers: bool = False) -> Tensor | fp8.QuantizedWeight:
    """A CPU has no use for eight bits, so it gets the same values at their former size."""
    if matrix.is_cpu:
        return _packed(fp8.rounded(matrix.to_dense(), integers))
    return fp8.QuantizedWeight(matrix, integers)


def _padded_size(size: int) -> int:
    alignment = _VOCAB_ALIGNMENT * current_parallel().tensor.size
    return -(-size // alignment) * alignment


class Linear(nn.Module):
    """Under tensor parallelism, `split` says which side the ranks divide.

    A layer that splits its outputs feeds one that splits its inputs, which sums over the ranks.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        bias: bool = False,
        split: Literal["inputs", "outputs"] | None = None,
    ) -> None:
        super().__init__()
        group = current_parallel().tensor if split else Group()
        self._shape, self._dim = (outputs, inputs), int(split == "inputs")
        self._summed_over = group if split == "inputs" and group.size > 1 else None
        if self._shape[self._dim] % group.size:
            raise StartupError(
                f"a width of {self._shape[self._dim]} cannot be divided among {group.size} ranks"
            )
        self._own = group.partition(self._shape[self._dim], "channels")
        own_shape = (outputs, len(self._own)) if self._dim else (len(self._own), inputs)
        self.weight = _parameter(torch.empty(own_shape))
        self.bias = _parameter(torch.zeros(own_shape[0])) if bias else None
        # Takes the place of `weight` under `quantization: fp8`.
        self.rounded: Tensor | fp8.QuantizedWeight | None = None
        # Whether long steps may then round their inputs too, for the sake of FP8 arithmetic.
        self.rounds_inputs = False
        self._decodes = False
        # The layer that runs next, if known. In a list, so that it is not a part of this module.
        self._next: list[Linear] = []

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        yield f"{path}.weight", Shard(self.weight, self._shape, self._dim, self._own.start)
        if self.bias is not None:
            yield (
                f"{path}.bias",
                Shard(self.bias, self._shape[:1], 0, 0 if self._dim else self._own.start),
            )

    def after_load(self) -> None:
        self.weight = _parameter(_packed(self.weight))

    def quantize_fp8(self) -> bool:
        if self.rounded is None and fp8.can_quantize(self.weight):
            self.rounded = _in_eight_bits(self.weight.data)
            del self.weight
        return self.rounded is not None

    def forward(self, x: Tensor) -> Tensor:
        if self._summed_over is None:
            return self._multiply(x, self.bias)
        total = self._summed_over.all_reduce(self._multiply(x, None))
        return total if self.bias is None else total + self.bias

    def _multiply(self, x: Tensor, bias: Tensor | None, gated: bool = False) -> Tensor:
        if self.rounds_inputs and self.rounded is not None and gemm.suits_fp8(x, self.rounded):
            return gemm.multiply_in_fp8(x, self.rounded, bias, gated)
        upcoming = self._next[0]._matrix if self._next else None
        return gemm.multiply(x, self._matrix, bias, self._decodes, gated, upcoming)

    @property
    def _matrix(self) -> gemm.Matrix:
        return self.weight if self.rounded is None else self.rounded


def mark_as_decoder(layers: nn.Module) -> None:
    """Says that their usual step is a few tokens, and lets such steps use our own kernel.

    Elsewhere such a step is rare, and would wait for the kernel to compile. Each product
    also starts fetching the weights of the one that was declared after it.
    """
    found = [layer for layer in layers.modules() if isinstance(layer, Linear)]
    for layer in found:
        layer._decodes = True
    for layer, following in itertools.pairwise(found):
        layer._next = [following]


class FusedLinear(Linear):
    """Several projections of one input as one product.

    `parts` gives each one's name in the checkpoint, beside this module's own, and its width.
    `bias` is True for all of them, or names those that have one. With `split_unit`, tensor
    parallelism divides each part's outputs in blocks of that size, such as heads.
    """

    def __init__(
        self,
        inputs: int,
        parts: Mapping[str, int],
        bias: bool | Collection[str] = False,
        split_unit: int | None = None,
    ) -> None:
        group, unit = current_parallel().tensor if split_unit else Group(), split_unit or 1
        shares = [
            group.partition(width // unit, f"outputs of {name}") for name, width in parts.items()
        ]
        super().__init__(inputs, unit * sum(map(len, shares)), bool(bias))
        self._parts = dict(parts)
        self._biased_parts = set(parts if bias is True else bias or ())
        self._starts = [share.start * unit for share in shares]
        self._widths = [len(share) * unit for share in shares]

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        parent, offset = path[: path.rfind(".") + 1], 0
        for (part, width), start, own in zip(
            self._parts.items(), self._starts, self._widths, strict=True
        ):
            rows = slice(offset, offset := offset + own)
            yield (
                f"{parent}{part}.weight",
                Shard(self.weight[rows], (width, self._shape[1]), 0, start),
            )
            if self.bias is not None and part in self._biased_parts:
                yield f"{parent}{part}.bias", Shard(self.bias[rows], (width,), 0, start)

    def swiglu(self, x: Tensor) -> Tensor:
        """SiLU of the first of two parts' outputs, times the second's."""
        return self._multiply(x, self.bias, gated=True)

    def heads(self, x: Tensor, head_dim: int) -> tuple[Tensor, ...]:
        """Each part's output, as a view shaped [tokens, heads, head_dim]."""
        # Attention follows, and keeps the memory busy by itself.
        fused = gemm.multiply(x, self._matrix, self.bias, self._decodes)
        fused = fused.view(x.shape[0], -1, head_dim)
        return tuple(fused.split_with_sizes([width // head_dim for width in self._widths], dim=1))


class Embedding(nn.Module):
    def __init__(self, size: int, width: int) -> None:
        super().__init__()
        self.table = torch.zeros(_padded_size(size), width)
        self.weight = _parameter(self.table[:size])

    def forward(self, ids: Tensor) -> Tensor:
        # On a GPU, index_select takes up to 16 rows one after another.
        return self.weight[ids] if ids.is_cuda else self.weight.index_select(0, ids)


class OutputHead(nn.Module):
    """Hidden states to logits, through its own matrix or that of the embedding it is tied to.

    Tensor parallelism divides the vocabulary, and every rank gets all the logits.
    """

    def __init__(self, size: int, width: int, tied_to: Embedding | None = None) -> None:
        super().__init__()
        self._size, self._width, self._tied = size, width, tied_to is not None
        self._group = current_parallel().tensor
        self._own = self._group.partition(_padded_size(size), "tokens")
        if tied_to is None:
            self._matrix = torch.zeros(len(self._own), width)
        else:
            self._matrix = tied_to.table[self._own.start : self._own.stop]
        self.rounded: Tensor | fp8.QuantizedWeight | None = None

    def shards(self, path: str) -> Iterator[tuple[str, Shard]]:
        if not self._tied:
            real = self._matrix[: max(0, self._size - self._own.start)]
            yield (
                f"{path}.weight",
                Shard(real, (self._size, self._width), 0, min(self._own.start, self._size)),
            )

    def after_load(self) -> None:
        self._matrix = _packed(self._matrix)

    def quantize_fp8(self) -> bool:
        """To integers, since E4M3 here would cost more accuracy than in all the layers together."""
        if self.rounded is None and fp8.can_quantize(self._matrix):
            self.rounded = _in_eight_bits(self._matrix, integers=True)
            del self._matrix
        return self.rounded is not None

    def forward(self, hidden: Tensor) -> Tensor:
        matrix = self._matrix if self.rounded is None else self.rounded
        logits = gemm.multiply(hidden, matrix, decodes=True)
        return self._group.gather(logits, dim=1)[:, : self._size]
