"""Copies of a recurrent state at page borders, from which a later prompt can go on.

A copy lies in a spare slot under the key of the page that it ends with, until a request needs it.
"""

from dataclasses import dataclass, field

from mstar.kv_cache.pool import PagePool
from mstar.scheduler.output import CacheOp, CopyPage
from mstar.scheduler.state import CallTask, Task

# Stopping for a copy costs a prompt one more step, which must be able to save this many tokens.
_LEAST_GAIN = 64
# A chat's next turn repeats the prompt, except for the few tokens that opened the reply.
_TURN_OPENING = 8


@dataclass
class _Wanted:
    pool: PagePool
    # By the task's cursor, the key of each copy still to make.
    stops: dict[int, bytes]
    made: list[tuple[int, bytes]] = field(default_factory=list)


def resumable(pool: PagePool, keys: list[bytes]) -> list[bytes]:
    """The keys up to the last one that has a copy."""
    return keys[
        : next((n for n in range(len(keys), 0, -1) if pool.get_cached_block(keys[n - 1])), 0)
    ]


class Snapshots:
    """For prefills whose second sequence is a recurrent state."""

    def __init__(self) -> None:
        self._wanted: dict[Task, _Wanted] = {}

    def start(self, task: CallTask, cached: int, cache_ops: list[CacheOp]) -> None:
        """Give the task its slot, as of its cursor. The cache had its first `cached` tokens.

        The pool must have a slot to give.
        """
        cache, state = task.sequences
        pool, size, start = state.pool, cache.pool.page_size, cache.length + task.cursor
        source = (
            pool.get_cached_block(task.block_hashes[start // size - 1]) if task.cursor else None
        )
        if source:
            # It is now the last to be evicted. If it is even so, the task gets that very slot.
            pool.incref([source])
            pool.free([source])
        state.pages.extend([] if state.pages else pool.allocate(1) or ())
        if source:
            state.length = 1
            if source != state.pages[0]:
                cache_ops.append(CopyPage(pool.name, source, state.pages[0]))
        # Where this prompt parts from an earlier one, others are likely to as well.
        turn_end = (cache.length + len(task.tokens) - _TURN_OPENING) // size * size
        stops = {}
        for stop in (cache.length + cached, turn_end) if task.block_hashes else ():
            if stop - start >= _LEAST_GAIN:
                stops[stop - cache.length], start = task.block_hashes[stop // size - 1], stop
        if stops:
            self._wanted[task] = _Wanted(pool, stops)

    def next_chunk(self, task: CallTask, budget: int, cache_ops: list[CacheOp]) -> int:
        """Copy the state if the task is at a stop, and give the most tokens that it may run now."""
        if not (wanted := self._wanted.get(task)):
            return budget
        pool, key = wanted.pool, wanted.stops.pop(task.cursor, None)
        if key and not pool.get_cached_block(key) and (spare := pool.allocate(1)):
            cache_ops.append(CopyPage(pool.name, task.sequences[1].pages[0], spare[0]))
            wanted.made.append((spare[0], key))
        return min([budget, *(stop - task.cursor for stop in wanted.stops)])

    def settle(self, task: Task) -> None:
        """For a retired task. Its copies are offered only if all its steps went well."""
        if wanted := self._wanted.pop(task, None):
            for slot, key in wanted.made:
                if isinstance(task, CallTask) and task.collected:
                    wanted.pool.cache_block(slot, key)
                wanted.pool.free([slot])
