"""What the scheduler may ask of any kind of state, and the sequences laid over its pages."""

from array import array
from dataclasses import dataclass

from mstar.kv_cache.hashing import TokenHistory
from mstar.kv_cache.ops import CacheOp
from mstar.kv_cache.pool import HostPool, KVEvent, PagePool, Span


@dataclass
class Prefill:
    """A prompt for the tokens from `start` to `end` of a sequence."""

    start: int
    end: int
    page_size: int
    # Of every full page up to `end`.
    block_hashes: list[bytes]
    # The sequence's, as it will be at `end`.
    history: TokenHistory | None
    # Where computing begins, and where it would if only the pages had to be cached.
    hit_end: int
    cached_end: int


class CacheManager(PagePool):
    """A pool with the rules of one kind of state. By default, each token adds to the pages."""

    # Whether a step too many can be taken back.
    can_roll_back = True
    # A block is `page_size` tokens of a sequence. It has a page for each group of layers.
    groups = 1

    def __init__(self, name: str, total: int, page_size: int, max_length: int) -> None:
        super().__init__(name, total)
        self.page_size = page_size
        self.max_length = min(max_length, total * page_size)
        self.host = HostPool(name, 0)
        # None turns the prefix cache off.
        self.prefix_salt: str | None = None
        # See `PagedCache`.
        self.short_context: int | None = None
        # Kept only for a router outside the engine.
        self.events: list[KVEvent] | None = None

    def pages_for(self, length: int) -> int:
        """How long the page table of that many tokens is."""
        return -(-length // self.page_size) * self.groups

    def missing_pages(self, table: "PageTable", past: int, length: int) -> int:
        """What a sequence that goes on after `past` tokens lacks to have room for `length`."""
        return self.pages_for(length) - len(table.pages)

    def add_pages(self, table: "PageTable", past: int, pages: list[int]) -> None:
        """Give it those `missing_pages`."""
        table.pages.extend(pages)

    def free_unreachable(self, table: "PageTable", past: int) -> None:
        """Free the pages that no token after the first `past`, which are computed, will read."""

    def take_pages(self, count: int, ops: list[CacheOp]) -> list[int] | None:
        """`allocate`, with the copies that must run before the pages are written."""
        pages = self.allocate(count)
        self.host.save_evicted(ops)
        return pages

    def length_after(self, table: "PageTable", tokens: int) -> int:
        """The length that a step of this many tokens needs room for."""
        return table.length + tokens

    def reservation(self, full_length: int) -> int:
        """What a sequence that cannot be recomputed takes at once, lest it get stuck halfway."""
        return 0 if self.host.total else min(full_length, self.max_length)

    def span(self, table: "PageTable", skipped: int, length: int) -> Span:
        """The share of a step that adds `length` tokens, after `skipped` uncommitted ones."""
        past = table.length + skipped
        pages = table.pages[: -(-(past + length) // self.page_size) * self.groups]
        return Span(self.name, pages.tobytes(), past, length, table.position + skipped)

    def advance(self, table: "PageTable", tokens: int, positions: int) -> None:
        """Commit a step or, with negative counts, take it back."""
        table.length += tokens
        table.position += positions

    def finish_call(self, table: "PageTable", tokens_read: int | None) -> None:
        """`tokens_read` is the length of the call's history, if its steps read just that."""
        table.trim()

    def release(self, table: "PageTable") -> None:
        """Free what an emptied sequence still holds."""
        table.trim()
        self.host.free(table.host_pages)
        table.host_pages = []

    # The rest serves the prefix cache and recomputation, which by default a state has no part in.

    def new_history(self) -> TokenHistory | None:
        return None

    def follows_from(self, table: "PageTable", tokens: int) -> bool:
        """Whether the first `tokens` tokens of the cache beside it would make this state again."""
        return False

    def cache_blocks(self, table: "PageTable") -> None:
        """Put the full pages in the prefix cache. All of the sequence must have been computed."""

    def find_cache_hit(self, prefill: Prefill) -> None:
        """Set `hit_end` to where this state can resume. The cache is asked first."""

    def start_prefill(self, table: "PageTable", prefill: Prefill, ops: list[CacheOp]) -> bool:
        """Give the sequence its state as of `hit_end`, and room up to `end`, or else nothing."""
        raise NotImplementedError

    def next_chunk(self, table: "PageTable", start: int, most: int, ops: list[CacheOp]) -> int:
        """How many tokens a prefill that has come to `start` may run in this step."""
        return most


class PageTable:
    """One sequence: its pages, its committed length and its next position.

    `PADDING_PAGE` stands in for a page that lies outside a sliding window.
    """

    __slots__ = ("history", "host_pages", "length", "manager", "pages", "position", "reserved")

    def __init__(self, manager: CacheManager) -> None:
        self.manager = manager
        self.pages = array("i")
        self.host_pages: list[int] = []
        self.length = self.position = 0
        # Room for this many tokens is kept between calls.
        self.reserved = 0
        self.history = manager.new_history()

    @property
    def filled_pages(self) -> list[int]:
        return list(filter(None, self.pages[: self.manager.pages_for(self.length)]))

    def inherit(self, source: "PageTable") -> None:
        """Share the source's full pages. A partial last page is for the caller to add and copy."""
        self.pages = source.pages[: source.length // self.manager.page_size * self.manager.groups]
        self.manager.incref(self.pages)
        self.length, self.position = source.length, source.position
        self.history = source.history and source.history.copy()

    def offload(self, ops: list[CacheOp]) -> bool:
        """Move the pages to the host, if that has room."""
        self.host_pages = self.manager.host.swap_out(self.filled_pages, ops)
        if self.host_pages:
            self.keep_pages(0)
        return bool(self.host_pages)

    def reload(self, ops: list[CacheOp]) -> None:
        """Copy an offloaded sequence into the pages that it now has again."""
        self.manager.host.swap_in(self.host_pages, self.filled_pages, ops)
        self.host_pages = []

    def keep_pages(self, count: int) -> None:
        self.manager.free(self.pages[count:])
        del self.pages[count:]

    def trim(self) -> None:
        """Return the pages that it no longer needs, once its length is settled."""
        self.keep_pages(self.manager.pages_for(max(self.length, self.reserved)))
        self.manager.free_unreachable(self, self.length)

    def clear(self) -> None:
        self.length = self.position = self.reserved = 0
        self.history = self.manager.new_history()
        self.manager.release(self)
