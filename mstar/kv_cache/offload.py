"""The host pool, which holds preempted sequences and the cached pages that the device evicts."""

from collections.abc import Sequence

from mstar.kv_cache.ops import CacheOp, SwapPages
from mstar.kv_cache.pool import PagePool


class HostPool(PagePool):
    """A cache without offloading has one of no pages."""

    def __init__(self, name: str, total: int) -> None:
        super().__init__(name, total)
        # The device's pages that have lost their keys, but not yet their contents.
        self.evicted: list[tuple[int, bytes]] = []

    def swap_out(self, pages: Sequence[int], ops: list[CacheOp]) -> list[int]:
        """The host's copies of these pages, or none if it has no room for all."""
        if copies := self.allocate(len(pages)) or []:
            ops.append(SwapPages(self.name, list(pages), copies, to_host=True))
        return copies

    def swap_in(self, copies: list[int], pages: Sequence[int], ops: list[CacheOp]) -> None:
        if copies:
            ops.append(SwapPages(self.name, list(pages), copies, to_host=False))
            self.free(copies)

    def save_evicted(self, ops: list[CacheOp]) -> None:
        """A cached page goes to the host only as it leaves the device, so most are never copied."""
        saved: dict[int, int] = {}
        for page, key in self.evicted:
            if not self.get_cached_block(key) and (copy := self.allocate(1)):
                self.cache_block(copy[0], key)
                self.free(copy)
                saved[copy[0]] = page
        self.evicted.clear()
        if saved:
            ops.append(SwapPages(self.name, list(saved.values()), list(saved), to_host=True))
