"""The tensors behind caches and slots."""

import torch
from torch import Tensor

from mstar.cache.pages import PADDING_PAGE
from mstar.graph.resources import PagedCache, StateSlots
from mstar.layers.staging import to_device


class Storage:
    """A tensor with one dimension of pages. Forks and moves need nothing more than this."""

    def __init__(self, tensor: Tensor, page_dim: int) -> None:
        self.tensor = tensor
        self._page_dim = page_dim
        tensor.select(page_dim, PADDING_PAGE).zero_()

    def copy_page(self, source: int, target: int) -> None:
        self.tensor.select(self._page_dim, target).copy_(self.tensor.select(self._page_dim, source))

    def gather(self, pages: list[int]) -> Tensor:
        return self.tensor.index_select(self._page_dim, self._index(pages))

    def scatter(self, pages: list[int], data: Tensor) -> None:
        self.tensor.index_copy_(self._page_dim, self._index(pages), data.to(self.tensor.dtype))

    def _index(self, pages: list[int]) -> Tensor:
        return to_device(torch.tensor(pages, dtype=torch.long), self.tensor.device)


class SlotStorage(Storage):
    def __init__(self, slots: StateSlots, count: int, device: torch.device) -> None:
        super().__init__(torch.empty(count + 1, *slots.shape, device=device), page_dim=0)


class KVStorage(Storage):
    """Left uninitialised, so that a CPU pool takes memory only as it is used."""

    def __init__(
        self,
        cache: PagedCache,
        pages: int,
        page_size: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        shape = (cache.layers, 2, pages + 1, page_size, cache.kv_heads, cache.head_dim)
        super().__init__(torch.empty(shape, device=device, dtype=dtype), page_dim=2)
        self.cache = cache
        self.pages = pages
        self.page_size = page_size
        # Per layer, (keys, values) by page and by token slot.
        self.paged = [(layer[0], layer[1]) for layer in self.tensor]
        self.flat = [(k.flatten(0, 1), v.flatten(0, 1)) for k, v in self.paged]
