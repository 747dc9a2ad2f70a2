"""Executes plans. It decides nothing."""

import logging
import traceback
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mstar.distributed.failure_barrier import GivenUp, RollCall, out_of_memory
from mstar.distributed.tp_group import Team
from mstar.errors import RequestError
from mstar.layers.storage import KVStorage, Storage
from mstar.scheduler.output import (
    CopyPage,
    GatherPages,
    Plan,
    Row,
    RowResult,
    ScatterPages,
    StepResult,
    SwapPages,
)
from mstar.worker.runner.autoregressive import TokenSteps
from mstar.worker.runner.generic import Collect, TensorSteps

log = logging.getLogger(__name__)

_UNMARKED = nullcontext()


@dataclass
class Launched:
    parts: list[Collect]
    gathered: list[Tensor | None]
    failed_moves: dict[int, RequestError]
    finished: torch.cuda.Event | None


class Runner:
    def __init__(
        self,
        device: torch.device,
        storages: Mapping[str, Storage],
        tensor_steps: Mapping[str, TensorSteps],
        token_steps: Mapping[str, TokenSteps],
        team: Team,
        roll_call: RollCall | None,
    ) -> None:
        self._on_gpu = device.type == "cuda"
        self._storages = storages
        self._team, self._roll_call = team, roll_call
        # By task, until it is forgotten.
        self._failed: dict[int, Exception] = {}
        self._tensor_steps = tensor_steps
        self._token_steps = token_steps
        self._all_steps: list[TensorSteps | TokenSteps] = [
            *tensor_steps.values(),
            *token_steps.values(),
        ]
        # Wraps each step's launch, and is told the step's name.
        self.mark: Callable[[str], AbstractContextManager[Any]] | None = None
        self.steps = 0
        self.largest_batch: Counter[str] = Counter()

    @property
    def captured_steps(self) -> int:
        return sum(steps.captured_steps for steps in self._all_steps)

    def launch(self, plan: Plan) -> Launched:
        """Queue the step on the device, without waiting for it."""
        for task in plan.forget:
            self._failed.pop(task, None)
            for steps in self._all_steps:
                steps.forget(task)
        gathered = []
        failed_moves: dict[int, RequestError] = {}
        for chore in plan.chores:
            storage = self._storages[chore.resource]
            match chore:
                case CopyPage(_, source, target):
                    storage.copy_page(source, target)
                case GatherPages():
                    gathered.append(self._move(chore, failed_moves))
                case ScatterPages():
                    self._move(chore, failed_moves)
                case SwapPages(_, pages, host_pages, to_host):
                    storage.swap(pages, host_pages, to_host)
        parts = []
        if plan.rows:
            with self.mark(_name(plan)) if self.mark else _UNMARKED:
                parts = self._run_the_living(plan)
            self.steps += 1
            self.largest_batch[plan.node] = max(self.largest_batch[plan.node], len(plan.rows))
        finished = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return Launched(parts, gathered, failed_moves, finished)

    def collect(self, launched: Launched) -> StepResult:
        if launched.finished is not None:
            launched.finished.synchronize()
        rows = [row for part in launched.parts for row in part()]
        return StepResult(rows, launched.gathered, launched.failed_moves)

    def _move(
        self, chore: GatherPages | ScatterPages, failed: dict[int, RequestError]
    ) -> Tensor | None:
        """These copy whole sequences, and so may find no memory."""
        storage = self._storages[chore.resource]

        def move() -> Tensor | None:
            if isinstance(chore, GatherPages):
                return storage.gather(chore.pages)
            storage.scatter(chore.pages, chore.data)
            return None

        try:
            if self._roll_call and chore.resource in self._team.states:
                return self._roll_call.run(move)
            return move()
        except (torch.OutOfMemoryError, GivenUp) as error:
            failed[chore.request] = _report(error, f"A move of {chore.resource!r}")
            return None

    def _run_the_living(self, plan: Plan) -> list[Collect]:
        """A step is planned before the one ahead is known to have failed."""
        if not (self._failed and any(row.task in self._failed for row in plan.rows)):
            return self._run(plan, plan.rows)
        errors = [self._failed.get(row.task) for row in plan.rows]
        living = [row for row, error in zip(plan.rows, errors, strict=True) if not error]
        parts = self._run(plan, living) if living else []

        def collect() -> list[RowResult]:
            results = (result for part in parts for result in part())
            return [RowResult(error=error) if error else next(results) for error in errors]

        return [collect]

    def _run(self, plan: Plan, rows: list[Row]) -> list[Collect]:
        """If the batch raises, each row runs alone where it can, so a bad one fails by itself."""
        try:
            if self._roll_call and plan.node in self._team.nodes:
                return [self._roll_call.run(lambda: self._launch_rows(plan, rows))]
            return [self._launch_rows(plan, rows)]
        except Exception as error:
            if len(rows) == 1 or not self._can_repeat(plan, rows, error):
                return [self._fail(plan, rows, error)]
            # An error that is kept would keep the step's tensors alive.
            traceback.clear_frames(error.__traceback__)
        return [part for row in rows for part in self._run(plan, [row])]

    def _launch_rows(self, plan: Plan, rows: list[Row]) -> Collect:
        if plan.forward is None:
            return self._token_steps[plan.node].launch(rows, plan.causal)
        return self._tensor_steps[plan.node].launch(plan.forward, rows, plan.causal)

    def _can_repeat(self, plan: Plan, rows: list[Row], error: Exception) -> bool:
        if plan.forward is None or not isinstance(error, torch.OutOfMemoryError):
            return not isinstance(error, GivenUp)
        # Memory runs out anywhere in a forward, which may have changed a slot or a carry by then.
        storages = [self._storages[span.resource] for row in rows for span in row.spans]
        return not any(row.step for row in rows) and all(isinstance(s, KVStorage) for s in storages)

    def _fail(self, plan: Plan, rows: list[Row], error: Exception) -> Collect:
        if isinstance(error, torch.OutOfMemoryError | GivenUp):
            error = _report(error, f"A step of node {plan.node!r}")
        elif not isinstance(error, RequestError):
            log.exception("A step of node %r failed", plan.node)
        self._failed |= {row.task: error.with_traceback(None) for row in rows}
        return lambda: [RowResult(error=error) for _ in rows]


def _report(error: torch.OutOfMemoryError | GivenUp, work: str) -> RequestError:
    """Logs it, and gives the clients an error that holds on to no tensors."""
    verdict, cause = error if isinstance(error, GivenUp) else out_of_memory(), error.__cause__
    is_a_bug = cause and verdict.status != 503
    log.warning("%s was given up: %s", work, cause or error, exc_info=cause if is_a_bug else None)
    for raised in filter(None, (error, cause)):
        traceback.clear_frames(raised.__traceback__)
    return RequestError(str(verdict), verdict.status)


def _name(plan: Plan) -> str:
    return f"{plan.node}.{plan.forward or 'forward'} x{len(plan.rows)}"
