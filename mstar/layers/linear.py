"""Linear layers. `Weights.load` fills them, and a `LinearMethod` decides their format."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from mstar.distributed.parallel import Group, current_parallel
from mstar.errors import StartupError
from mstar.layers.loading.shard import Shard, Shards
from mstar.layers.quantization.base import LinearBase, Projection

# cuBLAS takes a much slower kernel when a GEMM's width is not aligned.
_VOCAB_ALIGNMENT = 64


def _parameter(data: Tensor) -> nn.Parameter:
    return nn.Parameter(data, requires_grad=False)


def _padded_size(size: int) -> int:
    alignment = _VOCAB_ALIGNMENT * current_parallel().tensor.size
    return -(-size // alignment) * alignment


class Linear(LinearBase):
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
        self.own_shape = own_shape
        self.method.create_weights(self, weight=own_shape)
        self.bias = _parameter(torch.zeros(own_shape[0])) if bias else None
        # The names of the projections that have no bias in the checkpoint.
        self._unbiased: tuple[str, ...] = ()

    def projections(self, path: str) -> Iterator[Projection]:
        yield Projection(path, self._shape, self._dim, self._own.start)

    def shards(self, path: str) -> Shards:
        yield from super().shards(path)
        for name, shape, dim, start, place, _ in self.projections(path):
            if self.bias is not None and not f".{name}".endswith(self._unbiased):
                yield f"{name}.bias", Shard(self.bias[place], shape[:1], 0, 0 if dim else start)

    def forward(self, x: Tensor) -> Tensor:
        if self._summed_over is None:
            return self.method.apply(self, x, self.bias)
        total = self._summed_over.all_reduce(self.method.apply(self, x, None))
        return total if self.bias is None else total + self.bias


def mark_as_decoder(layers: nn.Module) -> None:
    """Says that their usual step is a few tokens, and lets such steps use our own GEMM kernel.

    Elsewhere such a step is rare, and would wait for the kernel to compile. Each GEMM also
    prefetches the weights of the layer that was declared after it.
    """
    found = [layer for layer in layers.modules() if isinstance(layer, Linear)]
    for layer in found:
        layer.decodes = True
    for layer, following in itertools.pairwise(found):
        layer.followed_by = [following]


class FusedLinear(Linear):
    """Several projections of one input as one GEMM.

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
        if not isinstance(bias, bool):
            self._unbiased = tuple(f".{name}" for name in parts if name not in bias)
        self._starts = [share.start * unit for share in shares]
        self._widths = [len(share) * unit for share in shares]

    def projections(self, path: str) -> Iterator[Projection]:
        parent, offset = path[: path.rfind(".") + 1], 0
        for (part, width), start, own in zip(
            self._parts.items(), self._starts, self._widths, strict=True
        ):
            rows = slice(offset, offset := offset + own)
            yield Projection(parent + part, (width, self._shape[1]), 0, start, (rows,))

    def swiglu(self, x: Tensor) -> Tensor:
        """SiLU of the first of two parts' outputs, times the second's."""
        return self.method.apply(self, x, self.bias, gated=True)

    def heads(self, x: Tensor, head_dim: int) -> tuple[Tensor, ...]:
        """Each part's output, as a view shaped [tokens, heads, head_dim]."""
        # Attention follows, and keeps the memory busy by itself.
        fused = self.method.apply(self, x, self.bias, prefetches=False)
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


class OutputHead(LinearBase):
    """Hidden states to logits, through its own matrix or that of the embedding it is tied to.

    Tensor parallelism divides the vocabulary, and every rank gets all the logits.
    """

    def __init__(self, size: int, width: int, tied_to: Embedding | None = None) -> None:
        self.role = "head" if tied_to is None else "tied head"
        super().__init__()
        self._size, self._width, self._group = size, width, current_parallel().tensor
        self._own = self._group.partition(_padded_size(size), "tokens")
        self.own_shape, self.decodes = (len(self._own), width), True
        if tied_to is None:
            self.method.create_weights(self, weight=self.own_shape)
        else:
            self.weight = _parameter(tied_to.table[self._own.start : self._own.stop])

    def projections(self, path: str) -> Iterator[Projection]:
        if self.role == "head":
            yield self.projection(path)

    def projection(self, path: str) -> Projection:
        """A tied head loads none, but an adapter may still change it."""
        start = min(self._own.start, self._size)
        return Projection(path, (self._size, self._width), 0, start, (slice(self._size - start),))

    def forward(self, hidden: Tensor) -> Tensor:
        logits = self.method.apply(self, hidden, None)
        return self._group.gather(logits, dim=1)[:, : self._size]
