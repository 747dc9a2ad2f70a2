"""The manager of keys and values that some or all layers read through a sliding window."""

from collections.abc import Sequence
from dataclasses import dataclass

from mstar.kv_cache.attention import FullAttentionManager, page_key
from mstar.kv_cache.manager import PageTable, Prefill
from mstar.kv_cache.ops import CacheOp
from mstar.kv_cache.pool import PADDING_PAGE

# A prompt's chunk takes at most this part of the pool.
_CHUNK_SHARE = 1 / 8


@dataclass
class _RunningPrefill:
    prefill: Prefill
    # Where its latest chunk began. That chunk may be in flight, and may yet fail.
    computed: int


class SlidingWindowManager(FullAttentionManager):
    """`windows` has one entry per group of layers, and None for a group that sees all tokens.

    A page table lists the pages of each block together, group by group. A page that the window has
    left goes to the prefix cache, where it stays until its room is needed.

    A prompt gets only a stretch of each window's pages. As its chunks run, it takes one more for
    each that it frees, so it never has to wait.
    """

    def __init__(
        self,
        name: str,
        total: int,
        page_size: int,
        max_length: int,
        windows: Sequence[int | None],
        max_chunk: int,
    ) -> None:
        super().__init__(name, total, page_size, max_length)
        self.groups, self._windows = len(windows), windows
        affordable = max(1, int(total * _CHUNK_SHARE / self.groups)) * page_size
        self._max_chunk = min(max_chunk, affordable)
        # Per windowed group, the blocks that a prompt takes at once: for a chunk, and behind that
        # for the window or the chunk in flight. Either end may lie within a block.
        self._stretches = {
            group: -(-(max(window, self._max_chunk) + self._max_chunk) // page_size) + 2
            for group, window in enumerate(windows)
            if window
        }
        # A prompt also holds the window of pages that it found in the cache.
        found = sum(-(-window // page_size) + 1 for window in windows if window)
        left = total - found - sum(self._stretches.values())
        full = self.groups - len(self._stretches)
        blocks = 0 if left < 0 else left // full if full else max_length
        self.max_length = min(max_length, max(blocks, total // self.groups) * page_size)
        self._running: dict[PageTable, _RunningPrefill] = {}

    def incref(self, pages: Sequence[int]) -> None:
        super().incref(list(filter(None, pages)))

    def free(self, pages: Sequence[int]) -> None:
        super().free(list(filter(None, pages)))

    def reservation(self, full_length: int) -> int:
        return min(super().reservation(full_length), self.total // self.groups * self.page_size)

    def missing_pages(self, table: PageTable, past: int, length: int) -> int:
        indices = range(len(table.pages), self.pages_for(length))
        return sum(self._is_reachable(index, past) for index in indices)

    def add_pages(self, table: PageTable, past: int, pages: list[int]) -> None:
        for page in pages:
            while not self._is_reachable(len(table.pages), past):
                table.pages.append(PADDING_PAGE)
            table.pages.append(page)

    def free_unreachable(self, table: PageTable, past: int) -> None:
        self._free_behind(table, past, past)

    def find_cache_hit(self, prefill: Prefill) -> None:
        """A hit needs of each group only the pages within the window at its end."""
        first, last = prefill.start // self.page_size, (prefill.end - 1) // self.page_size
        misses = [-1] * self.groups
        for block, key in enumerate(prefill.block_hashes[first:last], first):
            for group, window in enumerate(self._windows):
                if not self._is_cached(page_key(key, group)):
                    if not window:
                        return
                    misses[group] = block
            end = (block + 1) * self.page_size
            if all(miss < self._first_block(group, end) for group, miss in enumerate(misses)):
                prefill.hit_end = prefill.cached_end = end

    def start_prefill(self, table: PageTable, prefill: Prefill, ops: list[CacheOp]) -> bool:
        resumed, end = prefill.hit_end // self.page_size, self.pages_for(prefill.end)
        has_hit = prefill.hit_end > prefill.start
        kept = prefill.start // self.page_size * self.groups if has_hit else len(table.pages)
        hits = range(kept, resumed * self.groups)
        found = [index for index in hits if self._is_reachable(index, prefill.hit_end)]
        keys = [page_key(prefill.block_hashes[i // self.groups], i % self.groups) for i in found]
        empty = [
            index
            for index in range(max(kept, hits.stop), end)
            if index // self.groups < resumed + self._stretches.get(index % self.groups, end)
        ]
        if (pages := self._take_hits(keys, len(empty), ops)) is None:
            return False
        table.keep_pages(kept)
        self.free_unreachable(table, prefill.hit_end)
        table.pages.extend([PADDING_PAGE] * (end - kept))
        for index, page in zip([*found, *empty], pages, strict=True):
            table.pages[index] = page
        self._running[table] = _RunningPrefill(prefill, prefill.hit_end)
        return True

    def next_chunk(self, table: PageTable, start: int, most: int, ops: list[CacheOp]) -> int:
        if not (running := self._running.get(table)):
            return most
        self._free_behind(table, start, running.computed)
        resumed = running.prefill.hit_end // self.page_size
        for group, stretch in self._stretches.items():
            first = max(resumed, self._first_held(group, start, running.computed))
            end = min(len(table.pages), (first + stretch) * self.groups)
            ahead = range(start // self.page_size * self.groups + group, end, self.groups)
            empty = [index for index in ahead if not table.pages[index]]
            for index, page in zip(empty, self.take_pages(len(empty), ops) or (), strict=True):
                table.pages[index] = page
        running.computed = start
        return min(most, self._max_chunk)

    def finish_call(self, table: PageTable, tokens_read: int | None) -> None:
        super().finish_call(table, tokens_read)
        self._running.pop(table, None)

    def release(self, table: PageTable) -> None:
        self._running.pop(table, None)
        super().release(table)

    def _first_block(self, group: int, past: int) -> int:
        """Where the window of the token after the first `past` begins. The last block stays."""
        window = self._windows[group]
        return max(0, past - max(1, window - 1)) // self.page_size if window else 0

    def _first_held(self, group: int, past: int, computed: int) -> int:
        return min(self._first_block(group, past), computed // self.page_size)

    def _is_reachable(self, index: int, past: int) -> bool:
        return index // self.groups >= self._first_block(index % self.groups, past)

    def _free_behind(self, table: PageTable, past: int, computed: int) -> None:
        behind = []
        for group in self._stretches:
            end = min(self._first_held(group, past, computed) * self.groups, len(table.pages))
            index = end - self.groups + group
            while index >= 0 and table.pages[index]:
                behind.append(index)
                index -= self.groups
        if behind:
            running = self._running.get(table)
            history = running.prefill.history if running else table.history
            self._cache_pages(table, history, sorted(behind))
        for index in sorted(behind):
            self.free([table.pages[index]])
            table.pages[index] = PADDING_PAGE
