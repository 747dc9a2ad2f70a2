"""The managers of keys and values."""

from typing import Any

from mstar.kv_cache.hashing import TokenHistory
from mstar.kv_cache.manager import CacheManager, PageTable, Prefill
from mstar.kv_cache.ops import CacheOp
from mstar.kv_cache.pool import KVEvent


class CrossAttentionManager(CacheManager):
    """An encoder's output makes it, so no tokens can name its pages or recompute them."""


class FullAttentionManager(CacheManager):
    """A sequence of plain tokens keeps its history, and shares its full pages by their hashes."""

    def new_history(self) -> TokenHistory:
        return TokenHistory()

    def cache_blocks(self, table: PageTable) -> None:
        if not (history := table.history):
            return
        keys, size = history.block_hashes(self.prefix_salt, self.page_size), self.page_size
        # A router compares tokens alone, so it is told of no page from the first picture on.
        starts = [*history.places[:1], *(block.start for block in history.blocks[:1])]
        plain_pages = min(starts) // size if starts else len(keys)
        for index, (page, key) in enumerate(zip(table.pages, keys, strict=False)):
            if self.cache_block(page, key) and self.events is not None and index < plain_pages:
                tokens: list[Any] = history.tokens[index * size : (index + 1) * size]
                parent = keys[index - 1] if index else None
                self.events.append(KVEvent(key, parent, tokens, history.adapter or None))

    def find_cache_hit(self, prefill: Prefill) -> None:
        # The last token always runs, since its output is wanted.
        first, last = prefill.start // self.page_size, (prefill.end - 1) // self.page_size
        for count, key in enumerate(prefill.block_hashes[first:last], first + 1):
            if not (self.get_cached_block(key) or self.host.get_cached_block(key)):
                break
            prefill.hit_end = prefill.cached_end = count * self.page_size

    def start_prefill(self, table: PageTable, prefill: Prefill, ops: list[CacheOp]) -> bool:
        first = prefill.start // self.page_size
        keys = prefill.block_hashes[first : prefill.hit_end // self.page_size]
        hits = [self.get_cached_block(key) for key in keys]
        on_device = [page for page in hits if page]
        kept = first if hits else len(table.pages)
        missing = self.pages_for(prefill.end) - kept - len(on_device)
        on_host = [self.host.get_cached_block(k) or 0 for k in keys if not self.get_cached_block(k)]
        # The hits are held first, so that taking the rest cannot evict them.
        self.incref(on_device)
        self.host.incref(on_host)
        if (fresh := self.take_pages(missing, ops)) is None:
            self.free(on_device)
            self.host.free(on_host)
            return False
        self.host.swap_in(on_host, fresh[: len(on_host)], ops)
        unused = iter(fresh)
        table.keep_pages(kept)
        table.pages.extend([page or next(unused) for page in hits] + list(unused))
        return True

    def _on_eviction(self, page: int, key: bytes) -> None:
        self.host.evicted.append((page, key))
        if self.events is not None:
            self.events.append(KVEvent(key))
