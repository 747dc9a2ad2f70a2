"""Where a parameter comes from in a checkpoint, and what a module may add to its loading."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from mstar.layers.quantization.packed import Codes


@dataclass(frozen=True)
class Shard:
    """`target` takes the part of a tensor of `shape` that begins at `start` along `dim`.

    It may hold that part in another shape, with the elements in the same order.
    """

    target: Tensor
    shape: tuple[int, ...]
    dim: int = 0
    start: int = 0

    @property
    def index(self) -> tuple[slice, ...]:
        if not self.shape:
            return ()
        length = self.target.numel() * self.shape[self.dim] // max(math.prod(self.shape), 1)
        return (slice(None),) * self.dim + (slice(self.start, self.start + length),)


@dataclass(frozen=True)
class MatrixShard:
    """As `Shard`, but `take` gets the part as it is stored: quantized, or else in `dtype`."""

    shape: tuple[int, int]
    dim: int
    start: int
    length: int
    dtype: torch.dtype
    in_decoder: bool
    take: Callable[[Tensor | Codes], None]

    @property
    def index(self) -> tuple[slice, slice]:
        own = slice(self.start, self.start + self.length)
        return (slice(None), own) if self.dim else (own, slice(None))

    def plain(self, device: torch.device) -> Shard:
        sizes = (self.shape[0], self.length) if self.dim else (self.length, self.shape[1])
        target = torch.empty(sizes, dtype=self.dtype, device=device)
        return Shard(target, self.shape, self.dim, self.start)


# None is for other ranks to load.
Target = Shard | MatrixShard | None
Shards = Iterator[tuple[str, Target]]


@runtime_checkable
class HasShards(Protocol):
    def shards(self, path: str) -> Shards:
        """In place of the module's own parameters, by key."""


@runtime_checkable
class HasAfterLoad(Protocol):
    def after_load(self) -> None:
        """Called once all weights are in, on a module before its children."""
