"""Where a parameter comes from in a checkpoint."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Shard:
    """`target` takes the part of a tensor of `shape` that begins at `start` along `dim`.

    A module lists its own by defining `shards(path)`, which yields each one's name in the
    checkpoint with it. A name with None instead is a tensor that only other ranks load.
    """

    target: Tensor
    shape: tuple[int, ...]
    dim: int = 0
    start: int = 0

    @property
    def index(self) -> tuple[slice, ...]:
        if not self.shape:
            return ()
        return (slice(None),) * self.dim + (
            slice(self.start, self.start + self.target.shape[self.dim]),
        )
