"""Runs the steps of a node's tensor walks."""

from collections.abc import Callable

from torch import nn

from mstar.layers.batch import Step
from mstar.layers.staging import to_host
from mstar.worker.assembler import Assembler
from mstar.worker.plan import Row, RowResult, Start

# Reads a launched step's results, once the device has finished it.
Collect = Callable[[], list[RowResult]]


class TensorSteps:
    def __init__(self, module: nn.Module, assembler: Assembler) -> None:
        self._module = module
        self._assembler = assembler
        self._tasks: dict[int, Start] = {}

    def forget(self, task: int) -> None:
        self._tasks.pop(task, None)

    def launch(self, forward: str, rows: list[Row], causal: bool) -> Collect:
        self._tasks.update((row.task, row.start) for row in rows if row.start)
        tasks = [self._tasks[row.task] for row in rows]
        batch = self._assembler.build(
            rows, [task.inputs for task in tasks], [task.seed for task in tasks], causal
        )
        returned = getattr(self._module, forward)(batch)
        step = returned if isinstance(returned, Step) else Step(returned)
        values = [None] * len(rows) if step.values is None else list(step.values)
        items = values if step.items is None else list(step.items)
        done = None if step.done is None else to_host(step.done.reshape(len(rows)))
        if not len(rows) == len(values) == len(items):
            raise ValueError(f"{forward}() must return one value for each of its {len(rows)} rows")
        for task, value in zip(tasks, values, strict=True):
            if "carry" in task.inputs and task.is_loop:
                task.inputs["carry"] = value

        def collect() -> list[RowResult]:
            ended = [False] * len(rows) if done is None else done.tolist()
            return list(map(RowResult, values, items, ended))

        return collect
