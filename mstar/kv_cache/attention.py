"""The managers of keys and values."""

from collections.abc import Iterable, Sequence
from typing import Any

from mstar.kv_cache.hashing import TokenHistory
from mstar.kv_cache.manager import CacheManager, PageTable, Prefill
from mstar.kv_cache.ops import CacheOp
from mstar.kv_cache.pool import KVEvent

_HASH_BYTES = 32


def page_key(block_hash: bytes, group: int) -> bytes:
    """The first group's pages stand for their blocks, and a router is told only of those."""
    return block_hash + group.to_bytes(2) if group else block_hash


class CrossAttentionManager(CacheManager):
    """An encoder's output makes it, so no tokens can name its pages or recompute them."""


class FullAttentionManager(CacheManager):
    """A sequence of plain tokens keeps its history, and shares its full pages by their hashes."""

    def new_history(self) -> TokenHistory:
        return TokenHistory()

    def cache_blocks(self, table: PageTable) -> None:
        self._cache_pages(table, table.history, range(len(table.pages)))

    def _cache_pages(
        self, table: PageTable, history: TokenHistory | None, indices: Iterable[int]
    ) -> None:
        if not history:
            return
        keys, size = history.block_hashes(self.prefix_salt, self.page_size), self.page_size
        # A router compares tokens alone, so it is told of no page from the first picture on.
        starts = [*history.places[:1], *(block.start for block in history.blocks[:1])]
        plain_pages = min(starts) // size if starts else len(keys)
        for index in indices:
            block, group = divmod(index, self.groups)
            if block >= len(keys) or not table.pages[index]:
                continue
            is_new = self.cache_block(table.pages[index], page_key(keys[block], group))
            if is_new and self.events is not None and block < plain_pages and not group:
                tokens: list[Any] = history.tokens[block * size : (block + 1) * size]
                parent = keys[block - 1] if block else None
                owner = history.adapter or None, history.cache_salt
                self.events.append(KVEvent(keys[block], parent, tokens, *owner))

    def find_cache_hit(self, prefill: Prefill) -> None:
        # The last token always runs, since its output is wanted.
        first, last = prefill.start // self.page_size, (prefill.end - 1) // self.page_size
        for count, key in enumerate(prefill.block_hashes[first:last], first + 1):
            if not self._is_cached(key):
                break
            prefill.hit_end = prefill.cached_end = count * self.page_size

    def start_prefill(self, table: PageTable, prefill: Prefill, ops: list[CacheOp]) -> bool:
        first = prefill.start // self.page_size
        keys = prefill.block_hashes[first : prefill.hit_end // self.page_size]
        kept = first if keys else len(table.pages)
        empty = self.pages_for(prefill.end) - kept - len(keys)
        if (pages := self._take_hits(keys, empty, ops)) is None:
            return False
        table.keep_pages(kept)
        table.pages.extend(pages)
        return True

    def _is_cached(self, key: bytes) -> bool:
        return bool(self.get_cached_block(key) or self.host.get_cached_block(key))

    def _take_hits(self, keys: Sequence[bytes], empty: int, ops: list[CacheOp]) -> list[int] | None:
        """The cached page of each key and then `empty` further pages, or else nothing."""
        hits = [self.get_cached_block(key) for key in keys]
        on_device = [page for page in hits if page]
        on_host = [self.host.get_cached_block(k) or 0 for k in keys if not self.get_cached_block(k)]
        # The hits are held first, so that taking the rest cannot evict them.
        self.incref(on_device)
        self.host.incref(on_host)
        if (fresh := self.take_pages(len(on_host) + empty, ops)) is None:
            self.free(on_device)
            self.host.free(on_host)
            return None
        self.host.swap_in(on_host, fresh[: len(on_host)], ops)
        unused = iter(fresh)
        return [page or next(unused) for page in hits] + list(unused)

    def _on_eviction(self, page: int, key: bytes) -> None:
        self.host.evicted.append((page, key))
        if self.events is not None and len(key) == _HASH_BYTES:
            self.events.append(KVEvent(key))
