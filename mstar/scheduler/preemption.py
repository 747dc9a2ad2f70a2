"""Takes a request's pages away, and queues the work that gets them back."""

import itertools
from collections.abc import Container, Iterable
from operator import attrgetter

from mstar.graph.request import SPLICE_INPUT
from mstar.kv_cache.hashing import TokenHistory
from mstar.kv_cache.manager import CacheManager
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.kv_cache_manager import KVCacheManager
from mstar.scheduler.state import (
    CallTask,
    FutureValue,
    Reload,
    RequestState,
    SequenceState,
    SequenceTask,
    Task,
)
from mstar.transport import messages as wire

# Programs number their values from 1.
_UNUSED_VALUE = 0
_PRECEDENCE = attrgetter("precedence")


class Preemptor:
    """No step in flight may use the pools that it is given.

    Of two requests, the less urgent counts as the younger.
    """

    def __init__(
        self, dataflow: Dataflow, kv_cache: KVCacheManager, token_nodes: Container[str | None]
    ) -> None:
        self._dataflow = dataflow
        self._kv_cache = kv_cache
        self._token_nodes = token_nodes

    def preempt_youngest(self, pools: Container[CacheManager]) -> bool:
        """Offload or recompute a request that holds pages which an older one waits for."""
        oldest = self._kv_cache.first_waiters()
        return any(
            pool in pools
            and waiter.precedence < request.precedence
            and self._preempt(request, pool)
            for request in sorted(self._dataflow.requests.values(), key=_PRECEDENCE, reverse=True)
            for pool, waiter in oldest.items()
        )

    def preempt_for(self, task: Task, in_flight: Iterable[CallTask]) -> bool:
        """Preempt the least urgent holder of the pool that refused a more urgent task.

        This does not wait for the pool to stall, but only for the victim's step to end.
        """
        if not (pool := self._kv_cache.waiting.get(task)):
            return False
        rivals = [r for r in self._dataflow.requests.values() if r.priority > task.request.priority]
        rivals.sort(key=_PRECEDENCE, reverse=True)
        victim = next((request for request in rivals if self.can_preempt(request, pool)), None)
        if not victim or any(
            other.request is victim and any(table.manager is pool for table in other.sequences)
            for other in in_flight
        ):
            return False
        if not self._preempt(victim, pool):
            self._stop_waiting(victim)
            for number, (cache, history) in self._caches_behind(victim, pool).items():
                cache.manager.cache_blocks(cache)
                self._kv_cache.counters["recomputes"] += 1
                self._recompute(victim, number, history)
        return True

    def can_preempt(self, request: RequestState, pool: CacheManager) -> bool:
        if not (held := _held(request, pool)):
            return False
        if begun := _begun_prefills(request, pool):
            return all(map(_can_restart, begun))
        return self._can_evict(*held.values()) or bool(self._caches_behind(request, pool))

    def break_deadlock(
        self, pools: Container[CacheManager], halted: set[RequestState], busy: set[RequestState]
    ) -> bool:
        """When no holder of a pool can go on, fail the youngest request involved if need be.

        Those in `halted` wait for something else that only the waiting requests can free. Those in
        `busy` have other work on this worker, which may yet free pages.
        """
        requests, halted = self._dataflow.requests.values(), halted - busy
        stuck = {
            task.request: pool
            for task, pool in self._kv_cache.waiting.items()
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
            return False
        oldest = min(stuck, key=_PRECEDENCE)
        pool = stuck[oldest]
        youngest = max([oldest, *holders[pool]], key=_PRECEDENCE)
        if not self._preempt_sibling(youngest, pool):
            self._dataflow.fail(youngest.id, 503, f"{pool.name!r} ran out of memory; retry later")
        return True

    def recompute_as_long(self, loop: CallTask) -> None:
        """Give a loop that has filled its cache's `short_context` the positions of a long one."""
        if loop.retired or not (history := loop.history):
            return
        length, loop.outgrows_at = len(history.tokens), -1
        history.positions, history.shift = [list(range(length, 2 * length))], length
        history.keys = []
        self._recompute(loop.request, loop.call.segments[0].sequence, history)

    def _preempt(self, request: RequestState, pool: CacheManager) -> bool:
        """Evict all of its sequences in `pool` or, if that cannot be done, none."""
        if begun := _begun_prefills(request, pool):
            return self._restart(begun)
        held = _held(request, pool)
        if not (held and self._can_evict(*held.values())):
            return False
        self._stop_waiting(request)
        for number in sorted(held, key=lambda number: self._can_recompute(held[number])):
            self._evict(request, number)
        return True

    def _restart(self, prefills: list[CallTask]) -> bool:
        """Their chunks so far are not committed, and so are computed again."""
        if not all(map(_can_restart, prefills)):
            return False
        for task in prefills:
            self._kv_cache.counters["recomputes"] += 1
            task.cursor = 0
            for table in task.sequences:
                table.clear()
        return True

    def _stop_waiting(self, request: RequestState) -> None:
        for task in request.tasks:
            self._kv_cache.waiting.pop(task, None)

    def _caches_behind(
        self, request: RequestState, pool: CacheManager
    ) -> dict[int, tuple[SequenceState, TokenHistory]]:
        """The caches whose recomputation frees a recurrent state in `pool`."""
        return {
            number: (cache, cache.history)
            for number, cache in request.sequences.items()
            if cache.length and cache.history and self._can_recompute(cache)
            if (state := _state_of(cache)) and state[0].manager is pool
        }

    def _preempt_sibling(self, request: RequestState, pool: CacheManager) -> bool:
        """For a request whose own sequences fill the pool: its newest waits for its oldest."""
        waiting = [
            (number, sequence)
            for number, sequence in request.sequences.items()
            if sequence.manager is pool
            and sequence.queue
            and sequence.queue[0] in self._kv_cache.waiting
        ]
        calls = [t for _, s in waiting[:1] for t in s.queue if isinstance(t, CallTask)]
        favoured = next((task for task in calls if not task.recomputes), None)
        # One that may need what a sibling has yet to make would then wait for ever.
        if not favoured or favoured.reader or not all(v.resolved for v in favoured.values.values()):
            return False
        for number, sequence in reversed(waiting[1:]):
            is_apart = sequence.length and sequence.pages and sequence not in favoured.sequences
            if is_apart and self._can_evict(sequence):
                del self._kv_cache.waiting[sequence.queue[0]]
                self._evict(request, number)
                sequence.queue[0].blockers += 1
                result = request.values.setdefault(favoured.call.result, FutureValue())
                result.waiters.append(sequence.queue[0])
                return True
        return False

    def _can_recompute(self, sequence: SequenceState) -> bool:
        if not (sequence.length and (history := sequence.history)):
            return not sequence.length
        lacks_state = history.has_state and not _state_of(sequence)
        return history.node in self._token_nodes and not lacks_state

    def _can_evict(self, *sequences: SequenceState) -> bool:
        must_offload = sum(len(s.filled_pages) for s in sequences if not self._can_recompute(s))
        return must_offload <= sequences[0].manager.host.available

    def _evict(self, request: RequestState, number: int) -> None:
        dataflow, sequence = self._dataflow, request.sequences[number]
        sequence.reserved = 0
        sequence.trim()
        if not sequence.pages:
            return
        sequence.manager.cache_blocks(sequence)
        if sequence.offload(self._kv_cache.cache_ops):
            self._kv_cache.counters["offloads"] += 1
            task_id = dataflow.new_task_id()
            dataflow.put_first(
                SequenceTask(id=task_id, request=request, sequences=[sequence], operation=Reload())
            )
        elif sequence.history:
            self._kv_cache.counters["recomputes"] += 1
            self._recompute(request, number, sequence.history)

    def _recompute(self, request: RequestState, number: int, history: TokenHistory) -> None:
        dataflow, sequence = self._dataflow, request.sequences[number]
        sequence.clear()
        if state := _state_of(sequence):
            state[0].clear()
        for stage, before in itertools.pairwise([*reversed(history.stages()), TokenHistory()]):
            task = _recomputation(dataflow.new_task_id(), request, number, before, stage)
            if state:
                task.sequences.append(state[0])
                task.call.segments.append(state[1])
            dataflow.put_first(task)


def _held(request: RequestState, pool: CacheManager) -> dict[int, SequenceState]:
    return {n: s for n, s in request.sequences.items() if s.manager is pool and s.pages}


def _begun_prefills(request: RequestState, pool: CacheManager) -> list[CallTask]:
    return [
        task
        for task in request.tasks
        if isinstance(task, CallTask) and 0 < task.cursor < len(task.tokens)
        if any(table.manager is pool for table in task.sequences)
    ]


def _can_restart(prefill: CallTask) -> bool:
    """Only a sequence's first call can, and only if it has sent no scores to the client."""
    return bool(prefill.history) and not (prefill.sequences[0].length or prefill.scores_prompt)


def _awaits_a_peer(request: RequestState, pool: CacheManager) -> bool:
    """Whether one of its sequences here will go on once another worker has sent a value."""
    made_here = {task.call.result for task in request.tasks if isinstance(task, CallTask)}
    return any(
        not future.resolved and value not in made_here
        for table in request.sequences.values()
        if table.manager is pool and table.pages and table.queue
        for value, future in table.queue[0].values.items()
    )


def _state_of(sequence: SequenceState) -> tuple[SequenceState, wire.SegmentUse] | None:
    """The recurrent state that has read the same tokens, which only the next call can tell."""
    head = sequence.queue[0] if sequence.queue else None
    if isinstance(head, CallTask) and head.history and len(head.sequences) > 1:
        return head.sequences[1], head.call.segments[1]
    return None


def _recomputation(
    task_id: int, request: RequestState, number: int, before: TokenHistory, history: TokenHistory
) -> CallTask:
    """The call that takes the sequence from `before` to `history`."""
    sequence, start, end = request.sequences[number], len(before.tokens), len(history.tokens)
    position, block = start + before.shift, next(iter(history.blocks[len(before.blocks) :]), None)
    advance, offsets = end + history.shift - position, history.positions_in(start, end)
    offsets = offsets and [[given - position for given in axis] for axis in offsets]
    use = wire.SegmentUse(
        number, sequence.manager.name, end - start, not block, True, advance, offsets
    )
    inputs = {SPLICE_INPUT: history.embeddings} if history.places else {}
    call = wire.Call(
        result=_UNUSED_VALUE,
        node=history.node or "",
        forward=None,
        seed=0,
        segments=[use],
        inputs={},
        refs={},
    )
    return CallTask(
        id=task_id,
        request=request,
        sequences=[sequence],
        call=call,
        recomputes=True,
        tokens=history.tokens[start:],
        places=history.places,
        inputs=inputs | block.inputs if block else inputs,
        history=history,
        block_hashes=history.block_hashes(sequence.manager.prefix_salt, sequence.manager.page_size),
    )
