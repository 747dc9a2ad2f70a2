"""The tensors behind caches and slots."""

import torch
from torch import Tensor

from mstar.distributed.parallel import ALONE, Group
from mstar.graph.resources import PagedCache, StateSlots
from mstar.kv_cache.pool import PADDING_PAGE
from mstar.layers.staging import to_device


class Storage:
    """A tensor with one dimension of pages. Forks and moves need nothing more than this."""

    def __init__(self, tensor: Tensor, page_dim: int) -> None:
        self.tensor = tensor
        self._host: Tensor | None = None
        self._page_dim = page_dim
        tensor.select(page_dim, PADDING_PAGE).zero_()

    def copy_page(self, source: int, target: int) -> None:
        self.tensor.select(self._page_dim, target).copy_(self.tensor.select(self._page_dim, source))

    def gather(self, pages: list[int]) -> Tensor:
        return self.tensor.index_select(self._page_dim, self._index(pages))

    def scatter(self, pages: list[int], data: Tensor) -> None:
        self.tensor.index_copy_(self._page_dim, self._index(pages), data.to(self.tensor))

    def reserve_host_pages(self, count: int) -> None:
        """Page first, so that each page crosses to the device in one copy."""
        page = self.tensor.select(self._page_dim, 0)
        self._host = torch.empty(count + 1, *page.shape, dtype=page.dtype, pin_memory=page.is_cuda)

    def swap(self, pages: list[int], host_pages: list[int], to_host: bool) -> None:
        """Copies this rank's part of each page, in stream order and without waiting."""
        assert self._host is not None
        for page, host_page in zip(pages, host_pages, strict=True):
            here, there = self.tensor.select(self._page_dim, page), self._host[host_page]
            (there if to_host else here).copy_(here if to_host else there, non_blocking=True)

    def _index(self, pages: list[int]) -> Tensor:
        return to_device(torch.tensor(pages, dtype=torch.long), self.tensor.device)


class SlotStorage(Storage):
    """As in `KVStorage`, `gather` and `scatter` deal in the heads of all ranks of `group`."""

    def __init__(
        self, slots: StateSlots, count: int, device: torch.device, group: Group = ALONE.whole
    ) -> None:
        self._group = ALONE.whole if slots.heads_axis is None else group
        self._heads_dim = 1 + (slots.heads_axis or 0)
        shape = slots.shape_per_rank(group.size)
        super().__init__(torch.empty(count + 1, *shape, device=device), page_dim=0)

    def gather(self, pages: list[int]) -> Tensor:
        return self._group.gather(super().gather(pages), self._heads_dim)

    def scatter(self, pages: list[int], data: Tensor) -> None:
        if self._group.size > 1:
            data = data.chunk(self._group.size, self._heads_dim)[self._group.rank]
        super().scatter(pages, data)


class KVStorage(Storage):
    """Left uninitialised, so that a CPU pool takes memory only as it is used.

    The ranks of `group` divide the heads. `gather` and `scatter` deal in all of them, so that a
    sequence can move between groups of different sizes.
    """

    def __init__(
        self,
        cache: PagedCache,
        pages: int,
        page_size: int,
        device: torch.device,
        dtype: torch.dtype,
        group: Group = ALONE.whole,
    ) -> None:
        self._group, self._heads = group, group.partition(cache.kv_heads, "KV heads")
        self.cache, self.pages, self.page_size = cache, pages, page_size
        self.kv_heads = len(self._heads)
        shape = (cache.layers_per_page, 2, pages + 1, page_size, self.kv_heads, cache.head_dim)
        super().__init__(torch.empty(shape, device=device, dtype=dtype), page_dim=2)
        # Per layer, (keys, values) by page and by token slot.
        places = {layer: n for own in cache.groups for n, layer in enumerate(own.layers)}
        self.paged = [(self.tensor[n, 0], self.tensor[n, 1]) for _, n in sorted(places.items())]
        self.flat = [(k.flatten(0, 1), v.flatten(0, 1)) for k, v in self.paged]

    def gather(self, pages: list[int]) -> Tensor:
        if self._group.size == 1:
            try:
                return super().gather(pages)
            except torch.OutOfMemoryError:
                index = self._index(pages)
                return torch.stack([layer.index_select(1, index).cpu() for layer in self.tensor])
        own = super().gather(pages)
        copies = max(1, self._group.size // self.cache.kv_heads)
        return self._group.gather(own, dim=-2)[..., ::copies, :].contiguous()

    def scatter(self, pages: list[int], data: Tensor) -> None:
        # A layer at a time, so that data which waited on the host needs little room to come back.
        index, own = self._index(pages), data[..., self._heads.start : self._heads.stop, :]
        for layer, arrived in zip(self.tensor, own, strict=True):
            layer.index_copy_(1, index, arrived.to(layer))
