"""Decides whose turn it is to get pages. Each state's own manager knows how many, and which."""

import itertools
from collections import Counter

from mstar.kv_cache.manager import CacheManager, Prefill
from mstar.kv_cache.ops import CacheOp
from mstar.scheduler.state import CallTask, RequestState, SequenceState, Task


class KVCacheManager:
    """Requests that hold pages in a pool grow first. Newcomers enter by priority and arrival."""

    def __init__(self) -> None:
        # The tasks that were refused pages, and by which pool.
        self.waiting: dict[Task, CacheManager] = {}
        # For the step being scheduled, in the order they must run.
        self.cache_ops: list[CacheOp] = []
        self.counters: Counter[str] = Counter()

    def allocate_slots(self, task: CallTask) -> bool:
        """Make room for the task's next step.

        A prefill takes the pages for all its chunks at once, so that it never stops halfway.
        """
        if not task.cursor and task.history and not task.call.loop:
            return self._start_prefill(task)
        steps = 1 + len(task.drafts)
        for table, use in zip(task.sequences, task.call.segments, strict=True):
            length = table.manager.length_after(table, use.length * steps)
            if length * table.manager.groups <= len(table.pages) * table.manager.page_size:
                continue
            # A step that is in flight may yet be taken back.
            past = table.length - (task.launched - task.collected) * use.length * use.commit
            table.manager.free_unreachable(table, past)
            if not (
                self.grow(task, table, table.length, length)
                if task.history or table.pages
                else self._reserve(task, table, table.length, length)
            ):
                return False
        return True

    def first_waiters(self) -> dict[CacheManager, RequestState]:
        """Per pool, the waiting request that gets pages next."""
        first: dict[CacheManager, RequestState] = {}
        for task, pool in self.waiting.items():
            if pool not in first or task.request.precedence < first[pool].precedence:
                first[pool] = task.request
        return first

    def next_chunk(self, task: CallTask, budget: int) -> int:
        """How many of its tokens a prefill may run in this step."""
        start = task.sequences[0].length + task.cursor
        for table in task.sequences:
            budget = table.manager.next_chunk(table, start, budget, self.cache_ops)
        return budget

    def grow(self, task: Task, table: SequenceState, past: int, length: int) -> bool:
        """Make room for `length` tokens in all, in a sequence that goes on after `past`."""
        pages = self._allocate(task, table, table.manager.missing_pages(table, past, length))
        table.manager.add_pages(table, past, pages or [])
        return pages is not None

    def fork(self, task: Task, source: SequenceState, fork: SequenceState) -> bool:
        """Start a fork on the source's full pages."""
        manager, length = source.manager, source.length
        reserved = 0 if source.history else manager.reservation(length + fork.queued_tokens())
        shared = length // manager.page_size * manager.groups
        count = manager.pages_for(max(length, reserved)) - shared
        if (own := self._allocate(task, fork, count)) is None:
            return False
        fork.inherit(source)
        fork.pages.extend(own)
        fork.reserved = reserved
        return True

    def receive(self, task: Task, table: SequenceState, length: int, has_history: bool) -> bool:
        """Make room for a sequence that moves in.

        The slots of the call that follows come first, as pages cannot be preempted without those.
        """
        if not has_history:
            return self._reserve(task, table, length, length)
        following = itertools.islice(table.queue, 1, 2)
        empty = [other for call in following for other in call.sequences if not other.length]
        return all(
            self.grow(task, other, 0, other.manager.length_after(other, 0)) for other in empty
        ) and self.grow(task, table, length, length)

    def _reserve(self, task: Task, table: SequenceState, past: int, length: int) -> bool:
        """`grow`, for the first pages of a sequence of `past` tokens that cannot be recomputed."""
        reserved = table.manager.reservation(past + table.queued_tokens())
        if granted := self.grow(task, table, past, max(length, reserved)):
            table.reserved = reserved
        return granted

    def _start_prefill(self, task: CallTask) -> bool:
        """Give a prompt all its state or none, and move its cursor past what is cached."""
        cache, *others = task.sequences
        for table in (*others, cache):
            is_full = table is not cache and not (table.pages or table.manager.available)
            if is_full or self._must_yield(task.request, table.manager):
                return self._note(task, table, granted=False)
        start, end, size = cache.length, cache.length + len(task.tokens), cache.manager.page_size
        prefill = Prefill(start, end, size, task.block_hashes, task.history, start, start)
        # Cached tokens would give no logits.
        for table in () if task.scores_prompt else task.sequences:
            table.manager.find_cache_hit(prefill)
        granted = all(t.manager.start_prefill(t, prefill, self.cache_ops) for t in task.sequences)
        if granted:
            task.cursor = task.cached_tokens = prefill.hit_end - start
        if granted and task.block_hashes and not task.recomputes:
            cached = prefill.cached_end - start
            self.counters.update(prefix_query_tokens=end - start, prefix_hit_tokens=cached)
            if others:
                self.counters["prefix_resumed_tokens"] += task.cursor
        return self._note(task, cache, granted)

    def _allocate(self, task: Task, table: SequenceState, count: int) -> list[int] | None:
        """`count` pages, or None after putting the task among those waiting."""
        if count <= 0:
            return []
        must_yield = self._must_yield(task.request, table.manager)
        pages = None if must_yield else table.manager.take_pages(count, self.cache_ops)
        self._note(task, table, granted=pages is not None)
        return pages

    def _note(self, task: Task, table: SequenceState, granted: bool) -> bool:
        if granted:
            self.waiting.pop(task, None)
        else:
            self.waiting[task] = table.manager
        return granted

    def _must_yield(self, request: RequestState, pool: CacheManager) -> bool:
        if not self.waiting or request.holds(pool):
            return False
        rivals = (task.request for task, awaited in self.waiting.items() if awaited is pool)
        return any(
            rival.precedence < request.precedence
            or (rival.priority == request.priority and rival.holds(pool))
            for rival in rivals
        )
