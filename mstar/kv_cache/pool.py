"""A pool of reference-counted pages, some of which the prefix cache can find."""

from collections import OrderedDict
from collections.abc import Sequence

from msgspec import Struct

from mstar.kv_cache.ops import CacheOp, SwapPages

# Rows that pad a captured batch write here, so it is never handed out.
PADDING_PAGE = 0


class Span(Struct, array_like=True, gc=False):
    """One sequence's share of a step: `length` new tokens after `past` cached ones."""

    resource: str
    # Packed int32: the pages that hold the past and the new tokens.
    pages: bytes
    past: int
    length: int
    position: int
    # Per axis, each new token's position relative to `position`. None counts up from it.
    offsets: list[list[int]] | None = None


class KVEvent(Struct, array_like=True, gc=False):
    """The prefix cache gained a page of these tokens or, with none, lost one."""

    key: bytes
    parent: bytes | None = None
    tokens: list[int] | None = None
    adapter: str | None = None
    cache_salt: str | None = None


class PagePool:
    """Pages 1 to `total`.

    A page that has a key keeps its contents after its last holder lets go, until room is needed.
    """

    def __init__(self, name: str, total: int) -> None:
        self.name = name
        self.total = total
        # Last in, first out, so that lazily mapped memory stays small.
        self._free_pages = list(range(total, PADDING_PAGE, -1))
        self._references = [0] * (total + 1)
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()

    @property
    def cached(self) -> int:
        return len(self._idle)

    @property
    def cached_blocks(self) -> int:
        """Pages that `get_cached_block` can give, whether or not a request holds them."""
        return len(self._key_of)

    @property
    def available(self) -> int:
        return len(self._free_pages) + len(self._idle)

    @property
    def used(self) -> int:
        return self.total - self.available

    def allocate(self, count: int) -> list[int] | None:
        """`count` pages, or None when there are not that many."""
        if count > self.available:
            return None
        pages = [
            self._free_pages.pop() if self._free_pages else self._evict() for _ in range(count)
        ]
        for page in pages:
            self._references[page] = 1
        return pages

    def incref(self, pages: Sequence[int]) -> None:
        for page in pages:
            self._idle.pop(page, None)
            self._references[page] += 1

    def free(self, pages: Sequence[int]) -> None:
        # Last page first, so that a prefix outlives its continuations.
        for page in reversed(pages):
            self._references[page] -= 1
            if self._references[page]:
                continue
            if page in self._key_of:
                self._idle[page] = None
            else:
                self._free_pages.append(page)

    def get_cached_block(self, key: bytes) -> int | None:
        return self._page_of.get(key)

    def cache_block(self, page: int, key: bytes) -> bool:
        """Offer a held, full page to later requests. False if its contents were already here."""
        if is_new := key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key
        return is_new

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        key = self._key_of.pop(page)
        del self._page_of[key]
        self._on_eviction(page, key)
        return page

    def _on_eviction(self, page: int, key: bytes) -> None:
        """The page has lost its key to `allocate`, but not yet its contents."""


class HostPool(PagePool):
    """Holds preempted sequences and the cached pages that the device evicts.

    A cache without offloading has one of no pages.
    """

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
