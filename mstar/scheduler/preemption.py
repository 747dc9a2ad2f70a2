"""Takes a request's pages away, and queues the work that gets them back."""

import itertools
from collections.abc import Container

from mstar.graph.request import SPLICE_INPUT
from mstar.kv_cache.hashing import TokenHistory
from mstar.kv_cache.pool import PagePool
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.kv_cache_manager import KVCacheManager
from mstar.scheduler.output import SwapPages
from mstar.scheduler.state import CallTask, Cell, Reload, RequestState, SequenceState, SequenceTask
from mstar.transport import messages as wire

# Programs number their values from 1.
_UNUSED_VALUE = 0


def preempt(
    dataflow: Dataflow,
    manager: KVCacheManager,
    request: RequestState,
    pool: PagePool,
    token_nodes: Container[str | None],
) -> bool:
    """Offload each of its sequences in `pool`, or else recompute it.

    If that cannot be done for all, it changes nothing and gives False. No step in flight may
    use the pool.
    """
    held = [(n, s) for n, s in request.sequences.items() if s.pool is pool and s.pages]
    if not _can_evict([sequence for _, sequence in held], token_nodes):
        return False
    for task in request.tasks:
        manager.forget(task)
    for number, _ in sorted(held, key=lambda entry: _can_recompute(entry[1], token_nodes)):
        _evict(dataflow, manager, request, number)
    return True


def preempt_sibling(
    dataflow: Dataflow,
    manager: KVCacheManager,
    request: RequestState,
    pool: PagePool,
    token_nodes: Container[str | None],
) -> bool:
    """For a request whose own sequences fill the pool: the newest waits for the oldest's call."""
    waiting = [
        (number, sequence)
        for number, sequence in request.sequences.items()
        if sequence.pool is pool and sequence.queue and manager.is_waiting(sequence.queue[0])
    ]
    calls = [t for _, s in waiting[:1] for t in s.queue if isinstance(t, CallTask)]
    favoured = next((task for task in calls if not task.recomputes), None)
    # One that may need what a sibling has yet to make would then wait for ever.
    if not favoured or favoured.reader or not all(c.resolved for c in favoured.cells.values()):
        return False
    for number, sequence in reversed(waiting[1:]):
        is_apart = sequence.length and sequence.pages and sequence not in favoured.sequences
        if is_apart and _can_evict([sequence], token_nodes):
            manager.forget(sequence.queue[0])
            _evict(dataflow, manager, request, number)
            sequence.queue[0].blockers += 1
            request.cells.setdefault(favoured.call.result, Cell()).waiters.append(sequence.queue[0])
            return True
    return False


def _can_recompute(sequence: SequenceState, token_nodes: Container[str | None]) -> bool:
    if not (sequence.length and (history := sequence.history)):
        return not sequence.length
    return history.node in token_nodes and not (history.has_state and _state_of(sequence) is None)


def _state_of(sequence: SequenceState) -> tuple[SequenceState, wire.SegmentUse] | None:
    """The recurrent state that has read the same tokens, which only the next call can tell."""
    head = sequence.queue[0] if sequence.queue else None
    if isinstance(head, CallTask) and head.history and len(head.sequences) > 1:
        return head.sequences[1], head.call.segments[1]
    return None


def _can_evict(sequences: list[SequenceState], token_nodes: Container[str | None]) -> bool:
    must_offload = [s for s in sequences if not _can_recompute(s, token_nodes)]
    host = sequences[0].pool.host
    return sum(len(s.filled_pages) for s in must_offload) <= (host.available if host else 0)


def _evict(dataflow: Dataflow, manager: KVCacheManager, request: RequestState, number: int) -> None:
    sequence = request.sequences[number]
    pool, sequence.reserved = sequence.pool, 0
    sequence.trim()
    if not sequence.pages:
        return
    sequence.cache_blocks()
    if pool.host and (host_pages := pool.host.allocate(len(sequence.pages))):
        manager.cache_ops.append(
            SwapPages(pool.name, list(sequence.pages), host_pages, to_host=True)
        )
        manager.counters["offloads"] += 1
        sequence.park(host_pages)
        task_id = dataflow.new_task_id()
        dataflow.put_first(
            SequenceTask(id=task_id, request=request, sequences=[sequence], operation=Reload())
        )
    elif history := sequence.history:
        manager.counters["recomputes"] += 1
        sequence.clear()
        if state := _state_of(sequence):
            state[0].clear()
        for stage, before in itertools.pairwise([*reversed(history.stages()), TokenHistory()]):
            task = _recomputation(dataflow.new_task_id(), request, number, sequence, before, stage)
            if state:
                task.sequences.append(state[0])
                task.call.segments.append(state[1])
            dataflow.put_first(task)


def _recomputation(
    task_id: int,
    request: RequestState,
    number: int,
    sequence: SequenceState,
    before: TokenHistory,
    history: TokenHistory,
) -> CallTask:
    """The call that takes the sequence from `before` to `history`."""
    start, end = len(before.tokens), len(history.tokens)
    position, block = start + before.shift, next(iter(history.blocks[len(before.blocks) :]), None)
    advance, offsets = end + history.shift - position, history.positions_in(start, end)
    offsets = offsets and [[given - position for given in axis] for axis in offsets]
    use = wire.SegmentUse(
        number, sequence.pool.name, end - start, not block, True, advance, offsets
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
        block_hashes=history.block_hashes(sequence.pool.prefix_salt, sequence.pool.page_size),
    )
