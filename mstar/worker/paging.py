"""Decides who gets pages when a pool runs short."""

from collections.abc import Collection

from mstar.cache.pages import PagePool, PageTable
from mstar.worker.state import RequestState, Task


class Paging:
    """Requests that hold pages in a pool grow first. Newcomers then enter in order of arrival."""

    def __init__(self) -> None:
        self._waiting: dict[Task, PagePool] = {}

    def grow(self, task: Task, table: PageTable, length: int) -> bool:
        """Make room for `length` tokens, or put the task among those waiting."""
        if not self._must_yield(task.request, table.pool) and table.grow(length):
            self._waiting.pop(task, None)
            return True
        self._waiting[task] = table.pool
        return False

    def forget(self, task: Task) -> None:
        self._waiting.pop(task, None)

    def find_deadlock(
        self, requests: Collection[RequestState]
    ) -> tuple[RequestState, PagePool] | None:
        """When waiting requests hold all the pages they wait for: the youngest, and its pool."""
        stuck = {task.request: pool for task, pool in self._waiting.items()}
        holders = {
            pool: [request for request in requests if request.holds(pool)]
            for pool in set(stuck.values())
        }
        while freed := [
            r for r, pool in stuck.items() if any(h not in stuck for h in holders[pool])
        ]:
            for request in freed:
                del stuck[request]
        victims = [(holder, pool) for pool in set(stuck.values()) for holder in holders[pool]]
        return max(victims, key=lambda victim: victim[0].id, default=None)

    def _must_yield(self, request: RequestState, pool: PagePool) -> bool:
        rivals = [task.request for task, awaited in self._waiting.items() if awaited is pool]
        if not rivals or request.holds(pool):
            return False
        return any(rival.id < request.id or rival.holds(pool) for rival in rivals)
