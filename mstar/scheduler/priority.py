"""Request priorities on a worker: which queues go first, and the ageing that prevents starvation.

None of this runs unless one of the worker's requests has a priority.
"""

import heapq
import math
from collections.abc import Iterable
from operator import attrgetter

from mstar.scheduler.calls import can_step
from mstar.scheduler.queues import BatchQueue
from mstar.scheduler.state import RequestState

# A request that has given way for this many steps goes before all others until it ends.
AGEING_STEPS = 64
# Only the oldest requests age, one for each this many rows. If all did, a long queue would soon be
# back to the order of arrival.
_ROWS_PER_AGEING = 4


def urgent_queues(queues: list[BatchQueue]) -> set[BatchQueue]:
    """Those with a step ready for the most urgent requests, unless all are equally urgent."""
    found = {(t.request.priority, queue) for queue in queues for t in queue.tasks() if can_step(t)}
    levels = {priority for priority, _ in found}
    top = min(levels) if len(levels) > 1 else None
    return {queue for priority, queue in found if priority == top}


def age(served: set[RequestState], ready: Iterable[RequestState]) -> None:
    """Count a step against the oldest of the `ready` requests, where a later one overtook them."""
    count = max(1, len(served) // _ROWS_PER_AGEING)
    for request in heapq.nsmallest(count, served.union(ready), key=attrgetter("id")):
        if request not in served and any(
            other.id > request.id and other.priority < request.priority for other in served
        ):
            request.steps_overtaken += 1
            if request.steps_overtaken >= AGEING_STEPS:
                request.priority = -math.inf
