"""The ranks that run a node together. On one rank every operation here is the identity."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mstar.config.schema import ExpertSettings
from mstar.errors import StartupError

# PyTorch renamed it after 2.11.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)


@dataclass(frozen=True)
class Group:
    rank: int = 0
    size: int = 1
    process_group: Any = None
    # A faster way to sum small tensors. It returns None for a tensor that it does not take.
    custom_all_reduce: Callable[[Tensor], Tensor | None] | None = None

    def partition(self, units: int, what: str) -> range:
        """This rank's part of `units`. With fewer units than ranks, neighbours share one."""
        if units % self.size and self.size % units:
            raise StartupError(f"{units} {what} cannot be divided among {self.size} ranks")
        first = self.rank * units // self.size
        return range(first, first + max(1, units // self.size))

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over the ranks, perhaps in place. Every rank gets the same bits."""
        if self.size == 1:
            return x
        if self.custom_all_reduce and (total := self.custom_all_reduce(x)) is not None:
            return total
        dist.all_reduce(x, group=self.process_group)
        return x

    def gather(self, x: Tensor, dim: int = 0) -> Tensor:
        """The ranks' equally shaped tensors, joined along `dim`."""
        if self.size == 1:
            return x
        joined, own = x.new_empty(self.size * len(x), *x.shape[1:]), x.contiguous()
        _all_gather(joined, own, group=self.process_group)
        dim %= x.ndim
        return joined.view(self.size, *x.shape).movedim(0, dim).flatten(dim, dim + 1)

    def minimum(self, counts: Sequence[int], device: torch.device) -> list[int]:
        """The least of each count over the ranks."""
        return self.gather(torch.tensor([counts], device=device)).amin(0).tolist()

    def split_tokens(self, x: Tensor) -> Tensor:
        """This rank's run of [tokens, ...], padded so that all runs are equally long."""
        return x if self.size == 1 else self._padded(x).chunk(self.size)[self.rank]

    def join_tokens(self, x: Tensor, tokens: int) -> Tensor:
        return x if self.size == 1 else self.gather(x)[:tokens]

    def all_to_all_heads(self, x: Tensor, tokens: int) -> Tensor:
        """From all heads of this rank's tokens, to this rank's heads of all `tokens`."""
        if self.size == 1:
            return x
        if x.shape[1] < self.size:
            x = x.repeat_interleave(self.size // x.shape[1], dim=1)
        by_rank = x.unflatten(1, (self.size, -1)).transpose(0, 1)
        return self._exchange(by_rank).flatten(0, 1)[:tokens]

    def all_to_all_tokens(self, x: Tensor) -> Tensor:
        """The way back, for attention's output of [tokens, width]."""
        if self.size == 1:
            return x
        by_rank = self._padded(x).unflatten(0, (self.size, -1))
        return self._exchange(by_rank).transpose(0, 1).flatten(1)

    def _padded(self, x: Tensor) -> Tensor:
        return F.pad(x, (0, 0) * (x.ndim - 1) + (0, -len(x) % self.size))

    def _exchange(self, by_rank: Tensor) -> Tensor:
        received, sent = by_rank.new_empty(by_rank.shape), by_rank.contiguous()
        dist.all_to_all_single(received, sent, group=self.process_group)
        return received


@dataclass(frozen=True)
class Parallel:
    """`tensor` divides a node's weights, and `sequence` its tokens. `whole` spans both."""

    tensor: Group = Group()
    sequence: Group = Group()
    whole: Group = Group()
    experts: ExpertSettings = field(default_factory=ExpertSettings)


ALONE = Parallel()
_building: ContextVar[Parallel] = ContextVar("parallel", default=ALONE)


def current_parallel() -> Parallel:
    """For layers to call as they are constructed."""
    return _building.get()


@contextlib.contextmanager
def building_for(parallel: Parallel) -> Iterator[None]:
    restore = _building.set(parallel)
    try:
        yield
    finally:
        _building.reset(restore)
