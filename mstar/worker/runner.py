"""Executes plans. It decides nothing."""

import logging
from collections import Counter
from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from mstar.errors import RequestError
from mstar.layers.storage import Storage
from mstar.worker.plan import (
    CopyPage,
    GatherPages,
    Plan,
    Row,
    RowResult,
    ScatterPages,
    StepResult,
    SwapPages,
)
from mstar.worker.tensor_steps import Collect, TensorSteps
from mstar.worker.token_steps import TokenSteps

log = logging.getLogger(__name__)

_UNMARKED = nullcontext()


@dataclass
class Launched:
    parts: list[Collect]
    gathered: list[Tensor]
    finished: torch.cuda.Event | None


class Runner:
    def __init__(
        self,
        device: torch.device,
        storages: Mapping[str, Storage],
        tensor_steps: Mapping[str, TensorSteps],
        token_steps: Mapping[str, TokenSteps],
        in_lockstep: Container[str],
    ) -> None:
        self._on_gpu = device.type == "cuda"
        self._storages = storages
        self._in_lockstep = in_lockstep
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
            for steps in self._all_steps:
                steps.forget(task)
        gathered = []
        for chore in plan.chores:
            storage = self._storages[chore.resource]
            match chore:
                case CopyPage(_, source, target):
                    storage.copy_page(source, target)
                case GatherPages(_, pages):
                    gathered.append(storage.gather(pages))
                case ScatterPages(_, pages, data):
                    storage.scatter(pages, data)
                case SwapPages(_, pages, host_pages, to_host):
                    storage.swap(pages, host_pages, to_host)
        parts = []
        if plan.rows:
            with self.mark(_name(plan)) if self.mark else _UNMARKED:
                parts = self._run(plan, plan.rows)
            self.steps += 1
            self.largest_batch[plan.node] = max(self.largest_batch[plan.node], len(plan.rows))
        finished = torch.cuda.current_stream().record_event() if self._on_gpu else None
        return Launched(parts, gathered, finished)

    def collect(self, launched: Launched) -> StepResult:
        if launched.finished is not None:
            launched.finished.synchronize()
        return StepResult([row for part in launched.parts for row in part()], launched.gathered)

    def _run(self, plan: Plan, rows: list[Row]) -> list[Collect]:
        """If the batch raises, each row runs alone, so that a bad one fails by itself."""
        try:
            if plan.forward is None:
                return [self._token_steps[plan.node].launch(rows, plan.causal)]
            return [self._tensor_steps[plan.node].launch(plan.forward, rows, plan.causal)]
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and plan.node in self._in_lockstep:
                # The other ranks did not fail, and so would not retry in step with us.
                raise
            if len(rows) == 1:
                if not isinstance(error, RequestError):
                    log.exception("A step of node %r failed", plan.node)
                # The traceback would keep the step's tensors alive.
                result = RowResult(error=error.with_traceback(None))
                return [lambda: [result]]
        return [part for row in rows for part in self._run(plan, [row])]


def _name(plan: Plan) -> str:
    return f"{plan.node}.{plan.forward or 'forward'} x{len(plan.rows)}"
