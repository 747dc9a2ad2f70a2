"""A pool of reference-counted pages, and the sequences laid over them."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from mstar.kv_cache.hashing import TokenHistory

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


class PagePool:
    """Pages 1 to `total`.

    A page that has a key keeps its contents after its last holder lets go, until room is needed.
    """

    fixed_size = False
    # Its slots sum up the tokens of a cache, and can be kept under the keys of that one's pages.
    recurrent = False

    def __init__(self, name: str, total: int, page_size: int, max_length: int) -> None:
        self.name = name
        self.total = total
        self.page_size = page_size
        self.max_length = min(max_length, total * page_size)
        # None turns the prefix cache off.
        self.prefix_salt: str | None = None
        self.host: PagePool | None = None
        # Pages that lost their key to `allocate` but not yet their contents, for the host to save.
        self.evicted: list[tuple[int, bytes]] = []
        # Kept only for a router outside the engine.
        self.events: list[KVEvent] | None = None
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

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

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

    def can_supply(self, key: bytes) -> bool:
        return key in self._page_of or bool(self.host and self.host.get_cached_block(key))

    def cache_block(self, page: int, key: bytes) -> bool:
        """Offer a held, full page to later requests. False if its contents were already here."""
        if is_new := key not in self._page_of and page not in self._key_of:
            self._page_of[key], self._key_of[page] = page, key
        return is_new

    def cache_blocks(self, pages: Sequence[int], history: TokenHistory) -> None:
        """Label the full pages of a sequence, all of which must have been computed."""
        keys, size = history.block_hashes(self.prefix_salt, self.page_size), self.page_size
        # A router compares tokens alone, so it is told of no page from the first picture on.
        starts = [*history.places[:1], *(block.start for block in history.blocks[:1])]
        plain_pages = min(starts) // size if starts else len(keys)
        for index, (page, key) in enumerate(zip(pages, keys, strict=False)):
            if self.cache_block(page, key) and self.events is not None and index < plain_pages:
                tokens: list[Any] = history.tokens[index * size : (index + 1) * size]
                self.events.append(KVEvent(key, keys[index - 1] if index else None, tokens))

    def _evict(self) -> int:
        page, _ = self._idle.popitem(last=False)
        key = self._key_of.pop(page)
        del self._page_of[key]
        if self.events is not None:
            self.events.append(KVEvent(key))
        if self.host:
            self.evicted.append((page, key))
        return page


class SlotPool(PagePool):
    """Fixed-size state. A sequence has length 1 once it holds its slot.

    Slots count as pages of two tokens. They are thus never full, so a fork copies and never shares.
    """

    fixed_size = True

    def __init__(self, name: str, total: int, recurrent: bool = False) -> None:
        super().__init__(name, total, page_size=2, max_length=1)
        self.recurrent = recurrent


class PageTable:
    """One sequence: its pages, its committed length and its next position."""

    __slots__ = ("length", "pages", "pool", "position", "reserved")

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.pages = array("i")
        self.length = 0
        self.position = 0
        # Room for this many tokens is kept between calls.
        self.reserved = 0

    @property
    def room(self) -> int:
        return len(self.pages) * self.pool.page_size

    @property
    def filled_pages(self) -> list[int]:
        return self.pages[: self.pool.pages_for(self.length)].tolist()

    def covering(self, length: int) -> bytes:
        """The pages that hold the first `length` tokens, as packed int32."""
        return self.pages[: self.pool.pages_for(length)].tobytes()

    def inherit(self, source: "PageTable") -> None:
        """Share the source's full pages. A partial last page is for the caller to add and copy."""
        self.pages = source.pages[: source.length // self.pool.page_size]
        self.pool.incref(self.pages)
        self.length, self.position = source.length, source.position

    def trim(self) -> None:
        """Return the pages past the committed length."""
        kept = self.pool.pages_for(max(self.length, self.reserved))
        self.pool.free(self.pages[kept:])
        del self.pages[kept:]

    def clear(self) -> None:
        self.length = self.position = self.reserved = 0
        self.trim()
