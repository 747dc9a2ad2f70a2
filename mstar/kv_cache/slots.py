"""The managers of state that has one size, however many tokens went into it."""

from mstar.kv_cache.manager import CacheManager, PageTable, Prefill
from mstar.kv_cache.ops import CacheOp, CopyPage
from mstar.kv_cache.pool import Span

# Stopping for a snapshot costs a prompt one more step, which must be able to save this many tokens.
_LEAST_GAIN = 64
# A chat's next turn repeats the prompt, except for the few tokens that opened the reply.
_TURN_OPENING = 8


class SlotManager(CacheManager):
    """A sequence has length 1 once its slot has been written.

    Slots count as pages of two tokens. They are thus never full, so a fork copies and never shares.
    """

    can_roll_back = False

    def __init__(self, name: str, total: int) -> None:
        super().__init__(name, total, page_size=2, max_length=1)

    def length_after(self, table: PageTable, tokens: int) -> int:
        return 1

    def reservation(self, full_length: int) -> int:
        return 0

    def span(self, table: PageTable, skipped: int, length: int) -> Span:
        past, table.length = table.length, 1
        return Span(self.name, table.pages.tobytes(), past, 0, 0)

    def advance(self, table: PageTable, tokens: int, positions: int) -> None:
        pass


class RecurrentStateManager(SlotManager):
    """A slot sums up the tokens of the cache beside it, and its position counts those.

    A prefill can resume only from a snapshot: a copy of the state at a page border. That lies in a
    spare slot under the hash of the page that it ends with, until a request needs the slot.
    """

    def __init__(self, name: str, total: int) -> None:
        super().__init__(name, total)
        # Per sequence in a prefill: the hashes of the snapshots still to take, by their position,
        # and the slot and the hash of each that was taken.
        self._stops: dict[PageTable, dict[int, bytes]] = {}
        self._taken: dict[PageTable, list[tuple[int, bytes]]] = {}

    def follows_from(self, table: PageTable, tokens: int) -> bool:
        return table.position == tokens

    def find_cache_hit(self, prefill: Prefill) -> None:
        while prefill.hit_end > prefill.start and not self._snapshot_for(prefill):
            prefill.hit_end = max(prefill.start, prefill.hit_end - prefill.page_size)

    def start_prefill(self, table: PageTable, prefill: Prefill, ops: list[CacheOp]) -> bool:
        """The pool must have a slot to give."""
        start, size = prefill.hit_end, prefill.page_size
        if source := self._snapshot_for(prefill) if start > prefill.start else None:
            # It is now the last to be evicted. If it is even so, the sequence gets that very slot.
            self.incref([source])
            self.free([source])
            table.length = 1
        table.pages.extend([] if table.pages else self.allocate(1) or ())
        if source and source != table.pages[0]:
            ops.append(CopyPage(self.name, source, table.pages[0]))
        # Where this prompt parts from an earlier one, others are likely to as well.
        turn_end = (prefill.end - _TURN_OPENING) // size * size
        stops = self._stops[table] = {}
        for stop in (prefill.cached_end, turn_end) if prefill.block_hashes else ():
            if stop - start >= _LEAST_GAIN:
                stops[stop], start = prefill.block_hashes[stop // size - 1], stop
        return True

    def next_chunk(self, table: PageTable, start: int, most: int, ops: list[CacheOp]) -> int:
        stops = self._stops.get(table, {})
        key = stops.pop(start, None)
        if key and not self.get_cached_block(key) and (spare := self.allocate(1)):
            ops.append(CopyPage(self.name, table.pages[0], spare[0]))
            self._taken.setdefault(table, []).append((spare[0], key))
        return min([most, *(stop - start for stop in stops)])

    def finish_call(self, table: PageTable, tokens_read: int | None) -> None:
        table.position = -1 if tokens_read is None else tokens_read
        # Only now is it known that all the steps before these snapshots went well.
        for slot, key in self._taken.get(table, ()):
            self.cache_block(slot, key)
        self._drop_snapshots(table)
        super().finish_call(table, tokens_read)

    def release(self, table: PageTable) -> None:
        self._drop_snapshots(table)
        super().release(table)

    def _snapshot_for(self, prefill: Prefill) -> int | None:
        return self.get_cached_block(prefill.block_hashes[prefill.hit_end // prefill.page_size - 1])

    def _drop_snapshots(self, table: PageTable) -> None:
        self._stops.pop(table, None)
        for slot, _ in self._taken.pop(table, ()):
            self.free([slot])
