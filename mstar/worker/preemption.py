"""Takes a request's pages away, and queues the work that gets them back."""

from collections.abc import Container

from mstar.cache.history import History
from mstar.cache.pages import PagePool
from mstar.graph.request import SPLICE_INPUT
from mstar.transport import messages as wire
from mstar.worker.dataflow import Dataflow
from mstar.worker.paging import Paging
from mstar.worker.plan import SwapPages
from mstar.worker.state import CallTask, Reload, RequestState, SequenceState, SequenceTask

# Programs number their values from 1.
_UNUSED_VALUE = 0


def preempt(
    dataflow: Dataflow,
    paging: Paging,
    request: RequestState,
    pool: PagePool,
    token_nodes: Container[str | None],
) -> bool:
    """Offload each of its sequences in `pool`, or else recompute it.

    If that cannot be done for all, it changes nothing and gives False. No step may be in flight.
    """

    def can_recompute(sequence: SequenceState) -> bool:
        return not sequence.length or bool(
            sequence.history and sequence.history.node in token_nodes
        )

    held = [(n, s) for n, s in request.sequences.items() if s.pool is pool and s.pages]
    must_offload = sum(len(s.filled_pages) for _, s in held if not can_recompute(s))
    if must_offload > (pool.host.available if pool.host else 0):
        return False
    for task in request.tasks:
        paging.forget(task)
    for number, sequence in sorted(held, key=lambda entry: can_recompute(entry[1])):
        sequence.reserved = 0
        sequence.trim()
        if not sequence.pages:
            continue
        sequence.offer_pages()
        if pool.host and (host_pages := pool.host.take(len(sequence.pages))):
            paging.chores.append(
                SwapPages(pool.name, list(sequence.pages), host_pages, to_host=True)
            )
            paging.counters["offloads"] += 1
            sequence.park(host_pages)
            dataflow.put_first(
                SequenceTask(
                    id=dataflow.new_task_id(),
                    request=request,
                    sequences=[sequence],
                    operation=Reload(),
                )
            )
        elif history := sequence.history:
            paging.counters["recomputes"] += 1
            sequence.clear()
            dataflow.put_first(
                _recomputation(dataflow.new_task_id(), request, number, sequence, history)
            )
    return True


def _recomputation(
    task_id: int, request: RequestState, number: int, sequence: SequenceState, history: History
) -> CallTask:
    length = len(history.tokens)
    use = wire.SegmentUse(number, sequence.pool.name, length, True, True, length, None)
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
        tokens=history.tokens,
        places=history.places,
        inputs={SPLICE_INPUT: history.embeddings} if history.places else {},
        history=history,
        page_keys=history.page_keys(sequence.pool.prefix_salt, sequence.pool.page_size),
    )
