"""Runs the steps of a node's tensor walks."""

import functools
from collections.abc import Callable

from torch import nn

from mstar.layers.batch import Step
from mstar.layers.staging import to_host
from mstar.worker.assembler import Assembler
from mstar.worker.plan import Row, RowResult, Start
from mstar.worker.tensor_graphs import TensorGraphs

# Reads a launched step's results, once the device has finished it.
Collect = Callable[[], list[RowResult]]


class TensorSteps:
    def __init__(self, module: nn.Module, assembler: Assembler) -> None:
        self._module = module
        self._assembler = assembler
        self._tasks: dict[int, Start] = {}
        self.graphs = TensorGraphs(module, assembler)

    @property
    def captured_steps(self) -> int:
        return self.graphs.replays

    def forget(self, task: int) -> None:
        self._tasks.pop(task, None)

    def launch(self, forward: str, rows: list[Row], causal: bool) -> Collect:
        self._tasks.update((row.task, row.start) for row in rows if row.start)
        tasks = [self._tasks[row.task] for row in rows]
        batch = self._assembler.build(
            rows, [task.inputs for task in tasks], [task.seed for task in tasks], causal
        )
        batch._find_graph = functools.partial(self.graphs.find, rows, causal)
        returned = getattr(self._module, forward)(batch)
        step = returned if isinstance(returned, Step) else Step(returned)
        values = [None] * len(rows) if step.values is None else list(step.values)
        items = values if step.items is None else list(step.items)
        done = None if step.done is None else to_host(step.done.reshape(len(rows)))
        codes = None if step.codes is None else to_host(step.codes)
        if not len(rows) == len(values) == len(items if codes is None else codes):
            raise ValueError(f"{forward}() must return one value for each of its {len(rows)} rows")
        for task, value in zip(tasks, values, strict=True):
            if "carry" in task.inputs and task.is_loop:
                task.inputs["carry"] = value

        def collect() -> list[RowResult]:
            ended = [False] * len(rows) if done is None else done.tolist()
            if codes is None:
                return list(map(RowResult, values, items, ended))
            lists = [None if end else row for row, end in zip(codes.tolist(), ended, strict=True)]
            return list(map(RowResult, values, lists, ended))

        return collect
