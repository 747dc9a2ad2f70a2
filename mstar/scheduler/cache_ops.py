"""Schedules the work on whole sequences: forks, moves, reloads and frees."""

from collections import deque
from collections.abc import Callable
from typing import Any

import msgspec

from mstar.kv_cache.hashing import TokenHistory
from mstar.kv_cache.ops import CacheOp, CopyPage, GatherPages, ScatterPages
from mstar.scheduler.dataflow import Dataflow
from mstar.scheduler.kv_cache_manager import KVCacheManager
from mstar.scheduler.output import ModelRunnerOutput
from mstar.scheduler.state import Reload, RequestState, SequenceTask
from mstar.transport import messages as wire


class CacheOpScheduler:
    """A cache op runs before any later step, so its task can finish as soon as it is scheduled."""

    def __init__(
        self, dataflow: Dataflow, kv_cache: KVCacheManager, to_host: Callable[[Any], Any]
    ) -> None:
        self._to_host = to_host
        self._dataflow = dataflow
        self._kv_cache = kv_cache
        self._moving_out: deque[tuple[RequestState, int, dict[str, Any]]] = deque()
        self.tasks: dict[SequenceTask, None] = {}

    def schedule(self) -> None:
        """Schedule what can be done now. Tasks short of pages stay for later."""
        tasks, self.tasks = self.tasks, {}
        for task in tasks:
            if task.retired or task.blockers:
                continue
            if self._schedule_one(task, self._kv_cache.cache_ops):
                self._dataflow.finish(task)
            else:
                self.tasks[task] = None

    def complete(self, result: ModelRunnerOutput) -> None:
        for number, error in result.failed_moves.items():
            if number in self._dataflow.requests:
                self._dataflow.fail(number, error.status, str(error))
        for data in result.gathered:
            request, value, header = self._moving_out.popleft()
            if not request.cancelled:
                self._dataflow.resolve(request, value, header | {"data": data})

    def _schedule_one(self, task: SequenceTask, cache_ops: list[CacheOp]) -> bool:
        table = task.sequences[0]
        match task.operation:
            case wire.Fork(resource=resource):
                fork = task.sequences[1]
                if not self._kv_cache.fork(task, table, fork):
                    return False
                if table.length % table.manager.page_size:
                    last = slice(-table.manager.groups, None)
                    pairs = zip(table.filled_pages[last], fork.filled_pages[last], strict=True)
                    cache_ops += [CopyPage(resource, *pair) for pair in pairs]
            case wire.MoveOut(_, resource, value):
                cache_ops.append(GatherPages(resource, table.filled_pages, task.request.id))
                header = {
                    "length": table.length,
                    "position": table.position,
                    "history": table.history,
                }
                self._moving_out.append((task.request, value, header))
                table.clear()
            case wire.MoveIn(_, resource, value):
                moved = task.values[value].data
                if moved["length"] > table.manager.max_length:
                    reason = f"{moved['length']} tokens do not fit in {resource!r}"
                    self._dataflow.fail(task.request.id, 400, reason)
                    return False
                if not self._kv_cache.receive(task, table, moved["length"], bool(moved["history"])):
                    # Any number of arrivals may wait here, so they must not fill the device.
                    moved["data"] = self._to_host(moved["data"])
                    return False
                table.length, table.position = moved["length"], moved["position"]
                table.history = msgspec.convert(moved["history"], TokenHistory | None)
                pages = table.filled_pages
                cache_ops.append(ScatterPages(resource, pages, moved["data"], task.request.id))
            case Reload():
                if not self._kv_cache.grow(task, table, table.length, table.length):
                    return False
                table.reload(cache_ops)
            case wire.FreeSequence(sequence):
                table.clear()
                del task.request.sequences[sequence]
        return True
