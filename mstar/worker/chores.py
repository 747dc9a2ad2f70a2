"""Plans the work on whole sequences: forks, moves between workers, and frees."""

from collections import deque
from typing import Any

from mstar.transport import messages as wire
from mstar.worker.dataflow import Dataflow
from mstar.worker.paging import Paging
from mstar.worker.plan import Chore, CopyPage, GatherPages, ScatterPages
from mstar.worker.state import RequestState, SequenceTask


class Chores:
    """A chore runs before any later step, so its task can finish as soon as it is planned."""

    def __init__(self, dataflow: Dataflow, paging: Paging) -> None:
        self._dataflow = dataflow
        self._paging = paging
        self._moving_out: deque[tuple[RequestState, int, dict[str, Any]]] = deque()
        self.tasks: list[SequenceTask] = []

    def plan(self, chores: list[Chore]) -> None:
        """Add what can be done now. Tasks short of pages stay for later."""
        tasks, self.tasks = self.tasks, []
        for task in tasks:
            if task.retired:
                continue
            if self._plan_one(task, chores):
                self._dataflow.finish(task)
            else:
                self.tasks.append(task)

    def complete(self, gathered: list[Any]) -> None:
        for data in gathered:
            request, value, header = self._moving_out.popleft()
            if not request.cancelled:
                self._dataflow.resolve(request, value, header | {"data": data})

    def _plan_one(self, task: SequenceTask, chores: list[Chore]) -> bool:
        table = task.sequences[0]
        match task.operation:
            case wire.Fork(resource=resource):
                fork = task.sequences[1]
                if not fork.length:
                    fork.inherit(table)
                if fork.room < fork.length:
                    if not self._paging.grow(task, fork, fork.length):
                        return False
                    chores.append(CopyPage(resource, table.pages[-1], fork.pages[-1]))
            case wire.MoveOut(_, resource, value):
                chores.append(GatherPages(resource, list(table.pages)))
                header = {"length": table.length, "position": table.position}
                self._moving_out.append((task.request, value, header))
                table.clear()
            case wire.MoveIn(_, resource, value):
                moved = task.cells[value].data
                if moved["length"] > table.pool.max_length:
                    reason = f"{moved['length']} tokens do not fit in {resource!r}"
                    self._dataflow.fail(task.request.id, 400, reason)
                    return False
                if not self._paging.grow(task, table, moved["length"]):
                    return False
                table.length, table.position = moved["length"], moved["position"]
                chores.append(ScatterPages(resource, list(table.pages), moved["data"]))
            case wire.FreeSequence(sequence):
                table.clear()
                del task.request.sequences[sequence]
        return True
