"""Decides who gets pages, and finds them in the prefix cache where it can."""

import itertools
from collections import Counter
from collections.abc import Collection, Container, Iterator

from mstar.kv_cache.pool import PagePool, PageTable
from mstar.scheduler.output import CacheOp, SwapPages
from mstar.scheduler.snapshots import Snapshots, resumable
from mstar.scheduler.state import CallTask, RequestState, SequenceState, Task


class KVCacheManager:
    """Requests that hold pages in a pool grow first. Newcomers then enter in order of arrival."""

    def __init__(self) -> None:
        self._waiting: dict[Task, PagePool] = {}
        # For the plan being made, in the order they must run.
        self.cache_ops: list[CacheOp] = []
        self.counters: Counter[str] = Counter()
        self.snapshots = Snapshots()

    def allocate(self, task: Task, pool: PagePool, count: int) -> list[int] | None:
        """`count` pages, or None after putting the task among those waiting."""
        pages = None if self._must_yield(task.request, pool) else pool.allocate(count)
        if pages is None:
            self._waiting[task] = pool
        else:
            self._waiting.pop(task, None)
            self._save_evicted(pool)
        return pages

    def grow(self, task: Task, table: PageTable, length: int) -> bool:
        """Make room for `length` tokens in all."""
        missing = table.pool.pages_for(length) - len(table.pages)
        pages = self.allocate(task, table.pool, missing) if missing > 0 else []
        table.pages.extend(pages or ())
        return pages is not None

    def enter(self, task: Task, table: SequenceState, past: int, length: int) -> bool:
        """`grow`, for a sequence that holds `past` tokens and cannot be recomputed.

        With no host pool it could not be preempted either, so it takes at once all that its queued
        calls will need.
        """
        pool = table.pool
        if table.pages or pool.host or pool.fixed_size:
            return self.grow(task, table, length)
        whole = min(pool.max_length, past + table.queued_tokens())
        if granted := self.grow(task, table, max(length, whole)):
            table.reserved = whole
        return granted

    def branch(self, task: Task, source: SequenceState, fork: SequenceState) -> bool:
        """Start a fork on the source's full pages. Like `enter`, it may reserve its full length."""
        pool, reserved = source.pool, 0
        if not (source.history or pool.host or pool.fixed_size):
            reserved = min(pool.max_length, source.length + fork.queued_tokens())
        count = pool.pages_for(max(source.length, reserved)) - source.length // pool.page_size
        if (own := self.allocate(task, pool, count) if count else []) is None:
            return False
        fork.inherit(source)
        fork.pages.extend(own)
        fork.reserved = reserved
        return True

    def receive(self, task: Task, table: SequenceState, length: int, has_history: bool) -> bool:
        """Make room for a sequence that moves in.

        A recurrent state that follows gets its slot first, as pages cannot be preempted without it.
        """
        if not has_history:
            return self.enter(task, table, length, length)
        states = (
            state
            for call in itertools.islice(table.queue, 1, 2)
            for state in call.sequences
            if state.pool.recurrent and not state.pages
        )
        return all(self.grow(task, state, 1) for state in states) and self.grow(task, table, length)

    def start_prefill(self, task: CallTask) -> bool:
        """Make room for a prompt with a history, and move the task's cursor past what is cached.

        One with a recurrent state gets its pages and its slot together, or neither.
        """
        table, *states = task.sequences
        pool, host, length = table.pool, table.pool.host, table.length + len(task.tokens)
        for needed in (*(state.pool for state in states if not state.pages), pool):
            if self._must_yield(task.request, needed) or (
                needed.recurrent and not needed.available
            ):
                self._waiting[task] = needed
                return False
        # The last token always runs, since its output is wanted.
        first, last = table.length // pool.page_size, (length - 1) // pool.page_size
        keys = list(itertools.takewhile(pool.can_supply, task.block_hashes[first:last]))
        cached = (first + len(keys)) * pool.page_size - table.length if keys else 0
        if states:
            keys = resumable(states[0].pool, keys)
        hits = [pool.get_cached_block(key) for key in keys]
        on_device = [page for page in hits if page]
        on_host = [
            host.get_cached_block(k) or 0
            for k, page in zip(keys, hits, strict=True)
            if host and not page
        ]
        # The hits are held first, so that taking the rest cannot evict them.
        pool.incref(on_device)
        if host:
            host.incref(on_host)
        kept = first if hits else len(table.pages)
        fresh = self.allocate(task, pool, pool.pages_for(length) - kept - len(on_device))
        if host:
            host.free(on_host)
        if fresh is None:
            pool.free(on_device)
            return False
        if on_host:
            self.cache_ops.append(
                SwapPages(pool.name, fresh[: len(on_host)], on_host, to_host=False)
            )
        pool.free(table.pages[kept:])
        unused = iter(fresh)
        del table.pages[kept:]
        table.pages.extend([page or next(unused) for page in hits] + list(unused))
        task.cursor = (first + len(hits)) * pool.page_size - table.length if hits else 0
        if states:
            self.snapshots.start(task, cached, self.cache_ops)
        if task.block_hashes and not task.recomputes:
            self.counters.update(prefix_query_tokens=len(task.tokens), prefix_hit_tokens=cached)
            if states:
                self.counters["prefix_resumed_tokens"] += task.cursor
        return True

    def is_waiting(self, task: Task) -> bool:
        return task in self._waiting

    @property
    def has_waiters(self) -> bool:
        return bool(self._waiting)

    def awaited(self, excluded: Container[str]) -> set[PagePool]:
        """The pools that tasks wait for, but for those named."""
        return {pool for pool in set(self._waiting.values()) if pool.name not in excluded}

    def forget(self, task: Task) -> None:
        self._waiting.pop(task, None)

    def in_the_way(
        self, requests: Collection[RequestState], pools: Container[PagePool]
    ) -> Iterator[tuple[RequestState, PagePool]]:
        """Requests that hold pages of `pools` which an older one waits for, youngest first."""
        oldest: dict[PagePool, int] = {}
        for task, pool in self._waiting.items():
            oldest[pool] = min(task.request.id, oldest.get(pool, task.request.id))
        for request in sorted(requests if oldest else (), key=lambda request: -request.id):
            for pool, waiter in oldest.items():
                if pool in pools and waiter < request.id and request.holds(pool):
                    yield request, pool

    def find_deadlock(
        self,
        requests: Collection[RequestState],
        halted: Collection[RequestState],
        pools: Container[PagePool],
        busy: Container[RequestState],
    ) -> tuple[RequestState, PagePool] | None:
        """When no holder of one of `pools` can go on: the youngest request involved, and the pool.

        Those in `halted` wait for something else that only the waiting requests can free. Those in
        `busy` have other work on this worker, which may yet free pages.
        """
        halted = {request for request in halted if request not in busy}
        stuck = {
            task.request: pool
            for task, pool in self._waiting.items()
            if pool in pools and task.request not in busy
        }
        holders = {pool: [r for r in requests if r.holds(pool)] for pool in set(stuck.values())}
        while moving := [
            pool
            for pool, held in holders.items()
            if any((r not in stuck and r not in halted) or _awaits_a_peer(r, pool) for r in held)
        ]:
            holders = {pool: held for pool, held in holders.items() if pool not in moving}
            stuck = {request: pool for request, pool in stuck.items() if pool in holders}
        if not stuck:
            return None
        oldest = min(stuck, key=lambda request: request.id)
        return max([oldest, *holders[stuck[oldest]]], key=lambda request: request.id), stuck[oldest]

    def _must_yield(self, request: RequestState, pool: PagePool) -> bool:
        if not self._waiting or request.holds(pool):
            return False
        rivals = (task.request for task, awaited in self._waiting.items() if awaited is pool)
        return any(rival.id < request.id or rival.holds(pool) for rival in rivals)

    def _save_evicted(self, pool: PagePool) -> None:
        """A cached page goes to the host only as it leaves the device, so most are never copied."""
        if not (pool.evicted and (host := pool.host)):
            return
        cache_op = SwapPages(pool.name, [], [], to_host=True)
        for page, key in pool.evicted:
            if not host.get_cached_block(key) and (target := host.allocate(1)):
                host.cache_block(target[0], key)
                host.free(target)
                cache_op.pages.append(page)
                cache_op.host_pages += target
        pool.evicted.clear()
        self.cache_ops.append(cache_op)


def _awaits_a_peer(request: RequestState, pool: PagePool) -> bool:
    """Whether one of its sequences here will go on once another worker has sent a value."""
    made_here = {task.call.result for task in request.tasks if isinstance(task, CallTask)}
    return any(
        not cell.resolved and value not in made_here
        for table in request.sequences.values()
        if table.pool is pool and table.pages and table.queue
        for value, cell in table.queue[0].cells.items()
    )
