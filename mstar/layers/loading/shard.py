"""Where a parameter comes from in a checkpoint, and what a module may add to its loading."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor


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


@runtime_checkable
class HasShards(Protocol):
    def shards(self, path: str) -> Iterator[tuple[str, Shard | None]]:
        """In place of the module's own parameters, by key. None is for other ranks to load."""


@runtime_checkable
class HasAfterLoad(Protocol):
    def after_load(self) -> None:
        """Called once all weights are in, on a module before its children."""
