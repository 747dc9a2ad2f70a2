"""Executes what the scheduler has decided."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mstar.distributed.tp_group import TPGroup
from mstar.errors import RequestError
from mstar.kv_cache.ops import CopyPage, GatherPages, ScatterPages, SwapPages
from mstar.layers.storage import KVStorage, Storage
from mstar.sampling.base import Collect
from mstar.scheduler.output import ModelRunnerOutput, RowOutput, ScheduledRequest, SchedulerOutput
from mstar.worker.runner.autoregressive import AutoregressiveRunner
from mstar.worker.runner.generic import GenericRunner

log = logging.getLogger(__name__)

_UNMARKED = nullcontext()


@dataclass
class PendingStep:
    parts: list[Collect]
    gathered: list[Tensor | None]
    failed_moves: dict[int, RequestError]
    finished: torch.cuda.Event | None


class Executor:
    def __init__(
        self,
        device: torch.device,
        storages: Mapping[str, Storage],
        generic: Mapping[str, GenericRunner],
        autoregressive: Mapping[str, AutoregressiveRunner],
        tp_group: TPGroup,
    ) -> None:
        self._on_gpu = device.type == "cuda"
        self._storages = storages
        self._tp_group = tp_group
        # By task, until it is forgotten.
        self._failed: dict[int, Exception] = {}
        self._generic = generic
        self._autoregressive = autoregressive
        self._runners: list[GenericRunner | AutoregressiveRunner] = [
            *generic.values(),
            *autoregressive.values(),
        ]
        # Wraps each step's launch, and is told the step's name.
        self.mark: Callable[[str], AbstractContextManager[Any]] | None = None
        self.steps = 0
        self.largest_batch: Counter[str] = Counter()

    @property
    def captured_steps(self) -> int:
        return sum(runner.captured_steps for runner in self._runners)

    def launch(self, scheduled: SchedulerOutput) -> PendingStep:
        """Queue the step on the device, without waiting for it."""
        for task in scheduled.forget:
            self._failed.pop(task, None)
            for runner in self._runners:
                runner.forget(task)
        gathered = []
        failed_moves: dict[int, RequestError] = {}
        for cache_op in scheduled.cache_ops:
            storage = self._storages[cache_op.resource]
            match cache_op:
                case CopyPage(_, source, target):
                    storage.copy_page(source, target)
                case GatherPages():
                    gathered.append(self._move(cache_op, failed_moves))
                case ScatterPages():
                    self._move(cache_op, failed_moves)
                case SwapPages(_, pages, host_pages, to_host):
                    storage.swap(pages, host_pages, to_host)
        parts = []
        if scheduled.rows:
            with self.mark(_name(scheduled)) if self.mark else _UNMARKED:
                parts = self._run_unfailed(scheduled)
            self.steps += 1
            self.largest_batch[scheduled.node] = max(
                self.largest_batch[scheduled.node], len(scheduled.rows)
            )
        finished = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return PendingStep(parts, gathered, failed_moves, finished)

    def collect(self, launched: PendingStep) -> ModelRunnerOutput:
        if launched.finished is not None:
            launched.finished.synchronize()
        rows = [row for part in launched.parts for row in part()]
        return ModelRunnerOutput(rows, launched.gathered, launched.failed_moves)

    def _move(
        self, cache_op: GatherPages | ScatterPages, failed: dict[int, RequestError]
    ) -> Tensor | None:
        """These copy whole sequences, and so may find no memory."""
        storage = self._storages[cache_op.resource]
        is_shared = cache_op.resource in self._tp_group.states
        self._tp_group.launches += is_shared
        try:
            if isinstance(cache_op, GatherPages):
                return storage.gather(cache_op.pages)
            storage.scatter(cache_op.pages, cache_op.data)
        except torch.OutOfMemoryError as error:
            if is_shared:
                self._tp_group.failed_alike(error)
            failed[cache_op.request] = _out_of_memory(error, f"A move of {cache_op.resource!r}")
        return None

    def _run_unfailed(self, scheduled: SchedulerOutput) -> list[Collect]:
        """A step is scheduled before the one ahead is known to have failed."""
        if not (self._failed and any(row.task in self._failed for row in scheduled.rows)):
            return self._run(scheduled, scheduled.rows)
        errors = [self._failed.get(row.task) for row in scheduled.rows]
        unfailed = [row for row, error in zip(scheduled.rows, errors, strict=True) if not error]
        parts = self._run(scheduled, unfailed) if unfailed else []

        def collect() -> list[RowOutput]:
            results = (result for part in parts for result in part())
            return [RowOutput(error=error) if error else next(results) for error in errors]

        return [collect]

    def _run(self, scheduled: SchedulerOutput, rows: list[ScheduledRequest]) -> list[Collect]:
        """If the batch raises, each row runs alone where it can, so a bad one fails by itself."""
        is_shared = scheduled.node in self._tp_group.nodes
        self._tp_group.launches += is_shared
        try:
            return [self._launch_rows(scheduled, rows)]
        except Exception as error:
            # Ranks that got unequally far would not agree on which rows can run again.
            is_alike = not is_shared or self._tp_group.failed_alike(error)
            if len(rows) == 1 or not (is_alike and self._can_repeat(scheduled, rows, error)):
                return [self._fail(scheduled, rows, error)]
            # An error that is kept would keep the step's tensors alive.
            traceback.clear_frames(error.__traceback__)
        return [part for row in rows for part in self._run(scheduled, [row])]

    def _launch_rows(self, scheduled: SchedulerOutput, rows: list[ScheduledRequest]) -> Collect:
        if scheduled.forward is None:
            return self._autoregressive[scheduled.node].launch(rows, scheduled.causal)
        return self._generic[scheduled.node].launch(scheduled.forward, rows, scheduled.causal)

    def _can_repeat(
        self, scheduled: SchedulerOutput, rows: list[ScheduledRequest], error: Exception
    ) -> bool:
        if scheduled.forward is None:
            return self._autoregressive[scheduled.node].can_repeat
        if not isinstance(error, torch.OutOfMemoryError):
            return True
        # Memory runs out anywhere in a forward, which may have changed a slot or a carry by then.
        storages = [self._storages[span.resource] for row in rows for span in row.spans]
        return not any(row.step for row in rows) and all(isinstance(s, KVStorage) for s in storages)

    def _fail(
        self, scheduled: SchedulerOutput, rows: list[ScheduledRequest], error: Exception
    ) -> Collect:
        if isinstance(error, torch.OutOfMemoryError):
            error = _out_of_memory(error, f"A step of node {scheduled.node!r}")
        elif not isinstance(error, RequestError):
            log.exception("A step of node %r failed", scheduled.node)
        self._failed |= {row.task: error.with_traceback(None) for row in rows}
        return lambda: [RowOutput(error=error) for _ in rows]


def _out_of_memory(error: torch.OutOfMemoryError, work: str) -> RequestError:
    """Logs it, and gives the clients an error that holds on to no tensors."""
    log.warning("%s was given up: %s", work, error)
    traceback.clear_frames(error.__traceback__)
    return RequestError("the GPU ran out of memory; retry later", 503)


def _name(scheduled: SchedulerOutput) -> str:
    return f"{scheduled.node}.{scheduled.forward or 'forward'} x{len(scheduled.rows)}"
